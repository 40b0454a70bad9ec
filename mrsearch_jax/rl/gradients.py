"""The gradients of one micro-batch of packed rows, and the log-probabilities of its targets."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from mrsearch_jax.model.attention import BLOCK_TOKENS
from mrsearch_jax.model.decoder import Decoder, Head, Trainable
from mrsearch_jax.model.sharding import copy_for_each_device, for_compute, spread
from mrsearch_jax.rl.loss import Batch, Objective, entropy, kl_estimate, value_loss


class MicroBatch(NamedTuple):
    """One packed row for each data shard, or for each device, [B, T]."""

    tokens: jax.Array
    positions: jax.Array
    targets: jax.Array
    old_log_probs: jax.Array
    advantages: jax.Array
    weights: jax.Array  # 0 where nothing is trained
    calls: jax.Array | None = None  # equal for the tokens of one call
    old_values: jax.Array | None = None  # for a critic
    returns: jax.Array | None = None
    sampler_log_probs: jax.Array | None = None  # None if they are the old ones
    on_policy: jax.Array | None = None  # true in the first update, where the old policy is the present one


class Sums(NamedTuple):
    """Sums over a micro-batch's trained tokens, from which the step's metrics are made."""

    weighted: dict[str, jax.Array]  # weighted as the loss is: "loss", "kl" and the loss's own metrics
    places: jax.Array  # the size of the rows, padding included
    tokens: jax.Array
    gap: jax.Array  # |log-probability - the sampler's|
    largest_gap: jax.Array

    @classmethod
    def zeros(cls, names: Iterable[str]) -> "Sums":
        return cls(dict.fromkeys(names, jnp.float32(0)), *jnp.zeros(len(cls._fields) - 1))

    def merge(self, other: "Sums") -> "Sums":
        largest_gap = jnp.maximum(self.largest_gap, other.largest_gap)
        return jax.tree.map(jnp.add, self, other)._replace(largest_gap=largest_gap)


Outputs = dict[str, jax.Array]  # what a loss may read of a model at each token: "log_probs", "entropy", "reference"


def summed_names(objective: Objective, has_reference: bool) -> list[str]:
    """Returns the keys of `Sums.weighted`."""
    floats, ints = (jax.ShapeDtypeStruct((2, 8), kind) for kind in (jnp.float32, jnp.int32))
    outputs = dict.fromkeys(["log_probs", "entropy", *["reference"] * has_reference], floats)
    batch = MicroBatch(ints, ints, ints, floats, floats, floats, ints)  # type: ignore[arg-type]
    return list(jax.eval_shape(functools.partial(_weighted_loss, objective), outputs, batch)[1].weighted)


def gradients(
    policy: Decoder, batch: MicroBatch, objective: Objective, *, reference: Decoder | None = None, remat: bool
) -> tuple[Trainable, Sums]:
    """Returns one micro-batch's gradients and metrics. The loss is the weighted sum of the tokens' losses.

    The head runs on trained positions only, a chunk at a time, and each chunk is differentiated at once.
    So no [T, V] array exists, and no logit is computed twice, unless the loss must see whole calls first.
    """
    hidden_BTD, backward = jax.vjp(
        lambda part: policy.with_trainable(part)(batch.tokens, batch.positions, remat), policy.trainable
    )
    split = policy.backend.splits(len(batch.tokens))
    chunks = _Chunks(batch.weights != 0, policy.backend.head_tokens)
    head = _head_for(policy, split)
    known: Outputs = {}
    if reference is not None:
        rows = (batch.tokens, batch.positions, batch.targets, batch.weights != 0)
        known["reference"] = target_log_probs(reference, *rows, objective.temperature)

    def outputs(head: Head, hidden: jax.Array, targets: jax.Array) -> Outputs:
        log_probs_BTV = _log_probs(head, hidden, objective.temperature, split)
        found = {"log_probs": _of_targets(log_probs_BTV, targets)}
        if objective.entropy or objective.entropy_weight is not None:
            found["entropy"] = entropy(log_probs_BTV)
        return found

    no_sums = Sums.zeros(summed_names(objective, reference is not None))
    sums = no_sums
    if objective.call_sums:
        # Differentiate the loss over whole rows first. Each chunk then only passes its part of that gradient on.
        whole = chunks.map(functools.partial(outputs, head), hidden_BTD, batch.targets)
        d_outputs, sums = jax.grad(lambda own: _weighted_loss(objective, own | known, batch), has_aux=True)(whole)

    def chunk_loss(head: Head, hidden: jax.Array, places: jax.Array) -> tuple[jax.Array, Sums]:
        own = outputs(head, hidden, _take(batch.targets, places))
        if objective.call_sums:
            return optax.tree.vdot(own, _take(d_outputs, places)), no_sums
        return _weighted_loss(objective, own | _take(known, places), _take(batch, places))

    def add_chunk(index: jax.Array, state: tuple[Head, jax.Array, Sums]) -> tuple[Head, jax.Array, Sums]:
        d_head, d_hidden_BTD, sums = state
        places = chunks.places(index)
        differentiate = jax.grad(chunk_loss, (0, 1), has_aux=True)
        (chunk_d_head, chunk_d_hidden), chunk_sums = differentiate(head, _take(hidden_BTD, places), places)
        if policy.adapters is None:  # LoRA does not train the head
            d_head = optax.tree.add(d_head, chunk_d_head)
        return d_head if split else spread(d_head), _put(d_hidden_BTD, places, chunk_d_hidden), sums.merge(chunk_sums)

    d_head = optax.tree.zeros_like(policy.head)
    start = (copy_for_each_device(d_head) if split else d_head, jnp.zeros_like(hidden_BTD), sums)
    d_head, d_hidden_BTD, sums = chunks.fold(add_chunk, start)
    if split:
        d_head = spread(jax.tree.map(lambda copies: copies.sum(axis=0), d_head))
    (grads,) = backward(d_hidden_BTD)
    if policy.adapters is None:
        grads.head = optax.tree.add(grads.head, d_head)  # a tied head already has its gradient as the embedding
    return grads, sums._replace(places=jnp.float32(batch.tokens.size))


def target_log_probs(
    model: Decoder,
    tokens: jax.Array,
    positions: jax.Array,
    targets: jax.Array,
    wanted: jax.Array,
    temperature: ArrayLike,
) -> jax.Array:
    """Returns the log-probabilities of packed rows' targets, [B, T]. Only those at `wanted` places mean anything."""
    split = model.backend.splits(len(tokens))
    head = _head_for(model, split)

    def of_chunk(hidden_BTD: jax.Array, ids_BT: jax.Array) -> jax.Array:
        return _of_targets(_log_probs(head, hidden_BTD, temperature, split), ids_BT)

    return _Chunks(wanted, model.backend.head_tokens).map(of_chunk, model(tokens, positions), targets)


