"""`mrsearch train`, which a sweep runs too."""

from contextlib import AbstractContextManager
from typing import Any

from ml_collections import ConfigDict

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.paths import PathLike, reachable, write_atomically
from mrsearch_jax.train.trainer import Trainer, finished_rows
from mrsearch_jax.workdir.formats import Row


def train(
    config: ConfigDict, workdir: PathLike, source: str = "", first_step: AbstractContextManager | None = None
) -> tuple[list[Row], list[Trajectory]]:
    """Returns the metrics, and the last evaluation's trajectories. A new workdir begins as a copy of `source`."""
    if source:
        multihost.on_first(lambda: _copy_run(source, workdir))
    if (rows := finished_rows(config, workdir)) is not None:
        return rows, []
    with Trainer(config, workdir, verbose=True) as trainer:
        if first_step and trainer.steps_done < config.steps:
            trainer.train(until=trainer.steps_done)  # the evaluation and the compiler stay outside
            with first_step:
                trainer.step()
        return trainer.train(), trainer.evaluated


def _copy_run(source: str, workdir: PathLike) -> None:
    old, new = reachable(source), reachable(workdir)
    if (new / "run.json").exists():
        return
    if not (old / "run.json").exists():
        raise UserError(f"there is no run in {source} to continue")

    def copy(path: Any, target: Any) -> None:
        if path.is_dir():
            target.mkdir(parents=True, exist_ok=True)
            for inner in path.iterdir():
                copy(inner, target / inner.name)
        elif path.exists():
            path.copy(target, overwrite=True)

    if new.exists() and any(new.iterdir()) and not (new / ".copying").exists():
        raise UserError(f"{new} holds no run but is not empty: choose another workdir")
    write_atomically(new / ".copying", "")
    # The last one makes it a run, so a copy that was cut short is made again.
    for name in ("model", "checkpoints", "trajectories", "tensorboard", "metrics.jsonl", "run.json"):
        copy(old / name, new / name)
    (new / ".copying").unlink()
