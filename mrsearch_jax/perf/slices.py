"""Cloud TPU slices and GPU machines by name, with their chips' published specifications."""

import functools
import importlib.util
import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from mrsearch_jax.errors import UserError
from mrsearch_jax.model.kernels import Target
from mrsearch_jax.perf.gpu_compiler import Card, NoCompiler, stand_in_gpus
from mrsearch_jax.runtime.environment import GPU_MEMORY_SHARE
from mrsearch_jax.sizing.choice import Hardware
from mrsearch_jax.sizing.memory import GIB


class Chip(NamedTuple):
    """One TPU chip or GPU. The rates are published peaks, per second."""

    kinds: tuple[str, ...]  # JAX's names for it
    gib: float  # what a TPU's compiler lets a program use, or what a GPU's driver leaves
    flops: float  # in bfloat16, if it has that
    float32_flops: float  # a TPU needs six bfloat16 passes for one float32 matmul
    memory_bandwidth: float
    link_bandwidth: float  # to another chip, one way
    card: Card | None = None


# The GPUs are the SXM cards. A T4 or an L4 has only PCIe.
CHIPS = {
    "v4": Chip(("TPU v4",), 30.75, 275e12, 275e12 / 6, 1200e9, 45e9),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), 15.75, 197e12, 197e12 / 6, 819e9, 45e9),
    "v5p": Chip(("TPU v5", "TPU v5p"), 95.74, 459e12, 459e12 / 6, 2765e9, 90e9),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), 31.25, 918e12, 918e12 / 6, 1638e9, 90e9),
    "t4": Chip(("Tesla T4",), 14.5, 8.1e12, 8.1e12, 320e9, 16e9, Card((7, 5), 40, 64)),
    "l4": Chip(("NVIDIA L4",), 22.0, 121e12, 30.3e12, 300e9, 32e9, Card((8, 9), 58, 99)),
    "a100": Chip(("NVIDIA A100-SXM4-80GB",), 79.1, 312e12, 19.5e12, 2039e9, 300e9, Card((8, 0), 108, 163)),
    "a100-40gb": Chip(("NVIDIA A100-SXM4-40GB",), 39.3, 312e12, 19.5e12, 1555e9, 300e9, Card((8, 0), 108, 163)),
    "h100": Chip(("NVIDIA H100 80GB HBM3",), 79.1, 989e12, 67e12, 3350e9, 450e9, Card((9, 0), 132, 227)),
    "h200": Chip(("NVIDIA H200",), 139.7, 989e12, 67e12, 4800e9, 450e9, Card((9, 0), 132, 227)),
    "b200": Chip(("NVIDIA B200",), 178.3, 2250e12, 75e12, 7700e9, 900e9, Card((10, 0), 148, 227)),
}

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8")
_CARDS = ("1", "2", "4", "8")


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if device_kind in chip.kinds), None)


@dataclass(frozen=True)
class Slice:
    """A TPU slice, or the GPUs of one machine."""

    generation: str  # a key of `CHIPS`
    topology: str

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.topology.split("x")))

    @property
    def name(self) -> str:
        """The names of v4 and v5p slices count cores, two to a chip."""
        return f"{self.generation}-{self.chips * (2 if self.topology in _CUBIC else 1)}"

    @property
    def target(self) -> Target:
        return Target("gpu", self.chip.card.capability) if self.chip.card else Target("tpu")

    @property
    def chips_per_host(self) -> int:
        return self.chips if self.chip.card or self.topology in ("1x1", "2x4") else 4

    @property
    def hosts(self) -> int:
        return self.chips // self.chips_per_host

    @property
    def hbm_bytes(self) -> int:
        """The memory of one chip that a run can use."""
        return int(self.chip.gib * (GPU_MEMORY_SHARE if self.chip.card else 1) * GIB)

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.target, self.chips, self.chips_per_host, self.hbm_bytes)

    @functools.cached_property
    def devices(self) -> list[Any]:
        """Stand-ins for its chips, which can be compiled for but run nothing. It raises `NoCompiler` without one."""
        if self.chip.card:
            return stand_in_gpus(self.chip.kinds[0], self.chip.card, self.chips)
        if not importlib.util.find_spec("libtpu"):
            raise NoCompiler("only the TPU compiler can say what fits: pip install 'jax[tpu]' (Linux on x86-64)")
        # Without these, libtpu asks a cloud metadata server what machine this is.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        for name, value in {"ACCELERATOR_TYPE": "v6e-4", "WORKER_HOSTNAMES": "localhost", "WORKER_ID": "0"}.items():
            os.environ.setdefault(f"TPU_{name}", value)
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # no chip is opened, so plans may run side by side
        from jax.experimental import topologies

        options: dict[str, Any] = {"chip_config_name": "megacore"} if self.generation == "v4" else {}
        if self.chips_per_host != 4:
            options["chips_per_host_bounds"] = (*map(int, self.topology.split("x")), 1)
        return topologies.get_topology_desc(f"{self.generation}:{self.topology}", "tpu", **options).devices


def _topologies(generation: str) -> tuple[str, ...]:
    if CHIPS[generation].card:
        return _CARDS
    return _FLAT if generation.endswith("e") else _CUBIC


SLICES = [Slice(generation, topology) for generation in CHIPS for topology in _topologies(generation)]


def find_slice(name: str) -> Slice:
    """Returns the slice of that name. A GPU's name without a count means one card."""
    wanted = name.lower().replace("v5litepod", "v5e").replace("a100-80gb", "a100")
    for each in SLICES:
        if each.name == wanted or (each.chip.card and each.name == f"{wanted}-1"):
            return each
    if similar := [each.name for each in SLICES if each.generation in (wanted, wanted.rpartition("-")[0])]:
        raise UserError(f"there is no slice {name!r} to plan for; there are: {', '.join(similar)}")
    tpus = ", ".join(generation for generation, chip in CHIPS.items() if not chip.card)
    gpus = ", ".join(generation for generation, chip in CHIPS.items() if chip.card)
    raise UserError(
        f"cannot plan for {name!r}: name a TPU slice of {tpus}, such as v5p-32, or GPUs of {gpus}, such as a100-4"
    )
