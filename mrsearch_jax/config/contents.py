"""The digest of what a file or a folder holds, so that it can be recognised after a move and not after an edit."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from etils import epath

from mrsearch_jax.config.saving import TINY
from mrsearch_jax.data.layouts import split_source
from mrsearch_jax.runtime.paths import as_path, expand_home

_LARGE = 2**28  # bytes; a larger file of a checkpoint is not read, since its checksums.json stands for it


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def source_digest(source: str) -> str:
    """Returns the digest of a source of data or a model. A name such as a hub id stands for itself."""
    place, suffix = split_source(source)
    if place.endswith("/checkpoints/best"):  # it is no folder, and may be any of those beside it
        return source_digest(place.removesuffix("/best")) + "/best"
    if place == TINY or not (place.startswith("gs://") or expand_home(place).exists()):
        return source
    path = as_path(place)
    if (path / "run.json").is_file() and (path / "checkpoints").is_dir():  # a workdir stands for its last checkpoint
        steps = [each for each in (path / "checkpoints").iterdir() if each.name.isdigit()]
        path = max(steps, key=lambda each: int(each.name), default=path)
    return json_digest(_content(path)) + suffix


def _content(path: epath.Path, has_checksums: bool = False) -> Any:
    if (stat := path.stat()).is_directory:
        has_checksums |= path.name.isdigit() and (path / "checksums.json").exists()
        return {each.name: _content(each, has_checksums) for each in path.iterdir() if not each.name.startswith(".")}
    modified = Path(path).stat().st_mtime_ns if "://" not in str(path) else stat.mtime
    return stat.length if has_checksums and stat.length > _LARGE else _file_digest(path, stat.length, modified)


@functools.lru_cache(maxsize=4096)
def _file_digest(path: epath.Path, length: int, modified: int) -> str:
    found = hashlib.sha256(str(length).encode())
    with path.open("rb") as file:
        while block := file.read(2**24):
            found.update(block)
    return found.hexdigest()
