"""The loss of single tokens."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class PPO:
    mini_batches: int
    clip_low: float
    clip_high: float
    dual_clip: float
    kl_weight: float
    entropy_weight: float
    average: str
    mini_batch_calls: int = 0


def clipped_surrogate(log_ratio: jax.Array, advantage: jax.Array, ppo: PPO) -> tuple[jax.Array, jax.Array]:
    """PPO's loss (MR-Search, equation 9) with the dual clip of Ye et al. 2020, and whether a clip took hold.

    L = max(-A rho, -A clip(rho, 1 - low, 1 + high)), and at most -A * dual_clip where A < 0.
    """
    chex.assert_equal_shape([log_ratio, advantage])
    ratio = jnp.exp(jnp.clip(log_ratio, -20, 20))
    lowest = jnp.where(advantage < 0, 1 - ppo.clip_low, 0)
    highest = jnp.where(advantage < 0, ppo.dual_clip, 1 + ppo.clip_high)
    limited = jnp.where(ratio < lowest, lowest, jnp.where(ratio > highest, highest, ratio))
    return -advantage * limited, (limited != ratio) & (advantage != 0)


def kl_estimate(log_prob: jax.Array, reference_log_prob: jax.Array) -> jax.Array:
    """The k3 estimate of KL(policy || reference): e^d - d - 1 with d = log(reference / policy), at most 10."""
    difference = jnp.clip(reference_log_prob - log_prob, -20, 20)
    return jnp.minimum(jnp.expm1(difference) - difference, 10)


def value_loss(value: jax.Array, old_value: jax.Array, target: jax.Array, clip: float) -> jax.Array:
    """L = max((V - R)^2, (clip(V, V_old - clip, V_old + clip) - R)^2) / 2"""
    near = jnp.clip(value, old_value - clip, old_value + clip)
    return jnp.maximum(jnp.square(value - target), jnp.square(near - target)) / 2


def entropy(log_probs: jax.Array) -> jax.Array:
    return -(jnp.exp(log_probs) * log_probs).sum(axis=-1)
