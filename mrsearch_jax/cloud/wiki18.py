"""Downloads wiki-18 and its published E5 vectors to a host. Run again, it goes on from the last whole file.

python -m mrsearch_jax.cloud.wiki18 FOLDER [vectors]
"""

import os
import shutil
import sys
from pathlib import Path

from mrsearch_jax.cloud.host_commands import run_on_host
from mrsearch_jax.errors import NoRoom
from mrsearch_jax.runtime.hub import download_data
from mrsearch_jax.runtime.progress import note

CORPUS = "wiki-18.jsonl.gz"
VECTORS = "e5_Flat.index"
CORPUS_BYTES = 5.5e9
VECTORS_BYTES = 64.6e9  # 21,015,324 vectors of 768 float32 numbers
PASSAGES_BYTES = 14.6e9  # of the text and the offsets that indexing writes beside the vectors

_DOWNLOADS = "wiki-18.downloads"  # a subfolder for whatever is not yet whole
_BLOCK_BYTES = 2**28  # the most that is there twice while the vectors' two parts are joined


def check_room(folder: Path, vectors: bool, other_bytes: float = 0) -> None:
    """Raises `NoRoom` unless `folder` has room for what `fetch` has still to get, and for `other_bytes` more."""
    folder.mkdir(parents=True, exist_ok=True)
    # The client never resumes a file that it was killed in the middle of, so that would only take up room.
    shutil.rmtree(folder / _DOWNLOADS / ".cache", ignore_errors=True)
    needed = other_bytes
    if not (folder / CORPUS).exists():
        needed += CORPUS_BYTES
    if vectors and not (folder / VECTORS).exists():
        needed += VECTORS_BYTES - bytes_used(folder / _DOWNLOADS)
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise NoRoom(
            f"wiki-18 needs {needed / 1e9:.0f} GB more in {folder}, which has {free / 1e9:.0f} GB free: "
            "make room, choose another place, or search on another machine"
        )


def bytes_used(folder: Path) -> int:
    """Returns the room that the files under `folder` take, which leaves out the holes in them."""
    return sum(512 * file.stat().st_blocks for file in folder.rglob("*") if file.is_file())


def fetch(folder: Path, vectors: bool) -> None:
    """Puts `CORPUS` into `folder`, and with `vectors` `VECTORS` too. Each appears there only once it is whole."""
    check_room(folder, vectors)
    downloads = folder / _DOWNLOADS
    if not (folder / CORPUS).exists():
        _download("PeterJinGo/wiki-18-corpus", CORPUS, downloads).rename(folder / CORPUS)
    if vectors and not (folder / VECTORS).exists():
        _joined_vectors(downloads).rename(folder / VECTORS)
    shutil.rmtree(downloads, ignore_errors=True)


def _download(repository: str, filename: str, folder: Path) -> Path:
    if not (folder / filename).exists():
        note(f"Downloading {filename} of {repository} to {folder}")
        download_data(repository, filename, folder)
    return folder / filename


def _joined_vectors(downloads: Path) -> Path:
    """Returns the file of the vectors, which are published in two parts.

    A v5e host's /dev/shm has no room for a second copy of a part. So the second part moves behind the first a block at
    a time, from its end, and is cut shorter after each. The joined file's name keeps the offset, for a resume.
    """
    joined = next(downloads.glob("joined-at-*"), None)
    if not joined:
        first = _download("PeterJinGo/wiki-18-e5-index", "part_aa", downloads)
        _download("PeterJinGo/wiki-18-e5-index", "part_ab", downloads)
        joined = first.rename(downloads / f"joined-at-{first.stat().st_size}")
    offset = int(joined.name.removeprefix("joined-at-"))
    with joined.open("r+b") as target, (downloads / "part_ab").open("r+b") as second:
        while end := second.seek(0, os.SEEK_END):
            start = max(end - _BLOCK_BYTES, 0)
            second.seek(start)
            target.seek(offset + start)
            target.write(second.read())
            target.flush()
            os.fsync(target.fileno())
            second.truncate(start)
    return joined


if __name__ == "__main__":
    run_on_host(lambda: fetch(Path(sys.argv[1]), vectors=sys.argv[2:] == ["vectors"]))
