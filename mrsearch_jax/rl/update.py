"""Adding gradients up, and the optimiser's update."""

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
    """Returns the gradient's norm too. If that is not finite, weights and optimiser stay exactly as they were."""
    norm = optax.tree.norm(grads)
    before = (learner.weights.trainable, learner.optimizer)
    updates, state = optimizer.update(grads, learner.optimizer, before[0])
    after = (optax.apply_updates(before[0], updates), state)
    part, state = spread(optax.tree.where(allowed & jnp.isfinite(norm), after, before))
    return Learner(learner.weights.with_trainable(part), state), norm
