"""Held-out scores with their intervals, in one shape for training runs and evaluations."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from mrsearch_jax.report import intervals

Accuracy = dict[str, Any]  # a `dataset` of None stands for the mean over all data sets


def finite(value: Any) -> float | None:
    """Returns a number that JSON and a chart can hold, or else None."""
    if isinstance(value, int | float) and abs(value) < 1e300:
        return float(f"{value:.9g}")
    return None


def in_training(rows: Sequence[Mapping[str, Any]], counts: Mapping[str, int]) -> list[Accuracy]:
    """Returns the scores of a run's first and latest evaluations. `counts` has each data set's size, if it is known."""
    evaluated = [row for row in rows if "eval/em_episode_1" in row]
    shown = [evaluated[0], evaluated[-1]] if len(evaluated) > 1 else evaluated
    return [
        accuracy | {"label": f"step {row['step']}", "step": row["step"], "is_start": row is not shown[-1]}
        for row in shown
        for accuracy in _of_step(row, counts)
    ]


def in_evaluation(datasets: Mapping[str, Mapping[str, Any]]) -> list[Accuracy]:
    """Returns the scores of each data set, and last their mean."""
    rows = [_accuracy(dataset, scores) for dataset, scores in datasets.items()]
    mean = rows[0] | {"dataset": None} if len(rows) == 1 else _mean(rows)
    return [*rows, mean]


def in_breakdown(by_column: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> list[Accuracy]:
    """Returns the scores of each value under `by` in results.json. They are listed like data sets, but in no mean."""
    return [
        _accuracy(f"{dataset}, {column}={value}", scores) | {"part": dataset, "column": column, "value": value}
        for column, datasets in by_column.items()
        for dataset, values in datasets.items()
        for value, scores in values.items()
    ]


def _of_step(row: Mapping[str, Any], counts: Mapping[str, int]) -> list[Accuracy]:
    """Returns the scores in one row of metrics. Training logs each episode's score only as a mean over data sets."""
    by_episode: list[Any] = []
    while (metric := f"eval/em_episode_{len(by_episode) + 1}") in row:
        by_episode.append(row[metric])
    names = [match[1] for key in row if (match := re.fullmatch("eval/(.+)/em", key)) and finite(row[key]) is not None]
    if counts:
        names = [name for name in names if name in counts]  # eval/signal/em is no data set's

    own_episodes = by_episode if len(names) == 1 else []
    datasets = {
        name: {"em": row[f"eval/{name}/em"], "count": counts.get(name), "em_by_episode": own_episodes} for name in names
    }
    if len(datasets) == 1:
        return in_evaluation(datasets)
    logged_mean = _accuracy(None, {"em": row.get("eval/em"), "em_by_episode": by_episode})
    if not datasets:
        return [logged_mean]
    *rows, mean = in_evaluation(datasets)
    return [*rows, logged_mean | {"count": mean["count"], "interval": mean["interval"]}]


def _accuracy(dataset: str | None, scores: Mapping[str, Any]) -> Accuracy:
    count = finite(scores.get("count"))
    final = finite(scores["em"])
    by_episode = [finite(em) for em in scores["em_by_episode"]]
    stored_interval = [finite(bound) for bound in scores.get("em_interval", ())]
    return {
        "dataset": dataset,
        "label": dataset,
        "count": count,
        "final": final,
        "interval": stored_interval or intervals.of_share(final, count),
        "by_episode": by_episode,
        "episode_intervals": [intervals.of_share(em, count) for em in by_episode],
    }


def _mean(rows: Sequence[Accuracy]) -> Accuracy:
    """Returns the mean of data sets that all weigh the same, as in the paper's tables."""
    counts = [row["count"] for row in rows]
    finals = [row["final"] for row in rows]
    # For each episode, the figures of all the data sets.
    episode_scores = list(zip(*(row["by_episode"] for row in rows), strict=True))
    episode_intervals = list(zip(*(row["episode_intervals"] for row in rows), strict=True))
    return {
        "dataset": None,
        "label": f"mean of {len(rows)} data sets",
        "count": None if None in counts else sum(counts),
        "final": fmean(finals),
        "interval": intervals.of_mean(finals, [row["interval"] for row in rows]),
        "by_episode": list(map(fmean, episode_scores)),
        "episode_intervals": list(map(intervals.of_mean, episode_scores, episode_intervals)),
    }
