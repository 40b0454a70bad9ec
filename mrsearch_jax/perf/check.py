"""`mrsearch check`: a few minutes' trial of all that a run asks of the devices and hosts, before it spends hours."""

import dataclasses
import functools
import math
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from mrsearch_jax.config.engine import EngineOptions
from mrsearch_jax.config.fields import AnyConfig, Config
from mrsearch_jax.config.loading import changed
from mrsearch_jax.engine.host import Host
from mrsearch_jax.engine.requests import Agent, Generate, UseTool
from mrsearch_jax.engine.stops import stop_table
from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.decoder import Decoder, abstract_decoder
from mrsearch_jax.model.sharding import OWN_ROWS, make_mesh, shardings_of
from mrsearch_jax.perf.kernel_checks import Wrong, check_cache, check_rows, one_device
from mrsearch_jax.perf.plan import architecture_of, index_shape
from mrsearch_jax.perf.price import CALLBACK_SECONDS
from mrsearch_jax.perf.profiling import least_seconds, peak_operations_per_second
from mrsearch_jax.perf.slices import chip_of
from mrsearch_jax.perf.tuning import Tuner
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.paths import Scratch, reachable
from mrsearch_jax.runtime.threads import in_background
from mrsearch_jax.sizing.choice import Hardware, check_fits, sized
from mrsearch_jax.step.compiled_step import CompiledStep
from mrsearch_jax.step.parts import TracedParts
from mrsearch_jax.step.sampler import Sampler
from mrsearch_jax.tasks.retrieval import open_search
from mrsearch_jax.workdir.folder import Workdir, check_shared

_ROUNDS = 50
_VOCABULARY = 512
_NO_KERNELS = "--config.engine.kernels=False"


class Part(NamedTuple):
    name: str
    run: Callable[[], str]  # returns what it measured, or raises
    remedy: str = ""


class Result(NamedTuple):
    name: str
    passed: bool
    seconds: float
    detail: str


class Stuck(UserError):
    """A part is still running, and holds the devices."""


def run_parts(parts: list[Part], limit: float) -> Iterator[Result]:
    """On every host. A part passes if it does on all."""

    def attempt(part: Part) -> tuple[bool, str]:
        try:
            outcome = True, part.run()
        except Outage:
            raise
        except Exception as error:  # the compiler's and the runtime's too
            outcome = False, str(error) if isinstance(error, Wrong | UserError) else f"{error!r:.500}"
        outcomes = multihost.gather(outcome)
        failures = (
            f"on host {host}: " * (len(outcomes) > 1) + why for host, (ok, why) in enumerate(outcomes) if not ok
        )
        return (False, failure) if (failure := next(failures, None)) is not None else outcomes[0]

    for part in parts:
        start, remedy = time.perf_counter(), part.remedy and f". To avoid it: {part.remedy}"
        if futures.wait([future := in_background(attempt, part)], limit).not_done:
            raise Stuck(f"the check of {part.name} did not end within {limit:g} s (see --limit){remedy}")
        passed, detail = future.result()
        yield Result(part.name, passed, time.perf_counter() - start, detail + remedy * (not passed))


