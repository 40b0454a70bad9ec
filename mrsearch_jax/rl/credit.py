"""From rewards to the advantage, mini-batch and loss weight of each model call."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Records(NamedTuple):
    """One entry per model call, [Q, G, C]. A rollout's unused entries are all zero."""

    episode: jax.Array
    tokens: jax.Array
    reward: jax.Array


def turn_advantages(rewards: ArrayLike, gamma: float) -> jax.Array:
    """Turn-level RLOO (MR-Search, equations 7 and 8), for rewards of shape [questions, G, N].

    c[i, n] = r[i, n] - mean over j != i of r[j, n]
    A[i, n] = sum over k >= n of gamma^(k - n) c[i, k]
    """
    rewards_QGN = jnp.asarray(rewards, jnp.float32)
    chex.assert_rank(rewards_QGN, 3)
    _, G, N = rewards_QGN.shape
    if G < 2:
        raise ValueError("a leave-one-out baseline needs at least two rollouts of each question")
    # Differences first, so that equal rewards give exactly zero and their rows can be dropped.
    relative_QGN = (rewards_QGN[:, :, None] - rewards_QGN[:, None]).sum(axis=2) / (G - 1)
    backwards = [relative_QGN[..., -1]]
    for n in reversed(range(N - 1)):
        backwards.append(relative_QGN[..., n] + gamma * backwards[-1])
    return jnp.stack(backwards[::-1], axis=-1)


def record_advantages(records: Records, episodes: int, gamma: float) -> jax.Array:
    """Every call gets its episode's advantage. An episode that never ran counts as a reward of 0."""
    rewards_QGN = (records.reward[..., None] * jax.nn.one_hot(records.episode, episodes)).sum(axis=2)
    advantages_QGC = jnp.take_along_axis(turn_advantages(rewards_QGN, gamma), records.episode, axis=2)
    return jnp.where(records.tokens > 0, advantages_QGC, 0)


def assign_mini_batches(records: Records, mini_batches: int) -> jax.Array:
    """Question q goes to mini-batch q mod M. Groups stay whole, and every data shard has a part of each."""
    questions = jnp.arange(records.tokens.shape[0])
    return jnp.broadcast_to(questions[:, None, None] % mini_batches, records.tokens.shape)


def token_weights(records: Records, member_QGC: jax.Array, average: str) -> jax.Array:
    """The weight of each token of a call in its mini-batch's loss; the weights of all its tokens add up to 1.

    They are fixed before any row is dropped or packed, so neither can change the update.
    """
    tokens_QG1 = jnp.where(member_QGC, records.tokens, 0).sum(axis=2, keepdims=True)
    denominator = tokens_QG1.sum() if average == "token" else tokens_QG1 * (tokens_QG1 > 0).sum()
    return member_QGC / jnp.maximum(denominator, 1)
