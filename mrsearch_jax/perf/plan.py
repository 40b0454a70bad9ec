"""Whether a config's training step fits a TPU slice: the real step, compiled from shapes alone."""

import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mrsearch_jax.config.fields import AnyConfig, Config, freeze
from mrsearch_jax.config.saving import TINY
from mrsearch_jax.engine.lookup import abstract_index
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.decoder import abstract_decoder
from mrsearch_jax.model.shapes import read_shapes
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.model.tiny import tiny_card
from mrsearch_jax.perf.slices import Slice
from mrsearch_jax.runtime.paths import expand_home
from mrsearch_jax.search.folder import Folder
from mrsearch_jax.sizing.choice import sized
from mrsearch_jax.sizing.memory import Parts, estimate, least_bytes, row_tokens
from mrsearch_jax.step.compiled_step import CompiledStep, needs_reference
from mrsearch_jax.step.parts import TracedParts
from mrsearch_jax.step.sampler import Sampler
from mrsearch_jax.tasks import make_task
from mrsearch_jax.workdir.folder import Workdir

_WIKI_18 = (21_015_324, 768)  # its passages, and the width of their published vectors
_STOP_STATES = 48  # more than any shipped agent's stop table has
# Not the program of a run: it can take more memory. JAX has replaced the first option with the second.
_QUICK: dict[str, Any] = (
    {"exec_time_optimization_effort": -1.0}
    if hasattr(jax.config, "jax_exec_time_optimization_effort")
    else {"optimization_level": jax.CompilerEffortLevel.O0}  # type: ignore[attr-defined]
)


@dataclass(frozen=True)
class Plan:
    """`mrsearch plan --json` prints these fields."""

    tpu: str
    fits: bool | None  # None without the compiler, unless arithmetic rules it out
    peak_bytes_per_chip: int
    hbm_bytes_per_chip: int
    source: str  # of the peak: "compiler", or "arithmetic" for a lower bound
    mesh: dict[str, int]
    slots: int
    remat: bool
    micro_batch_tokens: int
    compile_seconds: float
    compiler_bytes: dict[str, int]  # the parts of the peak; empty unless the step compiled
    estimated_bytes: dict[str, dict[str, int]]  # see `estimate`


def architecture_of(config: Config, field: str = "model") -> Architecture:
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


def sized_for(config: AnyConfig, architecture: Architecture, tpu: Slice) -> Config:
    """Returns the config with the sizes that a run would choose there."""
    config = freeze(config)
    return sized(config, architecture, tpu.hardware, math.prod(index_shape(config)))


def memory_parts(config: Config, architecture: Architecture) -> Parts:
    return estimate(config, architecture, math.prod(index_shape(config)))


def abstract_step(
    config: AnyConfig, architecture: Architecture, tpu: Slice, devices: Sequence[Any] = ()
) -> CompiledStep:
    """Other `devices` may stand in for the slice's."""
    config = sized_for(config, architecture, tpu)
    mesh = make_mesh(**config.mesh, devices=devices or tpu.devices)
    task, reference = make_task(config), None
    parts = TracedParts(config, task.max_calls(config.episodes), task.agent.needs.branches)
    scores = tuple(sorted({name for part in task.parts().values() for name in part.needs.scores}))
    search = config.search_options
    index = abstract_index(index_shape(config), search.device_dtype, mesh) if search.on_devices else None
    sampler = Sampler(config, mesh, (), np.zeros((_STOP_STATES, architecture.known_tokens), np.int32), scores, index)
    policy = abstract_decoder(architecture, mesh, config)
    if config.reference_model and needs_reference(config, parts, scores):
        reference = abstract_decoder(architecture_of(config, "reference_model"), mesh, config)
    return CompiledStep(sampler, policy, parts, reference)


def measure(config: Config, architecture: Architecture, tpu: Slice, quick: bool = False) -> Plan:
    """The config as it is. Only the compiler can say that it fits."""
    step = abstract_step(config, architecture, tpu)
    config = step.sampler.config
    mesh, parts = dict(config.mesh), memory_parts(config, architecture)
    start, peak, source, compiler_bytes = time.perf_counter(), least_bytes(parts), "arithmetic", {}
    if peak <= tpu.hbm_bytes:
        source = "compiler"
        try:
            compiler_bytes = _parts_of_peak(step.program.lower().compile(_QUICK if quick else None))
            peak = sum(compiler_bytes.values())
        except jax.errors.JaxRuntimeError as error:
            peak = _bytes_refused(str(error), tpu)
    return Plan(
        tpu=tpu.name,
        fits=bool(compiler_bytes) and peak <= tpu.hbm_bytes,
        peak_bytes_per_chip=peak,
        hbm_bytes_per_chip=tpu.hbm_bytes,
        source=source,
        mesh=mesh,
        slots=config.engine.slots,
        remat=bool(config.engine.remat),
        micro_batch_tokens=row_tokens(config),
        compile_seconds=round(time.perf_counter() - start, 1),
        compiler_bytes=compiler_bytes,
        estimated_bytes=parts,
    )


def without_compiler(config: Config, architecture: Architecture, tpu: Slice) -> Plan:
    config = sized_for(config, architecture, tpu)
    if tpu.chips_per_host % (model := config.mesh.model):
        raise UserError(
            f"config.mesh.model = {model} must divide the number of devices of one host, {tpu.chips_per_host}"
        )
    mesh, parts = dict(config.mesh), memory_parts(config, architecture)
    return Plan(
        tpu=tpu.name,
        fits=False if least_bytes(parts) > tpu.hbm_bytes else None,
        peak_bytes_per_chip=least_bytes(parts),
        hbm_bytes_per_chip=tpu.hbm_bytes,
        source="arithmetic",
        mesh=mesh,
        slots=config.engine.slots,
        remat=bool(config.engine.remat),
        micro_batch_tokens=row_tokens(config),
        compile_seconds=0,
        compiler_bytes={},
        estimated_bytes=parts,
    )


def _parts_of_peak(compiled: jax.stages.Compiled) -> dict[str, int]:
    memory = compiled.memory_analysis()
    assert memory is not None
    return {
        "state": memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "temporaries": memory.temp_size_in_bytes,
        "program": memory.generated_code_size_in_bytes,
    }


def _bytes_refused(message: str, tpu: Slice) -> int:
    """The compiler tells of a program that is too large only in the text of an error."""
    found = re.search(r"Used ([\d.]+)([MGT]) of \S+ hbm|\(([\d.]+)([MGT])\) exceeds available HBM", message)
    if not found:
        raise UserError(f"the TPU compiler refused the step for {tpu.name}: {message.strip()[:400]}")
    number, unit = filter(None, found.groups())
    return int(float(number) * 1024 ** (2 + "MGT".index(unit)))
