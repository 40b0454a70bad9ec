"""Credit, loss and update, as pure functions."""

from mrsearch_jax.rl.credit import turn_advantages

__all__ = ["turn_advantages"]
