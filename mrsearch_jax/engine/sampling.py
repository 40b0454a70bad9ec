"""Draws one token from log-probabilities, without a sort and without a random number for every token."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

_BUCKET = 128


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. `temperature` and `top_p` may be traced, and None leaves that stage out of the program."""

    temperature: ArrayLike | None  # None is greedy
    top_p: ArrayLike | None
    top_k: int  # 0 keeps all


def draw(key: jax.Array, log_probs_V: jax.Array, sampling: Sampling) -> jax.Array:
    """Returns a token. `log_probs_V` are already at the sampling temperature.

    Top-k is applied first, and then top-p. Tokens that tie at a cut are all kept.
    """
    if sampling.temperature is None:
        return jnp.argmax(log_probs_V)
    probs_V = jnp.exp(log_probs_V)
    if 0 < sampling.top_k < probs_V.size:
        probs_V = _keep_likeliest(probs_V, jnp.ones_like(probs_V), sampling.top_k)
    if sampling.top_p is not None:
        probs_V = _keep_likeliest(probs_V, probs_V, sampling.top_p * probs_V.sum())
    # Draw a bucket by its total, and then a token within it. The distribution is the same, for fewer random numbers.
    buckets = jnp.pad(probs_V, (0, -probs_V.size % _BUCKET)).reshape(-1, _BUCKET)
    bucket_key, token_key = jax.random.split(key)
    bucket = jax.random.categorical(bucket_key, jnp.log(buckets.sum(axis=1)))
    return bucket * _BUCKET + jax.random.categorical(token_key, jnp.log(buckets[bucket]))


def _keep_likeliest(probs_V: jax.Array, sizes_V: jax.Array, wanted: ArrayLike) -> jax.Array:
    """Zeroes all but the fewest likeliest tokens whose sizes add up to `wanted`. It finds the threshold bit by bit."""
    bits_V = jax.lax.bitcast_convert_type(probs_V, jnp.int32)  # positive floats order as their bits do

    def try_bit(index: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << 29 >> index)
        return jnp.where(jnp.where(bits_V >= higher, sizes_V, 0).sum() >= wanted, higher, threshold)

    return jnp.where(bits_V >= jax.lax.fori_loop(0, 30, try_bit, jnp.int32(0)), probs_V, 0)
