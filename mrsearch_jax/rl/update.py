"""Gradients of packed rows, and the optimiser's update."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from mrsearch_jax.model.decoder import Decoder, Head, Trainable
from mrsearch_jax.model.sharding import for_compute, spread
from mrsearch_jax.rl.loss import PPO, clipped_surrogate, entropy, kl_estimate, value_loss

_HEAD_TOKENS = 256  # positions whose logits exist at once, per data shard


class Learner(NamedTuple):
    weights: Decoder
    optimizer: optax.OptState  # empty for a frozen model


class MicroBatch(NamedTuple):
    """One packed row for each data shard, [B, T]."""

    tokens: jax.Array
    positions: jax.Array
    targets: jax.Array
    old_log_probs: jax.Array
    advantages: jax.Array
    weights: jax.Array  # 0 where nothing is trained
    old_values: jax.Array | None = None  # for a critic
    returns: jax.Array | None = None


class Sums(NamedTuple):
    """Over trained tokens. The first three are weighted as the loss is."""

    loss: jax.Array
    clipped: jax.Array
    kl: jax.Array
    places: jax.Array  # of the rows, padding included
    tokens: jax.Array
    gap: jax.Array  # |log-probability - the sampler's|
    largest_gap: jax.Array

    @classmethod
    def zeros(cls) -> "Sums":
        return cls(*jnp.zeros(len(cls._fields)))

    def merge(self, other: "Sums") -> "Sums":
        return Sums(*map(jnp.add, self, other))._replace(largest_gap=jnp.maximum(self.largest_gap, other.largest_gap))


def make_optimizer(
    learning_rate: float | optax.Schedule, b1: float, b2: float, weight_decay: float, max_grad_norm: float
) -> optax.GradientTransformation:
    adamw = optax.adamw(learning_rate, b1, b2, weight_decay=weight_decay)
    return optax.chain(optax.clip_by_global_norm(max_grad_norm), adamw)


def gradients(
    policy: Decoder,
    batch: MicroBatch,
    *,
    reference: Decoder | None = None,
    ppo: PPO | None,
    temperature: float,
    remat: bool,
) -> tuple[Trainable, Sums]:
    """Of the weighted PPO loss or, without `ppo`, of the weighted cross-entropy.

    The head runs on trained positions only, a chunk at a time, and each chunk is differentiated at once.
    So no [T, V] array exists, and no logit is computed twice.
    """
    hidden_BTD, backward = jax.vjp(
        lambda part: policy.with_trainable(part)(batch.tokens, batch.positions, remat), policy.trainable
    )
    head = for_compute(policy.head, policy.dtype)
    if reference is not None:
        reference_BTD = reference(batch.tokens, batch.positions)
        reference_head = for_compute(reference.head, reference.dtype)
    size = math.gcd(batch.tokens.shape[1], _HEAD_TOKENS)
    trained_first = jnp.argsort(batch.weights == 0, axis=1, stable=True)

    def add_chunk(index: jax.Array, state: tuple[Head, jax.Array, Sums]) -> tuple[Head, jax.Array, Sums]:
        places = jax.lax.dynamic_slice_in_dim(trained_first, index * size, size, axis=1)
        chunk = jax.tree.map(lambda x: _take(x, places), batch)
        anchor = None if reference is None else reference_head(_take(reference_BTD, places), temperature)
        (d_head, d_hidden), sums = jax.grad(
            lambda head, hidden: _chunk_loss(head(hidden, temperature), anchor, chunk, ppo), (0, 1), has_aux=True
        )(head, _take(hidden_BTD, places))
        d_hidden_BTD = jax.vmap(lambda row, at, new: row.at[at].set(new))(state[1], places, d_hidden)
        return spread(optax.tree.add(state[0], d_head)), d_hidden_BTD, state[2].merge(sums)

    chunks = -(-(batch.weights != 0).sum(axis=1).max() // size)
    start = (optax.tree.zeros_like(policy.head), jnp.zeros_like(hidden_BTD), Sums.zeros())
    d_head, d_hidden_BTD, sums = jax.lax.fori_loop(0, chunks, add_chunk, start)
    (grads,) = backward(d_hidden_BTD)
    if policy.adapters is None:
        grads.head = optax.tree.add(grads.head, d_head)  # a tied head already has its gradient as the embedding
    return grads, sums._replace(places=jnp.float32(batch.tokens.size))


def critic_gradients(critic: Decoder, batch: MicroBatch, *, clip: float, remat: bool) -> tuple[Trainable, Sums]:
    def loss(part: Trainable) -> jax.Array:
        assert batch.old_values is not None and batch.returns is not None
        values_BT = critic.with_trainable(part).values(batch.tokens, batch.positions, remat)
        return (batch.weights * value_loss(values_BT, batch.old_values, batch.returns, clip)).sum()

    value, grads = jax.value_and_grad(loss)(critic.trainable)
    return grads, Sums.zeros()._replace(loss=value)


def _take(x: jax.Array, places: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, at: row[at])(x, places)


def _chunk_loss(
    log_probs_BTV: jax.Array, reference_BTV: jax.Array | None, chunk: MicroBatch, ppo: PPO | None
) -> tuple[jax.Array, Sums]:
    trained = chunk.weights != 0

    def of_targets(x_BTV: jax.Array) -> jax.Array:
        return jnp.where(trained, jnp.take_along_axis(x_BTV, chunk.targets[..., None], axis=-1)[..., 0], 0)

    log_prob = of_targets(log_probs_BTV)
    log_ratio = jnp.where(trained, log_prob - chunk.old_log_probs, 0)
    loss, clipped, kl = -log_prob, jnp.zeros_like(trained), jnp.zeros_like(log_prob)
    if ppo is not None:
        loss, clipped = clipped_surrogate(log_ratio, chunk.advantages, ppo)
        if reference_BTV is not None:
            kl = kl_estimate(log_prob, of_targets(reference_BTV))
            loss += ppo.kl_weight * kl
        if ppo.entropy_weight:
            loss -= ppo.entropy_weight * entropy(log_probs_BTV)
    loss, clipped, kl = ((chunk.weights * x).sum() for x in (loss, clipped, kl))
    gap = abs(log_ratio)
    return loss, Sums(loss, clipped, kl, jnp.float32(0), trained.sum(dtype=jnp.float32), gap.sum(), gap.max())


def on_shortest_rows(
    differentiate: Callable[[MicroBatch], tuple[Trainable, Sums]], batch: MicroBatch, lengths: Sequence[int]
) -> tuple[Trainable, Sums]:
    """Cuts the rows to the last of the falling `lengths` that keeps every trained position."""

    def cut_to(length: int) -> tuple[Trainable, Sums]:
        return differentiate(jax.tree.map(lambda x: x[:, :length], batch))

    needed = jnp.where(batch.weights != 0, jnp.arange(lengths[0]) + 1, 0).max()
    index = (jnp.array(lengths) >= needed).sum() - 1
    return jax.lax.switch(index, [functools.partial(cut_to, length) for length in lengths])


def accumulate(
    model: Decoder, count: jax.Array, micro_batch: Callable[[jax.Array], tuple[Trainable, Sums, jax.Array]]
) -> tuple[Trainable, Sums, jax.Array]:
    """Adds up the gradients, sums and fault flags of `count` micro-batches."""

    def add(index: jax.Array, total: tuple[Trainable, Sums, jax.Array]) -> tuple[Trainable, Sums, jax.Array]:
        grads, sums, fault = micro_batch(index)
        return spread(optax.tree.add(total[0], grads)), total[1].merge(sums), total[2] | fault

    zeros = spread(optax.tree.zeros_like(model.trainable))
    return jax.lax.fori_loop(0, count, add, (zeros, Sums.zeros(), jnp.bool(False)))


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
