"""An index on disk: its stamp beside `data/`, which a back end fills."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.progress import note
from mrsearch_jax.search.store import Stamp, parse_stamp

STAMP, NEXT_STAMP, LOCK = "mrsearch-index.json", "mrsearch-index.next", "mrsearch-index.lock"


class Folder:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        # A FAISS file that was built elsewhere holds no text, so its passages go in a folder beside it.
        self.given_vectors = path if path.is_file() else None
        self.root = path.with_name(f"{path.name}.passages") if self.given_vectors else path
        self.data = self.root / "data"

    def _check_ours(self) -> None:
        names = {entry.name for entry in self.root.iterdir()} if self.root.exists() else set()
        if STAMP not in names and names - {NEXT_STAMP, LOCK}:
            raise UserError(f"{self.root} holds files that are not an mrsearch index: choose an empty or new folder")

    def read_stamp(self) -> Stamp | None:
        self._check_ours()
        path = self.root / STAMP
        return parse_stamp(path.read_bytes(), self.name) if path.exists() else None

    @contextmanager
    def stamping(self, stamp: Stamp) -> Iterator[None]:
        """Writes the stamp before the block, and puts it in force after it."""
        with (self.root / NEXT_STAMP).open("w") as file:
            json.dump(asdict(stamp), file)
            file.flush()
            os.fsync(file.fileno())
        yield
        (self.root / NEXT_STAMP).replace(self.root / STAMP)

    def write_stamp(self, stamp: Stamp) -> None:
        with self.stamping(stamp):
            pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        self._check_ours()
        self.root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.root / LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            note(f"Waiting for another process that is building {self.name}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def delete(self) -> None:
        self.write_stamp(Stamp())  # first, so that an interrupted deletion is never served
        if self.data.exists():
            shutil.rmtree(self.data)
