"""The engine, set up for one model and config. `SamplingLoop` is its traced half, and `Sampler` the host's."""

import contextlib
import dataclasses
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.running_tools import OnDevices
from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.config.fields import Config
from mrsearch_jax.config.sections import SamplingOptions
from mrsearch_jax.engine.host import Host
from mrsearch_jax.engine.lookup import DeviceIndex, abstract_index, load_index
from mrsearch_jax.engine.machine import Sampling, Totals, sample_rollouts
from mrsearch_jax.engine.messages import Layout, Orders, Report
from mrsearch_jax.engine.packing import Row, Segment, segments_of
from mrsearch_jax.engine.requests import Call, Generate, Rollout, Score
from mrsearch_jax.engine.scheduler import OnGroup, Scheduler
from mrsearch_jax.engine.stops import stop_table
from mrsearch_jax.model.attention import whole_blocks
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.sharding import with_shardings
from mrsearch_jax.rl.gradients import target_log_probs
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.threads import Workers
from mrsearch_jax.sizing.memory import parked_states
from mrsearch_jax.step.handle import Rows
from mrsearch_jax.step.programs import Program, shared_program, unless_off
from mrsearch_jax.step.rollouts import Groups, Rollouts

_TOOL_THREADS = 32
_SPARE_ROWS = 13  # that a lookup gives beyond the top k, because the devices' scores are rounded

# Training, its evaluations and its forks share one copy.
_indexes = weakref.WeakValueDictionary[tuple[str, str, Mesh], DeviceIndex]()


class SamplingInputs(NamedTuple):
    """The arguments of a program that sampling needs besides the weights."""

    seed: Any
    step: Any
    stop_table: Any
    search_index: DeviceIndex | None  # with search on the devices


@dataclass(frozen=True)
class SamplingLoop:
    """The traced half of a `Sampler`: all that a program takes from it."""

    layout: Layout
    scores: tuple[str, ...]  # the models that agents may ask to score

    def __call__(
        self, host: Host, section: SamplingOptions, models: Mapping[str, Decoder], inputs: SamplingInputs
    ) -> tuple[Totals, jax.Array]:
        """Returns the totals of all that was sampled, and a fault flag. `section` is `sampling` or `eval_sampling`."""

        def answer_scores(fault: jax.Array) -> jax.Array:
            for name in self.scores:
                fault |= self._answer_scores(host, name, models[name], fault)
            return fault

        return sample_rollouts(
            models["policy"],
            jax.random.fold_in(jax.random.key(inputs.seed), inputs.step),
            inputs.stop_table,
            inputs.search_index,
            host=host,
            exchange=lambda shard, report: host.state.exchange(shard, report),
            layout=self.layout,
            sampling=Sampling(unless_off(section.temperature), unless_off(section.top_p), section.top_k),
            after_round=answer_scores,
        )

    @jax.named_scope("score")
    def _answer_scores(self, host: Host, name: str, model: Decoder, fault: jax.Array) -> jax.Array:
        """Answers the `Score` requests for one model, between two rounds of sampling. Returns a fault flag."""
        is_first = name == self.scores[0]

        def select(shard: int, _: np.ndarray) -> list[Segment]:
            return host.state.sequences_to_score(shard, name, take_new=is_first)

        def log_probs(row: Row) -> jax.Array:
            return target_log_probs(model, row.tokens, row.positions, row.targets, row.records >= 0, 1.0)

        def receive(shard: int, record: int, _: Call, numbers: np.ndarray) -> None:
            host.state.answer_score(shard, record, numbers)

        rows = Rows(host, whole_blocks(self.layout.context_tokens), model.backend)
        return rows.score(select, host.per_shard(fault), log_probs, receive)


def layout_of(config: Config, stops: tuple[str, ...], is_recurrent: bool = False) -> Layout:
    engine = config.engine
    sizes = (engine.slots, config.context_tokens, engine.page_tokens, engine.prefill_tokens)
    return Layout(*sizes, stops, engine.mixed_passes, engine.cache_tokens, parked_states(config) if is_recurrent else 0)


@functools.lru_cache(maxsize=4)
def _stop_table(chat: Chat, stops: tuple[str, ...], quoting: str) -> np.ndarray:
    return stop_table(chat.token_texts(), stops, chat.end_tokens, quoting)


def _on_devices(search: OnDevices, dtype: str, mesh: Mesh) -> DeviceIndex:
    passages = search.index
    key = (passages.contents, dtype, mesh)
    index = _indexes.get(key) or load_index(passages.vectors, abstract_index(passages.shape, dtype, mesh))
    _indexes[key] = index
    return index


