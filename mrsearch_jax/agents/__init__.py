"""Agents: ordinary Python generators that ask the engine for tokens. Nothing here imports JAX."""
