"""One trainer at a time in a workdir: a file lock on a disk, and a lease with a heartbeat in a bucket."""

import json
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import filelock
import tensorstore
from etils import epath

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.paths import bucket_errors, is_remote

LEASE_SECONDS = 60.0  # a lease that has not been renewed for so long is free
_RENEWALS = 6  # in that time


@contextmanager
def holding(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """Yields a function that raises if another trainer has since taken the folder over."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another process is training in {folder}") from None
        with lock:
            yield lambda: None
        return
    lease, done = _Lease(folder), threading.Event()
    lease.take()
    heartbeat = threading.Thread(target=lease.keep, args=(done,), daemon=True)
    heartbeat.start()
    try:
        yield lease.check
    finally:
        done.set()
        heartbeat.join(LEASE_SECONDS / _RENEWALS)  # a lease that cannot be given back expires


class _Lease:
    """Every write is on condition that the object is still the one that was read, so two trainers cannot both win."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._holder = folder, f"{socket.gethostname()} ({uuid.uuid4().hex[:8]})"
        with bucket_errors(folder):
            bucket, _, prefix = str(folder).removeprefix("gs://").partition("/")
            path = f"{prefix}/.lease".lstrip("/")
            self._store = tensorstore.KvStore.open({"driver": "gcs", "bucket": bucket, "path": path}).result()

    def take(self) -> None:
        found, generation = self._read()
        # The holder's clock may shorten the wait, but not lengthen it.
        wait = min(found.get("renewed", 0) + LEASE_SECONDS - time.time(), LEASE_SECONDS)
        if wait > 0:
            progress.note(f"{found['holder']} holds {self._folder}. Waiting up to {wait:.0f} s to see if it is alive.")
        deadline = time.monotonic() + wait
        while found and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 60)
            found, latest = self._read()
            if found and latest != generation:
                raise UserError(f"another process is training in {self._folder}, on {found['holder']}")
            generation = latest
        self._write(generation, renew=True)
        if (holder := self._read()[0].get("holder")) != self._holder:
            raise UserError(f"another process is training in {self._folder}, on {holder}")

    def keep(self, done: threading.Event) -> None:
        """Renews it until `done`, and then gives it back."""
        renew = True
        while renew:
            renew = not done.wait(LEASE_SECONDS / _RENEWALS)
            with suppress(UserError):  # the next beat tries again
                found, generation = self._read()
                if found.get("holder") == self._holder:
                    self._write(generation, renew)

    def check(self) -> None:
        if (holder := self._read()[0].get("holder")) != self._holder:
            raise UserError(f"this trainer has lost its lease on {self._folder}" + (f" to {holder}" if holder else ""))

    def _read(self) -> tuple[dict[str, Any], bytes]:
        with bucket_errors(self._folder):
            result = self._store.read("").result()
            return json.loads(result.value or "{}"), result.stamp.generation

    def _write(self, generation: bytes, renew: bool) -> None:
        value = json.dumps({"holder": self._holder, "renewed": time.time()}) if renew else None
        with bucket_errors(self._folder):
            self._store.write("", value, if_equal=generation).result()