class Sampler:
    """The host's half of sampling. It gives each data shard a scheduler, and is the state that callbacks work on."""

    rollouts: Rollouts  # of the program that is running

    @classmethod
    def for_agent(cls, config: Config, mesh: Mesh, spec: RolloutSpec, is_recurrent: bool) -> Self:
        """Returns a sampler whose calls end at the closing tags of the agent in `spec`. `config` has all its sizes."""
        stops = tuple(f"</{tag}>" for tag in spec.tags)
        index = _on_devices(spec.on_devices, config.search_options.device_dtype, mesh) if spec.on_devices else None
        table = _stop_table(spec.chat, stops, spec.calls.quoting)
        return cls(config, mesh, stops, table, spec.scores, index, is_recurrent)

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        stops: tuple[str, ...],
        stop_table: np.ndarray,
        scores: Sequence[str] = (),
        index: DeviceIndex | None = None,
        is_recurrent: bool = False,  # the policy has recurrent layers
    ) -> None:
        multihost.check_mesh(mesh)
        self.config = config
        self.mesh = mesh
        self.stop_table = stop_table
        self.index = index
        self.layout = layout_of(config, stops, is_recurrent)
        if index:
            candidates = config.search_depth + _SPARE_ROWS
            self.layout = dataclasses.replace(self.layout, vector_width=index.vectors.shape[2], candidates=candidates)
        self.loop = SamplingLoop(dataclasses.replace(self.layout, stops=()), tuple(scores))
        self.schedulers: dict[int, Scheduler] = {}  # of this host's data shards
        self.signals_seen: set[str] = set()  # the names of the signals that any call has had
        self._being_scored: dict[int, list[tuple[Rollout, Score]]] = {}  # by shard

    def inputs(self, step: int) -> SamplingInputs:
        return SamplingInputs(np.int32(self.config.seed), np.int32(step), self._device_stop_table, self.index)

    @property
    def abstract_inputs(self) -> SamplingInputs:
        """The shapes and shardings of `inputs`."""
        number = jax.ShapeDtypeStruct((), np.int32)
        table = jax.ShapeDtypeStruct(self.stop_table.shape, np.int32)
        index = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), self.index)
        return with_shardings(SamplingInputs(number, number, table, None), self.mesh)._replace(search_index=index)

    @functools.cached_property
    def _device_stop_table(self) -> jax.Array:
        table = self.stop_table
        return jax.make_array_from_callback(table.shape, NamedSharding(self.mesh, P()), table.__getitem__)

    @contextlib.contextmanager
    def scheduling(
        self, rollouts: Rollouts, on_finish: Callable[[], None], on_group: OnGroup = lambda _: None
    ) -> Iterator[None]:
        """Makes `rollouts` those that the next run of a program works on."""
        self.rollouts = rollouts
        with contextlib.closing(Workers(_TOOL_THREADS)) as workers:
            self.schedulers = {
                shard: Scheduler(
                    self.layout,
                    [] if rollouts.is_played else share,
                    workers,
                    self.config.deterministic,
                    on_finish,
                    on_group,
                )
                for shard, share in rollouts.by_shard.items()
            }
            yield
        for scheduler in self.schedulers.values():
            rollouts.counts.update(scheduler.counts)

    def exchange(self, shard: int, report: Report) -> Orders:
        return self.schedulers[shard].exchange(report)

    def sequences_to_score(self, shard: int, model: str, take_new: bool) -> list[Segment]:
        """Returns a sequence for each waiting `Score` request that is meant for `model`."""
        if take_new:
            self._being_scored[shard] = self.schedulers[shard].take_scores()
        segments = []
        for record, (_, request) in enumerate(self._being_scored[shard]):
            if request.model == model:
                segments += segments_of([(record, Call.of(Generate(request.context, 0), request.ids))])
                self.schedulers[shard].counts.update(scored_tokens=len(request.ids))
        return segments

    def answer_score(self, shard: int, record: int, log_probs: np.ndarray) -> None:
        rollout, _ = self._being_scored[shard][record]
        self.schedulers[shard].answer(rollout, log_probs)

    def program(self, models: Mapping[str, Decoder]) -> Program:
        """Returns the program that samples without training, under `config.eval_sampling`."""
        loop = self.loop

        def sample(host: Host, section: Any, models: dict[str, Decoder], inputs: SamplingInputs) -> jax.Array:
            with models["policy"].precision():
                return loop(host, section, models, inputs)[1]

        like = (with_shardings(self._needed(models), self.mesh), self.abstract_inputs)
        options = models["policy"].backend.compiler_options
        return shared_program(loop, sample, self.mesh, self.config.eval_sampling, like, compiler_options=options)

    def _needed(self, models: Mapping[str, Decoder]) -> dict[str, Decoder]:
        return {name: models[name] for name in ("policy", *self.loop.scores)}

    def run(
        self,
        models: Mapping[str, Decoder],
        groups: Groups,
        on_finish: Callable[[], None] = lambda: None,
        first: int = 0,
    ) -> Rollouts:
        """Samples with `program`. It has the draws of step 0, which never trains, and numbers rollouts from `first`."""
        program = self.program(models)
        rollouts = Rollouts.of_agents(groups, self.mesh, first)
        with self.scheduling(rollouts, on_finish):
            fault, error = program.run(self, self.config.eval_sampling, self._needed(models), self.inputs(step=0))
        if fault:
            multihost.raise_together(error)
        return rollouts

    def counts(self) -> dict[str, int]:
        """Returns the work that all hosts did in the last run."""
        counts = sum(multihost.gather(self.rollouts.counts), Counter())
        names = ["prefilled_tokens", "reused_tokens", "trained_rows", "trained_row_tokens"]
        if self.loop.scores:
            names.append("scored_tokens")
        return {name: counts[name] for name in names}
