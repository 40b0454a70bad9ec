"""Attention on an NVIDIA GPU of compute capability 8.0 or more, with kernels in Pallas's Triton back end.

Rows use FlashAttention-2 (Dao 2023), over only the blocks that a row's forest leaves visible. cuDNN's attention cannot
skip those of a row whose sequences share a prefix. The cache is read in place by one paged kernel, for decoding and
chunked prefill alike. No kernel uses atomics, so all are deterministic.

Inside the kernels, scores are in base 2, because a GPU's exponential is a power of 2.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.typing import ArrayLike, DTypeLike

from mrsearch_jax.model.attention import MASKED, Attention, PagePlan, Pool, subtree_ends, write_interleaved
from mrsearch_jax.model.layers import SAVED

Ref = Any  # a kernel's reference to an array, or to its own block of one

_LOG2_E = math.log2(math.e)
_WHOLE = pl.BlockSpec()  # a program may index all of the array
_FEWEST_ROWS = 16  # that a tensor core multiplies
_ENOUGH_QUERIES = 16384  # to keep a card busy. With fewer, each sequence is split among several programs
_MOST_SPLITS = 16


class Blocks(NamedTuple):
    """How a kernel divides its work. Registers and shared memory limit these sizes."""

    rows: int  # the queries that a program holds; or the keys, in the kernel for the keys' gradient
    step: int  # the tokens of the other kind that it reads in each step of its loop
    warps: int
    stages: int  # of the pipeline that loads the next steps ahead


def for_gpu(capability: tuple[int, int], head_width: int, dtype: DTypeLike, interpret: bool = False) -> "GpuAttention":
    """Returns the kernels with blocks that fit a card of this compute capability."""
    # A100, H100 and B200 give a program at least 163 KiB of shared memory. Other cards give it 99.
    is_large = capability == (8, 0) or capability[0] in (9, 10)
    if jnp.dtype(dtype) == jnp.float32:  # these matmuls use no tensor cores, and many registers
        blocks = Blocks(32, 16, 8, 2) if head_width <= 128 else Blocks(16, 16, 8, 2)
    elif head_width > 128:
        blocks = Blocks(64 if is_large else 32, 32, 8, 2)
    elif is_large or head_width < 128:
        blocks = Blocks(128, 64, 8, 3)
    else:
        blocks = Blocks(64, 32, 4, 3)
    return GpuAttention(blocks, interpret)


class _RowPlan(NamedTuple):
    ends: jax.Array  # [T], from `subtree_ends`
    key_blocks: jax.Array  # for each block of queries: those that it sees whole, then those that it sees in part
    counts: jax.Array  # for each block of queries: how many it sees whole, and how many at all


@dataclass(frozen=True)
class GpuAttention(Attention):
    """Its pool is one array, as `write_interleaved` describes."""

    blocks: Blocks
    interpret: bool = False

    def plan_row(self, positions_T: jax.Array) -> Any:
        rows, step, _, _ = self.blocks
        ends_T = subtree_ends(positions_T)
        ends = ends_T.reshape(-1, step)
        first_query = jnp.arange(0, len(ends_T), rows)[:, None]
        first_key = jnp.arange(0, len(ends_T), step)
        is_live = (first_key < first_query + rows) & (ends.max(axis=1) > first_query)
        is_whole = (first_key + step <= first_query + 1) & (ends.min(axis=1) >= first_query + rows)
        key_blocks = jnp.argsort(2 - is_live.astype(jnp.int32) - is_whole, axis=1)
        return _RowPlan(ends_T, key_blocks, jnp.stack([is_whole.sum(axis=1), is_live.sum(axis=1)], axis=1))

    def attend_row(self, plan: Any, q_THE: jax.Array, k_TKE: jax.Array, v_TKE: jax.Array, scale: float) -> jax.Array:
        return _flash_attention(self, scale, plan, q_THE, k_TKE, v_TKE)

    def new_pool(self, pages: int, page_tokens: int, kv_heads: int, head_width: int, dtype: DTypeLike) -> Pool:
        return jnp.zeros((pages, page_tokens, 2 * kv_heads, head_width), dtype)

    def write(self, pool: Pool, first_page: ArrayLike, places_T: jax.Array, k_TKE: jax.Array, v_TKE: jax.Array) -> Pool:
        return write_interleaved(pool, first_page, places_T, k_TKE, v_TKE)

    def read(self, pool: Pool, first_page: ArrayLike, plan: PagePlan, q_THE: jax.Array, scale: float) -> jax.Array:
        # A program takes one tile's queries for one key head, and one split of the tile's keys, as in Flash-Decoding.
        _, page_tokens, both_heads, E = pool.shape
        S, T = plan.positions.shape
        K = both_heads // 2
        group = q_THE.shape[1] // K
        real = T * group  # the queries of a tile that share a key head
        rows = max(min(pl.next_power_of_2(real), self.blocks.rows, 64), _FEWEST_ROWS)
        padded = pl.cdiv(real, rows) * rows
        splits = min(max(_ENOUGH_QUERIES // (S * K * padded), 1), _MOST_SPLITS)

        queries = q_THE.reshape(S, T, K, group, E).swapaxes(1, 2).reshape(S, K, real, E)
        queries = jnp.pad(queries, ((0, 0), (0, 0), (0, padded - real), (0, 0)))
        positions = jnp.pad(jnp.repeat(plan.positions, group, axis=1), ((0, 0), (0, padded - real)), constant_values=-1)
        # The grid's first axis is a key head and a block of its queries, so programs that read alike run together.
        parts, log_totals = self.kernel_call(
            functools.partial(_paged_kernel, self.blocks.step, page_tokens, splits, scale),
            name="paged_attention",
            # Looking a page up takes half of the stages.
            blocks=self.blocks._replace(warps=4 if E <= 128 else 8, stages=2 * self.blocks.stages - 1),
            grid=(padded // rows * K, S, splits),
            in_specs=[
                pl.BlockSpec((None, rows), lambda i, s, _: (s, lax.div(i, K))),
                pl.BlockSpec((None, None, rows, E), lambda i, s, _: (s, lax.rem(i, K), lax.div(i, K), 0)),
                _WHOLE,
                _WHOLE,
            ],
            out_specs=[
                pl.BlockSpec((None, None, None, rows, E), lambda i, s, n: (n, s, lax.rem(i, K), lax.div(i, K), 0)),
                pl.BlockSpec((None, None, None, rows), lambda i, s, n: (n, s, lax.rem(i, K), lax.div(i, K))),
            ],
            out_shape=[
                jax.ShapeDtypeStruct((splits, S, K, padded, E), jnp.float32),
                jax.ShapeDtypeStruct((splits, S, K, padded), jnp.float32),
            ],
        )(positions, queries, first_page + plan.tables, pool.reshape(-1, both_heads, E))
        weights = jnp.exp2(log_totals - log_totals.max(axis=0))[..., None]
        out = ((parts * weights).sum(axis=0) / weights.sum(axis=0))[:, :, :real].astype(q_THE.dtype)
        return out.reshape(S, K, T, group, E).swapaxes(1, 2).reshape(q_THE.shape)

    def kernel_call(self, kernel: Callable[..., None], blocks: Blocks, **specs: Any) -> Callable[..., Any]:
        """Returns a function that runs the kernel. The further keywords are those of `pallas_call`."""
        parameters = triton.CompilerParams(num_warps=blocks.warps, num_stages=blocks.stages)
        return pl.pallas_call(kernel, compiler_params=parameters, interpret=self.interpret, **specs)


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _dot_transposed(a: jax.Array, b: jax.Array) -> jax.Array:
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


class _Softmax(NamedTuple):
    """An online softmax over the keys that a program has read so far."""

    peak: jax.Array  # each query's highest score
    total: jax.Array  # of its weights
    out: jax.Array  # its weighted values

    @classmethod
    def empty(cls, q: jax.Array) -> "_Softmax":
        zeros = jnp.zeros(len(q), jnp.float32)
        return cls(zeros + MASKED, zeros, jnp.zeros(q.shape, jnp.float32))

    def add(self, scores: jax.Array, v: jax.Array) -> "_Softmax":
        peak = jnp.maximum(self.peak, scores.max(axis=1))
        weights = jnp.exp2(scores - peak[:, None])
        decay = jnp.exp2(self.peak - peak)
        return _Softmax(peak, self.total * decay + weights.sum(axis=1), self.out * decay[:, None] + _dot(weights, v))

    def store(self, out_ref: Ref, log_total_ref: Ref) -> None:
        total = jnp.maximum(self.total, 1e-30)  # an idle slot has read nothing
        out_ref[...] = (self.out * (1 / total)[:, None]).astype(out_ref.dtype)
        log_total_ref[...] = self.peak + jnp.log2(total)


def _paged_kernel(step: int, page_tokens: int, splits: int, scale: float, *refs: Ref) -> None:
    positions_ref, q_ref, tables_ref, pool_ref, out_ref, log_total_ref = refs
    head = lax.rem(pl.program_id(0), pool_ref.shape[1] // 2)
    tile = pl.program_id(1)
    q = q_ref[...]
    positions = positions_ref[...]
    last = positions.max()
    steps = lax.div(last + step, step)
    own_steps = lax.div(steps + splits - 1, splits)
    first = pl.program_id(2) * own_steps

    def add_keys(index: jax.Array, softmax: _Softmax) -> _Softmax:
        keys = index * step + jnp.arange(step)
        cached = jnp.minimum(keys, last)  # so that no stale key and no unused entry of the table is read
        # Only Pallas multiplies this by the size of a token, and it does so in 64 bits if the pool is large.
        places = tables_ref[tile, lax.div(cached, page_tokens)] * page_tokens + lax.rem(cached, page_tokens)
        scores = _dot_transposed(q, pool_ref[places, 2 * head, :]) * (scale * _LOG2_E)
        scores = jnp.where(keys[None] <= positions[:, None], scores, MASKED)
        return softmax.add(scores, pool_ref[places, 2 * head + 1, :])

    end = jnp.minimum(first + own_steps, steps)
    lax.fori_loop(first, end, add_keys, _Softmax.empty(q)).store(out_ref, log_total_ref)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _flash_attention(attention: GpuAttention, scale: float, plan: _RowPlan, *qkv: jax.Array) -> jax.Array:
    return _forward(attention, scale, plan, *qkv)[0]


def _by_query_block(blocks: Blocks, q_THE: jax.Array) -> tuple[pl.BlockSpec, pl.BlockSpec]:
    """Returns the specs that give a program its own queries' part of a [T, H, E] array, and of an [H, T] array."""
    T, _, E = q_THE.shape
    last = T // blocks.rows - 1  # late queries see most keys, so they start first
    vectors = pl.BlockSpec((blocks.rows, None, E), lambda head, i: (last - i, head, 0))
    numbers = pl.BlockSpec((None, blocks.rows), lambda head, i: (head, last - i))
    return vectors, numbers


