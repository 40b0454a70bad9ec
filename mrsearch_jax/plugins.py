"""A user's own function or class, which a config names as `file.py:NAME` or `package.module:NAME`."""

import functools
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from mrsearch_jax.errors import UserError
from mrsearch_jax.paths import expand_home


def load(path: str) -> Any:
    place, _, name = path.rpartition(":")
    if not place or not name.isidentifier():
        raise UserError(f"{path!r} is not an import path, such as my_file.py:NAME or my_package.module:NAME")
    if place.endswith(".py") and not expand_home(place).is_file():
        raise UserError(f"cannot load {path}: there is no file {place}")
    with users_code(path):
        module = _run(expand_home(place).absolute()) if place.endswith(".py") else importlib.import_module(place)
    if not callable(found := getattr(module, name, None)):
        raise UserError(f"cannot load {path}: {place} has no function or class named {name}")
    return found


def absolute(path: str) -> str:
    """So that a saved config names the same file from any folder."""
    place, _, name = path.rpartition(":")
    return f"{expand_home(place).absolute()}:{name}" if place.endswith(".py") else path


@contextmanager
def users_code(name: str) -> Iterator[None]:
    """An exception becomes a `UserError` whose traceback has the user's frames and none of ours."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        ours = (str(Path(__file__).parent), str(Path(importlib.__file__).parent), "<frozen importlib")
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)] or report.stack[1:]
        raise UserError(f"{name} raised an exception:\n{''.join(report.format()).rstrip()}") from error


@functools.cache
def _run(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"mrsearch_plugin_{len(sys.modules)}", file)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)  # dataclasses look their module up
    sys.path.append(str(file.parent))  # the file may import its neighbours
    spec.loader.exec_module(module)
    return module
