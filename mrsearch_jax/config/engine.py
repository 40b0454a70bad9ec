"""The sections of the config that fit the step to the devices."""

from dataclasses import dataclass

from mrsearch_jax.schema import SPEED, Section, field

_BLOCKS = (128, 256, 512, 1024, 2048, 4096)


@dataclass(frozen=True)
class MeshOptions(Section):
    """How the devices are arranged."""

    data: int = field(0, "The data shards. 0 takes the remaining devices.", affects=SPEED)
    model: int = field(
        0,
        "The devices that share one copy of each layer. 0 takes the fewest that leave room.",
        affects=SPEED,
    )


@dataclass(frozen=True)
class EngineOptions(Section):
    """The sizes and kernels of the step, for each data shard. docs/tpu.md describes the faster paths."""

    slots: int = field(
        0,
        "The rollouts that decode at once. 0 takes what a chip has room for, or 16 on a CPU.",
        affects=SPEED,
    )
    page_tokens: int = field(16, "The size of a page of the cache.", choices=(4, 8, 16, 32, 64, 128), affects=SPEED)
    prefill_tokens: int = field(128, "The tokens that one pass prefills. 0 means twice the slots.", affects=SPEED)
    micro_batch_tokens: int = field(
        0,
        "The length of a packed row. 0 means `context_tokens`, or with `split_rows` twice that if a chip has room.",
        le=2**20,
        affects=SPEED,
    )
    cache_tokens: int = field(
        0,
        "The tokens that the KV cache holds; at least one context. 0 takes what a chip has room for.",
        le=2**26,
        affects=SPEED,
    )
    remat: bool | None = field(
        None,
        "Recompute each layer in the backward pass. `auto` does unless a chip has room.",
        affects=SPEED,
    )
    drop_zero_advantage: bool = field(True, "Leave out of the update the calls that add no gradient.", affects=SPEED)
    kernels: bool = field(True, "Use attention kernels on a TPU, and on a GPU from Ampere on.", affects=SPEED)
    row_block: int = field(1024, "The tokens of a block in the TPU's training kernel.", choices=_BLOCKS, affects=SPEED)
    cache_block: int = field(1024, "The keys of a block in the TPU's decoding kernels.", choices=_BLOCKS, affects=SPEED)
    split_rows: bool = field(
        False,
        "Give each device a training row of its own, in place of tensor parallelism.",
        untried=True,
        affects=SPEED,
    )
    skip_blocks: bool = field(
        False,
        "The TPU's training kernel leaves out the blocks of other segments.",
        untried=True,
        affects=SPEED,
    )
    mixed_passes: bool = field(False, "Do chunked prefill within the passes that decode.", untried=True, affects=SPEED)
    cache_kernel: str = field(
        "paged",
        "The TPU's kernel for decoding. `ragged` prefills too.",
        choices=("paged", "ragged"),
        untried=True,
        affects=SPEED,
    )
