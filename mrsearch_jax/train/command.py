"""`mrsearch train`, which a sweep runs too."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.fields import AnyConfig, Config
from mrsearch_jax.config.saving import with_absolute_paths
from mrsearch_jax.data.layouts import split_source
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.runtime.paths import PathLike, as_path, index_home, reachable, write_atomically
from mrsearch_jax.runtime.stopping import protected
from mrsearch_jax.train.inputs import read_inputs
from mrsearch_jax.train.opening import retrieval_inputs
from mrsearch_jax.train.trainer import Trainer
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.formats import Row
from mrsearch_jax.workdir.journal import Journal


def train(
    config: AnyConfig, workdir: PathLike, source: str = "", first_step: AbstractContextManager | None = None
) -> tuple[list[Row], list[Trajectory]]:
    """Returns the metrics, and the last evaluation's trajectories. A new workdir begins as a copy of `source`."""
    if source and not multihost.on_first((reachable(workdir) / "run.json").exists):
        return train_to_the_end(_continue(config, source, workdir), first_step)
    if (rows := _finished_rows(config, workdir)) is not None:
        return rows, []
    return train_to_the_end(Trainer(config, workdir, verbose=True), first_step)


def train_to_the_end(trainer: Trainer, first_step: AbstractContextManager | None) -> tuple[list[Row], list[Trajectory]]:
    """Takes the first step within the context `first_step`, and closes the trainer after the last."""
    with trainer:
        trainer.train(until=trainer.steps_done)  # which evaluates and compiles
        if first_step and trainer.steps_done < trainer.config.steps:
            with first_step:
                trainer.step()
        # As a whole, so that a signal to a job between two steps loses nothing either.
        return protected(trainer.train), trainer.evaluated


def _finished_rows(config: AnyConfig, workdir: PathLike) -> list[Row] | None:
    """Returns the metrics of a run that has nothing left to do, without loading its model."""
    if (done := multihost.on_first(Workdir(workdir).latest_step)) is None or done < config.steps:
        return None
    config = with_absolute_paths(config)
    inputs = read_inputs(config)
    with ExitStack() as stack:
        journal = Journal(config, workdir, inputs.identity, stack)
        if journal.saved is None or journal.saved < config.steps:
            return None
        if inputs.held_out and journal.evaluation_is_due(journal.saved):
            return None
        stored = multihost.on_first(Workdir(workdir).read)
        found = {}
        if _may_search_otherwise(config, stored["config"]):
            found = retrieval_inputs(inputs.task, stack.enter_context(inputs.task.opened(index_home(workdir))))
        journal.check_finished(found)
        progress.note(f"The run has finished its {journal.saved} steps.")
        journal.finish(journal.saved)
        return journal.rows


def _may_search_otherwise(config: Config, stored: dict[str, Any]) -> bool:
    """Returns whether a finished run must open its retriever. The server that it used need not be up any more."""
    if (config.search, config.data.corpus) != (stored["search"], stored["data"]["corpus"]):
        return True
    place = split_source(config.data.corpus)[0]
    return "://" not in config.search + place and bool(place) and as_path(place).exists()


def _continue(config: AnyConfig, source: str, workdir: PathLike) -> Trainer:
    """Resumes a copy of the run in `source`. If that is refused, no copy is left."""
    new = reachable(workdir)
    multihost.on_first(lambda: _copy_run(source, workdir))
    try:
        return Trainer(config, workdir, verbose=True)
    except UserError as error:
        if multihost.is_first():
            new.rmtree()  # it was empty before the copy
        message = str(error).replace(str(new), source).replace("Use a new workdir", "Leave out --continue-from")
        raise UserError(message) from error


def _copy_run(source: str, workdir: PathLike) -> None:
    old = reachable(source)
    new = reachable(workdir)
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
    code = [path.name for path in old.glob("code*")]
    # The last one makes it a run, so a copy that was cut short is made again.
    for name in ("model", "checkpoints", "trajectories", "outcomes", "tensorboard", *code, "metrics.jsonl", "run.json"):
        copy(old / name, new / name)
    (new / ".copying").unlink()
