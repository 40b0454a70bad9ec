"""Compiled programs, and what decides that one is compiled again.

The schema splits the config in two. The floats, and the whole numbers marked `traced`, are arguments of a program, so a
change of them compiles nothing. The fields marked `static`, and a float at its `off` value, are built into it. A
process keeps its programs, and reuses one if the static fields and the shapes of the arguments are the same. The code
of a user can read more than the config, so a program that holds any is traced again, and must come out the same too.
"""

import ctypes
import functools
import hashlib
import platform
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from mrsearch_jax.engine.host import Host, HostState
from mrsearch_jax.schema import Section

Numbers = dict[str, Any]  # by dotted name, the fields that are arguments of a program

_KEPT = 24  # programs; the one that has lain unused for longest goes first
_programs: dict[Hashable, "Program"] = {}


def split(section: Section) -> tuple[dict[str, Any], Numbers]:
    """Returns the fields of a config, or of a section, that are built into a program, and those that it is passed."""
    static, numbers = {}, {}
    for name, spec in section.specs():
        if spec.static or (spec.off is not None and section[name] == spec.off):
            static[name] = section[name]
        elif spec.traced or isinstance(spec.default, float):
            numbers[name] = np.float32(section[name])
    return static, numbers


def unless_off(value: Any) -> jax.Array | None:
    """Returns a float of the config as traced code sees it, or None if it is at its `off` value."""
    return value if isinstance(value, jax.Array) else None


class Program:
    """`function(host, *arguments)`, traced for the shapes in `like`. The further keywords are those of `jax.jit`."""

    def __init__(self, function: Callable[..., Any], mesh: Mesh, like: tuple, **options: Any) -> None:
        self.host, self._lock = Host(mesh), threading.Lock()

        def program(*arguments: Any) -> Any:
            return function(self.host, *arguments)

        with jax.set_mesh(mesh):
            self._traced: Any = jax.jit(program, **options).trace(*like)

    def reads(self, position: int) -> bool:
        """Returns whether the program uses the leaf at this position among its flattened arguments."""
        jaxpr = self._traced.jaxpr.jaxpr
        used = [*jaxpr.outvars, *(variable for equation in jaxpr.eqns for variable in equation.invars)]
        return any(variable is jaxpr.invars[position] for variable in used)

    def digest(self) -> str:
        """Returns a digest of all that the program computes, its constants included."""
        return hashlib.sha256(self._lowered.as_text().encode()).hexdigest()

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        """For the mesh's own devices, or for another `platform`."""
        if platform == "tpu":  # the ragged kernel asks which chip a device is; JAX has no public way to say
            from jax._src.pallas.mosaic import tpu_info

            tpu_info.registry.setdefault("cpu", lambda: tpu_info.get_tpu_info_for_chip(tpu_info.ChipVersion.TPU_V5P, 2))
        with jax.set_mesh(self.host.mesh):
            return self._traced.lower(lowering_platforms=(platform,) if platform else None)

    @functools.cached_property
    def _lowered(self) -> jax.stages.Lowered:
        return self.lower()

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        """Ahead of time, from shapes alone, so that it cannot compile again."""
        compiled = self._lowered.compile()
        del self._lowered
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # or the compiler's freed heap, some 0.5 GB, stays with the process
        return compiled

    def run(self, state: HostState, *arguments: Any) -> tuple[Any, BaseException | None]:
        """Its callbacks work on `state`. Returns its results, and whatever a callback on this host raised."""
        with self._lock, jax.set_mesh(self.host.mesh):
            self.host.state, self.host.error = state, None
            try:
                return jax.block_until_ready(self.compiled(*arguments)), self.host.error
            finally:
                self.host.error = None
                del self.host.state


def shared_program(
    key: Hashable, function: Callable[..., Any], mesh: Mesh, like: tuple, has_users_code: bool = False, **options: Any
) -> Program:
    """Returns a kept `Program`, or a new one. `key` must hold all that our own code in `function` depends on."""
    leaves, structure = jax.tree.flatten(like)
    key = (key, mesh, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
    traced_again = Program(function, mesh, like, **options) if has_users_code else None
    key = (key, traced_again and traced_again.digest())
    _programs[key] = program = _programs.pop(key, None) or traced_again or Program(function, mesh, like, **options)
    if len(_programs) > _KEPT:
        del _programs[next(iter(_programs))]
    return program
