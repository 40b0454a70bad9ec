"""A run's folder: its config, model card, checkpoints and logs. docs/workdir.md lists its files.

The keys of run.json:

format          `RUN_FORMAT`
config          every field, as of the last start
signature       an HMAC of `config`, under the key of the user who last started the run
inputs          the kind of retriever, and digests of its index, the training questions, any traces and any reference
held_out        for each data set, the number of its questions and their digest
software        the versions of Python, this package and its main libraries
code            by field, the digest of each part
code_files      by the name of its copy, each file's path and digests
code_changes    each change that was accepted, with its step
code_at_close   the parts' digests as the last trainer left them
parent          a fork's parent, with its workdir and step
finished        the last step, once it and its evaluation are done
options_read    the options that the warm start read
kept_best       every score that `keep_best` has named
stops, tools    the agent's stop strings and the tools' schemas, for an export's model card
id              a random name, for Weights & Biases
checksums_from  the first step whose checkpoint must have checksums

Each earlier format lacks what the next one lacks, and also this. tests/stored has samples.

4  the record of its code, `parent`, `finished`, `options_read` and `tools`; in trajectories, `replies`, `tool_runs`,
   `rebuilt_context`, and signals for each token with their `token_texts`
3  outcomes/, and checkpoints without a base; in trajectories, metadata, branches and native calls
2  `signature` and `kept_best`
1  every key but `format`, `config` and `inputs`, and the checksums of checkpoints
"""

import json
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from mrsearch_jax.config.code import File
from mrsearch_jax.config.loading import Overrides
from mrsearch_jax.config.saving import from_json, lost_option
from mrsearch_jax.errors import UserError
from mrsearch_jax.pretrained import hugging_face
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.paths import PathLike, is_remote, local_copy, reachable, write_atomically, writing
from mrsearch_jax.runtime.redaction import missing_variable
from mrsearch_jax.runtime.signing import sign
from mrsearch_jax.workdir import code_copies, lease
from mrsearch_jax.workdir.best import best_step
from mrsearch_jax.workdir.checkpoints import Checkpoints
from mrsearch_jax.workdir.formats import RUN_FORMAT, read_metrics, read_run
from mrsearch_jax.workdir.identity import Identity
from mrsearch_jax.workdir.trust import check_trusted

_SHARING_SECONDS = 5  # for a network file system to show one host's new file to the others
WARM_START = "warm-start"  # the folder of a warm start that is under way


