"""Pickles of a user's parts: one to hash, which is the same in every process, and one to make fresh copies from."""

import contextlib
import copyreg
import dataclasses
import hashlib
import io
import marshal
import pickle
import sys
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

_PACKAGE = Path(__file__).parents[1]
_NOT_USERS = (sysconfig.get_path("stdlib"), f"{_PACKAGE}/", f"{_PACKAGE.parent}/configs/", "<frozen")
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
# What Python derives for a class, and what depends on where the class stands.
_DERIVED = ("__dict__", "__weakref__", "__module__", "__firstlineno__", "__slotnames__", "__doc__", "_abc_impl")


def is_users(file: str) -> bool:
    """Returns whether a file of code is the user's own, and not part of Python, of a library or of this package."""
    return not (file.startswith(_NOT_USERS) or "site-packages" in file or "dist-packages" in file)


def users_modules() -> dict[str, ModuleType]:
    """Returns the user's modules that have been imported, without the main script."""
    main = sys.modules.get("__main__")
    return {name: each for name, each in list(sys.modules.items()) if each is not main and _is_users_module(each)}


def _is_users_module(value: Any) -> bool:
    file = vars(value).get("__file__") if isinstance(value, ModuleType) else None  # `getattr` wakes lazy modules
    return isinstance(file, str) and file.endswith(".py") and is_users(file) and Path(file).is_absolute()


class Digest(NamedTuple):
    value: str
    opaque: tuple[str, ...]  # the types that could not be pickled, such as a connection, which count by name alone


def digest(part: Any, with_code: bool = True) -> Digest:
    """Returns the digest of one pickle of `part`.

    It covers the values bound to the part: a partial's arguments, a closure, an object's fields. `with_code` adds the
    bytecode of the user's functions and the globals that they name, which is all that is known of a notebook's.
    """
    hashed = hashlib.sha256()
    pickler = _StablePickler(hashed, with_code)
    try:
        pickler.dump(part)
    except Exception as error:  # an object's own pickling can fail in any way
        return Digest("unknown", (type(error).__name__,))
    return Digest(hashed.hexdigest()[:16], tuple(sorted(pickler.opaque)))


class _StablePickler(pickle.Pickler):
    """Writes a pickle that is never loaded. It leaves out where code stands, and which equal objects are one."""

    def __init__(self, hashed: Any, with_code: bool) -> None:
        sink = io.BytesIO()
        sink.write = hashed.update  # type: ignore[method-assign]
        super().__init__(sink, protocol=4)
        self.opaque: set[str] = set()
        self._with_code = with_code

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:
            return value.encode(errors="surrogatepass")
        if isinstance(value, set | frozenset):
            return [type(value).__name__, *sorted(map(self._order_in_set, value))]
        return None

    def _order_in_set(self, item: Any) -> str:
        return repr(item) if isinstance(item, str | int | float) else digest(item, with_code=False).value

    def reducer_override(self, value: Any) -> Any:
        contents = self._contents(value)
        # They are given as the state, which is pickled last, so that they may refer back to `value`.
        return NotImplemented if contents is None else (object, (), [contents])

    def _contents(self, value: Any) -> Any:
        """Returns what stands for `value`, or None if its own pickle does."""
        kind = type(value)
        if value is object:
            return None
        if isinstance(value, FunctionType):
            return self._function_contents(value)
        if isinstance(value, type):
            is_own = value.__module__ == "__main__" or _is_users_module(sys.modules.get(value.__module__))
            members = {name: vars(value)[name] for name in sorted(vars(value)) if name not in _DERIVED}
            return [value.__name__, value.__bases__, members] if is_own and self._with_code else value.__name__
        if isinstance(value, ModuleType):
            return value.__name__
        if kind in _LOCKS or kind is threading.local:
            return kind.__name__
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, classmethod | staticmethod):
            return value.__func__
        if isinstance(value, MappingProxyType):
            return dict(value)
        if kind.__module__.startswith("mrsearch_jax.") and dataclasses.is_dataclass(value):
            return [kind.__name__, _without_defaults(value)]  # so that a later release may add a field
        if kind.__module__.startswith(("jax.", "jaxlib.")) and hasattr(value, "sharding"):
            return repr(value) if str(value.dtype).startswith("key") else np.asarray(value)
        if kind.__module__.startswith(("jax.", "jaxlib.")) and hasattr(value, "__wrapped__"):
            return value.__wrapped__
        try:
            reduced = None if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
        except Exception:
            self.opaque.add(kind.__qualname__)
            return kind.__qualname__
        return getattr(value, "__wrapped__", reduced) if isinstance(reduced, str) else None  # as under functools.cache

    def _function_contents(self, function: FunctionType) -> list[Any]:
        code = function.__code__
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != type(cell)()]
        bound = [code.co_qualname, cells, function.__defaults__, function.__kwdefaults__, vars(function)]
        if not is_users(code.co_filename):  # a library's closure, such as a schedule, holds the user's values
            return [function.__module__, bound if "<locals>" in code.co_qualname else code.co_qualname]
        if not self._with_code:
            return [bound, _bytecode(code) if code.co_name == "<lambda>" else ""]  # a lambda has no other name
        names = list(dict.fromkeys(_names(code)))
        values = [*map(function.__globals__.get, names), *cells]
        own = [vars(value) for value in values if _is_users_module(value)]
        named = [{name: scope[name] for name in names if name in scope} for scope in (function.__globals__, *own)]
        for scope in named:
            scope.pop("__file__", None)
        return [bound, _bytecode(code), function.__annotations__, named]


def _without_defaults(value: Any) -> dict[str, Any]:
    def default(field: dataclasses.Field) -> Any:
        return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()

    fields = ((field.name, getattr(value, field.name), default(field)) for field in dataclasses.fields(value))
    return {name: own for name, own, usual in fields if type(own) is not type(usual) or own != usual}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _bytecode(code: CodeType) -> str:
    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _bytecode(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    return repr((code.co_code, code.co_names, code.co_varnames, list(map(constant, code.co_consts))))


def snapshot(parts: Any) -> bytes:
    """Returns a pickle whose every load shares no state with `parts`, not even the globals of the user's modules."""
    with contextlib.ExitStack() as stack:
        for name, module in users_modules().items():
            if name == module.__name__ and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _CopyingPickler(file := io.BytesIO()).dump(parts)
    return file.getvalue()


class _CopyingPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which errors must show
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            # Without its tracking id a class is made anew. With it, a load would overwrite the user's own class.
            make, (*arguments, _, extra), *rest = reduced
            return make, (*arguments, None, extra), *rest
        return reduced
