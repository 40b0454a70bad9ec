"""The record of the code that a run used, kept as a build system keeps its dependency files.

It has the versions of the software, a digest of this package's source, a digest of each of the user's parts, and the
user's Python files. To compare, the recorded files are read again, so none of them has to be imported.
"""

import ast
import contextlib
import functools
import hashlib
import json
import platform
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

from packaging.version import Version

from mrsearch_jax import __version__
from mrsearch_jax.config import pickling, resolver
from mrsearch_jax.config.fields import Config, flatten, spec_of
from mrsearch_jax.config.saving import is_plain, users_parts
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import progress
from mrsearch_jax.schema import RESULTS, Affects

NAME = "mrsearch-jax"
_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "tokenizers", "numpy")

# By module, its spec, which a reload replaces, and what its file held when that spec was first seen.
_as_imported: dict[str, tuple[Any, bytes]] = {}


@functools.cache
def software() -> dict[str, str]:
    """Returns the versions of Python, this package and its main libraries, and this package's commit and digest."""
    source = hashlib.sha256()
    for file in sorted(_PACKAGE.rglob("*.py")):
        if (name := file.relative_to(_PACKAGE)).parts[0] not in ("configs", "examples"):  # which only a wheel has here
            source.update(f"{name.as_posix()}\0{file.read_text(encoding='utf-8')}\0".encode())
    own = {NAME: __version__, "commit": _commit(), "source": source.hexdigest()[:16]}
    return own | {"python": platform.python_version()} | {name: metadata.version(name) for name in _LIBRARIES}


