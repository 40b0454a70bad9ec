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
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from mrsearch_jax.config.engine import EngineOptions
from mrsearch_jax.config.fields import AnyConfig, Config
from mrsearch_jax.config.loading import changed
from mrsearch_jax.engine.host import Host
from mrsearch_jax.engine.requests import Agent, Generate, UseTool
from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.attention import KERNEL_HEAD_WIDTHS, Attention
from mrsearch_jax.model.attention.plain import PlainAttention
from mrsearch_jax.model.decoder import Decoder, abstract_decoder
from mrsearch_jax.model.kernels import Target, choose_backend
from mrsearch_jax.model.sharding import OWN_ROWS, make_mesh
from mrsearch_jax.perf.kernel_checks import Heads, Wrong, check_cache, check_rows, one_device
from mrsearch_jax.perf.plan import architecture_of, index_shape
from mrsearch_jax.perf.price import CALLBACK_SECONDS
from mrsearch_jax.perf.profiling import least_seconds, peak_operations_per_second
from mrsearch_jax.perf.slices import chip_of
from mrsearch_jax.perf.steps import ScriptedStep
from mrsearch_jax.perf.tuning import Tuner, sensitive_weights
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.paths import Scratch, reachable
from mrsearch_jax.runtime.threads import in_background
from mrsearch_jax.sizing.choice import Hardware, check_fits, sized
from mrsearch_jax.tasks.retrieval import open_search
from mrsearch_jax.workdir.folder import Workdir, check_shared

_ROUNDS = 50
_VOCABULARY = 512
_NO_KERNELS = "--config.engine.kernels=False"
_TPU_FIELDS = ("skip_blocks", "cache_kernel")  # they change nothing on other devices


class Check(NamedTuple):
    name: str
    run: Callable[[], str]  # returns what it measured, or raises
    remedy: str = ""  # the flags that avoid what it tries


class Result(NamedTuple):
    name: str
    passed: bool
    seconds: float
    detail: str


class Stuck(UserError):
    """A check is still running, and holds the devices."""


def run_parts(checks: list[Check], limit: float) -> Iterator[Result]:
    """Runs the checks on every host, each for at most `limit` seconds. A check passes if it does on all hosts."""
    for check in checks:
        start = time.perf_counter()
        remedy = f". To avoid it: {check.remedy}" if check.remedy else ""
        future = in_background(_on_every_host, check)
        if futures.wait([future], limit).not_done:
            raise Stuck(f"the check of {check.name} did not end within {limit:g} s (see --limit){remedy}")
        passed, detail = future.result()
        yield Result(check.name, passed, time.perf_counter() - start, detail if passed else detail + remedy)


def _on_every_host(check: Check) -> tuple[bool, str]:
    """Returns whether the check passed everywhere, and either the first host's result or the first failure."""
    try:
        outcome = (True, check.run())
    except Outage:
        raise
    except Exception as error:  # the compiler's and the runtime's too
        outcome = (False, str(error) if isinstance(error, Wrong | UserError) else f"{error!r:.500}")
    outcomes = multihost.gather(outcome)
    for host, (passed, detail) in enumerate(outcomes):
        if not passed:
            return False, f"on host {host}: {detail}" if len(outcomes) > 1 else detail
    return outcomes[0]