class Workdir:
    """Every host of a job calls `claim`, `save`, `prune` and `restore`. Only the first writes anything else."""

    def __init__(self, path: PathLike) -> None:
        self.path = reachable(path)
        self.check_claim: Callable[[], None] = lambda: None  # raises if another trainer has taken the folder over
        self._run = self.path / "run.json"
        self.checkpoints = Checkpoints(self.path)

    @staticmethod
    def find_checkpoint(model: str) -> "tuple[Workdir, int] | None":
        """Returns the workdir and the step that `model` names, if it is a workdir or one of its checkpoints."""
        path = reachable(model)
        if path.parent.name == "checkpoints" and (path.parent.parent / "run.json").is_file():
            workdir = Workdir(path.parent.parent)
            if path.name == "best":
                return workdir, workdir._best_step()
            if not (path.name.isdecimal() and workdir.checkpoints.has(int(path.name))):
                raise UserError(f"there is no checkpoint {path}")
            return workdir, int(path.name)
        if not model or not (path / "run.json").is_file():
            return None
        if (step := Workdir(path).latest_step()) is None:
            raise UserError(f"{model} has no checkpoint yet")
        return Workdir(path), step

    def _best_step(self) -> int:
        if not (metric := self.read()["config"].get("keep_best")):
            raise UserError(f"the run in {self.path} keeps no best checkpoint: train with --config.keep_best=eval/em")
        if (step := best_step(read_metrics(self.path)[0], metric, self.checkpoints.steps())) is None:
            raise UserError(f"no checkpoint in {self.path} has been scored by {metric} yet")
        return step

    def read(self) -> dict[str, Any]:
        return read_run(self.path)

    def update(self, fields: Mapping[str, Any]) -> None:
        """Sets some keys of run.json."""
        self.check_claim()
        write_atomically(self._run, json.dumps(self.read() | dict(fields), indent=2))

    def config(self, overrides: Overrides = (), trust: bool = False) -> ConfigDict:
        """Returns the stored config, for a command that will act on it. Somebody else's may need `trust`."""
        if not self._run.is_file():
            raise UserError(f"{self.path} holds no run to resume: name a config with --config, such as demo or smol")
        run = self.read()
        if not trust:
            multihost.on_first(lambda: check_trusted(run, overrides, self.path))
        config = from_json(code_copies.config_on_copies(self.path, run) if trust else run["config"], overrides)
        if variable := missing_variable(config.to_dict()):
            raise UserError(f"the run in {self.path} took a secret from the environment variable {variable}: set it")
        if name := lost_option(config):
            raise UserError(
                f"config.{name} was an object that only its own program has: set it again, or give --config"
            )
        return config

    def read_card(self) -> hugging_face.ModelCard:
        return hugging_face.read_card(local_copy(self.path / "model"))

    def save_card(self, card: hugging_face.ModelCard) -> None:
        with tempfile.TemporaryDirectory() as scratch, writing(scratch):
            card.save(Path(scratch))
            for file in filter(Path.is_file, Path(scratch).rglob("*")):
                write_atomically(self.path / "model" / file.relative_to(scratch), file.read_bytes())

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the folder this job's, unless training would overwrite something that it cannot resume."""
        with ExitStack() as stack:
            if multihost.is_first():
                self.check_claim = stack.enter_context(lease.holding(self.path))
                self._check_nothing_is_lost()
            check_shared(self.path)
            yield

    def _check_nothing_is_lost(self) -> None:
        metrics = self.path / "metrics.jsonl"
        if not self._run.exists():
            for name in ("model", "checkpoints", "metrics.jsonl", "trajectories", "tensorboard", "code", WARM_START):
                if (self.path / name).exists():
                    raise UserError(f"{self.path} holds no run but has a {name!r}: choose another workdir")
        elif self.latest_step() is None and metrics.exists() and metrics.stat().length:
            raise UserError(f"{self.path} has a run's metrics but no checkpoint to resume: choose another workdir")

    def begin(self, identity: Identity, resumed_after: int | None = None) -> None:
        """Records a new run, or one that has the same meaning as the one that it resumes."""
        stored = {} if resumed_after is None else self.read()
        if stored:
            identity.check(stored, self.path)
        first_new = 0 if resumed_after is None else resumed_after + 1
        fields = identity.record(stored, resumed_after) | {
            "format": RUN_FORMAT,
            "id": stored.get("id") or uuid.uuid4().hex,
            "checksums_from": min(stored.get("checksums_from", 0), first_new),
            "finished": resumed_after if stored.get("finished") == resumed_after else None,
        }
        fields["signature"] = sign(fields["config"])
        write_atomically(self._run, json.dumps(fields, indent=2))  # first, because it makes the folder a run's
        code_copies.write(self.path, identity.code.files, resumed_after)

    def record_files(self, files: Mapping[str, File], step: int) -> None:
        """Adds files of the user's that have been imported since the run began."""
        code_copies.write(self.path, files, step)
        self.update({"code_files": self.read()["code_files"] | {name: file.record() for name, file in files.items()}})

    def is_fork_of(self, checkpoint: epath.Path) -> bool:
        """Returns whether this holds a run that was forked from `checkpoint`, which may be gone by now."""
        parent = multihost.on_first(lambda: None if self.latest_step() is None else self.read().get("parent"))
        if not parent:
            return False
        endings = (f"/checkpoints/{parent['step']}", "/checkpoints/best", "")
        return any(str(checkpoint) == f"{parent['workdir']}{ending}" for ending in endings)

    def resume(self) -> int | None:
        """Returns the newest whole checkpoint. If a later one is damaged, the run is not finished any more."""
        return self.checkpoints.resume(on_damage=lambda: self.update({"finished": None}))

    def latest_step(self) -> int | None:
        """Returns the step of the newest checkpoint, without verifying it."""
        return max(self.checkpoints.steps(), default=None)

    def save(
        self, step: int, state: Any, keep: int, also: Iterable[int] = (), parts: str = "", background: bool = False
    ) -> None:
        """Saves as `Checkpoints.save` says. A save in the `background` ends with `checkpoints.wait`."""
        self.checkpoints.wait()
        self.check_claim()
        self.checkpoints.save(step, state, keep, also, self.check_claim, parts)
        if not background:
            self.checkpoints.wait()

    def prune(self, keep: int, also: Iterable[int]) -> None:
        self.check_claim()
        multihost.on_first(lambda: self.checkpoints.prune(keep, also))

    def restore(self, step: int, like: Any) -> Any:
        return self.checkpoints.restore(step, like)


def check_shared(folder: epath.Path) -> None:
    """Raises unless all hosts see the one folder, since each saves its own part of a checkpoint."""
    if multihost.count() == 1 or is_remote(folder):
        return
    probe = folder / multihost.on_first(lambda: _touch(folder / f".shared-{uuid.uuid4().hex}"))
    deadline = time.monotonic() + _SHARING_SECONDS
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = multihost.gather(probe.exists())
    if multihost.is_first():
        probe.unlink()
    if not all(seen):
        message = f"host {seen.index(False)} does not see the files of host 0 in {folder}"
        multihost.raise_together(
            UserError(f"{message}: the workdir must be in a bucket (gs://) or on a shared file system")
        )


def _touch(path: epath.Path) -> str:
    path.touch()
    return path.name
