"""A run's folder: its config, model card, checkpoints and logs. docs/training.md describes the format."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import jax
import orbax.checkpoint as ocp
from ml_collections import ConfigDict

from mrsearch_jax.config import flatten, make_config
from mrsearch_jax.errors import UserError
from mrsearch_jax.model import hugging_face
from mrsearch_jax.model.sharding import leaf_name
from mrsearch_jax.runs.files import write_atomically

FORMAT = 1

# These say how long, how fast or where a run goes, and not what it learns. Files and servers may move:
# the questions are compared by content, and the retriever by its kind.
_FREE_ON_RESUME = (
    *("steps", "deterministic", "eval_every", "checkpoint_every", "keep_checkpoints", "logged_trajectories"),
    *("data", "search", "search_options", "engine", "mesh"),
    *("eval_sampling", "eval_episodes", "eval_samples", "eval_agreement"),
)


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in str(path):
            raise UserError(f"the workdir {path} must be a local folder")
        self.path = Path(path).expanduser().absolute()
        self._run = self.path / "run.json"

    @staticmethod
    def find_checkpoint(model: str) -> "tuple[Workdir, int] | None":
        """If `model` names a workdir, or a folder in its checkpoints/, that workdir and the step meant."""
        path = Path(model).expanduser().absolute()
        if path.name.isdigit() and path.parent.name == "checkpoints" and (path.parents[1] / "run.json").is_file():
            if not path.is_dir():
                raise UserError(f"there is no checkpoint {path}")
            return Workdir(path.parents[1]), int(path.name)
        if not model or not (path / "run.json").is_file():
            return None
        if (step := Workdir(path).latest_step()) is None:
            raise UserError(f"{model} has no checkpoint yet")
        return Workdir(path), step

    def read(self) -> dict[str, Any]:
        """The run's `config`, and its `inputs`: what the config's files and servers held."""
        try:
            run = json.loads(self._run.read_bytes())
            if run["format"] != FORMAT:
                raise UserError(f"{self._run} has format {run['format']}, and this release reads {FORMAT}: upgrade")
            return {name: dict(run[name]) for name in ("config", "inputs")}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"cannot read {self._run}: {error!r}") from error

    def read_card(self) -> hugging_face.ModelCard:
        return hugging_face.read_card(self.path / "model")

    def save_card(self, card: hugging_face.ModelCard) -> None:
        card.save(self.path / "model")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the folder this process's, unless training would overwrite something that it cannot resume."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another process is training in {self.path}") from None
        with lock:
            if not self._run.exists():
                for name in ("model", "checkpoints", "metrics.jsonl", "trajectories", "tensorboard"):
                    if (self.path / name).exists():
                        raise UserError(f"{self.path} holds no run but has a {name!r}: choose another workdir")
            elif self.latest_step() is None and any(file.stat().st_size for file in self.path.glob("metrics.jsonl")):
                raise UserError(f"{self.path} has a run's metrics but no checkpoint to resume: choose another workdir")
            yield

    def begin(self, config: ConfigDict, inputs: dict[str, str]) -> None:
        """Records a new run, or one that has the same meaning as the one that it resumes."""
        if self.latest_step() is not None:
            run = self.read()
            saved = dict(flatten(make_config(run["config"]).to_dict())) | run["inputs"]
            start = Path(saved["model"])
            if start.is_absolute() and not start.exists() and start.name == Path(config.model).name:
                saved["model"] = config.model  # the run has moved, and needs its starting weights no more
            changes = [
                f"{name} ({saved[name]!r} there, {value!r} now)"
                for name, value in [*flatten(config.to_dict()), *inputs.items()]
                if value != saved[name] and name.partition(".")[0] not in _FREE_ON_RESUME
            ]
            if changes:
                raise UserError(f"{self.path} holds another run: {'; '.join(changes)}. Use a new workdir")
        write_atomically(
            self._run, json.dumps({"format": FORMAT, "config": config.to_dict(), "inputs": inputs}, indent=2)
        )

    def latest_step(self) -> int | None:
        """Orbax gives a checkpoint its number for a name only once it is complete."""
        folders = (self.path / "checkpoints").glob("*")
        return max((int(folder.name) for folder in folders if folder.name.isdigit()), default=None)

    def save(self, step: int, state: Any, keep: int) -> None:
        """Keeps the last `keep` checkpoints, and step 0, against which the run is measured."""
        logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of what it then handles itself
        policies = ocp.checkpoint_managers
        kept = policies.AnyPreservationPolicy([policies.LatestN(keep), policies.CustomSteps([0])])
        options = ocp.CheckpointManagerOptions(preservation_policy=kept, cleanup_tmp_directories=True)
        with ocp.CheckpointManager(self.path / "checkpoints", options=options) as manager:
            manager.save(step, args=ocp.args.PyTreeSave(_by_name(state)), force=True)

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
        return jax.tree.map_with_path(lambda path, _: arrays[_stored_name(path)], like)


def _by_name(tree: Any) -> dict[str, Any]:
    """Flat, as "policy.weights.layers.query", so that checkpoints do not depend on any library's classes."""
    return {_stored_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _stored_name(path: tuple) -> str:
    return leaf_name(path).replace("/", ".")
