"""Games, and the protocol for a user's own task. No JAX. See docs/games.md."""

from mrsearch_jax.envs.protocol import FIRST_HELD_OUT, Environment, Step

__all__ = ["FIRST_HELD_OUT", "Environment", "Step"]
