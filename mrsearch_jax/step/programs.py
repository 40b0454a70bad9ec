"""Compiled programs, and what decides that one is compiled again.

A config's floats, and its whole numbers that are declared `traced`, are arguments of a program, so a change of them
compiles nothing. Any other field is built in where the traced code reads it. A process keeps its programs, and reuses
one if the fields that it read, and the shapes of its arguments, are the same. A user's code can read more than the
config, so a program that holds any is traced again, and must come out the same.
"""

import ctypes
import functools
import hashlib
import operator
import platform
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from mrsearch_jax.engine.host import Host
from mrsearch_jax.model.sharding import with_shardings
from mrsearch_jax.schema import Section

Numbers = dict[str, Any]  # by dotted name, the fields that are arguments of a program

_KEPT = 24  # programs; the one that has lain unused for longest goes first
_programs: list[tuple[Hashable, "Program"]] = []


def numbers_of(config: Section, with_options: bool = False) -> Numbers:
    """Returns the fields of a config, or of a section, that a program is passed. A float that is `off` is not."""
    numbers = {
        name: np.float32(config[name])
        for name, spec in config.specs()
        if (spec.traced or isinstance(spec.default, float)) and config[name] != spec.off
    }
    for path, value in jax.tree.leaves_with_path(config["options"].to_dict()) if with_options else ():
        if isinstance(value, float) and all(isinstance(key, jax.tree_util.DictKey) for key in path):
            numbers["options." + jax.tree_util.keystr(path, simple=True, separator=".")] = np.float32(value)
    return numbers


def unless_off(value: Any) -> jax.Array | None:
    """Returns a float of the config as traced code sees it, or None if it is at its `off` value."""
    return value if isinstance(value, jax.Array) else None


def _with_numbers(config: Section, numbers: Numbers) -> Section:
    """Returns the config as traced code sees it."""
    own = {name: value for name, value in numbers.items() if name.startswith("options.")}
    values = {name: value for name, value in numbers.items() if name not in own}
    if own:
        values["options"] = ConfigDict(config["options"].to_dict(), type_safe=False)
        values["options"].update_from_flattened_dict(own, strip_prefix="options.")
    return config.with_values(values)


class _Watched:
    """Stands in for a section of the config, and notes in `built_in` each plain value that is read from it."""

    def __init__(self, section: Section, built_in: dict[str, Any], prefix: str = "") -> None:
        self._section = section
        self._built_in = built_in
        self._prefix = prefix

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._section, name)
        if isinstance(value, Section):
            return _Watched(value, self._built_in, f"{self._prefix}{name}.")
        if not isinstance(value, jax.Array):
            self._built_in[self._prefix + name] = value
        return value

    def __getitem__(self, name: str) -> Any:
        return operator.attrgetter(name)(self)


class Program:
    """`function(host, config, *arguments)`, traced for the shapes in `like`. `options` are those of `jax.jit`.

    The compiled program takes the config's numbers first, and then the arguments.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        mesh: Mesh,
        config: Section,
        like: tuple,
        has_users_code: bool,
        **options: Any,
    ) -> None:
        self.host = Host(mesh)
        self._lock = threading.Lock()
        self._has_users_code = has_users_code
        self._built_in: dict[str, Any] = {}  # the fields that the trace has read, with their values

        def program(numbers: Numbers, *arguments: Any) -> Any:
            seen = _with_numbers(config, numbers)
            return function(self.host, seen if has_users_code else _Watched(seen, self._built_in), *arguments)

        numbers = with_shardings(numbers_of(config, has_users_code), mesh)
        self._number_names = sorted(numbers)
        with jax.set_mesh(mesh):
            self._traced: Any = jax.jit(program, **options).trace(numbers, *like)

    def suits(self, config: Section) -> bool:
        """Returns whether `config` has the values that are built into this program."""
        return all(operator.attrgetter(name)(config) == value for name, value in self._built_in.items())

    def uses_number(self, field: str) -> bool:
        """Returns whether the program uses a field that it takes as an argument, such as `steps`."""
        jaxpr = self._traced.jaxpr.jaxpr
        argument = jaxpr.invars[self._number_names.index(field)]
        used = [*jaxpr.outvars, *(variable for equation in jaxpr.eqns for variable in equation.invars)]
        return any(variable is argument for variable in used)

    def digest(self) -> str:
        """Returns a digest of all that the program computes, its constants included."""
        return hashlib.sha256(self._lowered.as_text().encode()).hexdigest()

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        """Lowers it for the mesh's own devices, or for another `platform`."""
        if platform == "tpu":  # the ragged kernel asks which chip a device is; JAX has no public way to say
            from jax._src.pallas.mosaic import tpu_info

            tpu_info.registry.setdefault("cpu", lambda: tpu_info.get_tpu_info_for_chip(tpu_info.ChipVersion.TPU_V5P, 2))
        with jax.set_mesh(self.host.mesh):
            return self._traced.lower(lowering_platforms=(platform,) if platform else None)

    @functools.cached_property
    def _lowered(self) -> jax.stages.Lowered:
        return self.lower()

    @property
    def is_compiled(self) -> bool:
        return "compiled" in vars(self)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        """It is compiled ahead of time, from shapes alone, so that no call can compile it again."""
        compiled = self._lowered.compile()
        del self._lowered
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # or the compiler's freed heap, some 0.5 GB, stays with the process
        return compiled

    def run(self, state: Any, config: Section, *arguments: Any) -> tuple[Any, BaseException | None]:
        """Returns the program's results, and whatever a callback on this host raised. The callbacks work on `state`."""
        numbers = numbers_of(config, self._has_users_code)
        with self._lock, jax.set_mesh(self.host.mesh):
            self.host.state = state
            try:
                return jax.block_until_ready(self.compiled(numbers, *arguments)), self.host.error
            finally:
                self.host.error = None
                del self.host.state


def shared_program(
    key: Hashable,
    function: Callable[..., Any],
    mesh: Mesh,
    config: Section,
    like: tuple,
    has_users_code: bool = False,
    **options: Any,
) -> Program:
    """Returns a kept `Program`, or a new one. `key` must hold what `function` depends on besides its arguments."""

    def trace() -> Program:
        return Program(function, mesh, config, like, has_users_code, **options)

    leaves, structure = jax.tree.flatten((numbers_of(config, has_users_code), like))
    traced_again = trace() if has_users_code else None
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    key = (key, mesh, structure, shapes, traced_again and traced_again.digest())
    entry = next((entry for entry in _programs if entry[0] == key and entry[1].suits(config)), None)
    entry = entry or (key, traced_again or trace())
    _programs[:] = [*(other for other in _programs if other is not entry), entry][-_KEPT:]
    return entry[1]
