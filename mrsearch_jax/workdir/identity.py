"""What makes a run the run that it is, and so what may change when it resumes."""

import dataclasses
import filecmp
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mrsearch_jax.config.fields import SEAMS, flatten, is_traces
from mrsearch_jax.config.saving import as_json, from_json
from mrsearch_jax.errors import UserError
from mrsearch_jax.workdir.formats import Row

# These say how long, how fast or where a run goes, and not what it learns. Files and servers may move:
# the questions are compared by content, and the retriever by its kind.
_FREE = (
    *("steps", "deterministic", "checkpoint_every", "keep_checkpoints", "logged_trajectories"),
    *("max_futile_steps", "code_timeout", "allow_code_change", "keep_best", "wandb_project"),
    *("data", "search", "search_name", "search_options", "hosted", "engine", "mesh"),
)
_EVALUATION_ONLY = ("eval", "env.eval", "env.harder")  # prefixes
_SCORING = ("eval_sampling", "eval_episodes", "eval_samples", "eval_agreement")  # change what eval/em means
_FILES = ("model", "reference_model", "env.catalogue", "env.attributes")


@dataclass(frozen=True)
class Identity:
    config: dict[str, Any]  # as JSON
    inputs: dict[str, str]  # what its files and servers hold
    code: dict[str, str] = dataclasses.field(default_factory=dict)  # by field, the digest of each of the user's parts
    held_out: dict[str, str] = dataclasses.field(default_factory=dict)  # by data set, the digest of its questions
    stops: Sequence[str] = ()  # the agent's, for an export's model card

    def opened(self, retrieval: str, stops: Sequence[str]) -> "Identity":
        return dataclasses.replace(self, inputs=self.inputs | {"retrieval": retrieval}, stops=stops)

    def check(self, stored: Mapping[str, Any], place: object) -> None:
        """Raises unless this may resume the run whose run.json is `stored`."""
        saved = dict(flatten(as_json(from_json(stored["config"])))) | stored["inputs"]
        ours = dict(flatten(self.config)) | self.inputs
        gone = [name for name in saved if name.startswith("options.") and name not in ours]
        changes = [
            f"{name} ({saved.get(name)!r} there, {ours.get(name)!r} now)"
            for name in [*ours, *gone]
            if saved.get(name) != ours.get(name) and not self._may_change(name, saved.get(name), ours.get(name), stored)
        ]
        if changes:
            raise UserError(f"{place} holds another run: {'; '.join(changes)}. Use a new workdir")
        if (edited := self._edited(stored)) and not self.config["allow_code_change"]:
            parts = " and ".join(f"{field} ({ours.get(field.partition(':')[0])})" for field in edited)
            raise UserError(
                f"the code of {parts} has changed since the run in {place} began. "
                "Use a new workdir, or resume with --config.allow_code_change=true"
            )

    def _edited(self, stored: Mapping[str, Any]) -> list[str]:
        """A run from before digests has none, and takes its code as it finds it."""
        before = stored.get("code", self.code)
        return [field for field in before | self.code if before.get(field) != self.code.get(field)]

    def _may_change(self, name: str, before: Any, now: Any, stored: Mapping[str, Any]) -> bool:
        if name == "steps":
            return self.config["optimizer"]["schedule"] not in ("linear", "cosine")
        if name.partition(".")[0] in _FREE or name.startswith(_EVALUATION_ONLY):
            return True
        if name == "judge.max_tokens":  # a judge that runs out of them stops the run, and asks for more
            return True
        if name == "judge.model":  # the same model, at any address
            return before.partition("#")[2] == now.partition("#")[2]
        if name == "warm_start.teacher" and is_traces(before):
            return _has_moved(Path(before), Path(now))
        if name in SEAMS:
            if "code" in stored and ":" in before and ":" in now:  # its digest decides
                return [spec.rpartition(":")[2] for spec in before.split(",")] == [
                    spec.rpartition(":")[2] for spec in now.split(",")
                ]
            (before, _, function_before), (now, _, function) = before.rpartition(":"), now.rpartition(":")
            return function == function_before and _has_moved(Path(before), Path(now))
        return name in _FILES and _has_moved(Path(before), Path(now))

    def evaluates_otherwise(self, stored: Mapping[str, Any]) -> bool:
        before, now = as_json(from_json(stored["config"])), self.config
        if "held_out" in stored:
            changed = list(stored["held_out"].values()) not in ([], list(self.held_out.values()))
        else:
            fields = [("data", "eval_limit"), ("env", "eval_tasks"), ("env", "harder")]
            names = [[Path(name).name for name in config["data"]["eval"].split(",")] for config in (before, now)]
            changed = names[0] != names[1] or any(
                before[section][name] != now[section][name] for section, name in fields
            )
        return bool(self.held_out) and (changed or any(before[name] != now[name] for name in _SCORING))

    def record(self, stored: Mapping[str, Any] | None, step: int | None) -> dict[str, Any]:
        """The fields of run.json, for a new run or for one that resumes `stored` after `step`."""
        if stored is None:
            return dataclasses.asdict(self) | {"code_changes": []}
        edits = [
            {"after_step": step, "field": field, "before": stored["code"].get(field), "after": self.code.get(field)}
            for field in self._edited(stored)
        ]
        kept = {"held_out": self.held_out or stored.get("held_out", {})}  # a spell without evaluations changes none
        return {**stored, **dataclasses.asdict(self), **kept, "code_changes": [*stored.get("code_changes", []), *edits]}


def keep_evaluations_apart(rows: Sequence[Row], step: int) -> list[Row]:
    """Scores on other questions, or under other settings, are not points on one curve."""

    def renamed(name: str) -> str:
        return name.replace("eval/", f"eval-until-{step}/", 1) if name.startswith("eval/") else name

    return [{renamed(name): value for name, value in row.items()} for row in rows]


def _has_moved(before: Path, now: Path) -> bool:
    """It has kept its name, and the old one has gone or holds the same bytes."""
    if not before.is_absolute() or before.name != now.name:
        return False
    return not before.exists() or (before.is_file() and now.is_file() and filecmp.cmp(before, now, shallow=False))
