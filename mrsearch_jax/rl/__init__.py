"""Credit, loss and update, as pure functions. docs/equations.md maps the papers' equations to them."""

from mrsearch_jax.rl.credit import grpo_advantages, mt_grpo_advantages, turn_advantages

__all__ = ["grpo_advantages", "mt_grpo_advantages", "turn_advantages"]
