"""Attention on a TPU, with the Pallas kernels that JAX maintains.

Training uses splash attention. Sampling uses the paged kernel, which only decodes, or the ragged kernel, which prefills
too. Whatever these cannot take is inherited from plain attention.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.typing import ArrayLike, DTypeLike

from mrsearch_jax.model.attention import PagePlan, Pool, write_interleaved
from mrsearch_jax.model.attention.plain import PlainAttention
from mrsearch_jax.model.layers import SAVED

_LANES = 128  # the width of a TPU's vector
_COMPUTE_TOKENS = 512  # the keys of a training block that are scored at once, so that they fit the vector memory
_BUFFERED_NUMBERS = 4096 * _LANES  # the most that the keys in a decoding kernel's buffer may have
_BLOCK_PAGES = 32  # the most pages in such a buffer, since the kernel's program has a copy instruction for each
_FEW_QUERIES = 8  # the ragged kernel's block of queries in decoding, where it computes a whole block for each slot
_TABLE_ENTRIES = 2**17  # the decoding kernels keep all block tables in scalar memory, which is 1 MiB


def for_tpu(
    engine: Mapping[str, Any], context_tokens: int, kv_heads: int, head_width: int, dtype: str, interpret: bool
) -> "SplashAttention":
    """Returns the kernels that `config.engine` asks for, as far as they can take these shapes. `kv_heads` are a chip's.

    The decoding kernels round keys and values to bfloat16, and copy pages as whole tiles of 16 x 128. In the ragged
    kernel, the keys and values of one token must fill whole tiles too.
    """
    tables = max(engine["slots"], -(-engine["prefill_tokens"] // 16))
    table_entries = tables * -(-context_tokens // engine["page_tokens"])
    stored_heads, _ = _stored_shape(kv_heads, head_width)
    if dtype != "bfloat16" or engine["page_tokens"] % 16 or table_entries > _TABLE_ENTRIES:
        kind = SplashAttention
    elif engine["cache_kernel"] == "ragged" and (stored_heads in (1, 2, 4) or stored_heads % 8 == 0):
        kind = RaggedAttention
    else:
        kind = PagedAttention
    return kind(
        kv_heads=kv_heads,
        row_block=engine["row_block"],
        cache_block=engine["cache_block"],
        skip_blocks=engine["skip_blocks"],
        longest_segment=context_tokens,
        interpret=interpret,
    )


@dataclass(frozen=True)
class SplashAttention(PlainAttention):
    """Trains with splash attention, and samples with plain attention."""

    shares_prefixes: ClassVar[bool] = False  # the kernel knows segments, but not trees

    platform: str = "tpu"
    kv_heads: int = 1  # on one chip
    row_block: int = 1024  # these three are as in `config.engine`
    cache_block: int = 1024
    skip_blocks: bool = False
    longest_segment: int = 0  # of a training row; 0 means the whole row
    interpret: bool = False

    def plan_row(self, positions_T: jax.Array) -> Any:
        return positions_T, jnp.cumsum(positions_T == 0, dtype=jnp.int32)

    def attend_row(self, plan: Any, q_THE: jax.Array, k_TKE: jax.Array, v_TKE: jax.Array, scale: float) -> jax.Array:
        positions_T, segments_T = plan
        T, H, _ = q_THE.shape
        size = math.gcd(T, self.row_block)
        at_once = min(size, _COMPUTE_TOKENS)
        backward: Any = dict.fromkeys(("block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), size)
        # No query looks further back than the longest segment, so the kernel's grid need only be that wide.
        window = min(self.longest_segment or T, T)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([splash.LocalMask((T, T), (window - 1, 0), 0)] * H),
            block_sizes=splash.BlockSizes(size, size, at_once, block_kv_dkv_compute=at_once, **backward),
            residual_checkpoint_name=SAVED,
            interpret=self.interpret,
        )
        if self.skip_blocks:
            kernel = _skipping_other_segments(kernel, positions_T, size)
        by_head = [x.swapaxes(0, 1) for x in (q_THE * scale, k_TKE, v_TKE)]
        return jnp.swapaxes(kernel(*by_head, splash.SegmentIds(segments_T, segments_T)), 0, 1)


@dataclass(frozen=True)
class PagedAttention(SplashAttention):
    """Also decodes with the paged kernel, which reads a pool that is laid out as plain attention's is."""

    def new_pool(self, pages: int, page_tokens: int, kv_heads: int, head_width: int, dtype: DTypeLike) -> Pool:
        return super().new_pool(pages, page_tokens, *_stored_shape(kv_heads, head_width), dtype)

    def write(self, pool: Pool, first_page: ArrayLike, places_T: jax.Array, k_TKE: jax.Array, v_TKE: jax.Array) -> Pool:
        return super().write(pool, first_page, places_T, _as_stored(k_TKE), _as_stored(v_TKE))

    def read(self, pool: Pool, first_page: ArrayLike, plan: PagePlan, q_THE: jax.Array, scale: float) -> jax.Array:
        _, H, E = q_THE.shape
        if E >= _LANES:
            return self._read_stored(pool, first_page, plan, q_THE, scale)
        group = H // self.kv_heads
        out = self._read_stored(pool, first_page, plan, _paired(q_THE, group), scale)
        return _unpaired(out, group)[:, :H]

    def _read_stored(self, pool: Pool, first_page: ArrayLike, plan: PagePlan, q: jax.Array, scale: float) -> jax.Array:
        if plan.positions.shape[1] > 1:
            return super().read(pool, first_page, plan, q, scale)
        keys, values = pool
        _, _, page_tokens, width = keys.shape
        tables_SP = first_page + plan.tables
        block = self._block_pages(page_tokens, width, plan.tables)
        out = paged_attention(
            (q * scale).astype(jnp.float32),  # the kernel sums over blocks in the type of the queries
            keys,
            values,
            jnp.maximum(plan.positions[:, 0] + 1, 1),  # an idle slot reads one stale key, so that no copy is skipped
            jnp.pad(tables_SP, ((0, 0), (0, -tables_SP.shape[1] % block)), mode="edge"),
            pages_per_compute_block=block,
        )
        return out.astype(q.dtype)

    def _block_pages(self, page_tokens: int, token_numbers: int, tables_SP: jax.Array) -> int:
        """Returns the pages that a decoding kernel reads in one step, if it reads so many numbers of each key."""
        tokens = min(self.cache_block, _BUFFERED_NUMBERS // token_numbers)
        return max(min(tokens // page_tokens, _BLOCK_PAGES, tables_SP.shape[1]), 1)


@dataclass(frozen=True)
class RaggedAttention(PagedAttention):
    """Decodes and prefills with the ragged kernel. Its pool is one array, as `write_interleaved` describes."""

    def new_pool(self, pages: int, page_tokens: int, kv_heads: int, head_width: int, dtype: DTypeLike) -> Pool:
        heads, width = _stored_shape(kv_heads, head_width)
        return jnp.zeros((pages, page_tokens, 2 * heads, width), dtype)

    def write(self, pool: Pool, first_page: ArrayLike, places_T: jax.Array, k_TKE: jax.Array, v_TKE: jax.Array) -> Pool:
        return write_interleaved(pool, first_page, places_T, _as_stored(k_TKE), _as_stored(v_TKE))

    def plan_reads(self, positions_ST: jax.Array, tables_SP: jax.Array, page_tokens: int) -> Any:
        """Returns an order of the tiles that puts the idle ones last, where the kernel stops, and its inverse."""
        order_S = jnp.argsort(positions_ST[:, 0] < 0, stable=True)
        return order_S, jnp.argsort(order_S)

    def _read_stored(self, pool: Pool, first_page: ArrayLike, plan: PagePlan, q: jax.Array, scale: float) -> jax.Array:
        _, page_tokens, both_heads, width = pool.shape
        S, T = plan.positions.shape
        order_S, inverse_S = plan.reads
        is_live_S = plan.positions[:, 0] >= 0
        out = ragged_paged_attention(
            (q * scale).reshape(S, T, -1)[order_S].reshape(q.shape),
            pool,
            jnp.maximum(plan.positions[order_S, 0], 0)
            + T,  # a live tile goes in whole, so its padding reads stale keys
            first_page + plan.tables[order_S],
            jnp.arange(S + 1) * T,
            jnp.maximum(is_live_S.sum(keepdims=True), 1),  # the kernel needs at least one sequence
            num_kv_pages_per_block=self._block_pages(page_tokens, both_heads // 2 * width, plan.tables),
            num_queries_per_block=T if T > 1 else math.gcd(S, _FEW_QUERIES),
        )
        return jnp.where(is_live_S[:, None, None], out.reshape(S, T, -1)[inverse_S], 0).reshape(q.shape)


def _skipping_other_segments(kernel: Any, positions_T: jax.Array, size: int) -> Any:
    """Returns the splash kernel with mask tables that also leave out the blocks of other segments.

    The tables are private to JAX. If they are not as expected, the kernel stays as it is: slower, but still right.
    """
    count = len(positions_T) // size
    infos: list[Any] = [getattr(kernel, f"{name}_mask_info", None) for name in ("fwd", "dq", "dkv")]
    for info, whole_axis in zip(infos, (1, 1, 2), strict=True):
        shape, other = (getattr(getattr(info, name, None), "shape", ()) for name in ("block_mask", "data_next"))
        if len(shape) != 3 or shape != other or shape[whole_axis] != count or getattr(info, "mask_next", 0) is not None:
            return kernel
    blocks = jnp.arange(count)
    first_key = (blocks * size - positions_T[::size]) // size  # for each block of queries
    last_query = jnp.where(first_key[:, None] <= blocks, blocks[:, None], 0).max(axis=0)  # for each block of keys

    def within(info: Any, low: jax.Array, high: jax.Array) -> Any:
        # A step that is skipped names the nearest live block, so that nothing is fetched for it.
        nearest = jnp.clip(info.data_next, low, high).astype(info.data_next.dtype)
        return info._replace(block_mask=jnp.where(nearest == info.data_next, info.block_mask, 0), data_next=nearest)

    by_query = [within(info, first_key[:, None], blocks[:, None]) for info in infos[:2]]
    return type(kernel)(*by_query, within(infos[2], blocks, last_query), **kernel.kwargs)


# The decoding kernels need heads that fill a vector. So key heads of half that width are stored in pairs, and a query
# is 0 in the other head's half.


def _stored_shape(kv_heads: int, head_width: int) -> tuple[int, int]:
    """Returns the number and the width of the key heads, as the pool stores them."""
    return (kv_heads, head_width) if head_width >= _LANES else (-(-kv_heads // 2), _LANES)


def _as_stored(x_TKE: jax.Array) -> jax.Array:
    T, K, E = x_TKE.shape
    return x_TKE if E >= _LANES else jnp.pad(x_TKE, ((0, 0), (0, K % 2), (0, 0))).reshape(T, -1, _LANES)


def _paired(q_THE: jax.Array, group: int) -> jax.Array:
    """Returns the queries at twice their width. Each `group` of query heads shares one key head."""
    T, H, E = q_THE.shape
    padded = jnp.pad(q_THE, ((0, 0), (0, H % (2 * group)), (0, 0)))
    halves = jnp.eye(2, dtype=q_THE.dtype)[:, None, :, None]
    return (padded.reshape(T, -1, 2, group, 1, E) * halves).reshape(T, -1, 2 * E)


def _unpaired(out: jax.Array, group: int) -> jax.Array:
    """Returns each paired query's own half of the output."""
    T, H, width = out.shape
    halves = out.reshape(T, -1, 2, group, 2, width // 2)
    return jnp.stack([halves[:, :, 0, :, 0], halves[:, :, 1, :, 1]], axis=2).reshape(T, H, -1)
