"""The decoder over a paged KV cache, for chunked prefill and decoding alike.

On a CPU or a GPU the layers are unrolled, each with its own weights and pool, because XLA may copy whatever a loop
slices there. A TPU loops over the layers, which compiles far sooner. There, one layer's pages follow another's in a
single pool.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mrsearch_jax.model.attention import Pool
from mrsearch_jax.model.decoder import Decoder, Layer, rotation_at
from mrsearch_jax.model.matmul import dense, matmul_transposed
from mrsearch_jax.model.sharding import for_compute


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """All that the layers keep from one pass to the next."""

    pools: list[Pool]  # one for each unrolled layer, or one for all
    pages: int = dataclasses.field(metadata={"static": True})  # of one layer, on one data shard
    page_tokens: int = dataclasses.field(metadata={"static": True})


class Tiles(NamedTuple):
    """Runs of tokens, each with the block table of its sequence. Position -1 pads."""

    tokens: jax.Array  # [B, S, T]
    positions: jax.Array  # [B, S, T]
    tables: jax.Array  # [B, S, P]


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
            layers = [for_compute(_sliced(decoder, n), decoder.dtype) for n in range(decoder.architecture.layers)]
            if platform == "cpu":
                layers = jax.tree.map(jnp.transpose, layers)
            self._layers = jax.lax.optimization_barrier(layers)
        else:
            self._decoder = jax.lax.optimization_barrier(self._decoder)
        self.head = self._decoder.head

    def empty_cache(self, pages: int, page_tokens: int) -> Cache:
        """Returns a cache with so many pages for each layer and data shard."""
        decoder = self._decoder
        a = decoder.architecture
        pools = a.layers if self._is_unrolled else 1
        pool_pages = pages * a.layers // pools
        pool = decoder.backend.attention.empty_pool(pool_pages, page_tokens, a.kv_heads, a.head_width, decoder.dtype)
        return Cache([pool] * pools, pages, page_tokens)

    def one_pass(self, cache: Cache, *groups: Tiles) -> tuple[Cache, jax.Array]:
        """Adds the tokens of every group, reading the weights once. Returns the hidden states of the last group too.

        A layer writes before it reads, so a tile may continue any other tile of the same pass.
        """
        decoder = self._decoder
        attention = decoder.backend.attention
        B, S, T = groups[-1].tokens.shape
        plans = [attention.plan_pages(group.positions, group.tables, cache.page_tokens) for group in groups]
        x = decoder.embed(jnp.concatenate([group.tokens.reshape(B, -1) for group in groups], axis=1))
        positions = jnp.concatenate([group.positions.reshape(B, -1) for group in groups], axis=1)
        rotation = rotation_at(positions, decoder.architecture)

        def run_layer(layer: Layer, x: jax.Array, pool: Pool, first_page: ArrayLike) -> tuple[jax.Array, Pool]:
            def attend(q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
                nonlocal pool
                out, pool = attention.over_pages(plans, pool, first_page, q, k, v, scale)
                return out

            weights, adapters = layer
            x = weights(x, rotation, attend, adapters, self._dense)
            return x, pool

        def scanned_layer(carry: tuple[jax.Array, Pool], inputs: tuple[Layer, jax.Array]) -> tuple[tuple, None]:
            layer, first_page = inputs
            return run_layer(layer, *carry, first_page), None

        pools = list(cache.pools)
        if self._is_unrolled:
            for index, layer in enumerate(self._layers):
                x, pools[index] = run_layer(layer, x, pools[index], 0)
        else:
            first_pages = jnp.arange(decoder.architecture.layers) * cache.pages
            stacked = (decoder.layers, decoder.adapters)
            (x, pools[0]), _ = jax.lax.scan(scanned_layer, (x, pools[0]), (stacked, first_pages))
        return dataclasses.replace(cache, pools=pools), x[:, -S * T :].reshape(B, S, T, -1)


def _sliced(decoder: Decoder, index: int) -> Layer:
    return jax.tree.map(lambda stacked: stacked[index], (decoder.layers, decoder.adapters))


def _dense_transposed(x_BTD: jax.Array, weight_FD: jax.Array) -> jax.Array:
    return matmul_transposed(x_BTD, weight_FD, "cpu").astype(x_BTD.dtype)
