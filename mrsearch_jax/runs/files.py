"""Paths that are local or in a bucket (gs://)."""

import hashlib
import os
from pathlib import Path

from etils import epath

from mrsearch_jax.errors import UserError

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return "://" in str(path)


def as_path(path: PathLike) -> epath.Path:
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (pathlib's can raise)
    if not str(path).startswith("gs://"):
        raise UserError(f"{path} must be a local path or begin with gs://")
    return epath.Path(path)


def index_home(folder: PathLike) -> Path:
    """Where the embedded index that belongs to `folder` lives. For a bucket, each host keeps its own."""
    if not is_remote(folder):
        return Path(as_path(folder))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "mrsearch" / hashlib.sha256(str(folder).encode()).hexdigest()[:16]


def write_atomically(place: PathLike, text: str) -> None:
    path = as_path(place)
    if is_remote(path):  # an object appears whole or not at all
        path.write_text(text)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text)
    partial.replace(path)
