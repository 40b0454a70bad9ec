"""The digest of a part as run folders of format 2 recorded it, with which a resume of such a run is checked.

It covers the part's source, and that of the user's functions and constants that it reaches. It must never change.
"""

import ast
import dataclasses
import functools
import hashlib
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_INSTALLED = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + "/")
_DEPTH = 12


def code_digest(part: Any, contents: bool = False) -> str:
    """Lists, dicts and sets may be counters or caches, so the data in them counts only with `contents`."""
    text = "\0".join(_describe(part, (), set(), 0, contents))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _describe(value: Any, names: tuple[str, ...], seen: set[int], depth: int, contents: bool) -> Iterator[str]:
    """`names` are those that the code which led here mentions; of a module, only they are followed."""
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        yield repr(value)
        return
    if depth > _DEPTH or (id(value) in seen and not isinstance(value, ModuleType | tuple)):
        return
    seen.add(id(value))
    inside: list[Any] = []
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
        inside = [*cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        if _is_installed(value.__code__.co_filename):
            yield value.__qualname__
        else:
            names = tuple(dict.fromkeys(_names(value.__code__)))
            yield _source(value)
            yield from _assignments(value.__module__, names)
            inside += [value.__globals__[name] for name in names if name in value.__globals__]
    elif isinstance(value, ModuleType):
        if not _is_installed(getattr(value, "__file__", None) or _INSTALLED[0]):
            yield from _assignments(value.__name__, names)
            inside = [vars(value)[name] for name in names if name in vars(value)]
    elif isinstance(value, type):
        yield value.__qualname__
        if value.__module__ == "__main__" or not _is_installed(_file_of(value.__module__)):
            members = sorted(vars(value).items())
            inside = [*value.__bases__, *(v for k, v in members if callable(v) or not k.startswith("_"))]
    elif isinstance(value, functools.partial):
        inside = [value.func, *value.args, *sorted(value.keywords.items())]
    elif isinstance(value, MethodType):
        inside = [value.__func__, value.__self__]
    elif isinstance(value, tuple):
        inside = list(value)
    elif isinstance(value, dict):
        inside = [pair for pair in value.items() if contents or callable(pair[1])]
    elif isinstance(value, list):
        inside = [item for item in value if contents or callable(item)]
    elif isinstance(value, set | frozenset):
        inside = sorted(map(repr, value)) if contents or isinstance(value, frozenset) else []
    elif hasattr(value, "__array__") and hasattr(value, "shape"):
        yield hashlib.sha256(repr(value.shape).encode() + np.asarray(value).tobytes()).hexdigest()
    else:
        inside = [type(value), getattr(value, "__wrapped__", None), getattr(value, "fget", None)]
        if dataclasses.is_dataclass(value) or not _is_installed(_file_of(type(value).__module__)):
            inside += [item for _, item in sorted(getattr(value, "__dict__", {}).items())]
    for item in inside:
        yield from _describe(item, names, seen, depth + 1, contents)


def _file_of(module: str) -> str:
    return module if module == "__main__" else getattr(sys.modules.get(module), "__file__", None) or _INSTALLED[0]


def _is_installed(file: str) -> bool:
    return file.startswith((*_INSTALLED, "<frozen")) or "site-packages" in file or "dist-packages" in file


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _source(function: FunctionType) -> str:
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda in the middle of a statement
        return _compiled(function.__code__)


def _compiled(code: CodeType) -> str:
    constants = [_compiled(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def _assignments(module: str, names: tuple[str, ...]) -> Iterator[str]:
    """The statements at the top of a module that give these names their values, tables among them."""
    try:
        statements = ast.parse(inspect.getsource(sys.modules[module])).body
    except (OSError, TypeError, KeyError, SyntaxError):  # a notebook has no file
        return
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if any(getattr(node, "id", None) in names for target in targets for node in ast.walk(target)):
                yield ast.unparse(statement)
