"""The GSPO and CISPO losses. The config uses the first; for the second, add --config.ppo.loss=losses.py:cispo."""

import jax
import jax.numpy as jnp

from mrsearch_jax import declare, load_config


@declare(call_sums=True, all_rows=False)  # it is 0 where the advantage is, so such calls can be left out
def gspo(batch, log_probs, config):
    """Zheng et al. 2025: PPO's clip on one ratio for a whole call, the geometric mean of its tokens' ratios."""
    ratio = jnp.exp(batch.sum_over_call(log_probs - batch.old_log_probs) / batch.sum_over_call(1))
    clipped = jnp.clip(ratio, 1 - config.ppo.clip_low, 1 + config.ppo.clip_high)
    losses = jnp.maximum(-batch.advantages * ratio, -batch.advantages * clipped)
    return losses, {"clip_share": losses > -batch.advantages * ratio}


@declare(all_rows=False)
def cispo(batch, log_probs, config):
    """MiniMax 2025: the clip bounds a token's weight, and never takes its gradient away."""
    ratio = jnp.exp(log_probs - batch.old_log_probs)
    weight = jax.lax.stop_gradient(jnp.minimum(ratio, 1 + config.ppo.clip_high))
    return -weight * batch.advantages * log_probs, {"clip_share": weight < ratio, "weight": weight}


def get_config():
    config = load_config("demo")
    config.ppo.update(loss=gspo, average="rollout", clip_low=0.03, clip_high=0.04)  # a mean of ratios moves little
    return config
