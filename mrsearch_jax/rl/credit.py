"""From the rewards of model calls to their advantages, by comparing the episodes of a group."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

EPSILON = 1e-6


class Records(NamedTuple):
    """One entry per model call, [Q, G, C], in the order of the calls. Unused entries have no tokens.

    They are all zero, but for one in each episode that never ran and yet has a reward.
    """

    episode: jax.Array
    tokens: jax.Array
    reward: jax.Array
    invalid: jax.Array  # the response did not parse
    solved: jax.Array  # the rollout stopped here, and its skipped episodes repeat this one's reward
    reflection: jax.Array
    anchor: jax.Array  # equal, within a group, for calls made in the same state; below G * C
    signals: Mapping[str, jax.Array]
    branch: jax.Array  # the number of the first path that it lies on
    paths: jax.Array  # bit b is set if it lies on the rollout's path b


class CreditSettings(Protocol):
    """What GiGPO reads of the config's `credit` section."""

    @property
    def invalid_penalty(self) -> ArrayLike: ...
    @property
    def step_gamma(self) -> ArrayLike: ...
    @property
    def step_weight(self) -> ArrayLike: ...
    @property
    def returns(self) -> str: ...
    @property
    def normalize(self) -> bool: ...


def turn_advantages(rewards: ArrayLike, gamma: ArrayLike, explore_episodes: int = 0) -> jax.Array:
    """Returns turn-level RLOO advantages (MR-Search, equations 7 and 8), for rewards of shape [questions, G, N].

    c[i, n] = r[i, n] - mean over j != i of r[j, n]
    A[i, n] = sum over k >= n of gamma^(k - n) m[k] c[i, k],   m[k] = 0 in the first `explore_episodes`, else 1
    """
    relative_QGN = _leave_one_out(rewards).at[..., :explore_episodes].set(0)
    backwards = [relative_QGN[..., -1]]
    for n in reversed(range(relative_QGN.shape[2] - 1)):
        backwards.append(relative_QGN[..., n] + gamma * backwards[-1])
    return jnp.stack(backwards[::-1], axis=-1)


def grpo_advantages(rewards: ArrayLike) -> jax.Array:
    """Returns the advantages of GRPO (Shao et al. 2024) on the outcome, for rewards of shape [questions, G, N].

    z[i, n] = (r[i, n] - mean over j of r[j, n]) / (their standard deviation + 1e-6)
    A[i, n] = z[i, N - 1]
    """
    z_QGN = _standardised(rewards)
    return jnp.broadcast_to(z_QGN[..., -1:], z_QGN.shape)


def mt_grpo_advantages(rewards: ArrayLike, outcome_weight: ArrayLike = 1.0) -> jax.Array:
    """Returns the advantages of MT-GRPO (Zeng et al. 2025), with z as in `grpo_advantages`.

    A[i, n] = z[i, n] + outcome_weight * z[i, N - 1]   before the last episode, and z[i, N - 1] in it
    """
    z_QGN = _standardised(rewards)
    return z_QGN.at[..., :-1].add(outcome_weight * z_QGN[..., -1:])


def _leave_one_out(rewards: ArrayLike) -> jax.Array:
    rewards_QGN = jnp.asarray(rewards, jnp.float32)
    chex.assert_rank(rewards_QGN, 3)
    if (G := rewards_QGN.shape[1]) < 2:
        raise ValueError("a baseline from the group needs at least two rollouts of each question")
    # Differences first, so that equal rewards give exactly zero and their rows can be dropped.
    return (rewards_QGN[:, :, None] - rewards_QGN[:, None]).sum(axis=2) / (G - 1)


def _standardised(rewards: ArrayLike) -> jax.Array:
    relative_QGN = _leave_one_out(rewards)
    centred_QGN = relative_QGN * (1 - 1 / relative_QGN.shape[1])
    return centred_QGN / (centred_QGN.std(axis=1, ddof=1, keepdims=True) + EPSILON)


def sum_by_episode(values_QGC: jax.Array, records: Records, episodes: int) -> jax.Array:
    return (values_QGC[..., None] * jax.nn.one_hot(records.episode, episodes)).sum(axis=2)


def episode_advantages(
    records: Records, episodes: int, invalid_penalty: ArrayLike, estimate: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Gives every call its episode's advantage, which `estimate` finds from rewards of shape [Q, G, N].

    An episode skipped after a win repeats the winning reward.
    """
    rewards_QGN = sum_by_episode(records.reward - invalid_penalty * records.invalid, records, episodes)
    won_QGN = sum_by_episode(records.solved, records, episodes)
    skipped_QGN = won_QGN.cumsum(axis=2) > won_QGN
    rewards_QGN = jnp.where(skipped_QGN, (won_QGN * rewards_QGN).sum(axis=2, keepdims=True), rewards_QGN)
    return jnp.where(records.tokens > 0, jnp.take_along_axis(estimate(rewards_QGN), records.episode, axis=2), 0)


def path_shares(records: Records) -> jax.Array:
    """Returns the share of its rollout's paths that each call lies on.

    A rollout's return is the mean over its paths. So each of B continuations counts for 1 / B in the gradient.
    """
    return jax.lax.population_count(records.paths) / _path_counts(records)


def over_paths(estimate: Callable[[Records], jax.Array], records: Records, branches: int) -> jax.Array:
    """Returns advantages for rollouts that branch, from an estimator that knows only straight ones.

    It compares the b-th paths of a group's rollouts, for each b, and a rollout with fewer paths than another lends the
    ones that it has again. So no baseline comes from a sibling, which shares the luck of the calls before it. A call
    gets the mean over all its rollout's paths, in which those that it does not lie on count as 0.
    """
    count_QG1 = _path_counts(records)

    def of_path(number: jax.Array) -> jax.Array:
        on_path_QGC = (records.paths >> number % count_QG1) & 1
        order_QGC = jnp.argsort(-on_path_QGC, axis=2, stable=True)  # its calls first, as if there were no others
        alone = jax.tree.map(lambda x: jnp.take_along_axis(x * on_path_QGC, order_QGC, axis=2), records)
        advantages_QGC = jnp.take_along_axis(estimate(alone), jnp.argsort(order_QGC, axis=2), axis=2)
        return advantages_QGC * on_path_QGC * (number < count_QG1)

    return jax.lax.map(of_path, jnp.arange(branches)).sum(axis=0) / count_QG1


def _path_counts(records: Records) -> jax.Array:
    return records.branch.max(axis=2, keepdims=True) + 1
