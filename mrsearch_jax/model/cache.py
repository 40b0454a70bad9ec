"""The decoder over its cache, for chunked prefill and decoding alike.

An attention layer has a pool of pages, and a recurrent layer a pool of states. On a CPU or a GPU the layers are
unrolled, each with its own weights and pool, because XLA may copy whatever a loop slices there. A TPU loops over the
periods, which compiles far sooner. There, a block has a single pool, in which one period's part follows another's.
"""

import dataclasses
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mrsearch_jax.model.attention import Pool
from mrsearch_jax.model.decoder import Decoder, Layer, rotation_at
from mrsearch_jax.model.delta_net import States, swap_states
from mrsearch_jax.model.layers import Pass, dense, matmul_transposed, replaced
from mrsearch_jax.model.sharding import for_compute


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """All that the layers keep from one pass to the next."""

    pools: list[Pool | States]  # one for each unrolled layer, or for each block of the period
    pages: int = dataclasses.field(metadata={"static": True})  # of one layer, on one data shard
    page_tokens: int = dataclasses.field(metadata={"static": True})

    def with_states_swapped(self, pairs_BS2: jax.Array, counts_B: jax.Array) -> "Cache":
        """Returns the cache after each shard has swapped the recurrent states of so many slots with parked ones."""
        swapped = iter(swap_states([pool for pool in self.pools if isinstance(pool, States)], pairs_BS2, counts_B))
        pools = [next(swapped) if isinstance(pool, States) else pool for pool in self.pools]
        return dataclasses.replace(self, pools=pools)


class Tiles(NamedTuple):
    """Runs of tokens, each with the block table of its sequence. Position -1 pads."""

    tokens: jax.Array  # [B, S, T]
    positions: jax.Array  # [B, S, T]
    tables: jax.Array  # [B, S, P]
    # [B, S, 1] the slot whose recurrent state each tile continues. The tiles of one slot lie together and in order,
    # and only the last may be padded. None means that tile s is the next token of slot s.
    slots: jax.Array | None = None


class CachedDecoder:
    """The sampling copy of a decoder, which is cast and gathered once, before the loops that read it."""

    def __init__(self, decoder: Decoder) -> None:
        platform = decoder.backend.platform
        self._is_unrolled = platform != "tpu"
        self._dense = _dense_transposed if platform == "cpu" else dense
        if decoder.dtype == "float32":
            decoder = decoder.merged()
        self._decoder = for_compute(decoder, decoder.dtype)
        # The barriers keep XLA from casting, gathering or slicing the weights inside a loop.
        if self._is_unrolled:
            # Each layer is sliced first. Otherwise XLA gathers all the layers at once, and in float32.
            layers = [
                for_compute(jax.tree.map(operator.itemgetter(number), layer), decoder.dtype)
                for number in range(decoder.architecture.periods)
                for layer in decoder.period
            ]
            if platform == "cpu":
                layers = [_with_matrices_transposed(layer) for layer in layers]
            self._layers = jax.lax.optimization_barrier(layers)
        else:
            self._decoder = jax.lax.optimization_barrier(self._decoder)
        self.head = self._decoder.head

    def empty_cache(self, pages: int, page_tokens: int, slots: int = 1, parked: int = 1) -> Cache:
        """Returns a cache with so many pages, or recurrent states in slots and parked, for each layer and shard."""
        decoder = self._decoder
        a = decoder.architecture
        stacked = 1 if self._is_unrolled else a.periods
        pool = decoder.backend.attention.empty_pool(
            stacked * pages, page_tokens, a.kv_heads, a.head_width, decoder.dtype
        )
        zero_states = a.delta_net.empty_states(stacked, slots, parked, decoder.dtype) if a.delta_net else None
        pools = [zero_states if block.is_recurrent else pool for block in a.period]
        return Cache(pools * (a.periods // stacked), pages, page_tokens)

    def one_pass(self, cache: Cache, *groups: Tiles) -> tuple[Cache, jax.Array]:
        """Adds the tokens of every group, reading the weights once. Returns the hidden states of the last group too.

        A layer writes before it reads, so a tile may continue any other tile of the same pass.
        """
        decoder = self._decoder
        attention = decoder.backend.attention
        delta_net = decoder.architecture.delta_net
        B, S, T = groups[-1].tokens.shape
        plans = [attention.plan_pages(group.positions, group.tables, cache.page_tokens) for group in groups]
        x = decoder.embed(jnp.concatenate([group.tokens.reshape(B, -1) for group in groups], axis=1))
        positions = jnp.concatenate([group.positions.reshape(B, -1) for group in groups], axis=1)
        rotation = rotation_at(positions, decoder.architecture)

        def run_layer(layer: Layer, x: jax.Array, pool: Any, first_page: jax.Array | int) -> tuple[jax.Array, Any]:
            block, adapters = layer

            def over_cache(*inputs: Any) -> jax.Array:
                nonlocal pool
                if delta_net and block.is_recurrent:
                    owners = [(group.positions, group.slots) for group in groups]
                    out, pool = delta_net.over_states(owners, pool, first_page // cache.pages, *inputs)
                else:
                    out, pool = attention.over_pages(plans, pool, first_page, *inputs)
                return out

            x = block(x, Pass(rotation, over_cache, adapters, self._dense))
            return x, pool

        def run_layers(
            carry: tuple[jax.Array, list], inputs: tuple[list[Layer], jax.Array | int]
        ) -> tuple[tuple, None]:
            x, pools = carry
            layers, first_page = inputs
            new_pools = []
            for layer, pool in zip(layers, pools, strict=True):
                x, pool = run_layer(layer, x, pool, first_page)
                new_pools.append(pool)
            return (x, new_pools), None

        if self._is_unrolled:
            (x, pools), _ = run_layers((x, cache.pools), (self._layers, 0))
        else:
            first_pages = jnp.arange(decoder.architecture.periods) * cache.pages
            (x, pools), _ = jax.lax.scan(run_layers, (x, cache.pools), (decoder.period, first_pages))
        return dataclasses.replace(cache, pools=pools), x[:, -S * T :].reshape(B, S, T, -1)


def _with_matrices_transposed(layer: Layer) -> Layer:
    block, adapters = layer
    transposed = jax.tree.map(jnp.transpose, {name: getattr(block, name) for name in block.matrices})
    return replaced(block, **transposed), jax.tree.map(jnp.transpose, adapters)


def _dense_transposed(x_BTD: jax.Array, weight_FD: jax.Array) -> jax.Array:
    return matmul_transposed(x_BTD, weight_FD, "cpu").astype(x_BTD.dtype)
