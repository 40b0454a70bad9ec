"""The paired comparison of two evaluations."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from mrsearch_jax.errors import UserError
from mrsearch_jax.paths import PathLike, as_path
from mrsearch_jax.workdir.formats import read_results, read_trajectories
from mrsearch_jax.workdir.scores import bootstrap_interval, final_scores


def _em_by_question(folder: PathLike) -> dict[str, dict[tuple, float]]:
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
    ours, theirs = _em_by_question(first), _em_by_question(second)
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
