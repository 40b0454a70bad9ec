"""One resolver for every seam: a built-in name, `file.py:NAME`, `package.module:NAME`, or the object itself."""

import contextlib
import functools
import importlib
import itertools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.runtime.paths import expand_home
from mrsearch_jax.runtime.user_code import users_code

PLUGIN = "mrsearch_plugin_"  # begins the name of a module that was run from its path
OBJECT = "<python>"  # the place, in a saved config, of an object that no import path leads to
_INLINE = "get_config."  # begins the name of an object that a config file makes, as in idea.py:get_config.agent.tools.1
_inline_names: dict[int, tuple[Any, str]] = {}  # by id. The object is kept, so that its id stays its own
_plugin_numbers = itertools.count()


def resolve(field: str, spec: Any, built_ins: Mapping[str, Any], seconds: float = 0) -> Part:
    """Returns the part that `spec`, the value of the config's `field`, names. A call of it may take `seconds`."""
    if not isinstance(spec, str):
        return Part(spec, _label(spec), built_in=False, seconds=seconds)
    if spec in built_ins:
        return Part(built_ins[spec], spec)
    check_name(field, spec, list(built_ins))
    if spec.startswith(OBJECT):
        raise UserError(f"config.{field} was {spec}, an object that only its own program has: set that field again")
    place, _, name = spec.rpartition(":")
    if place.endswith(".py") and not expand_home(place).is_file():
        raise UserError(f"cannot load {spec}: there is no file {place}")
    with users_code(spec):
        if place.endswith(".py"):
            file = expand_home(place).absolute()
            module = _run(file, file.read_bytes())
        else:
            module = importlib.import_module(place)
        found = _inline_objects(module) if name.startswith(_INLINE) else vars(module)
    if name not in found and not hasattr(module, name):
        raise UserError(f"cannot load {spec}: {place} has no function or class named {name}")
    value = found[name] if name in found else getattr(module, name)
    return Part(value, spec, built_in=False, seconds=seconds)


@functools.cache
def _inline_objects(module: ModuleType) -> dict[str, Any]:
    """Calls `get_config` only once, because its parts may have a state, or share an object."""
    return _objects_in(module.get_config())


def _objects_in(config: Any) -> dict[str, Any]:
    def walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk(f"{name}.{key}", item)
        if not isinstance(value, str | int | float | dict | list | None):
            yield name, value

    return dict(walk(_INLINE.rstrip("."), config.to_dict() | {"options": None}))


def remember_inline(file: Path, config: Any) -> None:
    """Lets a saved config find the objects that `get_config` in `file` has made, by calling it again."""
    for name, value in _objects_in(config).items():
        _inline_names.setdefault(id(value), (value, f"{file.absolute()}:{name}"))


@contextlib.contextmanager
def named(copies: Sequence[tuple[Any, str]]) -> Iterator[None]:
    """Within this, a saved config gives each copy of a part the name of its original."""
    new = {id(value): (value, name) for value, name in copies if id(value) not in _inline_names}
    _inline_names.update(new)
    try:
        yield
    finally:
        for key in new:
            del _inline_names[key]


def is_inline(saved: str) -> bool:
    """Returns whether this name in a saved config tells only where an object stood, and not what it was."""
    return saved.startswith(OBJECT) or saved.rpartition(":")[2].startswith(_INLINE)


def is_import_path(text: str) -> bool:
    return bool(re.fullmatch(rf"(.+\.py|[^\W\d][\w.]*|{OBJECT}):([^\W\d]\w*|get_config(\.\w+)+)", text))


def check_name(field: str, spec: Any, built_ins: Sequence[str]) -> None:
    if isinstance(spec, str) and spec not in built_ins and not is_import_path(spec):
        known = "".join(f"{name}, " for name in built_ins if name)
        raise UserError(f"config.{field} must be {known}or an import path like my_file.py:NAME, not {spec!r}")


def absolute(spec: str) -> str:
    """Returns an import path that names the same file from any folder."""
    place, _, name = spec.rpartition(":")
    return f"{expand_home(place).absolute()}:{name}" if place.endswith(".py") else spec


def saved_name(value: Any) -> str:
    """Returns how a saved config names a part: by an import path if there is one."""
    if isinstance(value, str):
        return absolute(value)
    home = sys.modules.get(getattr(getattr(value, "function", value), "__module__", ""))  # a Tool's is its function's
    names = [name for name, other in vars(home).items() if other is value] if home else []
    if home and names and home.__name__ != "__main__" and (file := getattr(home, "__file__", None)):
        return f"{home.__name__ if 'site-packages' in file else file}:{names[0]}"
    if id(value) in _inline_names:
        return _inline_names[id(value)][1]
    return f"{OBJECT}:" + re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))


def _label(value: Any) -> str:
    function = getattr(value, "function", value)
    if code := getattr(function, "__code__", None):
        return f"{code.co_filename}:{function.__name__}"
    kind = value if isinstance(value, type) else type(value)
    return f"{getattr(sys.modules.get(kind.__module__), '__file__', kind.__module__)}:{kind.__name__}"


def run_file(file: Path) -> ModuleType:
    """Returns the file as a module. It runs once, and again whenever it has been edited."""
    return _run(file.absolute(), file.read_bytes())


def forget_files() -> None:
    """Makes every file run again when it is next named, with fresh globals."""
    _run.cache_clear()
    _inline_objects.cache_clear()


@functools.cache
def _run(file: Path, source: bytes) -> ModuleType:
    module = ModuleType(f"{PLUGIN}{next(_plugin_numbers)}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # the file may import its neighbours
    exec(compile(source, file, "exec"), vars(module))  # not from a .pyc, which misses an edit within the second
    return module
