"""Attention in plain JAX, for any device, type and head width.

Both operations go block by block with an online softmax, and skip the blocks that are wholly masked. So their loops'
bounds depend on the data. JAX cannot differentiate such loops, so the backward pass over rows is written out, as in
FlashAttention (Dao et al. 2022). It recomputes the scores, and saves none.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from mrsearch_jax.model.attention import BLOCK_TOKENS, MASKED, Attention, PagePlan, Pool, set_rows, subtree_ends
from mrsearch_jax.model.layers import SAVED, matmul, matmul_transposed

_GPU_BLOCK_TOKENS = 512  # a GPU waits for the host on every trip of a loop, so it takes few and large blocks
_NARROW_HEAD = 16
_LONG_ROW = 1536


class _Rounds(NamedTuple):
    """The (tile, block of the cache) pairs that hold a visible key. They are read S pairs to a round."""

    needed: jax.Array  # the number of rounds that hold any
    tiles: jax.Array  # [round, S]
    pages: jax.Array  # [round, S, pages of a block]
    last_visible: jax.Array  # [round, S, T] the last key of the block that each query sees; negative for none


@dataclass(frozen=True)
class PlainAttention(Attention):
    """Its pool is a pair of arrays, the keys and the values, each [K, P, tokens of a page, E]."""

    platform: str = "cpu"

    def plan_row(self, positions_T: jax.Array) -> Any:
        return subtree_ends(positions_T)

    def attend_row(self, plan: Any, q_THE: jax.Array, k_TKE: jax.Array, v_TKE: jax.Array, scale: float) -> jax.Array:
        T, K, E = k_TKE.shape
        size = self._row_block(T, E)

        def blocked(x: jax.Array) -> jax.Array:
            """Returns [block, K, tokens x the heads that share a key head, E]."""
            return x.reshape(T // size, size, K, -1, E).swapaxes(1, 2).reshape(T // size, K, -1, E)

        out = _blockwise(plan.reshape(-1, size), blocked(q_THE * scale), blocked(k_TKE), blocked(v_TKE))
        return out.reshape(T // size, K, size, -1, E).swapaxes(1, 2).reshape(q_THE.shape)

    def _row_block(self, length: int, head_width: int) -> int:
        if self.platform == "gpu":
            return math.gcd(length, _GPU_BLOCK_TOKENS)
        # With narrow heads the softmax outweighs the matmuls, so short blocks pay: they skip more of what is masked.
        size = BLOCK_TOKENS if head_width > _NARROW_HEAD else 32
        # In a long row, blocks twice as long do more masked work, but start a quarter as many matmuls.
        return math.gcd(length, 2 * size if length >= _LONG_ROW else size)

    def new_pool(self, pages: int, page_tokens: int, kv_heads: int, head_width: int, dtype: DTypeLike) -> Pool:
        zeros = jnp.zeros((kv_heads, pages, page_tokens, head_width), dtype)
        return zeros, zeros

    def write(self, pool: Pool, first_page: ArrayLike, places_T: jax.Array, k_TKE: jax.Array, v_TKE: jax.Array) -> Pool:
        K, pages, page_tokens, E = pool[0].shape
        # The head is folded into the index, because XLA transposes the whole pool to index any axis but the first.
        rows_TK = places_T[:, None] + (first_page + jnp.arange(K) * pages) * page_tokens
        return tuple(
            set_rows(array.reshape(-1, E), rows_TK, places_T[:, None] < 0, new).reshape(array.shape)
            for array, new in zip(pool, (k_TKE, v_TKE), strict=True)
        )

    def plan_reads(self, positions_ST: jax.Array, tables_SP: jax.Array, page_tokens: int) -> Any:
        S, pages = tables_SP.shape
        block_tokens = _GPU_BLOCK_TOKENS if self.platform == "gpu" else BLOCK_TOKENS
        block_pages = block_tokens // page_tokens
        blocks = -(-pages // block_pages)
        is_live = jnp.arange(blocks) * block_tokens <= positions_ST.max(axis=1, keepdims=True)
        tile, block = (x.reshape(blocks, S) for x in jnp.nonzero(is_live, size=is_live.size, fill_value=(0, blocks)))
        columns = jnp.minimum(block[..., None] * block_pages + jnp.arange(block_pages), pages - 1)
        return _Rounds(
            needed=-(-is_live.sum() // S),
            tiles=tile,
            pages=tables_SP[tile[..., None], columns],
            last_visible=positions_ST[tile] - block[..., None] * block_tokens,
        )

    def read(self, pool: Pool, first_page: ArrayLike, plan: PagePlan, q_THE: jax.Array, scale: float) -> jax.Array:
        keys, values = pool
        K, _, _, E = keys.shape
        S, T = plan.positions.shape
        rounds = plan.reads
        queries = (q_THE * scale).reshape(S, T, K, -1, E).swapaxes(1, 2).reshape(S, K, -1, E)

        def add_round(index: jax.Array, sums: tuple) -> tuple:
            peak, total, out = sums
            tiles = rounds.tiles[index]
            pages = first_page + rounds.pages[index]
            scores = matmul_transposed(queries[tiles], _gather_blocks(keys, pages), self.platform)
            last_visible = jnp.repeat(rounds.last_visible[index], queries.shape[2] // T, axis=1)
            visible = jnp.arange(scores.shape[-1]) <= last_visible[:, None, :, None]
            scores = jnp.where(visible, scores, MASKED)
            new_peak = peak.at[tiles].max(scores.max(-1, keepdims=True))
            weights = jnp.where(visible, jnp.exp(scores - new_peak[tiles]), 0)
            decay = jnp.exp(peak - new_peak)
            total = (total * decay).at[tiles].add(weights.sum(-1, keepdims=True))
            out = (out * decay).at[tiles].add(matmul("skqt,skte->skqe", weights, _gather_blocks(values, pages)))
            return new_peak, total, out

        _, total, out = jax.lax.fori_loop(0, rounds.needed, add_round, _empty_sums(queries.shape))
        out = (out / jnp.maximum(total, 1e-30)).astype(q_THE.dtype)  # padding sees nothing
        return out.reshape(S, K, T, -1, E).swapaxes(1, 2).reshape(q_THE.shape)


def _gather_blocks(array: jax.Array, pages_NP: jax.Array) -> jax.Array:
    """Returns a block of the pool for each row of page numbers, [N, K, tokens of a block, E]."""
    K, pages, page_tokens, E = array.shape
    rows = pages_NP[:, None] + jnp.arange(K)[:, None] * pages
    return array.reshape(-1, page_tokens, E).at[rows].get(mode="promise_in_bounds").reshape(len(rows), K, -1, E)


def _empty_sums(shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the start of an online softmax: each query's highest score, total weight and weighted values."""
    column = jnp.zeros((*shape[:-1], 1))
    return column + MASKED, column, jnp.zeros(shape)


