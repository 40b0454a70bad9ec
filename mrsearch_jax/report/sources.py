"""Finds the runs and evaluations that a report covers, and reads their settings and figures."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from etils import epath

from mrsearch_jax.config.fields import flatten
from mrsearch_jax.errors import UserError
from mrsearch_jax.report.accuracy import Accuracy, finite, in_breakdown, in_evaluation, in_training
from mrsearch_jax.runtime.paths import PathLike, as_path, is_remote, reachable
from mrsearch_jax.runtime.redaction import redacted
from mrsearch_jax.workdir.formats import read_metrics, read_results, read_run

MAX_SOURCES = 200

# The rewards that an evaluation calls without eval_reward.
_ALWAYS_COMPUTED = ("em", "f1", "unicode_em", "unicode_f1", "none")


@dataclass
class Source:
    """A training run or an evaluation."""

    name: str
    folder: epath.Path
    is_run: bool
    settings: dict[str, str]  # by dotted name, as JSON, and without secrets
    accuracy: list[Accuracy]
    logs: list[tuple[int | None, epath.Path]]  # the files of trajectories, each with its step
    curves: dict[str, list[tuple[float, float | None]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    run: str | None = None  # for an evaluation, the name of the run whose workdir holds it
    questions: float | None = None  # for an evaluation, how many it scored
    has_true_rewards: bool = True  # false if its trajectories hold exact match in place of the run's own reward


def read_sources(folders: Sequence[PathLike]) -> list[Source]:
    """Returns a source for each folder, and for each evaluation directly inside a workdir. None comes twice."""
    if not folders:
        raise UserError("there is nothing to report on: name a workdir or an evaluation's folder")
    distinct = list({real_path(folder): reachable(folder) for folder in folders}.values())
    found: dict[tuple[str, bool], tuple[str, epath.Path]] = {}
    for folder, name in zip(distinct, _short_names(distinct), strict=True):
        for suffix, inner, is_run in _contents(folder):
            found.setdefault((real_path(inner), is_run), (name + suffix, inner))
        if len(found) > MAX_SOURCES:
            raise UserError(f"a report covers {MAX_SOURCES} runs and evaluations at most, and {folder} is past that")

    sources = []
    for (_, is_run), (name, folder) in found.items():
        sources.append(_read_run(name, folder) if is_run else _read_evaluation(name, folder))
    run_names = {real_path(source.folder): source.name for source in sources if source.is_run}
    for source in sources:
        if not source.is_run:
            source.run = run_names.get(real_path(source.folder)) or run_names.get(real_path(source.folder.parent))
    return sources


def real_path(path: PathLike) -> str:
    return str(as_path(path)) if is_remote(path) else os.path.realpath(as_path(path))


def _short_names(folders: Sequence[epath.Path]) -> list[str]:
    """Returns the shortest ends of the paths that tell them all apart."""
    paths = [str(folder).split("/") for folder in folders]
    candidates = (["/".join(parts[-length:]) for parts in paths] for length in count(1))
    return next(names for names in candidates if len(set(names)) == len(names))


def _contents(folder: epath.Path) -> Iterator[tuple[str, epath.Path, bool]]:
    """Yields each source in `folder`, as the end of its name, its own folder, and whether it is a run."""
    is_run = (folder / "run.json").exists()
    is_evaluation = (folder / "results.json").exists()
    if not (is_run or is_evaluation):
        fault = "has no run.json or results.json" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {fault}: name a workdir, or the --out folder of a finished `mrsearch eval`")
    if is_run:
        yield "", folder, True
    if is_evaluation:
        yield " (evaluation)" if is_run else "", folder, False
    if is_run:
        for inner in sorted(folder.iterdir()):
            if (inner / "results.json").exists():
                yield f"/{inner.name}", inner, False


def _read_run(name: str, folder: epath.Path) -> Source:
    run = read_run(folder)
    rows, is_cut_short = read_metrics(folder)
    try:
        settings = flat_settings(run["config"] | run["inputs"] | {"code": run.get("code", {})})
        counts = {dataset: int(digest.partition(",")[0]) for dataset, digest in run.get("held_out", {}).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"cannot read {folder / 'run.json'}: {error!r:.200}") from error
    notes = ["The last line of metrics.jsonl is unfinished, and was left out."] if is_cut_short else []

    rows.sort(key=lambda row: row["step"])
    curves = defaultdict(list)
    for row in rows:
        for metric, value in row.items():
            if metric != "step":
                curves[metric].append((row["step"], finite(value)))
    return Source(name, folder, True, settings, in_training(rows, counts), _step_logs(folder), dict(curves), notes)


def _step_logs(workdir: epath.Path) -> list[tuple[int | None, epath.Path]]:
    """Returns the files of trajectories with the newest first, since a sample always keeps the first of its stream."""
    folder = workdir / "trajectories"
    files = [file for file in folder.iterdir() if re.fullmatch(r"[0-9]+\.jsonl", file.name)] if folder.is_dir() else []
    return sorted(((int(file.stem), file) for file in files), reverse=True)


def _read_evaluation(name: str, folder: epath.Path) -> Source:
    results = read_results(folder)
    try:
        settings = flat_settings(results["settings"])
        accuracy = in_evaluation(results["datasets"]) + in_breakdown(results.get("by", {}))
        step = finite(results["settings"].get("checkpoint"))
        has_true_rewards = _has_true_rewards(results)
        questions = finite(sum(finite(scores.get("count")) or 0 for scores in results["datasets"].values()))
        left_out = sum(int(scores.get("left_out", 0)) for scores in results["datasets"].values())
        if not results["datasets"]:
            raise ValueError("there is no data set")
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise UserError(f"cannot read the scores in {folder / 'results.json'}: {error!r:.200}") from error

    source = Source(name, folder, False, settings, [row | {"step": step} for row in accuracy], logs=[])
    source.has_true_rewards = has_true_rewards
    source.questions = questions
    if left_out:
        source.notes.append(f"The scores leave out {left_out:,} questions on which a tool failed.")
    if (folder / "trajectories.jsonl").exists():
        source.logs.append((None, folder / "trajectories.jsonl"))
    else:
        source.notes.append("There is no trajectories.jsonl.")
    return source


def _has_true_rewards(results: Mapping[str, Any]) -> bool:
    """Returns whether an evaluation's trajectories have the reward that its config, or else its model's run, names."""
    if any("reward" in scores for scores in results["datasets"].values()):
        return True
    settings = results["settings"]
    reward = settings.get("reward", "em")
    return reward in _ALWAYS_COMPUTED and settings.get("training", {}).get("reward", reward) == reward


def flat_settings(fields: Mapping[str, Any]) -> dict[str, str]:
    """Returns each setting as JSON under its dotted name, with any secret hidden."""
    return {name: json.dumps(value, ensure_ascii=False) for name, value in flatten(redacted(fields))}
