"""Games, and the protocol for a user's own task. No JAX."""