def _fold_key_blocks(
    blocks: Blocks, scale: float, group: int, refs: tuple[Ref, ...], q: jax.Array, add: Callable[..., Any], start: Any
) -> Any:
    """Folds `add(sums, scores, k, v)` over the key blocks that this program's queries see."""
    ends_ref, key_blocks_ref, counts_ref, k_ref, v_ref = refs
    head = lax.div(pl.program_id(0), group)
    own = counts_ref.shape[0] - 1 - pl.program_id(1)
    queries = (own * blocks.rows + jnp.arange(blocks.rows))[:, None]

    def add_keys(index: jax.Array, sums: Any, is_masked: bool) -> Any:
        first = key_blocks_ref[own, index] * blocks.step
        keys = pl.ds(first, blocks.step)
        k = k_ref[keys, head, :]
        scores = _dot_transposed(q, k) * (scale * _LOG2_E)
        if is_masked:
            visible = ((first + jnp.arange(blocks.step))[None] <= queries) & (queries < ends_ref[keys][None])
            scores = jnp.where(visible, scores, MASKED)
        return add(sums, scores, k, v_ref[keys, head, :])

    whole = counts_ref[own, 0]
    sums = lax.fori_loop(0, whole, functools.partial(add_keys, is_masked=False), start)
    return lax.fori_loop(whole, counts_ref[own, 1], functools.partial(add_keys, is_masked=True), sums)


