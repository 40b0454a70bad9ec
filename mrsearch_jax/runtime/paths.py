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

# How gcsfs, aiohttp and TensorStore word a failure that may pass.
_PASSING = (
    r", (408|429|50\d)$|^(ProxyError|Server|ClientConnector|ClientOS|\w*Timeout)|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED"
)


def expand_home(name: PathLike) -> Path:
    """A shell leaves the ~ of --flag=~/file. `Path.expanduser` would raise on a name such as "~$book.csv"."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_remote(path: PathLike) -> bool:
    return "://" in str(path)


def as_path(path: PathLike) -> "epath.Path":
    """Absolute. It asks nothing of the disk or the bucket."""
    from etils import epath  # slow to import, and `--help` has no need of it

    if not is_remote(path):
        return epath.Path(os.path.abspath(expand_home(path)))  # noqa: PTH100 (`resolve` would follow links)
    if not str(path).startswith("gs://"):
        raise UserError(f"{path} must be a local path, or gs://BUCKET/FOLDER: to read it, download it first")
    # gcsfs reads these characters as patterns, and Orbax as parts of a URL.
    if not re.fullmatch(r"gs://[\w.-]+(/[^*?\[\]#]*)?", str(path)):
        raise UserError(f"{path} must be a local path, or gs://BUCKET/FOLDER without any of * ? [ ] #")
    import fsspec.config

    # Other hosts and TensorStore write behind gcsfs's back, so what it remembers of a folder would be wrong.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    fsspec.register_implementation("gcs", "mrsearch_jax.runtime.buckets.PatientFileSystem", clobber=True)
    return epath.Path(path)


def source_path(source: PathLike) -> Path:
    """A local path as it was typed, or a bucket's path that behaves like one."""
    if not os.fspath(source):
        raise UserError("the name of the data source is empty")
    return cast(Path, as_path(source)) if is_remote(source) else expand_home(source)


def reachable(place: PathLike) -> "epath.Path":
    """For a place that the user has named: a bucket that refuses us is reported now, in one line. It need not exist."""
    if is_remote(path := as_path(place)):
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
        if (package := type(error).__module__.partition(".")[0]) in ("jax", "jaxlib"):
            raise  # a device or a host was lost, and trying again may help
        if is_remote(path) or package in ("gcsfs", "google", "aiohttp"):
            if re.search(_PASSING, f"{type(error).__name__} {error}".replace(str(path), "")):
                raise Outage(f"the bucket of {path} is busy or down: {str(error) or repr(error):.300}") from error
            cause = f"{str(error) or repr(error):.300} (check the bucket's name and your access to it)"
        elif isinstance(error, OSError):
            cause = str(error)
        else:
            raise
        raise UserError(f"cannot use {path}: {cause}") from error


def index_home(folder: PathLike) -> Path:
    """Where the embedded index that belongs to `folder` lives. For a bucket, each host keeps its own."""
    return _cached(str(as_path(folder))) if is_remote(folder) else Path(as_path(folder))


class Scratch:
    """A temporary folder that lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="mrsearch-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def local_copy(folder: PathLike) -> Path:
    """For libraries that read only local files. A bucket's are downloaded once, without subfolders."""
    source = as_path(folder)
    if not is_remote(source):
        return Path(source)
    with bucket_errors(source):
        found = {path: path.stat() for path in sorted(source.iterdir())} if source.exists() else {}
        if not (files := [path for path, stat in found.items() if path.name and not stat.is_directory]):
            raise UserError(f"there are no files in {source}")
        copy = _cached(repr([(str(path), found[path].length, found[path].mtime) for path in files]))
        copy.mkdir(parents=True, exist_ok=True)
        for path in (path for path in files if not (copy / path.name).exists()):
            with tempfile.TemporaryDirectory(dir=copy) as scratch:
                with path.open("rb") as remote, Path(scratch, path.name).open("wb") as local:
                    shutil.copyfileobj(remote, local, 2**26)
                Path(scratch, path.name).replace(copy / path.name)
    return copy


def _cached(key: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "mrsearch" / hashlib.sha256(key.encode()).hexdigest()[:16]


def lack_of_room(error: object) -> str | None:
    """Libraries that are not written in Python pass on only the system's words for it."""
    causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return next((cause for cause in causes if cause in str(error)), None)


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Reports a full disk."""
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
    write_together({place: content})


def write_together(files: Mapping[PathLike, str | bytes]) -> None:
    """The last file never stands beside older versions of the others. On a disk, a failure leaves all as they were."""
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
