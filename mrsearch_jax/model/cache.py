"""The decoder over a paged key-value cache, for prefill and decoding alike.

Keys and values are pools of shape [K, P, tokens of a page, E], the layout that JAX's TPU kernel for paged attention
reads. Its ragged kernel reads one pool instead, [P, tokens of a page, 2 K, E], with each head's key before its value.
Heads are split over "model" and pages over "data"; a shard numbers its own pages from 0.

On a CPU the layers are unrolled, each with its own pools and transposed weights, because XLA copies whatever a loop
slices there. An accelerator loops over the layers, which compiles far sooner, and one layer's pages follow another's in
one pool.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from mrsearch_jax.model.attention import BLOCK_TOKENS, MASKED
from mrsearch_jax.model.decoder import Decoder, Layers, rotation_at
from mrsearch_jax.model.kernels import Backend, fused_decoding, ragged_attention
from mrsearch_jax.model.products import dense, inner_products, product
from mrsearch_jax.model.sharding import HEADS, for_compute

Pools = tuple[jax.Array, ...]  # of keys and of values, or one of both
Cache = list[Pools]

_PAGES = P("model", "data")
_JOINT_PAGES = P("data", None, "model")


class Tiles(NamedTuple):
    """Runs of tokens, each with its page table. Position -1 pads."""

    tokens: jax.Array  # [B, S, T]
    positions: jax.Array
    tables: jax.Array  # [B, S, P]


class _Plan(NamedTuple):
    """What a layer writes and reads. Plain attention reads the live (tile, block of the cache) pairs, S to a round."""

    positions: jax.Array  # [S, T]
    tables: jax.Array  # [S, P]
    writes: jax.Array  # [S * T] the place of each new token among all pages' tokens; -1 for padding
    rounds: jax.Array
    tiles: jax.Array  # [round, S]
    pages: jax.Array  # [round, S, pages of a block]
    last_visible: jax.Array  # [round, S, T] the last key of the block that each query sees; negative for none

    def moved(self, pages: jax.Array, page_tokens: int) -> "_Plan":
        """For a layer whose pages start so far into the pool."""
        writes = jnp.where(self.writes < 0, -1, self.writes + pages * page_tokens)
        return self._replace(tables=self.tables + pages, writes=writes, pages=self.pages + pages)


class CachedDecoder:
    """The sampling copy of a decoder: cast and gathered once."""

    def __init__(self, decoder: Decoder) -> None:
        self._unrolled = decoder.backend.platform == "cpu"
        self._decoder = for_compute(decoder.merged(), decoder.dtype)
        if self._unrolled:
            layers = [
                jax.tree.map(lambda stacked, index=index: stacked[index].T, self._decoder.layers)
                for index in range(decoder.architecture.layers)
            ]
            self._layers = jax.lax.optimization_barrier(layers)
        else:
            self._decoder = jax.lax.optimization_barrier(self._decoder)  # or XLA may cast and gather inside the loop
        self.head = self._decoder.head

    def empty_cache(self, pages: int, page_tokens: int, table_entries: int = 0) -> Cache:
        """`table_entries` are the most that the page tables of one `Tiles` will have, on one shard."""
        mesh, a, dtype = jax.sharding.get_abstract_mesh(), self._decoder.architecture, self._decoder.dtype
        pools, pages = (a.layers, pages) if self._unrolled else (1, a.layers * pages)
        heads, shape = max(a.kv_heads, mesh.shape["model"]), (mesh.shape["data"] * pages, page_tokens)
        local = jax.ShapeDtypeStruct((heads // mesh.shape["model"], pages, page_tokens, a.head_width), dtype)
        if self._decoder.backend.fuses_ragged(local, table_entries):
            return [
                (jax.lax.with_sharding_constraint(jnp.zeros((*shape, 2 * heads, a.head_width), dtype), _JOINT_PAGES),)
            ]
        zeros = jax.lax.with_sharding_constraint(jnp.zeros((heads, *shape, a.head_width), dtype), _PAGES)
        return [(zeros, zeros)] * pools

    def __call__(
        self, cache: Cache, tokens_BST: jax.Array, positions_BST: jax.Array, tables_BSP: jax.Array
    ) -> tuple[Cache, jax.Array]:
        return self.one_pass(cache, Tiles(tokens_BST, positions_BST, tables_BSP))

    def one_pass(self, cache: Cache, *groups: Tiles) -> tuple[Cache, jax.Array]:
        """Adds the tokens of every group, reading the weights once. Returns the hidden states of the last group.

        A layer writes before it reads, so a tile may follow any other tile of the same pass.
        """
        (B, S, T), pool = groups[-1].tokens.shape, cache[0][0]
        pages, page_tokens = pool.shape[:2] if len(cache[0]) == 1 else pool.shape[1:3]
        plans = [jax.vmap(_plan, (0, 0, None))(each.positions, each.tables, page_tokens) for each in groups]
        x = self._decoder.embed(jnp.concatenate([each.tokens.reshape(B, -1) for each in groups], axis=1))
        positions = jnp.concatenate([each.positions.reshape(B, -1) for each in groups], axis=1)
        rotation = rotation_at(positions, self._decoder.architecture)

        def through(layer: Layers, plans: list[_Plan], x: jax.Array, pools: Pools) -> tuple[jax.Array, Pools]:
            def attend(*qkv: jax.Array) -> jax.Array:
                nonlocal pools
                out, pools = _paged_attention(self._decoder.backend, plans, qkv, pools)
                return out

            return layer(x, rotation, attend, _dense_transposed if self._unrolled else dense), pools

        def next_layer(state: tuple[jax.Array, Pools], inputs: tuple[Layers, jax.Array]) -> tuple[tuple, None]:
            return through(inputs[0], [plan.moved(inputs[1], page_tokens) for plan in plans], *state), None

        cache = list(cache)
        if self._unrolled:
            for index, layer in enumerate(self._layers):
                x, cache[index] = through(layer, plans, x, cache[index])
        else:
            first_pages = jnp.arange(0, pages // B, pages // B // self._decoder.architecture.layers)
            (x, cache[0]), _ = jax.lax.scan(next_layer, (x, cache[0]), (self._decoder.layers, first_pages))
        return cache, x[:, -S * T :].reshape(B, S, T, -1)


def _dense_transposed(x_BTD: jax.Array, weight_FD: jax.Array) -> jax.Array:
    return inner_products(x_BTD, weight_FD, "cpu").astype(x_BTD.dtype)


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
    pages_read = tables_SP[tile[..., None], columns]
    return _Plan(positions_ST, tables_SP, writes.ravel(), -(-live.sum() // S), tile, pages_read, last_visible)


@jax.jit(static_argnums=0)  # traced once for all layers
def _paged_attention(
    backend: Backend, plans: list[_Plan], qkv: tuple[jax.Array, ...], pools: Pools
) -> tuple[jax.Array, Pools]:
    pages = _JOINT_PAGES if len(pools) == 1 else _PAGES

    def read(plan: _Plan, q: jax.Array, pools: Pools) -> jax.Array:
        if len(pools) == 1:
            return ragged_attention(q, pools[0], plan.positions, plan.tables)
        if plan.positions.shape[1] == 1 and backend.fuses_decoding(pools[0], plan.tables.size):
            return fused_decoding(q, pools[0], pools[1], plan.positions[:, 0], plan.tables)
        return _attend(plan, q, pools[0], pools[1], backend.platform)

    @jax.shard_map(in_specs=(P("data"), HEADS, pages), out_specs=(HEADS, pages), check_vma=False)
    def on_each_device(plans: list[_Plan], qkv: tuple[jax.Array, ...], pools: Pools) -> tuple[jax.Array, Pools]:
        plans, (q, k, v) = jax.tree.map(lambda x: x[0], (plans, qkv))
        writes = jnp.concatenate([plan.writes for plan in plans])
        if len(pools) == 1:
            pools = (_write_joint(pools[0], writes, k, v),)
        else:
            pools = _write(pools[0], writes, k), _write(pools[1], writes, v)
        queries = jnp.split(q * q.shape[-1] ** -0.5, [*itertools.accumulate(len(plan.writes) for plan in plans[:-1])])
        return jnp.concatenate([read(*pair, pools) for pair in zip(plans, queries, strict=True)])[None], pools

    return on_each_device(plans, qkv, pools)


def _write_joint(pool: jax.Array, places_T: jax.Array, k_TKE: jax.Array, v_TKE: jax.Array) -> jax.Array:
    tokens = pool.reshape(-1, *pool.shape[2:])
    both = jnp.stack([k_TKE, v_TKE], axis=2).reshape(-1, *pool.shape[2:])
    return tokens.at[jnp.where(places_T < 0, len(tokens), places_T)].set(both, mode="drop").reshape(pool.shape)


# Heads are folded into the indices below, because XLA transposes the whole cache to index any axis but the first.


def _write(pool: jax.Array, places_T: jax.Array, new_TKE: jax.Array) -> jax.Array:
    K, pages, page_tokens, E = pool.shape
    size = pages * page_tokens
    rows = jnp.where(places_T[:, None] < 0, K * size, places_T[:, None] + jnp.arange(K) * size)
    return pool.reshape(-1, E).at[rows].set(new_TKE, mode="drop").reshape(pool.shape)


def _attend(plan: _Plan, q: jax.Array, keys: jax.Array, values: jax.Array, platform: str) -> jax.Array:
    (K, pages, page_tokens, E), (S, T) = keys.shape, plan.positions.shape
    queries = q.reshape(S, T, K, -1, E).swapaxes(1, 2).reshape(S, K, -1, E)

    def read(pool: jax.Array, index: jax.Array) -> jax.Array:
        rows = plan.pages[index][:, None] + jnp.arange(K)[:, None] * pages
        return pool.reshape(-1, page_tokens, E).at[rows].get(mode="promise_in_bounds").reshape(S, K, -1, E)

    def add_round(index: jax.Array, sums: tuple) -> tuple:
        peak, total, out = sums
        tiles = plan.tiles[index]
        last_visible = jnp.repeat(plan.last_visible[index], queries.shape[2] // T, axis=1)
        visible = jnp.arange(BLOCK_TOKENS) <= last_visible[:, None, :, None]
        scores = jnp.where(visible, inner_products(queries[tiles], read(keys, index), platform), MASKED)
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
    return out.reshape(S, K, T, -1, E).swapaxes(1, 2).reshape(q.shape)
