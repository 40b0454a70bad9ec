"""JAX's own Pallas attention kernels, each on one device's share, and the shapes that each can take.

`attention.py` and `cache.py` have the plain implementations, which run wherever these do not.
"""

import importlib.util
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

TPU_BLOCK_TOKENS = 512
_GPU_BLOCK_TOKENS = 64  # so that a block of 128-wide heads fits the shared memory of every GPU that Triton runs on
_FEW_QUERIES = 8  # of the ragged kernel's blocks in decoding, where it computes a whole one for each slot
_TABLE_ENTRIES = 2**17  # a paged kernel keeps all page tables in scalar memory, which is 1 MiB


@dataclass(frozen=True)
class Backend:
    """What the code is compiled for, which need not be the machine that compiles it."""

    platform: str = "cpu"
    kernels: bool = False
    interpret: bool = False  # runs the kernels on a CPU, to test their values
    # As in `config.engine`.
    split_rows: bool = False
    skip_blocks: bool = False
    cache_kernel: str = "paged"

    @classmethod
    def of(cls, mesh: Mesh, kernels: bool) -> "Backend":
        device = mesh.devices.flat[0]
        if device.platform == "gpu":  # Triton needs an NVIDIA GPU of compute capability 8.0 or more
            major = str(getattr(device, "compute_capability", "")).partition(".")[0]
            kernels = kernels and major.isdigit() and int(major) >= 8
        return cls(device.platform, kernels and device.platform in ("tpu", "gpu"))

    def rows_per_shard(self, mesh: Any) -> int:
        """How many rows of a micro-batch a data shard has."""
        return mesh.shape["model"] if self.split_rows else 1

    def splits(self, rows: int) -> bool:
        """Whether each device runs a row of its own. Scoring and the warm start have only one for each data shard."""
        return self.split_rows and rows == jax.sharding.get_abstract_mesh().size

    @property
    def shares_prefixes(self) -> bool:
        """In a training row. The kernels know segments, but not trees."""
        return not self.kernels

    def fuses_rows(self, q_BTHE: jax.Array) -> bool:
        _, T, _, E = q_BTHE.shape
        if not (self.kernels and E in (64, 128) and T % 128 == 0):
            return False
        return self.platform == "tpu" or (q_BTHE.dtype == jnp.bfloat16 and has_triton_attention())

    def fuses_decoding(self, keys_KPTE: Any, table_entries: int) -> bool:
        """The kernel rounds keys and values to bfloat16, and copies pages as whole 16 x 128 tiles."""
        _, _, page_tokens, E = keys_KPTE.shape
        fits = keys_KPTE.dtype == jnp.bfloat16 and page_tokens % 16 == 0 and E % 128 == 0
        return self.kernels and self.platform == "tpu" and fits and table_entries <= _TABLE_ENTRIES

    def fuses_ragged(self, keys_KPTE: Any, table_entries: int) -> bool:
        """A token's keys and values must fill whole tiles too."""
        heads = keys_KPTE.shape[0]
        tiled = heads in (1, 2, 4) or heads % 8 == 0
        return self.cache_kernel == "ragged" and tiled and self.fuses_decoding(keys_KPTE, table_entries)


def has_triton_attention() -> bool:
    """JAX 0.10 has it, and JAX 0.12 does not."""
    return importlib.util.find_spec("jax.experimental.pallas.ops.gpu.attention") is not None


def fused_row_attention(
    backend: Backend, positions_T: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array
) -> jax.Array:
    """Over one packed row, [T, heads, E]. Queries are already scaled."""
    segments_T = jnp.cumsum(positions_T == 0, dtype=jnp.int32)
    if backend.platform == "tpu":
        return _splash(backend, positions_T, segments_T, q, k, v)
    return _triton(segments_T, q, k, v, backend.interpret)


