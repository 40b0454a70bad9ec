"""A run's metrics, as JSON lines and for TensorBoard, and its sampled trajectories."""

import json
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from etils import epath

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.paths import is_remote, write_atomically
from mrsearch_jax.workdir.formats import Row, json_lines


class Logs:
    """The rows alone, which is all that hosts other than the first keep."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = list(rows)

    def write(self, step: int, metrics: dict[str, float], trajectories: Sequence[Trajectory] = ()) -> None:
        """Starts the step's row, or adds to it."""
        if not self.rows or self.rows[-1]["step"] != step:
            self.rows.append({"step": step})
        self.rows[-1] |= {name: value if math.isfinite(value) else None for name, value in metrics.items()}

    def close(self) -> None:
        pass


class StoredLogs(Logs):
    def __init__(self, rows: list[Row], folder: epath.Path, first_new: int, check_claim: Callable[[], None]) -> None:
        super().__init__(rows)
        self._folder, self._check_claim = folder, check_claim
        self._rewrite()
        self._board = _Board(folder / "tensorboard", first_new)
        for row in (row for row in self.rows if row["step"] >= first_new):  # a fork's past, or renamed scores
            self._board.write(row["step"], {k: v for k, v in row.items() if k != "step" and isinstance(v, int | float)})

    def write(self, step: int, metrics: dict[str, float], trajectories: Sequence[Trajectory] = ()) -> None:
        self._check_claim()
        before = len(self.rows)
        super().write(step, metrics)
        if len(self.rows) == before or is_remote(self._folder):  # an object cannot be appended to
            self._rewrite()
        else:
            with (self._folder / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(self.rows[-1]) + "\n")
        self._board.write(step, metrics)
        if trajectories:
            write_atomically(self._folder / "trajectories" / f"{step:06d}.jsonl", json_lines(trajectories, step=step))

    def _rewrite(self) -> None:
        write_atomically(self._folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in self.rows))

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
        self._writer.write_event(event)
        self._writer.flush()
        if is_remote(self._folder):
            for file in self._local.iterdir():
                write_atomically(self._folder / file.name, file.read_bytes())

    def close(self) -> None:
        self._stack.close()