def _commit() -> str:
    """Returns the commit of the checkout, or that which pip installed from, or ""."""
    with contextlib.suppress(OSError, subprocess.SubprocessError, metadata.PackageNotFoundError):
        if (_PACKAGE.parent / ".git").exists():
            command = ["git", "-C", str(_PACKAGE.parent), "rev-parse", "HEAD"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        origin = json.loads(metadata.distribution(NAME).read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id", "")
    return ""


class File(NamedTuple):
    path: Path
    content: bytes
    is_stale: bool = False  # it has been edited since this process imported it

    def record(self) -> dict[str, str]:
        digests = {"sha256": hashlib.sha256(self.content).hexdigest(), "syntax": _syntax_digest(self.content)}
        # The code that runs is not this, so the record must match no later reading of the file.
        return {"path": str(self.path)} | {name: value + "-stale" * self.is_stale for name, value in digests.items()}

    def matches(self, recorded: Mapping[str, str]) -> bool:
        """Returns whether it is the recorded file, apart from comments and layout."""
        return any(recorded[name] == self.record()[name] for name in ("sha256", "syntax"))


@functools.lru_cache(maxsize=4096)
def _syntax_digest(content: bytes) -> str:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        content = ast.dump(ast.parse(content)).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def users_values(config: Config, affects: Affects = RESULTS) -> dict[str, list[Any]]:
    """Returns, by field, the user's parts that have these effects, and the options that hold objects."""
    values: dict[str, list[Any]] = {}
    for field, spec in users_parts(config):
        if not spec_of(field).affects & affects or (field == "warm_start.teacher" and not config.warm_start.steps):
            continue
        try:
            values.setdefault(field, []).append(resolver.resolve(field, spec, {}).value)
        except UserError:
            if field != "warm_start.teacher":  # a run that is past its warm start can do without its teacher
                raise
            del values[field]
    options = flatten(config.options.to_dict(), "options.")
    return values | {name: [value] for name, value in options if not is_plain(value)}


@dataclass(frozen=True)
class Code:
    """The user's code that a config names, as it is now."""

    parts: dict[str, pickling.Digest]  # by field
    files: dict[str, File]  # by the name of the copy in a workdir

    @classmethod
    def of(cls, config: Config, values: Mapping[str, list[Any]]) -> Self:
        """`values` are the config's `users_values`. Each is pickled and hashed here, once."""
        names = [resolver.saved_name(spec) for field, spec in users_parts(config) if field in values]
        paths = [Path(place) for name in names if (place := name.rpartition(":")[0]).endswith(".py")]
        files: dict[str, File] = {}
        modules = _imported_files()
        for path in dict.fromkeys([*paths, Path(config.file).absolute()]):
            if path.is_file() and all(file.path != path for file in modules.values()):
                name = f"{len(files) + 1}/{path.name}" if path.name in files else path.name
                files[name] = File(path, path.read_bytes())
        if values and (stale := [str(file.path) for file in modules.values() if file.is_stale]):
            progress.warn(f"{', '.join(stale)} has been edited since it was imported, so its old code runs: reload it")
        return cls(cls.of_parts(values).parts, modules | files)

    @classmethod
    def of_parts(cls, values: Mapping[str, list[Any]]) -> Self:
        return cls({field: pickling.digest(parts) for field, parts in values.items()}, {})

    def with_late_imports(self) -> "Code":
        return Code(self.parts, _imported_files() | self.files)

    def with_recorded_files(self, stored: Mapping[str, Any]) -> "Code":
        """Adds the files of an earlier record that this process has not imported, as they are now."""
        imported = _imported_files()
        folders = [*(str(file.path.parent) for name, file in self.files.items() if name not in imported), *sys.path]
        files = {}
        for name, recorded in stored.get("code_files", {}).items():
            places = [*(Path(folder, name) for folder in folders), Path(recorded["path"])]
            if name not in self.files and _is_safe(name) and (path := _first_source(places)):
                files[name] = File(path.absolute(), path.read_bytes())
        return Code(self.parts, files | self.files)

    def is_edited(self) -> bool:
        """Returns whether any of its files has changed since it was read."""
        files = (file for file in self.files.values() if file.path.is_file())
        return any(_syntax_digest(file.path.read_bytes()) != _syntax_digest(file.content) for file in files)

    def record(self) -> dict[str, Any]:
        """Returns the keys that run.json, results.json and sweep.json have for it."""
        return {
            "software": software(),
            "code": {field: digest.value for field, digest in self.parts.items()},
            "code_files": {name: file.record() for name, file in self.files.items()},
        }

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """Returns what differs from a `record`, in words. A newer release of this package is no difference.

        Without a part of the user's, the user's files act only through the config, which is compared by itself.
        """
        if "software" not in stored:
            return [f"config.{field}, whose code an earlier release did not record" for field in self.parts]
        before = stored["software"]
        is_edited = before["source"] != software()["source"] and Version(__version__) <= Version(before[NAME])
        found = [f"the source of {NAME} itself"] if is_edited else []
        if not self.parts:
            return found
        files = self.with_recorded_files(stored).files
        edited = [name for name, old in stored["code_files"].items() if name in files and not files[name].matches(old)]
        for field, digest in self.parts.items():
            # A part may count or cache as it runs, so it may also be as the last trainer left it.
            known = (stored["code"].get(field, digest.value), stored.get("code_at_close", {}).get(field))
            if digest.value not in known and not edited:
                found.append(f"config.{field}, or a value that it holds")
        return found + [str(files[name].path) for name in edited]


def _is_safe(name: str) -> bool:
    """A record may be somebody else's, and its names become paths in a workdir."""
    return name.endswith(".py") and not Path(name).is_absolute() and ".." not in Path(name).parts


def _first_source(places: list[Path]) -> Path | None:
    return next((path for path in places if path.suffix == ".py" and path.is_file()), None)


def _imported_files() -> dict[str, File]:
    """Returns the files of the user's modules, under the names that an import would find them by."""
    files = {}
    for name, module in pickling.users_modules().items():
        path = Path(str(module.__file__))
        if not name.startswith(resolver.PLUGIN) and path.is_file():
            stem = name.replace(".", "/") + "/__init__" * (path.name == "__init__.py")
            files[f"{stem}.py"] = _imported_file(name, module, path)
    return files


def _imported_file(name: str, module: ModuleType, path: Path) -> File:
    content = path.read_bytes()
    if name not in _as_imported or _as_imported[name][0] is not module.__spec__:
        _as_imported[name] = (module.__spec__, content)
    return File(path, content, _syntax_digest(content) != _syntax_digest(_as_imported[name][1]))
