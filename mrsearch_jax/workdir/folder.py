"""A run's folder: its config, model card, checkpoints and logs. docs/training.md describes the format."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from mrsearch_jax.errors import UserError
from mrsearch_jax.hosts import together
from mrsearch_jax.model import hugging_face
from mrsearch_jax.model.sharding import leaf_name
from mrsearch_jax.paths import PathLike, is_remote, local_copy, reachable, write_atomically
from mrsearch_jax.workdir import lease
from mrsearch_jax.workdir.formats import RUN_FORMAT, read_run
from mrsearch_jax.workdir.identity import Identity


class Workdir:
    """Every host of a job calls `claim`, `save` and `restore`. Only the first writes anything else."""

    def __init__(self, path: PathLike) -> None:
        self.path = reachable(path)
        self.check_claim: Callable[[], None] = lambda: None  # raises if another trainer has taken the folder over
        self._run = self.path / "run.json"
        logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of what it then handles itself

    @staticmethod
    def find_checkpoint(model: str) -> "tuple[Workdir, int] | None":
        """If `model` names a workdir, or a folder in its checkpoints/, that workdir and the step meant."""
        path = reachable(model)
        if path.name.isdigit() and path.parent.name == "checkpoints" and (path.parent.parent / "run.json").is_file():
            if not _is_complete(path):
                raise UserError(f"there is no checkpoint {path}")
            return Workdir(path.parent.parent), int(path.name)
        if not model or not (path / "run.json").is_file():
            return None
        if (step := Workdir(path).latest_step()) is None:
            raise UserError(f"{model} has no checkpoint yet")
        return Workdir(path), step

    def read(self) -> dict[str, Any]:
        return read_run(self.path)

    def read_card(self) -> hugging_face.ModelCard:
        return hugging_face.read_card(local_copy(self.path / "model"))

    def save_card(self, card: hugging_face.ModelCard) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            card.save(Path(scratch))
            for file in filter(Path.is_file, Path(scratch).rglob("*")):
                write_atomically(self.path / "model" / file.relative_to(scratch), file.read_bytes())

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the folder this job's, unless training would overwrite something that it cannot resume."""
        with ExitStack() as stack:
            if together.is_first():
                self.check_claim = stack.enter_context(lease.holding(self.path))
                self._check_nothing_is_lost()
            together.check_shared(self.path)
            yield

    def _check_nothing_is_lost(self) -> None:
        metrics = self.path / "metrics.jsonl"
        if not self._run.exists():
            for name in ("model", "checkpoints", "metrics.jsonl", "trajectories", "tensorboard"):
                if (self.path / name).exists():
                    raise UserError(f"{self.path} holds no run but has a {name!r}: choose another workdir")
        elif self.latest_step() is None and metrics.exists() and metrics.stat().length:
            raise UserError(f"{self.path} has a run's metrics but no checkpoint to resume: choose another workdir")

    def begin(self, identity: Identity, resumed_after: int | None = None) -> None:
        """Records a new run, or one that has the same meaning as the one that it resumes."""
        if stored := None if resumed_after is None else self.read():
            identity.check(stored, self.path)
        fields = identity.record(stored, resumed_after) | {"format": RUN_FORMAT}
        write_atomically(self._run, json.dumps(fields, indent=2))

    def latest_step(self) -> int | None:
        folder = self.path / "checkpoints"
        steps = [int(path.name) for path in folder.iterdir() if path.name.isdigit()] if folder.is_dir() else []
        return next((step for step in sorted(steps, reverse=True) if _is_complete(folder / str(step))), None)

    def save(self, step: int, state: Any, keep: int) -> None:
        """Keeps the last `keep` checkpoints, and step 0, against which the run is measured."""
        self.check_claim()
        policies = ocp.checkpoint_managers
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(keep), policies.CustomSteps([0])]),
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        with ocp.CheckpointManager(self.path / "checkpoints", options=options) as manager:
            manager.save(step, args=ocp.args.PyTreeSave(_by_name(state)), force=True)
        together.wait_for_all()  # one of them removes the old checkpoints

    def restore(self, step: int, like: Any) -> Any:
        """The checkpoint, or the part of it that `like` has, with the shardings of `like`."""
        wanted, folder = _by_name(like), self.path / "checkpoints" / str(step)
        restore_args = ocp.checkpoint_utils.construct_restore_args(wanted)
        try:
            with ocp.PyTreeCheckpointer() as checkpointer:
                args = ocp.args.PyTreeRestore(wanted, restore_args=restore_args, partial_restore=True)
                arrays = checkpointer.restore(folder / "default", args=args)
            if missing := [name for name in wanted if not isinstance(arrays[name], jax.Array)]:
                raise KeyError(missing[0])
        except Exception as error:
            raise UserError(f"cannot read {folder}; move it away to use the one before. {error!r:.300}") from error
        return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])


def _is_complete(checkpoint: epath.Path) -> bool:
    """On a disk, Orbax gives a checkpoint its number for a name last. A bucket cannot rename, so it adds a marker."""
    return (checkpoint / "commit_success.txt").exists() if is_remote(checkpoint) else checkpoint.is_dir()


def _by_name(tree: Any) -> dict[str, Any]:
    """Flat, as "policy.weights.layers.query", so that checkpoints do not depend on any library's classes."""
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = leaf_name(path).replace("/", ".")
        while name in named:  # two transformations in an optimiser's chain may each have a `count`
            name += "_"
        named[name] = leaf
    return named
