"""Compiled programs, kept for the life of the process and shared by every config that they suit.

Traced code reads the config through `Traced`, which notes each read. A float becomes an argument of the program. Any
other field is built in, so the program suits exactly those configs that agree on what it read.
"""

import ctypes
import functools
import platform
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from mrsearch_jax.config.fingerprint import code_digest
from mrsearch_jax.engine.host import Host
from mrsearch_jax.errors import UserError

_NUMBERS = 128  # the most that one program can read
_KEPT = 24  # programs; the one that has lain unused for longest goes first
_WHOLE_NUMBERS = ("steps", "optimizer.warmup_steps")  # these shape no array, so they are arguments too
_ABSENT = "<absent>"

_programs: list["Program"] = []


class Traced:
    """The config, or a section of it, as traced code sees it."""

    def __init__(self, program: "Program", config: ConfigDict, numbers: jax.Array, prefix: str = "") -> None:
        self._program, self._config, self._numbers, self._prefix = program, config, numbers, prefix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (value := self.get(name, _ABSENT)) is _ABSENT:
            raise AttributeError(f"there is no config field {self._prefix + name!r}")
        return value

    __getitem__ = __getattr__

    def __contains__(self, name: str) -> bool:
        return self.get(name, _ABSENT) is not _ABSENT

    def get(self, name: str, default: Any = None) -> Any:
        path, program = self._prefix + name, self._program
        if isinstance(value := _lookup(self._config, path), ConfigDict):
            return Traced(program, self._config, self._numbers, path + ".")
        if _is_argument(path, value):
            self._note(path, lambda config: _is_argument(path, _lookup(config, path)))
            if program.places.setdefault(path, len(program.places)) >= _NUMBERS:
                raise UserError(f"a step can read {_NUMBERS} of the config's numbers, and config.{path} is one more")
            return self._numbers[program.places[path]]
        self._note(path, lambda config: code_digest(_lookup(config, path), contents=True))
        return default if value is _ABSENT else value

    def unless(self, name: str, off: float) -> jax.Array | None:
        """None if the field has the value that switches its work off, which is then left out of the program."""
        path = self._prefix + name
        return None if self.decide(f"{path} is {off}", lambda config: config[path] == off) else self.get(name)

    def decide(self, name: str, question: Callable[[ConfigDict], Any]) -> Any:
        """The answer for the whole, plain config. The program suits others that give the same."""
        return self._note(name, question)

    def _note(self, name: str, question: Callable[[ConfigDict], Any]) -> Any:
        self._program.built_in[name] = (question, answer := question(self._config))
        return answer


def _lookup(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = config.get(name, _ABSENT) if isinstance(config, ConfigDict) else _ABSENT
    return config


def _is_argument(path: str, value: Any) -> bool:
    return isinstance(value, float) or path in _WHOLE_NUMBERS


class Program:
    """`function(host, config, *arguments)`, traced for the shapes in `like`."""

    def __init__(
        self, key: Hashable, function: Callable[..., Any], config: ConfigDict, mesh: Mesh, like: tuple, **options: Any
    ) -> None:
        self.key, self.host, self._lock = key, Host(mesh), threading.Lock()
        self.places: dict[str, int] = {}  # of each float field among the program's numbers
        self.built_in: dict[str, tuple[Callable[[ConfigDict], Any], Any]] = {}

        def program(*arguments: Any) -> Any:
            return function(self.host, Traced(self, config, arguments[-1]), *arguments[:-1])

        numbers = jax.ShapeDtypeStruct((_NUMBERS,), np.float32, sharding=NamedSharding(mesh, P()))
        with jax.set_mesh(mesh):
            self._traced: Any = jax.jit(program, **options).trace(*like, numbers)

    def suits(self, key: Hashable, config: ConfigDict) -> bool:
        return key == self.key and all(question(config) == answer for question, answer in self.built_in.values())

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        """For the mesh's own devices, or for another `platform`."""
        if platform == "tpu":  # the ragged kernel asks which chip a device is; JAX has no public way to say
            from jax._src.pallas.mosaic import tpu_info

            tpu_info.registry.setdefault("cpu", lambda: tpu_info.get_tpu_info_for_chip(tpu_info.ChipVersion.TPU_V5P, 2))
        with jax.set_mesh(self.host.mesh):
            return self._traced.lower(lowering_platforms=(platform,) if platform else None)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        """Ahead of time, from shapes alone, so that it cannot compile again."""
        compiled = self.lower().compile()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # or the compiler's freed heap, some 0.5 GB, stays with the process
        return compiled

    def run(self, served: Any, config: ConfigDict, *arguments: Any) -> tuple[Any, BaseException | None]:
        """Its callbacks reach `served`. Returns its results, and whatever a callback on this host raised."""
        numbers = np.zeros(_NUMBERS, np.float32)
        numbers[: len(self.places)] = [_lookup(config, path) for path in self.places]
        with self._lock, jax.set_mesh(self.host.mesh):
            self.host.served, self.host.error = served, None
            try:
                return jax.block_until_ready(self.compiled(*arguments, numbers)), self.host.error
            finally:
                self.host.served = self.host.error = None


def shared_program(
    key: Hashable, function: Callable[..., Any], config: ConfigDict, mesh: Mesh, like: tuple, **options: Any
) -> Program:
    """`key` must hold all that `function` depends on, apart from its arguments and what it reads of the config."""
    leaves, structure = jax.tree.flatten(like)
    key = (key, mesh, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
    program = next((each for each in _programs if each.suits(key, config)), None)
    program = program or Program(key, function, config, mesh, like, **options)
    _programs[:] = [program, *(each for each in _programs if each is not program)][:_KEPT]
    return program