class Trial:
    """The checks. They use the mesh, type and engine paths of `config`, on a small model with random weights."""

    def __init__(self, config: AnyConfig, workdir: str | None) -> None:
        self._asked = changed(config)
        self._workdir = workdir
        self._hardware = Hardware.found()
        self._index_numbers = math.prod(index_shape(self._asked))
        self.architecture = architecture_of(self._asked)
        self.sized = sized(self._asked, self.architecture, self._hardware, self._index_numbers)
        self._mesh = make_mesh(**self.sized.mesh)
        multihost.check_mesh(self._mesh)
        self._chip = chip_of(self._mesh.devices.flat[0].device_kind)
        self._config = self._small_config()
        self._abstract = abstract_decoder(self._small_architecture(), self._mesh, self._config)

    def _small_config(self) -> Config:
        small_engine = {"slots": 4, "prefill_tokens": 32, "micro_batch_tokens": 0, "cache_tokens": 0}
        fields = {
            "questions_per_step": self._mesh.shape["data"],
            "group_size": 6,
            "episodes": 1,
            "context_tokens": 128,
            "ppo.mini_batches": 1,
            "optimizer.learning_rate": 1e-3,
            "agent.max_turns": 2,
            "dtype": self.sized.dtype,
            "deterministic": self.sized.deterministic,
            "engine": self.sized.engine.to_dict() | small_engine,
        }
        return changed(Config(), fields)

    def _small_architecture(self) -> Architecture:
        """Returns a small model of the real one's family. Its heads are as wide, since that decides the kernels."""
        real = self.architecture
        model_axis = self._mesh.shape["model"]
        net = real.delta_net and dataclasses.replace(real.delta_net, key_heads=model_axis, value_heads=2 * model_axis)
        return dataclasses.replace(
            real,
            layers=max(2, len(real.period)),
            width=128,
            mlp_width=256,
            heads=2 * model_axis,
            kv_heads=model_axis,
            head_width=real.head_width if real.head_width in KERNEL_HEAD_WIDTHS else 128,
            vocabulary=_VOCABULARY,
            known_tokens=_VOCABULARY,
            tied_head=False,
            rope_scaling=None,
            delta_net=net,
        )

    def parts(self) -> list[Check]:
        """Returns all the checks but the tuning, in the order to run them."""
        remedy = self._plainer_paths()
        checks = [
            Check("memory", self._memory),
            Check("callbacks", self._callbacks, "--config.mesh.model=1" if self._mesh.shape["model"] > 1 else ""),
            Check("rates", self._rates),
            *self._kernel_checks(),
            Check("step", self._step, remedy),
            Check("log-probabilities", self._log_probabilities, remedy),
            Check("checkpoint", self._checkpoint),
        ]
        if self._asked.search and not self._asked.data.corpus:
            checks.append(Check("retriever", self._retriever))
        return checks

    def _plainer_paths(self) -> str:
        """Returns the flags that turn off the faster paths which the step takes on these devices."""
        engine = self._config.engine
        backend = self._abstract.backend
        flags = [
            f"--config.engine.{name}={spec.default}"
            for name, spec in EngineOptions.specs()
            if spec.untried and engine[name] != spec.default and (backend.platform == "tpu" or name not in _TPU_FIELDS)
        ]
        remedies = [" ".join(flags)] if flags else []
        if type(backend.attention) is not PlainAttention:
            remedies.append(_NO_KERNELS)
        return ", or else ".join(remedies)

    def _kernel_checks(self) -> Iterator[Check]:
        """Yields a check of each kernel that the config uses, or would fall back on. A CPU interprets the TPU's."""
        target = self._hardware.target
        config = self.sized
        model_axis = self._mesh.shape["model"]
        architecture = self.architecture
        if target.platform == "cpu":
            target = Target("tpu", interpret=True)
            architecture = self._abstract.architecture
            page_tokens = max(config.engine.page_tokens, 16)
            config = config.with_values({"dtype": "auto", "engine.page_tokens": page_tokens, "engine.cache_block": 512})
        heads = Heads(
            queries=architecture.heads // model_axis,
            keys=max(architecture.kv_heads // model_axis, 1),
            width=architecture.head_width,
            dtype=target.compute_dtype(config.dtype),
        )

        def attention_with(**engine: Any) -> Attention:
            other = config.with_values({f"engine.{name}": value for name, value in engine.items()})
            return choose_backend(target, architecture, model_axis, other).attention

        def rows(**engine: Any) -> str:
            with self._abstract.precision():
                rate = check_rows(attention_with(**engine), heads, config.context_tokens)
            return self._beside_peak(rate, self._peak_flops, "TFLOP/s") if rate else "interpreted"

        def cache(**engine: Any) -> str:
            with self._abstract.precision():
                rate = check_cache(attention_with(**engine), heads, config.engine.page_tokens)
            return self._beside_peak(rate, "memory_bandwidth", "GB/s") if rate else "interpreted"

        if type(attention_with()) is PlainAttention:
            return
        if target.platform == "gpu":
            yield Check("flash attention", rows, _NO_KERNELS)
            yield Check("paged attention", cache, _NO_KERNELS)
            return
        yield Check("splash attention", functools.partial(rows, skip_blocks=False), _NO_KERNELS)
        if config.engine.skip_blocks:
            yield Check("block skipping", rows, "--config.engine.skip_blocks=False")
        yield Check("paged attention", functools.partial(cache, cache_kernel="paged"), _NO_KERNELS)
        if config.engine.cache_kernel == "ragged":
            yield Check("ragged attention", cache, "--config.engine.cache_kernel=paged")

    @property
    def _peak_flops(self) -> str:
        return "float32_flops" if self._abstract.dtype == "float32" else "flops"

    def _beside_peak(self, measured: float, peak: str, unit: str) -> str:
        """Returns a measured rate as text, beside the field `peak` of the chip's specification, if that is known."""
        scale = 1e12 if unit.startswith("T") else 1e9
        digits = 2 if measured < 10 * scale else 0
        published = f" (peak: {getattr(self._chip, peak) / scale:,.0f})" if self._chip else ""
        return f"{measured / scale:,.{digits}f} {unit}{published}"

    def _memory(self) -> str:
        check_fits(self.sized, self.architecture, self._hardware, self._index_numbers)
        mesh = self.sized.mesh
        engine = self.sized.engine
        remat = "on" if engine.remat else "off"
        return f"{self._abstract.dtype}, mesh {mesh.data} x {mesh.model}, {engine.slots} slots, remat {remat}"

    def _callbacks(self) -> str:
        host = Host(self._mesh)
        shards = self._mesh.shape["data"]

        def loop(rounds: jax.Array) -> jax.Array:
            def exchange(_: jax.Array, totals: jax.Array) -> jax.Array:
                return host.call(lambda shard, total: total + shard + 1, totals, 0)[0]

            return jax.lax.fori_loop(0, rounds, exchange, jnp.zeros(shards, jnp.int32))

        with jax.set_mesh(self._mesh):
            run = jax.jit(loop, out_shardings=P())
            totals = np.asarray(run(_ROUNDS))
            seconds = least_seconds(run, _ROUNDS, tries=1)
        if host.error or (totals != _ROUNDS * np.arange(1, shards + 1)).any():
            raise Wrong(f"replies from the hosts were lost: {host.error or totals.tolist()}")
        return f"{1e3 * seconds / _ROUNDS:.2f} ms each (priced: {1e3 * CALLBACK_SECONDS:g})"

    def _device_flops(self) -> float:
        with jax.set_mesh(alone := one_device()), self._abstract.precision():
            return peak_operations_per_second(alone, self._abstract.dtype, hosts=1)

    def _rates(self) -> str:
        mesh = self._mesh
        size = 2**20 if jax.default_backend() == "cpu" else 2**27  # float32 numbers
        with jax.set_mesh(one_device()):
            memory = 8 * size / least_seconds(jax.jit(jnp.negative), jnp.ones(size))
        found = [
            "matmuls " + self._beside_peak(self._device_flops(), self._peak_flops, "TFLOP/s"),
            "memory " + self._beside_peak(memory, "memory_bandwidth", "GB/s"),
        ]
        if mesh.size > 1:
            share = size // mesh.size
            parts = jax.jit(lambda: jnp.ones((mesh.size, share)), out_shardings=NamedSharding(mesh, OWN_ROWS))()
            seconds = least_seconds(jax.jit(jnp.negative, out_shardings=NamedSharding(mesh, P())), parts)
            received = 4 * share * (mesh.size - 1)
            found.append("all-gather " + self._beside_peak(received / seconds, "link_bandwidth", "GB/s"))
        return ", ".join(found)

    @functools.cached_property
    def _weights(self) -> Decoder:
        return sensitive_weights(self._abstract)

    @functools.cached_property
    def _stepped(self) -> tuple[dict[str, float], Decoder]:
        """The metrics of one step, and the weights after it."""

        def agent(question: int, member: int) -> Agent[None]:
            prompt, reply = (np.random.default_rng(seed).integers(_VOCABULARY, size=70) for seed in (question, member))
            context = tuple(prompt.tolist())
            context += (yield Generate(context, 3 + member)).ids
            context += yield UseTool(list, tuple(reply[: 20 + member].tolist()))
            call = yield Generate(context, 12)
            call.reward = member % 2

        config = self._config
        step = ScriptedStep(config, self._mesh, self._abstract, jax.tree.map(jnp.copy, self._weights))
        groups = [[agent(q, g) for g in range(config.group_size)] for q in range(config.questions_per_step)]
        _, metrics = step.run(groups)
        return metrics, step.policy

    def _step(self) -> str:
        metrics, after = self._stepped
        moved = _largest_difference(after, self._weights)
        if not (0 < metrics["grad_norm"] < math.inf and 0 < moved < 2 * self._config.optimizer.learning_rate):
            raise Wrong(f"the gradient's norm is {metrics['grad_norm']:.3g}, and weights moved by up to {moved:.3g}")
        return f"the gradient's norm is {metrics['grad_norm']:.3g}"

    def _log_probabilities(self) -> str:
        is_exact = self._abstract.dtype == "float32" and self._abstract.backend.platform == "cpu"
        limit = 1e-4 if is_exact else 0.03
        gap = self._stepped[0]["log_prob_gap"]
        found = f"the sampler's and the trainer's differ by {gap:.1e} on average; the limit is {limit:g}"
        if not gap <= limit:
            raise Wrong(found)
        return found

    def tuning(self, tuner: Tuner, limit: float) -> Check:
        """Returns the check that runs the tuner."""

        def tune() -> str:
            if max(multihost.gather(tuner.first_trial_operations() / self._device_flops())) > limit / 8:
                return "NOT TRIED: these devices would take too long for the model's real shapes (see --limit)"
            return tuner.run(0.7 * limit)

        return Check("tuning", tune, "--no-tuning")

    def _retriever(self) -> str:
        with open_search(self._asked, Path(), "") as retriever:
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
            workdir = Workdir(folder)
            workdir.save(1, {"policy": {"weights": self._weights}}, keep=1)
            restored = workdir.restore(1, {"policy": {"weights": self._abstract}})["policy"]["weights"]
            if _largest_difference(restored, self._weights):
                raise Wrong("the restored weights are not those that were saved")
            return f"saved and restored in {folder.parent}"
        finally:
            if multihost.is_first():
                folder.rmtree(missing_ok=True)


def _largest_difference(a: Any, b: Any) -> float:
    def largest(a: list[jax.Array], b: list[jax.Array]) -> jax.Array:
        return jnp.stack([abs(x - y).max() for x, y in zip(a, b, strict=True)]).max()

    return float(jax.jit(largest)(jax.tree.leaves(a), jax.tree.leaves(b)))
