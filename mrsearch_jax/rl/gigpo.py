"""LaMer's credit: returns that cross episodes, and the advantages of GiGPO (Feng et al. 2025)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mrsearch_jax.rl.credit import EPSILON, CreditSettings, Records, sum_by_episode


def cross_episode_returns(records: Records, gamma: ArrayLike, step_gamma: ArrayLike, form: str) -> jax.Array:
    """Returns G for each call. With g(n, t) the return within episode n, of T turns, discounted by `step_gamma`:

    "paper":  G(n, t) = g(n, t) + gamma G(n + 1, 0)
    "code":   G(n, t) = g(n, t) + gamma G(n + 1, 0) step_gamma^(T - 1 - t)

    A reflection gets G(n, 0) of the episode that follows it.
    """

    def one_call_earlier(after: tuple, call: Records) -> tuple[tuple, jax.Array]:
        own, future, episode = after
        discount = jnp.where(call.reflection, 1, step_gamma)
        same = call.episode == episode
        future = jnp.where(same, future * (discount if form == "code" else 1), gamma * (own + future))
        own = jnp.where(call.reflection, 0, call.reward) + jnp.where(same, discount * own, 0)
        return (own, future, call.episode), own + future

    calls = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), records)
    zeros = jnp.zeros(records.reward.shape[:2])
    _, returns_CQG = jax.lax.scan(one_call_earlier, (zeros, zeros, calls.episode[-1]), calls, reverse=True)
    return jnp.moveaxis(returns_CQG, 0, 2)


def gigpo_advantages(records: Records, episodes: int, gamma: ArrayLike, credit: CreditSettings) -> jax.Array:
    """A = (S - mean of S over the group's calls) + step_weight (G - mean of G over those with the same anchor)

    S is the reward of the call's own episode (0 for a reflection), less the penalty if the call did not parse.
    With `normalize`, each term is divided by its standard deviation.
    """
    used = records.tokens > 0
    rewards_QGN = sum_by_episode(jnp.where(records.reflection, 0, records.reward), records, episodes)
    scores = jnp.where(records.reflection, 0, jnp.take_along_axis(rewards_QGN, records.episode, axis=2))
    scores -= credit.invalid_penalty * records.invalid
    returns = cross_episode_returns(records, gamma, credit.step_gamma, credit.returns)
    compare = jax.vmap(lambda values, used, sets: _relative(values, used, sets, credit.normalize))
    alone = used.sum(axis=(1, 2), keepdims=True) == 1
    episode_term = jnp.where(alone, scores, compare(scores, used, jnp.zeros_like(records.anchor)))
    return jnp.where(used, episode_term + credit.step_weight * compare(returns, used, records.anchor), 0)


def _relative(values_GC: jax.Array, used_GC: jax.Array, sets_GC: jax.Array, normalize: bool) -> jax.Array:
    def over_set(x_GC: jax.Array, reduce: Callable = jax.ops.segment_sum, unused: float = 0) -> jax.Array:
        return reduce(jnp.where(used_GC, x_GC, unused).ravel(), sets_GC.ravel(), sets_GC.size)[sets_GC]

    count = over_set(jnp.ones_like(values_GC))
    # From the largest, so that equal values give exactly zero: dividing would magnify any rounding.
    shifted = jnp.where(used_GC, values_GC - over_set(values_GC, jax.ops.segment_max, -jnp.inf), 0)
    centred = shifted - over_set(shifted) / jnp.maximum(count, 1)
    return centred / (jnp.sqrt(over_set(centred**2) / jnp.maximum(count - 1, 1)) + EPSILON) if normalize else centred