def _forward(attention: GpuAttention, scale: float, plan: _RowPlan, *qkv: jax.Array) -> tuple[jax.Array, tuple]:
    q, k, v = qkv
    T, H, _ = q.shape
    blocks = attention.blocks

    def kernel(q_ref: Ref, *refs: Ref) -> None:
        def add(softmax: _Softmax, scores: jax.Array, _: jax.Array, values: jax.Array) -> _Softmax:
            return softmax.add(scores, values)

        own = q_ref[...]
        _fold_key_blocks(blocks, scale, H // k.shape[1], refs[:5], own, add, _Softmax.empty(own)).store(*refs[5:])

    vectors, numbers = _by_query_block(blocks, q)
    results = attention.kernel_call(
        kernel,
        name="rows_forward",
        blocks=blocks._replace(stages=2 * blocks.stages - 1),  # looking a key block up takes half of them
        grid=(H, T // blocks.rows),
        in_specs=[vectors, *[_WHOLE] * 5],
        out_specs=[vectors, numbers],
        out_shape=[jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((H, T), jnp.float32)],
    )(q, *plan, k, v)
    out, log_total_HT = checkpoint_name(results, SAVED)
    return out, (plan, q, k, v, out, log_total_HT)


def _backward(attention: GpuAttention, scale: float, saved: tuple, d_out: jax.Array) -> tuple[Any, ...]:
    """Returns the gradients. One kernel holds queries and another holds keys, so that neither needs atomics."""
    plan, q, k, v, out, log_total_HT = saved
    delta_HT = (d_out.astype(jnp.float32) * out).sum(-1).T  # the mean of each query's d_weights, under its weights
    of_queries = (q, d_out, log_total_HT, delta_HT)
    d_q = _query_gradient(attention, scale, plan, of_queries, k, v)
    return None, d_q, *_key_and_value_gradients(attention, scale, plan, of_queries, k, v)


_flash_attention.defvjp(_forward, _backward)


def _query_gradient(
    attention: GpuAttention, scale: float, plan: _RowPlan, of_queries: tuple, k: jax.Array, v: jax.Array
) -> jax.Array:
    T, H, E = of_queries[0].shape
    blocks = attention.blocks

    def kernel(*refs: Ref) -> None:
        q, d_out, log_total, delta = (ref[...] for ref in refs[:4])

        def add(d_q: jax.Array, scores: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            weights = jnp.exp2(scores - log_total[:, None])
            return d_q + _dot(weights * (_dot_transposed(d_out, values) - delta[:, None]), keys)

        d_q = _fold_key_blocks(blocks, scale, H // k.shape[1], refs[4:9], q, add, jnp.zeros(q.shape, jnp.float32))
        refs[9][...] = (d_q * scale).astype(q.dtype)

    vectors, numbers = _by_query_block(blocks, of_queries[0])
    return attention.kernel_call(
        kernel,
        name="rows_query_gradient",
        blocks=blocks,
        grid=(H, T // blocks.rows),
        in_specs=[vectors, vectors, numbers, numbers, *[_WHOLE] * 5],
        out_specs=vectors,
        out_shape=jax.ShapeDtypeStruct((T, H, E), k.dtype),
    )(*of_queries, *plan, k, v)


def _key_and_value_gradients(
    attention: GpuAttention, scale: float, plan: _RowPlan, of_queries: tuple, k: jax.Array, v: jax.Array
) -> list[jax.Array]:
    """Returns both. A program takes a block of keys and one query head, and the heads of a group are then added up."""
    T, H, E = of_queries[0].shape
    group = H // k.shape[1]
    rows, step, _, _ = attention.blocks

    def kernel(*refs: Ref) -> None:
        q_ref, d_out_ref, log_total_ref, delta_ref, ends_ref, k_ref, v_ref, d_k_ref, d_v_ref = refs
        head = pl.program_id(0)
        first = pl.program_id(1) * rows
        keys = (first + jnp.arange(rows))[:, None]
        ends = ends_ref[...]
        own_k = k_ref[...]
        own_v = v_ref[...]

        def add_queries(index: jax.Array, sums: tuple) -> tuple:
            d_k, d_v = sums
            block = pl.ds(index * step, step)
            queries = (index * step + jnp.arange(step))[None]
            q = q_ref[block, head, :]
            d_out = d_out_ref[block, head, :]
            weights = jnp.exp2(_dot_transposed(own_k, q) * (scale * _LOG2_E) - log_total_ref[head, block][None])
            weights = jnp.where((keys <= queries) & (queries < ends[:, None]), weights, 0)
            d_v += _dot(weights, d_out)
            d_k += _dot(weights * (_dot_transposed(own_v, d_out) - delta_ref[head, block][None]), q)
            return d_k, d_v

        # The queries that see a key are one run: its subtree.
        zeros = jnp.zeros((rows, E), jnp.float32)
        end = lax.div(ends.max() + step - 1, step)
        d_k, d_v = lax.fori_loop(lax.div(first, step), end, add_queries, (zeros, zeros))
        d_k_ref[...] = (d_k * scale).astype(d_k_ref.dtype)
        d_v_ref[...] = d_v.astype(d_v_ref.dtype)

    of_key_head = pl.BlockSpec((rows, None, E), lambda head, j: (j, lax.div(head, group), 0))
    of_query_head = pl.BlockSpec((rows, None, E), lambda head, j: (j, head, 0))
    by_head = attention.kernel_call(
        kernel,
        name="rows_key_gradient",
        blocks=attention.blocks,
        grid=(H, T // rows),
        in_specs=[*[_WHOLE] * 4, pl.BlockSpec((rows,), lambda _, j: (j,)), of_key_head, of_key_head],
        out_specs=[of_query_head] * 2,
        out_shape=[jax.ShapeDtypeStruct((T, H, E), k.dtype)] * 2,
    )(*of_queries, plan.ends, k, v)
    return [x.reshape(T, -1, group, E).sum(axis=2, dtype=jnp.float32).astype(k.dtype) for x in by_head]
