"""Whether a config's training step fits a machine. The real step is compiled for it, from shapes alone."""

import dataclasses
import functools
import math
import re
import time
from collections.abc import Sequence
from typing import Any

import jax

from mrsearch_jax.config.fields import AnyConfig, Config, freeze
from mrsearch_jax.config.saving import TINY
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.decoder import Decoder, abstract_decoder
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.perf.gpu_compiler import compile_for_gpus
from mrsearch_jax.perf.slices import Slice
from mrsearch_jax.perf.steps import lower_step
from mrsearch_jax.pretrained.hugging_face import read_shapes
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.runtime.paths import expand_home
from mrsearch_jax.search.folder import Folder
from mrsearch_jax.sizing.choice import sized
from mrsearch_jax.sizing.memory import Estimate, estimate, least_bytes, row_tokens
from mrsearch_jax.workdir.folder import Workdir

_WIKI_18 = (21_015_324, 768)  # its passages, and the width of their published vectors
# These give another program than a run's, which can take more memory. Newer JAX has only the second option.
_QUICK: dict[str, Any] = (
    {"exec_time_optimization_effort": -1.0}
    if hasattr(jax.config, "jax_exec_time_optimization_effort")
    else {"optimization_level": jax.CompilerEffortLevel.O0}  # type: ignore[attr-defined]
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """`mrsearch plan --json` prints these fields."""

    tpu: str  # the name of the slice, or of the GPUs
    fits: bool | None  # None without the compiler, unless arithmetic rules it out
    peak_bytes_per_chip: int
    hbm_bytes_per_chip: int
    source: str  # of the peak: "compiler", or "arithmetic" for a lower bound
    dtype: str
    mesh: dict[str, int]
    slots: int
    cache_tokens: int
    remat: bool
    micro_batch_tokens: int
    compile_seconds: float
    compiler_bytes: dict[str, int]  # the parts of the peak; empty unless the step compiled
    estimated_bytes: Estimate


def architecture_of(config: Config, field: str = "model") -> Architecture:
    """Returns the shapes of the model that a field names, without reading any weights."""
    if config[field] == TINY:
        return tiny_card([]).architecture
    if checkpoint := Workdir.find_checkpoint(config[field]):
        return checkpoint[0].read_card().architecture
    return read_shapes(config[field])


def index_shape(config: Config) -> tuple[int, int]:
    """Returns the rows and the width of the vectors on the devices. An index that is not here is taken for wiki-18."""
    if not config.search_options.on_devices:
        return 0, 0
    stamp = isinstance(config.search, str) and config.search and Folder(expand_home(config.search)).read_stamp()
    return (stamp.count, len(stamp.probe)) if stamp and stamp.complete else _WIKI_18


def sized_for(config: AnyConfig, architecture: Architecture, machine: Slice) -> Config:
    """Returns the config with the sizes that a run would choose on that machine."""
    config = freeze(config)
    config = sized(config, architecture, machine.hardware, math.prod(index_shape(config)))
    if machine.chips_per_host % config.mesh.model:
        raise UserError(
            f"config.mesh.model = {config.mesh.model} must divide the number of devices of one host, "
            f"{machine.chips_per_host}"
        )
    return config


def largest_arrays(config: Config, architecture: Architecture, machine: Slice) -> Estimate:
    return estimate(config, architecture, machine.target, math.prod(index_shape(config)))


def lowered_step(
    config: Config, architecture: Architecture, devices: Sequence[Any], platform: str | None = None
) -> jax.stages.Lowered:
    """Returns the step of a sized config, lowered for those devices, or with their mesh for another `platform`."""
    mesh = make_mesh(**config.mesh, devices=devices)

    def abstract_model(field: str) -> Decoder:
        return abstract_decoder(architecture if field == "model" else architecture_of(config, field), mesh, config)

    return lower_step(config, mesh, abstract_model, index_shape(config), platform)


def compiled_step(
    config: Config, architecture: Architecture, machine: Slice, quick: bool = False
) -> jax.stages.Compiled:
    """Returns the step of a sized config, from the machine's own compiler. It raises `NoCompiler` if that is absent."""
    options = _QUICK if quick else {}
    if machine.chip.card:
        return compile_for_gpus(functools.partial(lowered_step, config, architecture, machine.devices, "cuda"), options)
    return lowered_step(config, architecture, machine.devices).compile(options)


def by_arithmetic(config: Config, architecture: Architecture, machine: Slice) -> Plan:
    """Returns a plan that needs no compiler. It can rule a config out, but it cannot say that one fits."""
    config = sized_for(config, architecture, machine)
    arrays = largest_arrays(config, architecture, machine)
    return Plan(
        tpu=machine.name,
        fits=False if least_bytes(arrays) > machine.hbm_bytes else None,
        peak_bytes_per_chip=least_bytes(arrays),
        hbm_bytes_per_chip=machine.hbm_bytes,
        source="arithmetic",
        dtype=machine.target.compute_dtype(config.dtype),
        mesh=dict(config.mesh),
        slots=config.engine.slots,
        cache_tokens=config.engine.cache_tokens,
        remat=bool(config.engine.remat),
        micro_batch_tokens=row_tokens(config),
        compile_seconds=0,
        compiler_bytes={},
        estimated_bytes=arrays,
    )


def by_compiler(config: Config, architecture: Architecture, machine: Slice, quick: bool = False) -> Plan:
    """Returns the compiler's verdict on the config as it is, unless arithmetic has already ruled it out."""
    plan = by_arithmetic(config, architecture, machine)
    if plan.fits is False:
        return plan
    start = time.perf_counter()
    try:
        parts = _parts_of_peak(compiled_step(sized_for(config, architecture, machine), architecture, machine, quick))
        peak = sum(parts.values())
    except jax.errors.JaxRuntimeError as error:
        parts = {}
        peak = _bytes_refused(str(error), machine)
    return dataclasses.replace(
        plan,
        fits=bool(parts) and peak <= machine.hbm_bytes,
        peak_bytes_per_chip=peak,
        source="compiler",
        compile_seconds=round(time.perf_counter() - start, 1),
        compiler_bytes=parts,
    )


def _parts_of_peak(compiled: jax.stages.Compiled) -> dict[str, int]:
    memory = compiled.memory_analysis()
    assert memory is not None
    return {
        "state": memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "temporaries": memory.temp_size_in_bytes,
        "program": memory.generated_code_size_in_bytes,
    }


def _bytes_refused(message: str, machine: Slice) -> int:
    """Returns the size of a program that is too large. The TPU's compiler gives that only in the text of an error."""
    found = re.search(r"Used ([\d.]+)([MGT]) of \S+ hbm|\(([\d.]+)([MGT])\) exceeds available HBM", message)
    if not found:
        raise UserError(f"the compiler refused the step for {machine.name}: {message.strip()[:400]}")
    number, unit = filter(None, found.groups())
    return int(float(number) * 1024 ** (2 + "MGT".index(unit)))
