"""The decoder over a paged key-value cache, for prefill and decoding alike.

Each layer has keys and values of shape [K, P, tokens of a page, E], the layout that JAX's TPU kernel for paged
attention reads. Heads are split over "model" and pages over "data"; a shard numbers its own pages from 0.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from mrsearch_jax.model.attention import BLOCK_TOKENS, MASKED, product
from mrsearch_jax.model.decoder import Decoder, rotation_at
from mrsearch_jax.model.sharding import HEADS, for_compute

Cache = list[tuple[jax.Array, jax.Array]]

_PAGES = P("model", "data")


class _Plan(NamedTuple):
    """What every layer writes and reads. Reads are the live (tile, block of the cache) pairs, S to a round."""

    writes: jax.Array  # [S * T] the place of each new token among all pages' tokens; -1 for padding
    rounds: jax.Array
    tiles: jax.Array  # [round, S]
    pages: jax.Array  # [round, S, pages of a block]
    last_visible: jax.Array  # [round, S, T] the last key of the block that each query sees; negative for none


class CachedDecoder:
    """The sampling copy of a decoder: cast and gathered once, and with its layers apart so that no loop slices them."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = for_compute(decoder.merged(), decoder.dtype)
        layers = [
            jax.tree.map(lambda stacked, index=index: stacked[index], self._decoder.layers)
            for index in range(decoder.architecture.layers)
        ]
        self._layers = jax.lax.optimization_barrier(layers)
        self.head = self._decoder.head

    def empty_cache(self, pages: int, page_tokens: int) -> Cache:
        mesh, a = jax.sharding.get_abstract_mesh(), self._decoder.architecture
        shape = (max(a.kv_heads, mesh.shape["model"]), mesh.shape["data"] * pages, page_tokens, a.head_width)
        zeros = jax.lax.with_sharding_constraint(jnp.zeros(shape, self._decoder.dtype), _PAGES)
        return [(zeros, zeros)] * a.layers

    def __call__(
        self, cache: Cache, tokens_BST: jax.Array, positions_BST: jax.Array, tables_BSP: jax.Array
    ) -> tuple[Cache, jax.Array]:
        """Adds tiles of tokens, each with its page table, and returns their hidden states. Position -1 pads.

        A layer writes before it reads, so a tile may follow another tile of the same call.
        """
        B, S, T = tokens_BST.shape
        plan = jax.vmap(_plan, (0, 0, None))(positions_BST, tables_BSP, cache[0][0].shape[2])
        updated: Cache = []

        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            out, keys, values = _paged_attention(plan, q, k, v, *cache[len(updated)])
            updated.append((keys, values))
            return out

        x = self._decoder.embed(tokens_BST.reshape(B, S * T))
        rotation = rotation_at(positions_BST.reshape(B, S * T), self._decoder.architecture)
        for layer in self._layers:
            x = layer(x, rotation, attend)
        return updated, x.reshape(B, S, T, -1)


def _plan(positions_ST: jax.Array, tables_SP: jax.Array, page_tokens: int) -> _Plan:
    S, pages = tables_SP.shape
    pages_per_block = BLOCK_TOKENS // page_tokens
    blocks = -(-pages // pages_per_block)
    page_ST = jnp.take_along_axis(tables_SP, jnp.maximum(positions_ST, 0) // page_tokens, axis=1)
    writes = jnp.where(positions_ST < 0, -1, page_ST * page_tokens + positions_ST % page_tokens)

    live = jnp.arange(blocks) * BLOCK_TOKENS <= positions_ST.max(axis=1, keepdims=True)
    tile, block = (x.reshape(blocks, S) for x in jnp.nonzero(live, size=live.size, fill_value=(0, blocks)))
    columns = jnp.minimum(block[..., None] * pages_per_block + jnp.arange(pages_per_block), pages - 1)
    last_visible = positions_ST[tile] - block[..., None] * BLOCK_TOKENS
    return _Plan(writes.ravel(), -(-live.sum() // S), tile, tables_SP[tile[..., None], columns], last_visible)


@jax.jit  # traced once for all layers
def _paged_attention(plan: _Plan, *qkv_and_pages: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    in_specs = (P("data"), HEADS, HEADS, HEADS, _PAGES, _PAGES)
    on_each_device = jax.shard_map(_attend, in_specs=in_specs, out_specs=(HEADS, _PAGES, _PAGES), check_vma=False)
    return on_each_device(plan, *qkv_and_pages)


def _attend(
    plan: _Plan, q: jax.Array, k: jax.Array, v: jax.Array, keys: jax.Array, values: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    plan = jax.tree.map(lambda x: x[0], plan)
    K, pages, page_tokens, E = keys.shape
    _, S, T = plan.last_visible.shape

    # Heads are folded into the index, because XLA transposes the whole cache to index any axis but the first.
    def write(pool: jax.Array, new: jax.Array) -> jax.Array:
        size = pages * page_tokens
        rows = jnp.where(plan.writes[:, None] < 0, K * size, plan.writes[:, None] + jnp.arange(K) * size)
        return pool.reshape(-1, E).at[rows].set(new[0], mode="drop").reshape(pool.shape)

    def read(pool: jax.Array, index: jax.Array) -> jax.Array:
        rows = plan.pages[index][:, None] + jnp.arange(K)[:, None] * pages
        return pool.reshape(-1, page_tokens, E).at[rows].get(mode="promise_in_bounds").reshape(S, K, -1, E)

    keys, values = write(keys, k), write(values, v)
    queries = (q * E**-0.5).reshape(S, T, K, -1, E).swapaxes(1, 2).reshape(S, K, -1, E)

    def add_round(index: jax.Array, sums: tuple) -> tuple:
        peak, total, out = sums
        tiles = plan.tiles[index]
        last_visible = jnp.repeat(plan.last_visible[index], queries.shape[2] // T, axis=1)
        visible = jnp.arange(BLOCK_TOKENS) <= last_visible[:, None, :, None]
        scores = jnp.where(visible, product("skqe,skte->skqt", queries[tiles], read(keys, index)), MASKED)
        new_peak = peak.at[tiles].max(scores.max(-1, keepdims=True))
        weights, decay = jnp.where(visible, jnp.exp(scores - new_peak[tiles]), 0), jnp.exp(peak - new_peak)
        return (
            new_peak,
            (total * decay).at[tiles].add(weights.sum(-1, keepdims=True)),
            (out * decay).at[tiles].add(product("skqt,skte->skqe", weights, read(values, index))),
        )

    column = jnp.zeros((*queries.shape[:3], 1))
    _, total, out = jax.lax.fori_loop(0, plan.rounds, add_round, (column + MASKED, column, jnp.zeros(queries.shape)))
    out = (out / jnp.maximum(total, 1e-30)).astype(q.dtype)  # padding sees nothing
    return out.reshape(S, K, T, -1, E).swapaxes(1, 2).reshape(q.shape), keys, values
