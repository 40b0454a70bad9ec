"""Where a step's time goes: a profiler trace, and the device's own peak speed."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from mrsearch_jax.errors import UserError


def trace_folder(folder: Path | None) -> Path | None:
    """Makes the folder and returns it. Call this before the work, since the profiler would fail only after it."""
    if folder is not None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UserError(f"cannot write to the --profile folder {folder}: {error.strerror}") from error
    return folder


@contextmanager
def tracing(folder: Path | None) -> Iterator[None]:
    """Writes a profiler trace of the block into `folder`, if there is one."""
    if folder is None:
        yield
        return
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the callbacks that it is to time
    with jax.profiler.trace(folder, profiler_options=options):
        yield


def peak_operations_per_second(mesh: Mesh, dtype: str, hosts: int = 0) -> float:
    """Returns the FLOP/s of the whole mesh, from the fastest of ten large square matmuls on one device."""
    is_cpu = jax.default_backend() == "cpu"
    size = 2048 if is_cpu else 8192
    copies = (hosts or jax.process_count()) if is_cpu else mesh.size  # CPU devices share their host's cores
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    return copies * 2 * size**3 / least_seconds(jax.jit(lambda x: jnp.dot(x, x)), matrix)


def least_seconds(function: Callable[..., Any], *arguments: Any, tries: int = 10) -> float:
    """Returns the time of the fastest of several calls."""
    seconds = []
    for _ in range(tries):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        seconds.append(time.perf_counter() - start)
    return min(seconds)
