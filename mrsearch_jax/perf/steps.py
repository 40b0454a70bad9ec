"""The real training step, set up without a task or a tokenizer. Nothing else in `perf` imports from `step`."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from mrsearch_jax.config.fields import Config
from mrsearch_jax.engine.lookup import abstract_index
from mrsearch_jax.engine.messages import Array, Layout, Orders, Report
from mrsearch_jax.engine.stops import stop_table
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.step.compiled_step import CompiledStep, needs_reference
from mrsearch_jax.step.parts import TracedParts
from mrsearch_jax.step.rollouts import Groups, Rollouts
from mrsearch_jax.step.sampler import Sampler, layout_of
from mrsearch_jax.tasks import make_task

_STOP_STATES = 48  # more than any shipped agent's stop table has


def engine_layout(config: Config, architecture: Architecture) -> Layout:
    """Returns the sizes of the engine. `config` must have all its sizes."""
    return layout_of(config, (), architecture.delta_net is not None)


def lower_step(
    config: Config,
    mesh: Mesh,
    abstract_model: Callable[[str], Decoder],
    index_shape: tuple[int, int],
    platform: str | None = None,
) -> jax.stages.Lowered:
    """Returns the step of a run, lowered from shapes alone, for the mesh's own devices or for another `platform`.

    `abstract_model` takes the name of the field that names a model: "model" or "reference_model".
    """
    task = make_task(config)
    parts = TracedParts(config, task.max_calls(config.episodes), task.agent.needs.branches)
    scores = tuple(sorted({name for part in task.parts().values() for name in part.needs.scores}))
    search = config.search_options
    index = abstract_index(index_shape, search.device_dtype, mesh) if search.on_devices else None
    policy = abstract_model("model")
    reference = None
    if config.reference_model and needs_reference(config, parts, scores):
        reference = abstract_model("reference_model")
    stops = np.zeros((_STOP_STATES, policy.architecture.known_tokens), np.int32)
    sampler = Sampler(config, mesh, (), stops, scores, index, policy.backend.is_recurrent)
    return CompiledStep(sampler, policy, parts, reference).program.lower(platform)


class ScriptedStep:
    """A step for agents that speak in token ids. Nothing ends a call early, so each has the length that it asks for."""

    def __init__(self, config: Config, mesh: Mesh, abstract: Decoder, policy: Decoder) -> None:
        """It takes over the memory of `policy`. A rollout may make `config.agent.max_turns` calls."""
        no_stops = stop_table([" "] * abstract.architecture.known_tokens, (), ())
        self._sampler = _TimedSampler(config, mesh, (), no_stops, is_recurrent=abstract.backend.is_recurrent)
        self._step = CompiledStep(self._sampler, abstract, TracedParts(config, config.agent.max_turns))
        self._step.start_from(policy)

    def compile(self) -> jax.stages.Compiled:
        return self._step.program.compiled

    def run(self, groups: Groups, on_finish: Callable[[], None] = lambda: None) -> tuple[Rollouts, dict[str, Any]]:
        """Takes a step, and returns this host's rollouts and the metrics. Each rollout's end calls `on_finish`."""
        return self._step(1, groups, on_finish)

    @property
    def policy(self) -> Decoder:
        return self._step.state["policy"].weights

    @property
    def sampling_seconds(self) -> dict[str, float]:
        """The time spent in "prefill", in "decode" and on the "host". Mixed passes count as decoding."""
        return self._sampler.seconds


class _TimedSampler(Sampler):
    """Hands each round's orders over in two halves, so that the host sees where prefill ends and decoding starts."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._second_half: dict[int, Orders] = {}
        self._prefilled: dict[int, Array] = {}
        self._last_lap: float | None = None

    def exchange(self, shard: int, report: Report) -> Orders:
        if shard in self._second_half:
            self._lap(shard, "prefill")
            self._prefilled[shard] = report.busy.copy()
            return self._second_half.pop(shard)
        self._lap(shard, "decode")
        orders = super().exchange(shard, report._replace(busy=report.busy + self._prefilled.get(shard, 0)))
        self._lap(shard, "host")
        if self.layout.mixed:
            self._lap(shard, "prefill")
            return orders
        self._second_half[shard] = orders._replace(prefill_passes=0, swaps=0 if self.layout.parked_states else None)
        return orders._replace(decode_steps=0, unfinished=True)

    def _lap(self, shard: int, phase: str) -> None:
        """Adds the time since the last lap to a phase. Only this host's first shard keeps time."""
        if shard == min(self.schedulers):
            now = time.perf_counter()
            self.seconds[phase] += now - (self._last_lap or now)
            self._last_lap = now
