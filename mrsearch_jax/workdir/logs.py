"""A run's metrics, as JSON lines and for TensorBoard, and its sampled trajectories."""

import json
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from etils import epath

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.runtime.paths import is_remote, write_atomically, writing
from mrsearch_jax.workdir.formats import Row, json_lines


def numbers_from(rows: Sequence[Row], first: int) -> Iterator[tuple[int, dict[str, float]]]:
    """What a board has not seen: a fork's past, or renamed scores."""
    for row in (row for row in rows if row["step"] >= first):
        yield (
            row["step"],
            {name: value for name, value in row.items() if name != "step" and isinstance(value, int | float)},
        )


class Logs:
    """The rows alone, which is all that hosts other than the first keep."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = list(rows)

    def write(self, step: int, metrics: dict[str, float], trajectories: Sequence[Trajectory] = ()) -> None:
        """Starts the step's row, or adds to it."""
        if not self.rows or self.rows[-1]["step"] != step:
            self.rows.append({"step": step})
        self.rows[-1] |= {name: value if math.isfinite(value) else None for name, value in metrics.items()}

    def flush(self) -> None:
        """Stores any row that a failed write left out."""

    def close(self) -> None:
        pass


class StoredLogs(Logs):
    def __init__(self, rows: list[Row], folder: epath.Path, first_new: int, check_claim: Callable[[], None]) -> None:
        super().__init__(rows)
        self._folder, self._check_claim = folder, check_claim
        self._file, self._is_behind = folder / "metrics.jsonl", True
        self.flush()
        with writing(folder / "tensorboard"):
            self._board = _Board(folder / "tensorboard", first_new)
        for step, metrics in numbers_from(self.rows, first_new):
            self._board.write(step, metrics)

    def write(self, step: int, metrics: dict[str, float], trajectories: Sequence[Trajectory] = ()) -> None:
        self._check_claim()
        before, was_behind = len(self.rows), self._is_behind
        super().write(step, metrics)
        self._is_behind = True
        if len(self.rows) > before and not was_behind and not is_remote(self._folder):  # objects cannot be appended to
            self._append()
        self.flush()
        self._board.write(step, metrics)
        if trajectories:
            write_atomically(self._folder / "trajectories" / f"{step:06d}.jsonl", json_lines(trajectories, step=step))

    def _append(self) -> None:
        length = self._file.stat().length
        try:
            with writing(self._file), self._file.open("a") as file:
                file.write(json.dumps(self.rows[-1]) + "\n")
            self._is_behind = False
        finally:
            if self._is_behind:
                os.truncate(self._file, length)

    def flush(self) -> None:
        if self._is_behind:
            write_atomically(self._file, "".join(json.dumps(row) + "\n" for row in self.rows))
            self._is_behind = False

    def close(self) -> None:
        self._board.close()


class _Board:
    """TensorBoard events, written at once: `SummaryWriter` queues them, and loses the queue if the job is ended."""

    def __init__(self, folder: epath.Path, first_new: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._folder, self._event, self._stack = folder, Event, ExitStack()
        self._local = Path(self._stack.enter_context(tempfile.TemporaryDirectory()) if is_remote(folder) else folder)
        self._local.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(self._local / "events"))
        self._stack.callback(self._writer.close)
        restart = SessionLog(status=SessionLog.START)  # hides what an earlier start logged from this step on
        self._writer.write_event(Event(wall_time=time.time(), step=first_new, session_log=restart))

    def write(self, step: int, metrics: dict[str, float]) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for name, value in metrics.items():
            event.summary.value.add(tag=name, simple_value=value)
        with writing(self._local):
            self._writer.write_event(event)
            self._writer.flush()
        if is_remote(self._folder):
            for file in self._local.iterdir():
                write_atomically(self._folder / file.name, file.read_bytes())

    def close(self) -> None:
        with suppress(OSError):  # every write was flushed, or its failure reported
            self._stack.close()
