"""One save of a checkpoint. Orbax's manager writes it in the background, commits it, and then deletes older ones."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import bucket_errors, is_remote, lack_of_room, write_atomically, writing
from mrsearch_jax.workdir import checksums

_STAGED = ".orbax-checkpoint-tmp"  # what Orbax adds to the name of a local folder until it is complete


class Save:
    """Every host makes one. It returns once the arrays have left the devices, which may then overwrite them."""

    def __init__(
        self,
        path: epath.Path,
        arrays: dict[str, Any],
        base: dict[str, Any] | None,
        parts: str,
        retention: ocp.checkpoint_managers.PreservationPolicy,
        before_commit: Callable[[], None],
    ) -> None:
        """`base` and `parts` go into the manifest. `retention` says which others outlast this one's commit."""
        self._path = path
        self._manifest = {"base": base} | ({"parts": parts} if parts else {})
        self._before_commit = before_commit
        for name in ("absl", "asyncio"):
            logging.getLogger(name).addFilter(_is_news)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=retention,
            async_options=ocp.AsyncOptions(timeout_secs=3600, post_finalization_callback=self._seal),
            save_root_metadata=False,
            lightweight_initialize=True,
        )
        with bucket_errors(path), writing(path):
            self._manager = ocp.CheckpointManager(path.parent, options=options)
            self._manager.save(int(path.name), args=ocp.args.PyTreeSave(arrays), force=True)

    def _seal(self) -> None:
        """Runs on one host, between the last write and the commit. So no checkpoint is ever without its checksums."""
        staged = self._path if is_remote(self._path) else self._path.with_name(self._path.name + _STAGED)
        files = checksums.of_files(staged, list(checksums.file_names(staged / "default", "default/")))
        if None in files.values():
            raise UserError(f"cannot read back what was just written to {staged}")
        self._before_commit()
        write_atomically(staged / checksums.MANIFEST, checksums.sealed({"files": files} | self._manifest))
        for file in [] if is_remote(staged) else [*Path(staged).rglob("*"), staged]:
            _sync(file)  # the older ones are about to go, so this one must outlast a power cut

    def is_running(self) -> bool:
        return self._manager.is_saving_in_progress()

    def wait(self) -> None:
        """Raises whatever went wrong in the background."""
        with bucket_errors(self._path), writing(self._path):
            self._manager.close()


def _sync(path: os.PathLike[str]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_news(record: logging.LogRecord) -> bool:
    """We report a failed save as one error. Its other writes then find no room, or that their folder has gone."""
    text = f"{record.getMessage()} {record.exc_info}"
    return not (lack_of_room(text) or re.search(rf"checkpoints/[0-9]+{_STAGED}", text))
