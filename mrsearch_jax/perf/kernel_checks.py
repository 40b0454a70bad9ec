"""Attention's kernels against a reference, on one device. Interpreted kernels are checked at small sizes."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mrsearch_jax.engine.messages import TILE_TOKENS
from mrsearch_jax.model.attention import Attention
from mrsearch_jax.model.attention.plain import PlainAttention
from mrsearch_jax.perf.profiling import least_seconds

_TOLERANCE = 0.03  # of the largest value; bfloat16 rounds to 0.4%


class Wrong(Exception):
    """A check has found a wrong value."""


class Heads(NamedTuple):
    """One device's share of a layer's attention."""

    queries: int
    keys: int
    width: int
    dtype: str


def one_device() -> Mesh:
    return Mesh(np.array([jax.local_devices()[:1]]), ("data", "model"))


def check_rows(attention: Attention, heads: Heads, longest: int) -> float | None:
    """Compares values and gradients with plain attention's, over sequences of at most `longest` tokens.

    It returns the useful FLOP/s, or None on a CPU. It raises `Wrong` if they differ.
    """
    is_small = jax.default_backend() == "cpu"
    length = 384 if is_small else 8192
    first = min(longest, 4 * length // 10)
    shared = first // 3 if attention.shares_prefixes else 0
    sequences = [np.arange(first), np.arange(shared, first // 2), np.arange(min(longest, length // 3))]
    positions = np.concatenate(sequences)
    positions = np.pad(positions, (0, length - len(positions)))[None]

    def with_gradients(attention: Attention, d_out: jax.Array, *qkv: jax.Array) -> tuple[jax.Array, ...]:
        plan = attention.plan_rows(jnp.asarray(positions))
        out, backward = jax.vjp(functools.partial(attention.over_rows, plan, scale=heads.width**-0.5), *qkv)
        return out, *backward(d_out)

    rng = np.random.default_rng(0)
    with jax.set_mesh(one_device()):
        counts = (heads.queries, heads.queries, heads.keys, heads.keys)
        arrays = [_random(rng, heads.dtype, 1, length, count, heads.width) for count in counts]
        fused = jax.jit(functools.partial(with_gradients, attention))
        expected = jax.jit(functools.partial(with_gradients, PlainAttention(jax.default_backend())))(*arrays)
        names = ("output", "queries' gradient", "keys' gradient", "values' gradient")
        for name, ours, theirs in zip(names, fused(*arrays), expected, strict=True):
            _compare(name, ours, theirs)
        flops = 12 * heads.queries * heads.width * int((positions + 1).sum())
        return None if is_small else flops / least_seconds(fused, *arrays)


def check_cache(attention: Attention, heads: Heads, page_tokens: int) -> float | None:
    """Compares prefill and decoding over scattered pages with attention in NumPy.

    It returns the bytes per second that decoding reads, or None on a CPU. It raises `Wrong` if they differ.
    """
    is_small = jax.default_backend() == "cpu"
    slots = 4 if is_small else 64
    context = 640 if is_small else 4096
    rng = np.random.default_rng(0)
    tables = rng.permutation(slots * context // page_tokens).reshape(1, slots, -1).astype(np.int32)
    # An idle slot, either side of a block's end, the end of the context, and then any lengths.
    ends = np.r_[-1, 511, 512, context - 1, rng.integers(context // 2, context, slots - 4)]
    scale = 3 * heads.width**-0.5  # so that it matters which keys are read

    def filled_pool(k: jax.Array, v: jax.Array) -> Any:
        everywhere = jnp.broadcast_to(jnp.arange(context), (1, slots, context))
        places = attention.plan_pages(everywhere, jnp.asarray(tables), page_tokens).writes[0]
        pool = attention.new_pool(tables.size, page_tokens, heads.keys, heads.width, heads.dtype)
        return attention.write(pool, 0, places, k, v)

    @jax.jit
    def read(pool: Any, q: jax.Array, positions: jax.Array) -> jax.Array:
        plan = jax.tree.map(lambda x: x[0], attention.plan_pages(positions[None], jnp.asarray(tables), page_tokens))
        return attention.read(pool, 0, plan, q, scale)

    with jax.set_mesh(one_device()), interpreting(attention):
        k, v = (_random(rng, heads.dtype, slots * context, heads.keys, heads.width) for _ in range(2))
        pool = jax.jit(filled_pool)(k, v)
        for name, tokens in (("prefill", TILE_TOKENS), ("decoding", 1)):
            positions = jnp.asarray(np.maximum(ends[:, None] + np.arange(1 - tokens, 1), -1), jnp.int32)
            q = _random(rng, heads.dtype, slots * tokens, heads.queries, heads.width)
            arrays = (read(pool, q, positions), q, k, v)
            out_S, q_S, k_S, v_S = (np.asarray(x, np.float32).reshape(slots, -1, *x.shape[1:]) for x in arrays)
            for slot in range(1, min(slots, 8)):
                expected = _in_numpy(q_S[slot], k_S[slot], v_S[slot], np.asarray(positions[slot]), scale)
                _compare(f"output in {name}", out_S[slot], expected)
            if not np.isfinite(out_S).all():
                raise Wrong(f"its output in {name} is not finite")
        read_bytes = 2 * k[0].nbytes * int((ends + 1).sum())
        return None if is_small else read_bytes / least_seconds(read, pool, q, positions)


def _in_numpy(q_THE: Any, k_TKE: Any, v_TKE: Any, positions_T: np.ndarray, scale: float) -> np.ndarray:
    k_HTE, v_HTE = (x.swapaxes(0, 1).repeat(q_THE.shape[1] // x.shape[1], axis=0) for x in (k_TKE, v_TKE))
    scores = scale * q_THE.swapaxes(0, 1) @ k_HTE.swapaxes(1, 2)
    weights = np.exp(scores) * (np.arange(len(k_TKE)) <= positions_T[:, None])
    return (weights @ v_HTE / weights.sum(-1, keepdims=True)).swapaxes(0, 1)


@contextmanager
def interpreting(attention: Attention) -> Iterator[None]:
    """Lets a CPU run the TPU's decoding kernels, which have no argument for that."""
    from jax.experimental.pallas import tpu as pltpu

    from mrsearch_jax.model.attention.tpu import PagedAttention, RaggedAttention

    def store(ref: Any, value: jax.Array, *, mask: jax.Array) -> None:
        ref[...] = jnp.where(mask, value, ref[...])

    if not (isinstance(attention, PagedAttention) and attention.interpret):
        yield
    elif isinstance(attention, RaggedAttention):
        # Only the generic interpreter takes this kernel, and only with its masked store spelled as a choice.
        generic: Any = True
        with mock.patch.object(pltpu, "store", store), pltpu.force_tpu_interpret_mode(generic):
            yield
    else:
        with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams()):
            yield


def _random(rng: np.random.Generator, dtype: str, *shape: int) -> jax.Array:
    return jnp.asarray(rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)))


def _compare(name: str, actual: Any, expected: Any) -> None:
    actual, expected = (np.asarray(x, np.float32) for x in (actual, expected))
    error = abs(actual - expected).max() / abs(expected).max()
    if not error <= _TOLERANCE:
        raise Wrong(f"its {name} differs from plain attention's by {error:.0%} of the largest value")