class Trial:
    """With the mesh, type and engine paths of `config`, on a small model with random weights."""

    def __init__(self, config: AnyConfig, workdir: str | None) -> None:
        self._searching, self._workdir = changed(config), workdir
        self.architecture, hardware = architecture_of(self._searching), Hardware.found()
        index_numbers = math.prod(index_shape(self._searching))
        self.sized = config = sized(self._searching, self.architecture, hardware, index_numbers)
        self._check_fits = functools.partial(check_fits, config, self.architecture, hardware, index_numbers)
        self._mesh = make_mesh(**config.mesh)
        multihost.check_mesh(self._mesh)
        shards, heads = self._mesh.shape["data"], self._mesh.shape["model"]
        engine = config.engine.to_dict() | {
            "slots": 4,
            "prefill_tokens": 32,
            "micro_batch_tokens": 0,
            "cache_tokens": 0,
        }
        fields = {"questions_per_step": shards, "group_size": 6, "episodes": 1, "context_tokens": 128}
        fields |= {"ppo.mini_batches": 1, "optimizer.learning_rate": 1e-3, "agent.max_turns": 2}
        fields |= {"dtype": config.dtype, "deterministic": config.deterministic}
        self._config = changed(Config(), fields | {"engine": engine})
        shape = Architecture(
            2, 128, 256, 2 * heads, heads, 128, _VOCABULARY, _VOCABULARY, True, False, False, 1e4, 1e-6
        )
        self._abstract = abstract_decoder(shape, self._mesh, self._config)
        self._chip = chip_of(self._mesh.devices.flat[0].device_kind)

    def parts(self) -> list[Part]:
        engine = self._config.engine
        paths = [(name, spec.default) for name, spec in EngineOptions.specs() if spec.untried]
        older = [f"--config.engine.{name}={default}" for name, default in paths if engine[name] != default]
        remedy = ", or else ".join(filter(None, [" ".join(older), _NO_KERNELS * engine.kernels]))
        return [
            Part("memory", self._memory),
            Part("callbacks", self._callbacks, "--config.mesh.model=1" * (self._mesh.shape["model"] > 1)),
            Part("rates", self._rates),
            *(self._kernel_parts() if engine.kernels else []),
            Part("step", self._step, remedy),
            Part("log-probabilities", self._log_probabilities, remedy),
            Part("checkpoint", self._checkpoint),
            *[Part("retriever", self._retriever)] * bool(self._searching.search and not self._searching.data.corpus),
        ]

    def _kernel_parts(self) -> Iterator[Part]:
        """Those that the config uses, and those that it would fall back on."""
        engine, backend = self._config.engine, self._abstract.backend
        if backend.platform == "cpu":
            backend = dataclasses.replace(backend, platform="tpu", kernels=True, interpret=True)

        def rows(skip_blocks: bool) -> str:
            rate = check_rows(backend, skip_blocks)
            return self._beside(rate, "operations", 1e12, "TFLOP/s") if rate else "interpreted"

        def cache(kernel: str) -> str:
            rate = check_cache(backend, kernel, max(engine.page_tokens, 16))
            return self._beside(rate, "memory_bytes", 1e9, "GB/s") if rate else "interpreted"

        if backend.platform == "gpu" and backend.kernels and not backend.deterministic:
            yield Part("cuDNN attention", functools.partial(rows, False), _NO_KERNELS)
        if backend.platform != "tpu":
            return
        yield Part("splash attention", functools.partial(rows, False), _NO_KERNELS)
        if engine.skip_blocks:
            yield Part("block skipping", functools.partial(rows, True), "--config.engine.skip_blocks=False")
        yield Part("paged attention", functools.partial(cache, "paged"), _NO_KERNELS)
        if engine.cache_kernel == "ragged":
            yield Part("ragged attention", functools.partial(cache, "ragged"), "--config.engine.cache_kernel=paged")

    def _beside(self, measured: float, peak: str, scale: float, unit: str) -> str:
        priced = f" (priced: {getattr(self._chip, peak) / scale:,.0f})" if self._chip else ""
        return f"{measured / scale:,.{2 if measured < 10 * scale else 0}f} {unit}{priced}"

    def _memory(self) -> str:
        self._check_fits()
        mesh, engine = self.sized.mesh, self.sized.engine
        return f"mesh {mesh.data} x {mesh.model}, {engine.slots} slots, remat {'on' if engine.remat else 'off'}"

    def _callbacks(self) -> str:
        host, shards = Host(self._mesh), self._mesh.shape["data"]

        def loop(rounds: jax.Array) -> jax.Array:
            def exchange(_: jax.Array, totals: jax.Array) -> jax.Array:
                return host.call(lambda shard, total: total + shard + 1, totals, 0)[0]

            return jax.lax.fori_loop(0, rounds, exchange, jnp.zeros(shards, jnp.int32))

        with jax.set_mesh(self._mesh):
            run = jax.jit(loop, out_shardings=P())
            totals, seconds = np.asarray(run(_ROUNDS)), least_seconds(run, _ROUNDS, tries=1)
        if host.error or (totals != _ROUNDS * np.arange(1, shards + 1)).any():
            raise Wrong(f"replies from the hosts were lost: {host.error or totals.tolist()}")
        return f"{1e3 * seconds / _ROUNDS:.2f} ms each (priced: {1e3 * CALLBACK_SECONDS:g})"

    def _rates(self) -> str:
        mesh, dtype = self._mesh, self._abstract.dtype
        size = 2**20 if self._abstract.backend.platform == "cpu" else 2**27  # float32 numbers

        with jax.set_mesh(alone := one_device()):
            products = peak_operations_per_second(alone, dtype, hosts=1)
            memory = 8 * size / least_seconds(jax.jit(jnp.negative), jnp.ones(size))
        found = ["products " + self._beside(products, "operations", 1e12, "TFLOP/s")]
        found += ["memory " + self._beside(memory, "memory_bytes", 1e9, "GB/s")]
        if mesh.size > 1:
            share = size // mesh.size
            parts = jax.jit(lambda: jnp.ones((mesh.size, share)), out_shardings=NamedSharding(mesh, OWN_ROWS))()
            seconds = least_seconds(jax.jit(jnp.negative, out_shardings=NamedSharding(mesh, P())), parts)
            found += ["all-gather " + self._beside(4 * share * (mesh.size - 1) / seconds, "link_bytes", 1e9, "GB/s")]
        return ", ".join(found)

    @functools.cached_property
    def _weights(self) -> Callable[[], Decoder]:
        like = self._abstract

        def make() -> Decoder:
            model = Decoder(like.architecture, like.dtype, nnx.Rngs(0), like.backend)
            model.layers.query[...] *= 8  # so that it matters which keys attention reads
            return model

        return jax.jit(make, out_shardings=shardings_of(like))

    @functools.cached_property
    def _stepped(self) -> tuple[dict[str, float], Decoder]:
        def agent(question: int, member: int) -> Agent[None]:
            prompt, reply = (np.random.default_rng(seed).integers(_VOCABULARY, size=70) for seed in (question, member))
            context = tuple(prompt.tolist())
            context += (yield Generate(context, 3 + member)).ids
            context += yield UseTool(list, tuple(reply[: 20 + member].tolist()))
            (yield Generate(context, 12)).reward = member % 2

        config = self._config
        stepper = CompiledStep(
            Sampler(config, self._mesh, (), stop_table([" "] * _VOCABULARY, (), ())),
            self._abstract,
            TracedParts(config, 2),
        )
        stepper.start_from(self._weights())
        groups = [[agent(q, g) for g in range(config.group_size)] for q in range(config.questions_per_step)]
        return stepper(1, groups)[1], stepper.state["policy"].weights

    def _step(self) -> str:
        metrics, after = self._stepped
        moved = _largest_difference(after, self._weights())
        if not (0 < metrics["grad_norm"] < math.inf and 0 < moved < 2 * self._config.optimizer.learning_rate):
            raise Wrong(f"the gradient's norm is {metrics['grad_norm']:.3g}, and weights moved by up to {moved:.3g}")
        return f"the gradient's norm is {metrics['grad_norm']:.3g}"

    def _log_probabilities(self) -> str:
        exact = self._abstract.dtype == "float32" and self._abstract.backend.platform == "cpu"
        gap, limit = self._stepped[0]["log_prob_gap"], 1e-4 if exact else 0.03
        found = f"the sampler's and the trainer's differ by {gap:.1e} on average; the limit is {limit:g}"
        if not gap <= limit:
            raise Wrong(found)
        return found

    def tuning(self, tuner: Tuner, limit: float) -> Part:
        def tune() -> str:
            with jax.set_mesh(alone := one_device()):
                rate = peak_operations_per_second(alone, self._abstract.dtype, hosts=1)
            if max(multihost.gather(tuner.first_trial_operations() / rate)) > limit / 8:
                return "NOT TRIED: these devices would take too long for the model's real shapes (see --limit)"
            return tuner.run(0.7 * limit)

        return Part("tuning", tune, "--no-tuning")

    def _retriever(self) -> str:
        with open_search(self._searching, Path(), "") as retriever:
            retriever.search(["Who wrote the first history of the world?"], 1)
            return f"{retriever.kind} search answers"

    def _checkpoint(self) -> str:
        scratch = Scratch()
        folder = reachable(multihost.on_first(lambda: f"{self._workdir or scratch.path}/.check-{uuid.uuid4().hex}"))
        multihost.on_first(lambda: folder.mkdir(parents=True, exist_ok=True))
        try:
            try:
                check_shared(folder)
            except UserError:
                if self._workdir:
                    raise
                return "NOT TRIED: the hosts need a --workdir that they share"
            saved, workdir = self._weights(), Workdir(folder)
            workdir.save(1, {"policy": {"weights": saved}}, keep=1)
            restored = workdir.restore(1, {"policy": {"weights": self._abstract}})["policy"]["weights"]
            if _largest_difference(restored, saved):
                raise Wrong("the restored weights are not those that were saved")
            return f"saved and restored in {folder.parent}"
        finally:
            if multihost.is_first():
                folder.rmtree(missing_ok=True)


def _largest_difference(a: Any, b: Any) -> float:
    def largest(a: list[jax.Array], b: list[jax.Array]) -> jax.Array:
        return jnp.stack([abs(x - y).max() for x, y in zip(a, b, strict=True)]).max()

    return float(jax.jit(largest)(jax.tree.leaves(a), jax.tree.leaves(b)))
