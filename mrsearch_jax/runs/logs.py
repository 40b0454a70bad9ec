"""A run's metrics, as JSON lines and for TensorBoard, and its sampled trajectories."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from tensorboardX import SummaryWriter

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.runs.files import write_atomically
from mrsearch_jax.runs.results import json_lines


class Logs:
    def __init__(self, folder: Path, checkpoint: int | None) -> None:
        """Forgets the steps after `checkpoint`, since they are about to run again."""
        self._folder, self._metrics = folder, folder / "metrics.jsonl"
        first_new = 0 if checkpoint is None else checkpoint + 1
        lines = self._metrics.read_text().splitlines(keepends=True) if self._metrics.exists() else []
        rows = [json.loads(line) for line in lines if line.endswith("}\n")]  # a kill can leave half a line
        self.rows = [row for row in rows if row["step"] < first_new]
        self._rewrite()
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=first_new)

    def write(self, step: int, metrics: dict[str, float], trajectories: Sequence[Trajectory] = ()) -> None:
        """Starts the step's row, or adds to it."""
        values: dict = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        if self.rows and self.rows[-1]["step"] == step:
            self.rows[-1] |= values
            self._rewrite()
        else:
            self.rows.append({"step": step} | values)
            with self._metrics.open("a") as file:
                file.write(json.dumps(self.rows[-1]) + "\n")
        for name, value in metrics.items():
            self._board.add_scalar(name, value, step)
        self._board.flush()
        if trajectories:
            write_atomically(self._folder / "trajectories" / f"{step:06d}.jsonl", json_lines(trajectories, step=step))

    def _rewrite(self) -> None:
        write_atomically(self._metrics, "".join(json.dumps(row) + "\n" for row in self.rows))

    def close(self) -> None:
        self._board.close()
