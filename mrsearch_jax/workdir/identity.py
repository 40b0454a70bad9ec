"""What makes a run the run that it is, and so what may change when it resumes."""

import dataclasses
import filecmp
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mrsearch_jax.config.code import Code, software
from mrsearch_jax.config.fields import SPECS, Config, flatten, spec_of
from mrsearch_jax.config.resolver import is_inline
from mrsearch_jax.config.saving import as_json, from_json, is_code
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.redaction import redacted, with_references
from mrsearch_jax.schema import EVALUATION, WEIGHTS
from mrsearch_jax.workdir.formats import Row


@dataclass(frozen=True)
class Identity:
    config: Config
    inputs: dict[str, str]  # what its files and servers hold
    code: Code = dataclasses.field(default_factory=lambda: Code({}, {}))
    held_out: dict[str, str] = dataclasses.field(default_factory=dict)  # by data set, the digest of its questions
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # further keys of run.json, which are not compared

    def check(self, stored: Mapping[str, Any], place: object) -> None:
        """Raises `UserError` unless this may resume the run whose run.json is `stored`."""
        saved, ours = self._configs(stored)
        changes = {
            name: (saved.get(name), ours.get(name))
            for name in ours | saved
            if saved.get(name) != ours.get(name) and not self._may_change(name, saved.get(name), ours.get(name))
        }
        before = stored["inputs"]
        changes |= {name: (before[name], now) for name, now in self.inputs.items() if before.get(name, now) != now}
        if changes := redacted(changes):
            described = "; ".join(f"{name} ({there!r} there, {now!r} now)" for name, (there, now) in changes.items())
            raise UserError(f"{place} holds another run: {described}. Use a new workdir")
        if not self.config.allow_code_change and (differences := self.code.differences(stored)):
            raise UserError(
                f"the code differs from that of the run in {place}: {'; '.join(differences)}. "
                "Use a new workdir, or resume with --config.allow_code_change=true"
            )

    def _configs(self, stored: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the stored config and ours, flat and in the same terms."""
        return dict(flatten(as_json(from_json(stored["config"])))), dict(flatten(as_json(self.config)))

    def _may_change(self, name: str, before: Any, now: Any) -> bool:
        spec = spec_of(name)
        if spec.recorded or not spec.affects & WEIGHTS:
            return True
        if name == "steps":
            return not self.config.schedule_spans_steps
        if name == "judge.model":  # the same model, at any address
            return before.partition("#")[2] == now.partition("#")[2]
        if name in SPECS and is_code(name, before) and is_code(name, now):  # the record of the code decides the rest
            return _part_names(before) == _part_names(now)
        return spec.file and _has_moved(Path(before), Path(now))

    def evaluates_otherwise(self, stored: Mapping[str, Any]) -> bool:
        """Returns whether scores from now on would mean something else than those of the `stored` run."""
        saved, ours = self._configs(stored)
        differing = [name for name, spec in SPECS.items() if spec.affects == EVALUATION and saved[name] != ours[name]]
        if "held_out" in stored:  # the questions themselves decide, whichever fields chose them
            differing = [name for name in differing if not SPECS[name].recorded]
            if list(stored["held_out"].values()) not in ([], list(self.held_out.values())):
                differing.append("held_out")
        elif "data.eval" in differing:  # format 1 knows its files by their names, wherever they are
            names = [[Path(name).name for name in config["data.eval"].split(",")] for config in (saved, ours)]
            if names[0] == names[1]:
                differing.remove("data.eval")
        return bool(self.held_out and differing)

    def record(self, stored: Mapping[str, Any] | None = None, step: int | None = None) -> dict[str, Any]:
        """Returns the fields of run.json, for a new run or for one that resumes `stored` after `step`."""
        before = stored or {}
        changes = list(before.get("code_changes", []))
        differences = self.code.differences(stored) if stored else []
        if stored and (differences or stored.get("software") != software()):
            changes.append({"after_step": step, "accepted": differences, "software_before": stored.get("software")})
        code = self.code.with_recorded_files(before).record()
        if "software" in before:  # a part may be as the last trainer left it, or absent, as a teacher may
            code["code"] = before["code"] | code["code"] if differences else code["code"] | before["code"]
        scores = [*before.get("kept_best", []), before.get("config", {}).get("keep_best"), self.config.keep_best]
        return {
            **before,
            **self.facts,
            **code,
            "config": with_references(as_json(self.config)),
            "inputs": before.get("inputs", {}) | self.inputs,
            "code_changes": changes,
            "code_at_close": {} if differences else before.get("code_at_close", {}),
            "held_out": self.held_out or before.get("held_out", {}),  # a spell without evaluations changes none
            "kept_best": sorted(set(filter(None, scores))),  # the best by an earlier `keep_best` stays too
        }


def _part_names(saved: str) -> list[str]:
    return ["" if is_inline(path) else path.rpartition(":")[2] for path in saved.split(",")]


def keep_evaluations_apart(rows: Sequence[Row], step: int) -> list[Row]:
    """Renames the scores so far. Those on other questions, or under other settings, are not points on one curve."""

    def renamed(name: str) -> str:
        return name.replace("eval/", f"eval-until-{step}/", 1) if name.startswith("eval/") else name

    return [{renamed(name): value for name, value in row.items()} for row in rows]


def _has_moved(before: Path, now: Path) -> bool:
    """Returns whether a file has kept its name, and the old one has gone or holds the same bytes."""
    if not before.is_absolute() or before.name != now.name:
        return False
    return not before.exists() or (before.is_file() and now.is_file() and filecmp.cmp(before, now, shallow=False))
