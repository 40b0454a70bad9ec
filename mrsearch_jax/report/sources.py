"""Finds the runs and evaluations that a report covers, and reads their settings and figures."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any

from etils import epath

from mrsearch_jax.config.fields import flatten
from mrsearch_jax.errors import UserError
from mrsearch_jax.paths import PathLike, as_path, is_remote, reachable
from mrsearch_jax.workdir.formats import read_metrics, read_results, read_run

MAX_SOURCES = 200


@dataclass
class Source:
    """A training run or an evaluation."""

    name: str
    folder: epath.Path
    is_run: bool
    settings: dict[str, str]  # by dotted name, as JSON
    accuracy: list[dict[str, Any]]
    logs: list[tuple[int | None, epath.Path]]  # the files of trajectories, each with its step
    curves: dict[str, list[tuple[float, float | None]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_sources(folders: Sequence[PathLike]) -> list[Source]:
    """Each folder, and the evaluations directly inside each workdir; every one once."""
    if not folders:
        raise UserError("there is nothing to report on: name a workdir or an evaluation's folder")
    given = {real_path(folder): reachable(folder) for folder in folders}
    found: dict[tuple[str, bool], tuple[str, epath.Path]] = {}
    for folder, name in zip(given.values(), _short_names(list(given.values())), strict=True):
        for suffix, inner, is_run in _contents(folder):
            found.setdefault((real_path(inner), is_run), (name + suffix, inner))
        if len(found) > MAX_SOURCES:
            raise UserError(f"a report covers {MAX_SOURCES} runs and evaluations at most, and {folder} is past that")
    return [(_read_run if is_run else _read_evaluation)(*place) for (_, is_run), place in found.items()]


def real_path(path: PathLike) -> str:
    return str(as_path(path)) if is_remote(path) else os.path.realpath(as_path(path))


def finite(value: Any) -> float | None:
    """A number that JSON and a chart can hold, or None."""
    return float(f"{value:.9g}") if isinstance(value, int | float) and abs(value) < 1e300 else None


def _short_names(folders: Sequence[epath.Path]) -> list[str]:
    """The shortest ends of the paths that tell them all apart."""
    parts = [str(folder).split("/") for folder in folders]
    candidates = (["/".join(path[-length:]) for path in parts] for length in count(1))
    return next(names for names in candidates if len(set(names)) == len(names))


def _contents(folder: epath.Path) -> Iterator[tuple[str, epath.Path, bool]]:
    is_run, is_evaluation = (folder / "run.json").exists(), (folder / "results.json").exists()
    if not (is_run or is_evaluation):
        fault = "has no run.json or results.json" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {fault}: name a workdir, or the --out folder of a finished `mrsearch eval`")
    if is_run:
        yield "", folder, True
    if is_evaluation:
        yield " (evaluation)" * is_run, folder, False
    for inner in sorted(folder.iterdir()) if is_run else []:
        if (inner / "results.json").exists():
            yield f"/{inner.name}", inner, False


def _read_run(name: str, folder: epath.Path) -> Source:
    run, (rows, is_cut_short) = read_run(folder), read_metrics(folder)
    settings = _settings(run["config"] | run["inputs"])
    notes = ["The last line of metrics.jsonl is unfinished, and was left out."] if is_cut_short else []
    rows.sort(key=lambda row: row["step"])
    curves = defaultdict(list)
    for row in rows:
        for metric in (metric for metric in row if metric != "step"):
            curves[metric].append((row["step"], finite(row[metric])))
    evaluated = [row for row in rows if "eval/em_episode_1" in row]
    accuracy = [_accuracy_in_training(row, row is evaluated[-1]) for row in evaluated[:-1][:1] + evaluated[-1:]]
    files = (folder / "trajectories").iterdir() if (folder / "trajectories").is_dir() else []
    logs = [(int(file.stem), file) for file in files if re.fullmatch(r"[0-9]+\.jsonl", file.name)]
    # Newest first, since a sample always has the first of its stream.
    return Source(name, folder, True, settings, accuracy, [*sorted(logs, reverse=True)], dict(curves), notes)


def _accuracy_in_training(row: Mapping[str, Any], is_latest: bool) -> dict[str, Any]:
    names = takewhile(row.__contains__, (f"eval/em_episode_{n}" for n in count(1)))
    scores = {"em": row.get("eval/em"), "em_by_episode": [row[name] for name in names]}
    return _accuracy(None, f"step {row['step']}", scores) | {"is_start": not is_latest}


def _read_evaluation(name: str, folder: epath.Path) -> Source:
    results, log = read_results(folder), folder / "trajectories.jsonl"
    try:
        settings = _settings(results["settings"])
        accuracy = [_accuracy(dataset, dataset, scores) for dataset, scores in results["datasets"].items()]
        accuracy.append(accuracy[0] | {"dataset": None} if len(accuracy) == 1 else _mean_accuracy(accuracy))
    except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError, RecursionError) as error:
        raise UserError(f"cannot read the scores in {folder / 'results.json'}: {error!r:.200}") from error
    if not log.exists():
        return Source(name, folder, False, settings, accuracy, [], notes=["There is no trajectories.jsonl."])
    return Source(name, folder, False, settings, accuracy, [(None, log)])


def _accuracy(dataset: str | None, label: str, scores: Mapping[str, Any]) -> dict[str, Any]:
    """A `dataset` of None stands for the mean over all."""
    return {
        "dataset": dataset,
        "label": label,
        "count": finite(scores.get("count")),
        "final": finite(scores["em"]),
        "interval": [finite(bound) for bound in scores.get("em_interval", ())],
        "by_episode": [finite(em) for em in scores["em_by_episode"]],
    }


def _mean_accuracy(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Data sets weigh the same, as in the paper's tables."""
    by_episode = zip(*(row["by_episode"] for row in rows), strict=True)
    scores = {
        "count": sum(row["count"] for row in rows),
        "em": sum(row["final"] for row in rows) / len(rows),
        "em_by_episode": [sum(ems) / len(rows) for ems in by_episode],
    }
    return _accuracy(None, f"mean of {len(rows)} data sets", scores)


def _settings(fields: Mapping[str, Any]) -> dict[str, str]:
    return {name: json.dumps(value, ensure_ascii=False) for name, value in flatten(fields)}
