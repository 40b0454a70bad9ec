"""The choice of kernels, type and compiler options for a device. It is made once, when a model is built."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.attention import KERNEL_HEAD_WIDTHS, Attention
from mrsearch_jax.model.attention.plain import PlainAttention

_AMPERE = (8, 0)  # the first NVIDIA cards that multiply in bfloat16, and that Triton compiles for


class Target(NamedTuple):
    """The kind of device that a model is compiled for, which need not be the machine that compiles it."""

    platform: str = "cpu"
    capability: tuple[int, int] | None = None  # the compute capability of an NVIDIA GPU
    interpret: bool = False  # a CPU interprets the kernels, to test their values

    @classmethod
    def of(cls, device: Any) -> "Target":
        major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
        return cls(device.platform, (int(major), int(minor[:1] or 0)) if major.isdigit() else None)

    @property
    def is_ampere_or_newer(self) -> bool:
        return self.capability is not None and self.capability >= _AMPERE

    @property
    def head_tokens(self) -> int:
        """The positions in a chunk of the head. Each chunk adds up a whole gradient, so a fast card needs long ones."""
        return 1024 if self.is_ampere_or_newer else 256

    def compute_dtype(self, dtype: str) -> str:
        """Returns the type that `config.dtype` means here. An older card has float16, but its range is too small."""
        if dtype != "auto":
            return dtype
        lacks_bfloat16 = self.platform == "cpu" or (self.capability is not None and not self.is_ampere_or_newer)
        return "float32" if lacks_bfloat16 else "bfloat16"


@dataclass(frozen=True)
class Backend:
    """How a model runs on its devices."""

    platform: str = "cpu"
    attention: Attention = field(default_factory=PlainAttention)
    split_rows: bool = False  # as in `config.engine`
    deterministic: bool = False  # only a GPU has to be told
    head_tokens: int = 256  # the most positions of a training row whose logits exist at once
    is_recurrent: bool = False  # the model has recurrent layers

    @property
    def compiler_options(self) -> dict[str, Any]:
        """The options that every program with this model must be compiled with."""
        if self.platform != "gpu":
            return {}
        return {
            # XLA would join the matrices that share an input, such as gate and up, again in every pass of sampling.
            "xla_gpu_dot_merger_threshold_mb": 0,
            # cuBLAS reads its operands in place. XLA's own matmuls may copy them, and compile only on the card itself.
            "xla_gpu_enable_triton_gemm": False,
            # A GPU otherwise adds up a scatter in any order, and picks its algorithms by timing them.
            **({"xla_gpu_deterministic_ops": True} if self.deterministic else {}),
        }

    @property
    def shares_prefixes(self) -> bool:
        """Whether the sequences of a training row may share their first tokens. A recurrent state cannot fork."""
        return self.attention.shares_prefixes and not self.is_recurrent

    def rows_per_shard(self, mesh: Any) -> int:
        """Returns how many rows of a micro-batch each data shard has."""
        return mesh.shape["model"] if self.split_rows else 1

    def splits(self, rows: int) -> bool:
        """Returns whether each device runs a row of its own. Scoring and SFT have only one for each data shard."""
        return self.split_rows and rows == jax.sharding.get_abstract_mesh().size


def choose_backend(target: Target, architecture: Architecture, model_axis: int, config: Mapping[str, Any]) -> Backend:
    """Returns the backend for a model whose layers are each split over `model_axis` devices."""
    return Backend(
        platform=target.platform,
        attention=_choose_attention(target, architecture, model_axis, config),
        split_rows=config["engine"]["split_rows"],
        deterministic=config["deterministic"] and target.platform == "gpu",
        head_tokens=target.head_tokens,
        is_recurrent=architecture.delta_net is not None,
    )


def _choose_attention(target: Target, a: Architecture, model_axis: int, config: Mapping[str, Any]) -> Attention:
    engine = config["engine"]
    dtype = target.compute_dtype(config["dtype"])
    takes_kernels = engine["kernels"] and a.head_width in KERNEL_HEAD_WIDTHS
    # The kernels are imported only here, because Pallas is slow to import.
    if takes_kernels and target.platform == "tpu":
        from mrsearch_jax.model.attention.tpu import for_tpu

        own_heads = max(a.kv_heads // model_axis, 1)
        return for_tpu(engine, config["context_tokens"], own_heads, a.head_width, dtype, target.interpret)
    if takes_kernels and target.is_ampere_or_newer and importlib.util.find_spec("jax.experimental.pallas.triton"):
        from mrsearch_jax.model.attention.gpu import for_gpu

        assert target.capability
        return for_gpu(target.capability, a.head_width, dtype, target.interpret)
    return PlainAttention(target.platform)
