"""Paths as people type them, local or in a bucket (gs://). No other module knows how a bucket is named."""

import errno
import hashlib
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from mrsearch_jax.errors import NoRoom, Outage, UserError

if TYPE_CHECKING:
    from etils import epath

PathLike = str | os.PathLike[str]

_BUCKET_ADVICE = (
    "check the bucket's name and your access to it. Outside Google Cloud, log in with "
    "`gcloud auth application-default login`; `gcloud auth login` is not enough"
)


def expand_home(name: PathLike) -> Path:
    """Expands a leading ~, which a shell leaves as it is in --flag=~/file.

    `Path.expanduser` would raise on a name such as "~$book.csv".
    """
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_remote(path: PathLike) -> bool:
    return "://" in str(path)


def _configure_bucket_client() -> None:
    from mrsearch_jax.runtime import buckets  # slow to import, and `--help` has no need of it

    buckets.configure_client()


# With its compilation cache in a bucket, JAX makes the client at its first compilation, perhaps before any `as_path`.
if is_remote(os.environ.get("JAX_COMPILATION_CACHE_DIR", "")):
    _configure_bucket_client()


def as_path(path: PathLike) -> "epath.Path":
    """Returns an absolute path, without asking anything of the disk or the bucket."""
    from etils import epath  # slow to import too

    if not is_remote(path):
        return epath.Path(os.path.abspath(expand_home(path)))  # noqa: PTH100 (`resolve` would follow links)
    if not str(path).startswith("gs://"):
        raise UserError(f"{path} must be a local path, or gs://BUCKET/FOLDER: to read it, download it first")
    # gcsfs reads these characters as patterns, and Orbax as parts of a URL.
    if not re.fullmatch(r"gs://[\w.-]+(/[^*?\[\]#]*)?", str(path)):
        raise UserError(f"{path} must be a local path, or gs://BUCKET/FOLDER without any of * ? [ ] #")
    _configure_bucket_client()
    return epath.Path(path)


def source_path(source: PathLike) -> Path:
    """Returns a local path as it was typed, or a bucket's path that behaves like one."""
    if not os.fspath(source):
        raise UserError("the name of the data source is empty")
    return cast(Path, as_path(source)) if is_remote(source) else expand_home(source)


def reachable(place: PathLike) -> "epath.Path":
    """Returns the path of a place that the user has named, which need not exist. A bucket that refuses us fails now."""
    path = as_path(place)
    if is_remote(path):
        with bucket_errors(path):
            path.exists()
    return path


@contextmanager
def bucket_errors(path: PathLike) -> Iterator[None]:
    """Reports what a bucket's client raises as an outage or as the user's mistake. `path` may lead there indirectly."""
    try:
        yield
    except (UserError, Outage):
        raise
    except Exception as error:  # the storage clients' errors share no narrower base
        package = type(error).__module__.partition(".")[0]
        if package in ("jax", "jaxlib"):
            raise  # a device or a host was lost, and trying again may help
        if is_remote(path) or package in ("gcsfs", "google", "aiohttp"):
            from mrsearch_jax.runtime import buckets

            cause = f"{str(error) or repr(error):.300}"
            if buckets.may_pass(error):
                raise Outage(f"the bucket of {path} is busy or down: {cause}") from error
            raise UserError(f"cannot use {path}: {cause} ({_BUCKET_ADVICE})") from error
        if isinstance(error, OSError):
            raise UserError(f"cannot use {path}: {error}") from error
        raise


def index_home(folder: PathLike) -> Path:
    """Returns where the embedded index that belongs to `folder` lives. For a bucket, each host keeps its own."""
    return _cache_folder(str(as_path(folder))) if is_remote(folder) else Path(as_path(folder))


class Scratch:
    """A temporary folder that lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="mrsearch-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def local_copy(folder: PathLike) -> Path:
    """Returns a local folder with the files of `folder`, for libraries that cannot read a bucket.

    A bucket's files are downloaded once, without its subfolders.
    """
    source = as_path(folder)
    if not is_remote(source):
        return Path(source)
    with bucket_errors(source):
        stats = {path: path.stat() for path in sorted(source.iterdir())} if source.exists() else {}
        files = [path for path, stat in stats.items() if path.name and not stat.is_directory]
        if not files:
            raise UserError(f"there are no files in {source}")
        copy = _cache_folder(repr([(str(path), stats[path].length, stats[path].mtime) for path in files]))
        copy.mkdir(parents=True, exist_ok=True)
        for path in files:
            if not (copy / path.name).exists():
                _download(path, copy)
    return copy


def _download(path: "epath.Path", folder: Path) -> None:
    """Copies a file into `folder`, where it appears only once it is whole."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch, path.name)
        with path.open("rb") as remote, partial.open("wb") as local:
            shutil.copyfileobj(remote, local, 2**26)
        partial.replace(folder / path.name)


def _cache_folder(key: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "mrsearch" / hashlib.sha256(key.encode()).hexdigest()[:16]


def lack_of_room(error: object) -> str | None:
    """Returns the system's words for a full disk, if the error has them.

    Libraries that are not written in Python pass on those words, but not the error's number.
    """
    causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return next((cause for cause in causes if cause in str(error)), None)


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Reports a full disk as `NoRoom`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if cause := lack_of_room(error):
            advice = "What was saved before is intact: make room, and run the same command again"
            raise NoRoom(f"cannot write {path}: {cause}. {advice}") from error
        raise


def write_atomically(place: PathLike, content: str | bytes) -> None:
    """Writes a file so that readers see either all of it or the older one."""
    write_together({place: content})


def write_together(files: Mapping[PathLike, str | bytes]) -> None:
    """Writes several files, so that the last never stands beside older versions of the others.

    On a disk, a failure leaves all of them as they were.
    """
    contents = {as_path(place): data.encode() if isinstance(data, str) else data for place, data in files.items()}
    *others, last = contents
    if is_remote(last):  # an object appears whole or not at all
        with bucket_errors(last):
            if others:
                last.unlink(missing_ok=True)
            for path, data in contents.items():
                path.write_bytes(data)
        return
    partials = {path: Path(f"{path}.partial") for path in contents}
    try:
        for path, data in contents.items():
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                partials[path].write_bytes(data)
        if others:
            last.unlink(missing_ok=True)
        for path, partial in partials.items():
            partial.replace(path)
    finally:
        for partial in filter(os.path.lexists, partials.values()):
            partial.unlink()
