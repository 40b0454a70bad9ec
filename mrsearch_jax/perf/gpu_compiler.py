"""XLA's real GPU compiler, on a machine that need have no GPU. Every private call to JAX that this takes is here.

It needs only JAX's CUDA plugin and `ptxas`. It tells what fits and which kernels run, but nothing about their speed.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax

from mrsearch_jax.errors import UserError


class NoCompiler(UserError):
    """The compiler for a TPU or a GPU is not installed."""


class Card(NamedTuple):
    """What the compiler must know of a GPU."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int  # the most shared memory that one thread block can have


# The memory is given as ample, so that the compiler reports what a program needs, and never reshapes it to fit.
_DESCRIPTION = """
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  core_count: {multiprocessors}
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {shared_bytes}
  shared_memory_per_core: {shared_bytes}
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  fpus_per_core: 128
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  clock_rate_ghz: 1.5
  memory_bandwidth: 2000000000000
  l2_cache_size: 40000000
  device_memory_size: 1000000000000
}}
platform_name: "CUDA"
device_description_str: "{kind}"
"""


def stand_in_gpus(kind: str, card: Card, count: int) -> list[Any]:
    """Returns devices that can be compiled for, but run nothing."""
    from jax._src import xla_bridge
    from jax.experimental import topologies

    jax.devices()  # JAX looks for its plugins when it starts
    if "cuda" not in xla_bridge._backend_factories:
        raise NoCompiler("only the GPU compiler can say what fits: install the `cuda` extra, which needs no GPU")
    major, minor = card.capability
    description = _DESCRIPTION.format(
        kind=kind,
        major=major,
        minor=minor,
        features="ACCELERATED_FEATURES" if major >= 9 else "NONE",
        multiprocessors=card.multiprocessors,
        shared_bytes=1024 * card.shared_kib,
    )
    return topologies.get_topology_desc("cards", "cuda", target_config=description, topology=f"1x1x{count}").devices


def compile_for_gpus(lower: Callable[[], jax.stages.Lowered], options: dict[str, Any]) -> jax.stages.Compiled:
    """Returns the program that `lower` gives, compiled for the stand-in GPUs on which its arguments lie."""
    options = {"xla_gpu_autotune_level": 0, **options}  # choosing among cuBLAS's algorithms would mean timing them
    with _without_a_driver():
        return lower().compile(options)


@contextlib.contextmanager
def _without_a_driver() -> Iterator[None]:
    from jax._src import compiler, xla_bridge

    canonical = xla_bridge.canonicalize_platform
    compile_and_load = compiler.backend_compile_and_load

    def without_asking_a_backend(platform: str) -> str:
        return "cuda" if platform in ("gpu", "cuda") else canonical(platform)

    def without_callbacks(*arguments: Any) -> Any:
        return compile_and_load(*arguments[:4], ())  # the program will never run, so it needs no Python behind them

    with (
        mock.patch.object(xla_bridge, "canonicalize_platform", without_asking_a_backend),
        mock.patch.object(compiler, "backend_compile_and_load", without_callbacks),
    ):
        yield