def _head_for(model: Decoder, split: bool) -> Head:
    """Returns the head in the compute type. With `split`, each device has a whole copy, for its own row."""
    if split:
        return copy_for_each_device(spread(optax.tree.cast(model.head, model.dtype)))  # cast before it is gathered
    return for_compute(model.head, model.dtype)


def _log_probs(head: Head, hidden_BTD: jax.Array, temperature: ArrayLike, split: bool) -> jax.Array:
    return (jax.vmap(Head.__call__, (0, 0, None)) if split else Head.__call__)(head, hidden_BTD, temperature)


def critic_gradients(critic: Decoder, batch: MicroBatch, *, clip: ArrayLike, remat: bool) -> tuple[Trainable, Sums]:
    """Returns the gradients of one micro-batch's value loss, and that loss."""

    def loss(part: Trainable) -> jax.Array:
        assert batch.old_values is not None and batch.returns is not None
        values_BT = critic.with_trainable(part).values(batch.tokens, batch.positions, remat)
        return (batch.weights * value_loss(values_BT, batch.old_values, batch.returns, clip)).sum()

    value, grads = jax.value_and_grad(loss)(critic.trainable)
    return grads, Sums.zeros(())._replace(weighted={"loss": value})


class _Chunks:
    """Visits the wanted places of each row, in chunks of at most `most` places. Other places fill the last chunk."""

    def __init__(self, wanted_BT: jax.Array, most: int) -> None:
        length = wanted_BT.shape[1]
        unit = math.gcd(length, BLOCK_TOKENS)
        self._size = max(size for size in range(unit, most + 1, unit) if length % size == 0)
        self._order = jnp.argsort(~wanted_BT, axis=1, stable=True)
        self._count = -(-wanted_BT.sum(axis=1).max() // self._size)

    def places(self, index: jax.Array | int) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(self._order, index * self._size, self._size, axis=1)

    @jax.named_scope("chunks")
    def fold(self, add: Callable[[jax.Array, Any], Any], start: Any) -> Any:
        return jax.lax.fori_loop(0, self._count, add, start)

    def map(self, function: Callable[..., Any], *rows: jax.Array) -> Any:
        """Returns the function's results for the chunks of `rows`, each at its place in an array of zeros, [B, T]."""

        def add(index: jax.Array, results: Any) -> Any:
            return _put(results, self.places(index), function(*_take(rows, self.places(index))))

        like = jax.eval_shape(function, *_take(rows, self.places(0)))
        return self.fold(add, jax.tree.map(lambda _: jnp.zeros(self._order.shape), like))


def _take(rows: Any, places: jax.Array) -> Any:
    return jax.tree.map(lambda x: jax.vmap(lambda row, at: row[at])(x, places), rows)


def _put(rows: Any, places: jax.Array, new: Any) -> Any:
    def put(row: jax.Array, at: jax.Array, part: jax.Array) -> jax.Array:
        return row.at[at].set(part, unique_indices=True)

    return jax.tree.map(lambda x, y: jax.vmap(put)(x, places, y), rows, new)


def _of_targets(x_BTV: jax.Array, targets_BT: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x_BTV, targets_BT[..., None], axis=-1)[..., 0]


def _weighted_loss(objective: Objective, outputs: Outputs, chunk: MicroBatch) -> tuple[jax.Array, Sums]:
    """Returns the weighted sum of the tokens' losses, with the KL and entropy terms, and the sums for the metrics."""
    trained = chunk.weights != 0

    def masked(tree: Any) -> Any:
        """Zeroes the untrained places. That is done before the loss and after it, so that no NaN there spreads."""
        return jax.tree.map(lambda x: jnp.where(trained, x, 0), tree)

    outputs, old_log_probs, advantages = masked((outputs, chunk.old_log_probs, chunk.advantages))
    sampled = old_log_probs if chunk.sampler_log_probs is None else masked(chunk.sampler_log_probs)
    if chunk.on_policy is not None:
        old_log_probs = jnp.where(chunk.on_policy, jax.lax.stop_gradient(outputs["log_probs"]), old_log_probs)
    log_probs = outputs["log_probs"]
    declared = {"reference": outputs["reference"]} if "reference" in outputs else {}
    if objective.entropy:
        declared["entropy"] = outputs["entropy"]
    if objective.call_sums:
        declared["call_sums"] = jnp.where(trained, jnp.asarray(chunk.calls), -1)
    batch = Batch(trained, chunk.targets, old_log_probs, advantages, declared, sampled)
    losses, metrics = objective.loss(batch, log_probs)
    metrics = metrics | {"sampler_kl": kl_estimate(sampled, log_probs)}
    if objective.kl_weight is not None:
        metrics["kl"] = kl_estimate(log_probs, outputs["reference"])
        losses += objective.kl_weight * metrics["kl"]
    if objective.entropy_weight is not None:
        losses -= objective.entropy_weight * outputs["entropy"]
    weighted = {name: (chunk.weights * x).sum() for name, x in masked(metrics | {"loss": losses}).items()}
    gap = abs(log_probs - sampled)
    return weighted["loss"], Sums(weighted, jnp.float32(0), trained.sum(dtype=jnp.float32), gap.sum(), gap.max())


def on_shortest_rows(
    differentiate: Callable[[MicroBatch], tuple[Trainable, Sums]], batch: MicroBatch, lengths: Sequence[int]
) -> tuple[Trainable, Sums]:
    """Differentiates the rows at the shortest of `lengths` that keeps every trained position. The longest is first."""

    def cut_to(length: int) -> tuple[Trainable, Sums]:
        return differentiate(jax.tree.map(lambda x: x[:, :length], batch))

    needed = jnp.where(batch.weights != 0, jnp.arange(lengths[0]) + 1, 0).max()
    index = (jnp.array(lengths) >= needed).sum() - 1
    return jax.lax.switch(index, [functools.partial(cut_to, length) for length in lengths])
