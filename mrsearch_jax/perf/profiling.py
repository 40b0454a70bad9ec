"""Where a step's time goes: a profiler trace, a sampler that times its phases, and the device's own peak speed."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from mrsearch_jax.engine.messages import Array, Orders, Report
from mrsearch_jax.errors import UserError
from mrsearch_jax.step.sampler import Sampler


def trace_folder(folder: Path | None) -> Path | None:
    """Made before the work starts, because the profiler would fail only after it."""
    if folder is not None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UserError(f"cannot write to the --profile folder {folder}: {error.strerror}") from error
    return folder


@contextmanager
def tracing(folder: Path | None) -> Iterator[None]:
    if folder is None:
        yield
        return
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the callbacks that it is to time
    with jax.profiler.trace(folder, profiler_options=options):
        yield


class TimedSampler(Sampler):
    """Hands each round's orders over in two halves, so that the host sees where prefill ends and decoding starts.

    Mixed passes count as decoding.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._second_half: dict[int, Orders] = {}
        self._prefilled: dict[int, Array] = {}
        self._last: float | None = None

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
        self._second_half[shard] = orders._replace(prefill_passes=0)
        return orders._replace(decode_steps=0, unfinished=True)

    def _lap(self, shard: int, phase: str) -> None:
        if shard == min(self.schedulers):
            now = time.perf_counter()
            self.seconds[phase] += now - (self._last or now)
            self._last = now


def peak_operations_per_second(mesh: Mesh, dtype: str, hosts: int = 0) -> float:
    """From the best of ten products of large square matrices on one device. CPU devices share their host's cores."""
    size, copies = (2048, hosts or jax.process_count()) if jax.default_backend() == "cpu" else (8192, mesh.size)
    matrix, square = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(lambda x: jnp.dot(x, x))
    return copies * 2 * size**3 / least_seconds(square, matrix)


def least_seconds(function: Callable[..., Any], *arguments: Any, tries: int = 10) -> float:
    seconds = []
    for _ in range(tries):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        seconds.append(time.perf_counter() - start)
    return min(seconds)
