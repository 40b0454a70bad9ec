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
from mrsearch_jax.model.sharding import leaf_name

FORMAT = 1

# These say how long, how fast or where a run goes, and not what it learns.
_FREE_ON_RESUME = (
    *("steps", "search", "deterministic", "eval_every", "checkpoint_every", "keep_checkpoints", "logged_trajectories"),
    *("data.eval", "data.eval_limit", "eval_sampling", "engine", "mesh", "search_options"),
)


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in str(path):
            raise UserError(f"the workdir {path} must be a local folder")
        self.path = Path(path).expanduser().absolute()
        self.card = self.path / "model"
        self._run = self.path / "run.json"

    @staticmethod
    def holds_run(path: str | os.PathLike[str]) -> bool:
        return bool(path) and (Path(path).expanduser() / "run.json").is_file()

    def saved_config(self) -> dict[str, Any]:
        try:
            run = json.loads(self._run.read_bytes())
            version, config = run["format"], dict(run["config"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.path} is not a run's workdir: cannot read run.json ({error})") from error
        if version != FORMAT:
            raise UserError(f"{self._run} has format {version}, and this release reads {FORMAT}: upgrade mrsearch-jax")
        return config

    @contextmanager
    def claim(self, config: ConfigDict) -> Iterator[None]:
        """Makes the folder this process's, for a run that is new or has the same meaning as the one in it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another process is training in {self.path}") from None
        with lock:
            if not self._run.exists():
                for name in ("model", "checkpoints", "metrics.jsonl", "trajectories", "tensorboard"):
                    if (self.path / name).exists():
                        raise UserError(
                            f"{self.path} holds no run but has a {name!r} of its own: choose another workdir"
                        )
            elif self.latest_step() is not None:
                self._check_same_meaning(config)
            write_atomically(self._run, json.dumps({"format": FORMAT, "config": config.to_dict()}, indent=2))
            yield

    def _check_same_meaning(self, config: ConfigDict) -> None:
        saved = dict(flatten(make_config(self.saved_config()).to_dict()))
        changes = [
            f"{name} ({saved[name]!r} there, {value!r} now)"
            for name, value in flatten(config.to_dict())
            if value != saved[name] and name not in _FREE_ON_RESUME and name.partition(".")[0] not in _FREE_ON_RESUME
        ]
        if changes:
            raise UserError(f"{self.path} holds a run with another config: {'; '.join(changes)}. Use a new workdir")

    def latest_step(self) -> int | None:
        """Orbax gives a checkpoint its number for a name only once it is complete."""
        folders = (self.path / "checkpoints").glob("*")
        return max((int(folder.name) for folder in folders if folder.name.isdigit()), default=None)

    def save(self, step: int, state: Any, keep: int) -> None:
        logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of what it then handles itself
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        with ocp.CheckpointManager(self.path / "checkpoints", options=options) as manager:
            manager.save(step, args=ocp.args.PyTreeSave(_by_name(state)), force=True)

    def restore(self, like: Any) -> Any:
        """The latest checkpoint, or the part of it that `like` has, with the shardings of `like`."""
        if (step := self.latest_step()) is None:
            raise UserError(f"{self.path} has no checkpoint yet")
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
        return jax.tree.structure(like).unflatten([arrays[name] for name in wanted])


def _by_name(tree: Any) -> dict[str, Any]:
    """Flat, as "policy.weights.layers.query", so that checkpoints do not depend on any library's classes."""
    return {leaf_name(path).replace("/", "."): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
