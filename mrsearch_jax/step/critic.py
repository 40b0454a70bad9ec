"""Advantages under a learned critic. It scores every row on the device, and the host runs GAE where the tokens are."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mrsearch_jax.config.fields import Config
from mrsearch_jax.engine.host import as_bits, as_float
from mrsearch_jax.engine.packing import Row
from mrsearch_jax.engine.requests import Rollout
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.rl.gae import generalized_advantages
from mrsearch_jax.rl.gradients import MicroBatch
from mrsearch_jax.step.handle import RolloutsHandle


class Whitening(NamedTuple):
    """The mean and the scale that standardise the whole batch's advantages, which travel in the rows."""

    mean: jax.Array
    scale: jax.Array

    def complete(self, batch: MicroBatch, row: Row) -> MicroBatch:
        """Returns `batch` with each token's advantage, and with what the critic's own loss needs."""
        values = as_float(row.values)
        raw = as_float(row.advantages)
        return batch._replace(advantages=(raw - self.mean) * self.scale, old_values=values, returns=values + raw)


@jax.named_scope("score")
def critic_advantages(critic: Decoder, rollouts: RolloutsHandle, config: Config) -> tuple[jax.Array, Whitening]:
    """Returns the mean advantage of each call's tokens, [Q, G, C], and how the tokens' advantages are whitened."""
    tokens_QGC = rollouts.records.tokens
    rollouts.score(tokens_QGC > 0, lambda row: critic.values(row.tokens, row.positions), keep_as="values")
    numbers = jnp.asarray([config.gamma, config.credit.gae_lambda, config.credit.invalid_penalty])
    blank = np.zeros((*rollouts.shard_shape, 2), np.int32)
    moments = rollouts.on_host(functools.partial(_estimate, blank.shape), as_bits(numbers), blank)
    sums_QGC, squares_QGC = jnp.moveaxis(as_float(moments), -1, 0)
    tokens = jnp.maximum(tokens_QGC.sum(), 1)
    mean = sums_QGC.sum() / tokens
    scale = jax.lax.rsqrt(jnp.maximum(squares_QGC.sum() / tokens - mean**2, 0) + 1e-8)
    by_call_QGC = (sums_QGC - mean * tokens_QGC) * scale / jnp.maximum(tokens_QGC, 1)
    return by_call_QGC, Whitening(mean, scale)


def _estimate(
    shape: tuple[int, ...], placed: Iterable[tuple[tuple[int, int], Rollout]], numbers: np.ndarray
) -> np.ndarray:
    """Runs GAE over the sampled tokens. Returns the sum of each call's advantages, and that of their squares.

    A call's reward falls on its last token. Nothing is discounted but the step to the next episode, by gamma.
    """
    gamma, gae_lambda, invalid_penalty = numbers.view(np.float32).tolist()
    moments = np.zeros(shape, np.float32)
    for place, rollout in placed:
        if not (calls := [call for call in rollout.calls if call.tokens]):
            continue
        ends = np.cumsum([call.tokens for call in calls])
        rewards = np.zeros(ends[-1])
        rewards[ends - 1] = [call.reward - invalid_penalty * call.invalid for call in calls]
        for unplayed in rollout.calls[len(calls) :]:
            rewards[-1] += gamma ** (unplayed.request.episode - calls[-1].request.episode) * unplayed.reward
        discounts = np.ones(ends[-1])
        discounts[ends[:-1] - 1] = gamma ** np.diff([call.request.episode for call in calls])
        values = np.concatenate([call.values for call in calls])
        advantages = generalized_advantages(rewards, values, discounts, gae_lambda)
        for number, (call, own) in enumerate(zip(calls, np.split(advantages, ends[:-1]), strict=True)):
            call.token_advantages = own.tolist()
            moments[(*place, number)] = own.sum(), np.square(own).sum()
    return moments.view(np.int32)