def _splash(
    backend: Backend, positions_T: jax.Array, segments_T: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    T, H, _ = q.shape
    size = math.gcd(T, TPU_BLOCK_TOKENS)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((T, T))] * H),
        block_sizes=splash.BlockSizes(
            size, size, block_q_dkv=size, block_kv_dkv=size, block_q_dq=size, block_kv_dq=size
        ),
        residual_checkpoint_name="attention",
        interpret=backend.interpret,
    )
    if backend.skip_blocks:
        kernel = _skipping(kernel, positions_T, size)
    out_HTE = kernel(*(x.swapaxes(0, 1) for x in (q, k, v)), splash.SegmentIds(segments_T, segments_T))
    return jnp.swapaxes(out_HTE, 0, 1)


def _skipping(kernel: Any, positions_T: jax.Array, size: int) -> Any:
    """The causal kernel, with tables that leave out the blocks of other segments.

    The tables are not public in JAX. Where they are not as expected, the kernel stays as it is: slower, and as right.
    """
    count = len(positions_T) // size
    infos: list[Any] = [getattr(kernel, f"{name}_mask_info", None) for name in ("fwd", "dq", "dkv")]
    for info in infos:
        shapes = [getattr(getattr(info, name, None), "shape", None) for name in ("block_mask", "data_next")]
        if shapes != [(1, count, count)] * 2 or getattr(info, "mask_next", True) is not None:
            return kernel
    query, key = jnp.arange(count)[:, None], jnp.arange(count)
    first_key = (query * size - positions_T[::size, None]) // size
    live = (first_key <= key) & (key <= query)
    last_query = jnp.where(live, query, 0).max(axis=0)
    # A step that is skipped names the nearest live block, so that nothing is fetched for it.
    fetched = [jnp.clip(key, first_key, query)] * 2 + [jnp.clip(query, key, last_query)]
    tables = [
        info._replace(block_mask=live[None].astype(jnp.int8), data_next=blocks[None].astype(jnp.int16))
        for info, blocks in zip(infos, fetched, strict=True)
    ]
    return type(kernel)(*tables, **kernel.kwargs)


def _triton(segments_T: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, interpret: bool) -> jax.Array:
    from jax.experimental.pallas.ops.gpu import attention

    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))  # it has no grouped heads
    sizes = attention.BlockSizes(_GPU_BLOCK_TOKENS, _GPU_BLOCK_TOKENS, 32, 32, 32, 32)
    return attention.mha(q[None], k[None], v[None], segments_T[None], 1.0, True, sizes, interpret=interpret)[0]


def fused_decoding(
    q_SHE: jax.Array, keys: jax.Array, values: jax.Array, positions_S: jax.Array, tables_SP: jax.Array
) -> jax.Array:
    """One scaled query for each slot, over that slot's pages up to its position."""
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

    block = min(TPU_BLOCK_TOKENS // keys.shape[2], tables_SP.shape[1])
    out = paged_attention(
        q_SHE.astype(jnp.float32),  # the kernel sums over blocks in the type of the queries
        keys,
        values,
        jnp.maximum(positions_S + 1, 1),  # an idle slot reads one stale key, so that no copy is ever skipped
        jnp.pad(tables_SP, ((0, 0), (0, -tables_SP.shape[1] % block)), mode="edge"),
        pages_per_compute_block=block,
    )
    return out.astype(q_SHE.dtype)


def ragged_block_queries(tiles: int, tile_tokens: int) -> int:
    return tile_tokens if tile_tokens > 1 else math.gcd(tiles, _FEW_QUERIES)


def ragged_attention(q: jax.Array, pool: jax.Array, positions_ST: jax.Array, tables_SP: jax.Array) -> jax.Array:
    """Scaled queries [S * T, H, E], each tile a run of positions. The pool is [P, tokens of a page, 2 K, E].

    Every tile goes in whole, since the kernel cannot take an empty one. So padding reads stale keys, and means nothing.
    """
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    S, T = positions_ST.shape
    return ragged_paged_attention(
        q,
        pool,
        jnp.maximum(positions_ST[:, 0], 0) + T,
        tables_SP,
        jnp.arange(S + 1) * T,
        jnp.array([S]),
        num_kv_pages_per_block=min(TPU_BLOCK_TOKENS // pool.shape[1], tables_SP.shape[1]),
        num_queries_per_block=ragged_block_queries(S, T),
    )
