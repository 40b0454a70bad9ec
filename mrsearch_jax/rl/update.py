"""Mini-batches, gradient accumulation and the optimiser's update."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from mrsearch_jax.model.decoder import Decoder, Trainable
from mrsearch_jax.model.sharding import spread
from mrsearch_jax.rl.gradients import Sums


class Learner(NamedTuple):
    weights: Decoder
    optimizer: optax.OptState  # empty for a frozen model


def assign_mini_batches(tokens_QGC: jax.Array, mini_batches: int, mini_batch_calls: int) -> jax.Array:
    """Returns the mini-batch of each call. It is fixed before any row is dropped or packed, so neither changes it.

    Question q goes to mini-batch q mod M, so that groups stay whole and every data shard has a part of each. With
    `mini_batch_calls`, single calls are dealt out in the same way, to as many mini-batches as they fill.
    """
    if not mini_batch_calls:
        return jnp.broadcast_to(jnp.arange(len(tokens_QGC))[:, None, None] % mini_batches, tokens_QGC.shape)
    calls_so_far = (tokens_QGC > 0).cumsum()
    count = jnp.maximum(-(-calls_so_far[-1] // mini_batch_calls), 1)
    return ((calls_so_far - 1) % count).reshape(tokens_QGC.shape)


def token_weights(tokens_QGC: jax.Array, member_QGC: jax.Array, average: str) -> jax.Array:
    """Returns the weight of each token of a call in its mini-batch's loss. Those of all its tokens add up to 1."""
    tokens_QG1 = jnp.where(member_QGC, tokens_QGC, 0).sum(axis=2, keepdims=True)
    denominator = tokens_QG1.sum() if average == "token" else tokens_QG1 * (tokens_QG1 > 0).sum()
    return member_QGC / jnp.maximum(denominator, 1)


@jax.named_scope("micro_batches")
def accumulate(
    model: Decoder,
    count: jax.Array,
    micro_batch: Callable[[jax.Array], tuple[Trainable, Sums, jax.Array]],
    names: Iterable[str],
) -> tuple[Trainable, Sums, jax.Array]:
    """Adds up the gradients, sums and fault flags of `count` micro-batches. `names` are those of the sums."""

    def add(index: jax.Array, total: tuple[Trainable, Sums, jax.Array]) -> tuple[Trainable, Sums, jax.Array]:
        grads, sums, fault = micro_batch(index)
        return spread(optax.tree.add(total[0], grads)), total[1].merge(sums), total[2] | fault

    zeros = spread(optax.tree.zeros_like(model.trainable))
    return jax.lax.fori_loop(0, count, add, (zeros, Sums.zeros(names), jnp.bool(False)))


@jax.named_scope("optimizer")
def apply_gradients(
    learner: Learner, grads: Trainable, optimizer: optax.GradientTransformation, allowed: jax.Array
) -> tuple[Learner, jax.Array]:
    """Returns the learner after one update, and the gradient's norm. If that is not finite, nothing changes."""
    norm = optax.tree.norm(grads)
    before = (learner.weights.trainable, learner.optimizer)
    updates, state = optimizer.update(grads, learner.optimizer, before[0])
    after = (optax.apply_updates(before[0], updates), state)
    part, state = spread(optax.tree.where(allowed & jnp.isfinite(norm), after, before))
    return Learner(learner.weights.with_trainable(part), state), norm
