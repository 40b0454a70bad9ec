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

_BLOCK, _BLOCKS = 2**20, 256  # a file of more blocks than this is sampled evenly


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


def _content(path: epath.Path) -> Any:
    if (stat := path.stat()).is_directory:
        return {each.name: _content(each) for each in path.iterdir() if not each.name.startswith(".")}
    local = Path(path).stat().st_mtime_ns if "://" not in str(path) else stat.mtime
    return _file_digest(path, stat.length, local)


@functools.lru_cache(maxsize=4096)
def _file_digest(path: epath.Path, length: int, modified: int) -> str:
    found = hashlib.sha256(str(length).encode())
    with path.open("rb") as file:
        for start in range(0, length, max(_BLOCK, length // _BLOCKS)):
            file.seek(start)
            found.update(file.read(_BLOCK))
    return found.hexdigest()
