"""JAX's own Pallas attention kernels, each on one device's share, and the shapes that each can take.

`attention.py` and `cache.py` have the plain implementations, which run wherever these do not.
"""

import importlib.util
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

TPU_BLOCK_TOKENS = 512
_GPU_BLOCK_TOKENS = 64  # so that a block of 128-wide heads fits the shared memory of every GPU that Triton runs on
_TABLE_ENTRIES = 2**17  # the paged kernel keeps all page tables in scalar memory, which is 1 MiB


@dataclass(frozen=True)
class Backend:
    """What the code is compiled for, which need not be the machine that compiles it."""

    platform: str = "cpu"
    kernels: bool = False
    interpret: bool = False  # runs the kernels on a CPU, to test their values

    @classmethod
    def of(cls, mesh: Mesh, kernels: bool) -> "Backend":
        device = mesh.devices.flat[0]
        if device.platform == "gpu":  # Triton needs an NVIDIA GPU of compute capability 8.0 or more
            major = str(getattr(device, "compute_capability", "")).partition(".")[0]
            kernels = kernels and major.isdigit() and int(major) >= 8
        return cls(device.platform, kernels and device.platform in ("tpu", "gpu"))

    @property
    def shares_prefixes(self) -> bool:
        """In a training row. The kernels know segments, but not trees."""
        return not self.kernels

    def fuses_rows(self, q_BTHE: jax.Array) -> bool:
        _, T, _, E = q_BTHE.shape
        if not (self.kernels and E in (64, 128) and T % 128 == 0):
            return False
        return self.platform == "tpu" or (q_BTHE.dtype == jnp.bfloat16 and has_triton_attention())

    def fuses_decoding(self, keys_KPTE: jax.Array, table_entries: int) -> bool:
        """The kernel rounds keys and values to bfloat16, and copies pages as whole 16 x 128 tiles."""
        _, _, page_tokens, E = keys_KPTE.shape
        fits = keys_KPTE.dtype == jnp.bfloat16 and page_tokens % 16 == 0 and E % 128 == 0
        return self.kernels and self.platform == "tpu" and fits and table_entries <= _TABLE_ENTRIES


def has_triton_attention() -> bool:
    """JAX 0.10 has it, and JAX 0.12 does not."""
    return importlib.util.find_spec("jax.experimental.pallas.ops.gpu.attention") is not None


def fused_row_attention(
    backend: Backend, positions_T: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array
) -> jax.Array:
    """Over one packed row, [T, heads, E]. Queries are already scaled."""
    kernel = _splash if backend.platform == "tpu" else _triton
    return kernel(jnp.cumsum(positions_T == 0, dtype=jnp.int32), q, k, v, backend.interpret)


def _splash(segments_T: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, interpret: bool) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    T, H, _ = q.shape
    size = math.gcd(T, TPU_BLOCK_TOKENS)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((T, T))] * H),
        block_sizes=splash.BlockSizes(
            size, size, block_q_dkv=size, block_kv_dkv=size, block_q_dq=size, block_kv_dq=size
        ),
        residual_checkpoint_name="attention",
        interpret=interpret,
    )
    out_HTE = kernel(*(x.swapaxes(0, 1) for x in (q, k, v)), splash.SegmentIds(segments_T, segments_T))
    return jnp.swapaxes(out_HTE, 0, 1)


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
