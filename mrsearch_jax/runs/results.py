"""An evaluation's folder, and the paired comparison of two. No JAX."""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.errors import UserError
from mrsearch_jax.runs.files import PathLike, as_path
from mrsearch_jax.runs.scores import bootstrap_interval, final_scores

FORMAT = 1  # of results.json and the trajectories beside it


def json_lines(trajectories: Iterable[Trajectory], **fields: Any) -> str:
    return "".join(json.dumps(fields | dataclasses.asdict(t) | {"answer": t.answer}) + "\n" for t in trajectories)


def read_trajectories(path: PathLike) -> Iterator[tuple[str, Trajectory]]:
    """Each with its data set's name, which is empty in a training log."""
    with as_path(path).open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                stored = json.loads(line)
                yield stored.get("dataset", ""), Trajectory.from_json(stored)
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
                raise UserError(f"{path}, line {number}: this is not a trajectory: {error!r:.200}") from error


def read_results(folder: PathLike) -> dict[str, Any]:
    path = as_path(folder) / "results.json"
    if not path.exists():
        raise UserError(f"{folder} has no results.json: name the --out folder of a finished `mrsearch eval`")
    try:
        results = json.loads(path.read_bytes())
        if results["format"] != FORMAT:
            raise UserError(f"{path} has format {results['format']}, and this release reads {FORMAT}: upgrade")
        return {"format": FORMAT, "datasets": dict(results["datasets"]), "settings": dict(results["settings"])}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error!r:.200}") from error


def em_by_question(folder: PathLike) -> dict[str, dict[tuple, float]]:
    """For each data set. A question that a data set repeats counts each time."""
    samples = read_results(folder)["settings"]["samples"]
    scores: dict[str, dict[tuple, float]] = defaultdict(lambda: defaultdict(float))
    seen: Counter[tuple] = Counter()
    for name, trajectory in read_trajectories(as_path(folder) / "trajectories.jsonl"):
        scores[name][trajectory.question, seen[name, trajectory.question] // samples] += (
            final_scores(trajectory)[0] / samples
        )
        seen[name, trajectory.question] += 1
    return scores


def compare(first: PathLike, second: PathLike) -> dict[str, Any]:
    """The EM of the evaluation in `second` less that in `first`, question by question, with 95% bootstrap intervals.

    Also names the settings in which the two differ.
    """
    ours, theirs = em_by_question(first), em_by_question(second)
    pairs = {}
    for name in (name for name in ours if name in theirs):
        if ours[name].keys() != theirs[name].keys():
            raise UserError(f"{first} and {second} scored different questions of {name}, so they cannot be paired")
        pairs[name] = np.array([(score, theirs[name][key]) for key, score in ours[name].items()])
    if not pairs:
        raise UserError(f"{first} and {second} have no data set in common")

    def summary(*datasets: np.ndarray) -> dict[str, Any]:
        before, after = np.mean([pair.mean(axis=0) for pair in datasets], axis=0).tolist()
        interval = bootstrap_interval(*(pair[:, 1] - pair[:, 0] for pair in datasets))
        count = sum(map(len, datasets))
        return {"count": count, "first": before, "second": after, "difference": after - before, "interval": interval}

    before, after = (read_results(folder)["settings"] for folder in (first, second))
    return {
        "datasets": {name: summary(pair) for name, pair in pairs.items()},
        "mean": summary(*pairs.values()),
        "different_settings": [name for name in before | after if before.get(name) != after.get(name)],
    }