def _fold_key_blocks(ends: jax.Array, i: jax.Array, add: Callable[[jax.Array, tuple], tuple], start: tuple) -> tuple:
    """Folds `add` over the blocks that hold a key which query block i sees."""
    blocks, size = ends.shape
    is_live = (jnp.arange(blocks) <= i) & (ends.max(axis=1) > i * size)
    order = jnp.argsort(~is_live)
    return jax.lax.fori_loop(0, is_live.sum(), lambda index, sums: add(order[index], sums), start)


def _visible(ends: jax.Array, i: jax.Array, j: jax.Array, group: int) -> jax.Array:
    """Returns the mask of query block i and key block j. Each query is there once for each head of its `group`."""
    size = ends.shape[1]
    queries = i * size + jnp.arange(size * group)[:, None] // group
    keys = j * size + jnp.arange(size)
    return (keys <= queries) & (queries < ends[j])


@jax.custom_vjp
def _blockwise(ends: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return _forward(ends, q, k, v)[0]


def _forward(ends: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, tuple]:
    group = q.shape[2] // k.shape[2]

    def query_block(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        def add_key_block(j: jax.Array, sums: tuple) -> tuple:
            peak, total, out = sums
            scores = jnp.where(_visible(ends, i, j, group), matmul("kqe,kte->kqt", q[i], k[j]), MASKED)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_peak)
            decay = jnp.exp(peak - new_peak)
            total = total * decay + weights.sum(-1, keepdims=True)
            return new_peak, total, out * decay + matmul("kqt,kte->kqe", weights, v[j])

        peak, total, out = _fold_key_blocks(ends, i, add_key_block, _empty_sums(q.shape[1:]))
        return (out / total).astype(q.dtype), (peak + jnp.log(total))[..., 0]

    out, log_total = checkpoint_name(jax.lax.map(query_block, jnp.arange(len(q))), SAVED)
    return out, (ends, q, k, v, out, log_total)


def _backward(saved: tuple, d_out: jax.Array) -> tuple[Any, ...]:
    """Returns the gradients. Scores are keys by queries here, because a transposed left operand is slow on a CPU."""
    ends, q, k, v, out, log_total = saved
    group = q.shape[2] // k.shape[2]
    delta = (d_out.astype(jnp.float32) * out).sum(-1)  # the mean of each query's d_weights, under its weights
    k_transposed = k.swapaxes(2, 3)

    def query_block(d_kv: tuple, i: jax.Array) -> tuple[tuple, jax.Array]:
        q_i = q[i]
        d_out_i = d_out[i]
        log_total_i = log_total[i, :, None]
        delta_i = delta[i, :, None]

        def add_key_block(j: jax.Array, sums: tuple) -> tuple:
            d_q, d_k, d_v = sums
            visible = _visible(ends, i, j, group).T
            weights = jnp.where(visible, jnp.exp(matmul("kte,kqe->ktq", k[j], q_i) - log_total_i), 0)
            d_scores = (weights * (matmul("kte,kqe->ktq", v[j], d_out_i) - delta_i)).astype(k.dtype)
            return (
                d_q + matmul("ket,ktq->keq", k_transposed[j], d_scores),
                d_k.at[j].set(d_k[j] + matmul("ktq,kqe->kte", d_scores, q_i)),
                d_v.at[j].set(d_v[j] + matmul("ktq,kqe->kte", weights, d_out_i)),
            )

        d_q, d_k, d_v = _fold_key_blocks(ends, i, add_key_block, (jnp.zeros(q_i.swapaxes(1, 2).shape), *d_kv))
        return (d_k, d_v), d_q.swapaxes(1, 2)

    (d_k, d_v), d_q = jax.lax.scan(query_block, (jnp.zeros(k.shape), jnp.zeros(v.shape)), jnp.arange(len(q)))
    return None, d_q.astype(q.dtype), d_k.astype(k.dtype), d_v.astype(v.dtype)


_blockwise.defvjp(_forward, _backward)
