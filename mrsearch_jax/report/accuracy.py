"""Held-out scores with their intervals, in one shape for training runs and evaluations.

The score is exact match. A data set in which any question lacks a gold answer has its reward too, as a data set apart.
"""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from mrsearch_jax.report import intervals

Accuracy = dict[str, Any]  # a `dataset` of None stands for the mean exact match over all data sets

_OF_A_DATASET = ("em", "reward", "count", "gold_count")  # what training may log as eval/NAME/...


def finite(value: Any) -> float | None:
    """Returns a number that JSON and a chart can hold, or else None."""
    if isinstance(value, int | float) and abs(value) < 1e300:
        return float(f"{value:.9g}")
    return None


def in_training(rows: Sequence[Mapping[str, Any]], counts: Mapping[str, int]) -> list[Accuracy]:
    """Returns the scores of a run's first and latest evaluations. `counts` has each data set's size, if it is known."""
    evaluated = [row for row in rows if "eval/em_episode_1" in row or "eval/reward_episode_1" in row]
    shown = [evaluated[0], evaluated[-1]] if len(evaluated) > 1 else evaluated
    return [
        accuracy | {"label": f"step {row['step']}", "step": row["step"], "is_start": row is not shown[-1]}
        for row in shown
        for accuracy in _of_step(row, counts)
    ]


def in_evaluation(datasets: Mapping[str, Mapping[str, Any]]) -> list[Accuracy]:
    """Returns the reward of each data set that needs it, then the exact match of each, and last their mean."""
    rewards = [_reward(dataset, scores) for dataset, scores in datasets.items() if _needs_reward(scores)]
    rows = [_accuracy(dataset, scores) for dataset, scores in datasets.items() if "em" in scores]
    if not rows:
        return rewards
    mean = rows[0] | {"dataset": None} if len(rows) == 1 else _mean(rows)
    return [*rewards, *rows, mean]


def in_breakdown(by_column: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> list[Accuracy]:
    """Returns the scores of each value under `by` in results.json. They are listed like data sets, but in no mean."""
    return [
        row | {"part": dataset, "column": column, "value": value}
        for column, datasets in by_column.items()
        for dataset, values in datasets.items()
        for value, scores in values.items()
        for row in in_evaluation({f"{dataset}, {column}={value}": scores})
        if row["dataset"] is not None
    ]


def _of_step(row: Mapping[str, Any], counts: Mapping[str, int]) -> list[Accuracy]:
    """Returns the scores in one row of metrics. Training logs each episode's score only as a mean over data sets."""
    logged = {key: value for key, value in row.items() if finite(value) is not None}
    names = list(dict.fromkeys(match[1] for key in logged if (match := re.fullmatch("eval/(.+)/(em|reward)", key))))
    # eval/signal/em is no data set's.
    names = [name for name in names if (name in counts if counts else name != "signal")]
    datasets = {}
    for name in names:
        own = {key: logged[f"eval/{name}/{key}"] for key in _OF_A_DATASET if f"eval/{name}/{key}" in logged}
        by_episode = {f"{key}_by_episode": _by_episode(row, key) if len(names) == 1 else [] for key in ("em", "reward")}
        datasets[name] = {"count": counts.get(name)} | own | by_episode

    rows = in_evaluation(datasets)
    if len(datasets) == 1 or "eval/em_episode_1" not in row:
        return rows
    logged_mean = _accuracy(None, {"em": row.get("eval/em"), "em_by_episode": _by_episode(row, "em")})
    if not rows or rows[-1]["dataset"] is not None:
        return [*rows, logged_mean]
    mean = rows.pop()
    return [*rows, logged_mean | {"count": mean["count"], "interval": mean["interval"]}]


def _by_episode(row: Mapping[str, Any], score: str) -> list[Any]:
    values: list[Any] = []
    while (metric := f"eval/{score}_episode_{len(values) + 1}") in row:
        values.append(row[metric])
    return values


def _needs_reward(scores: Mapping[str, Any]) -> bool:
    return "reward" in scores and ("em" not in scores or "gold_count" in scores)


def _reward(dataset: str, scores: Mapping[str, Any]) -> Accuracy:
    by_episode = [finite(reward) for reward in scores.get("reward_by_episode", ())]
    return {
        "dataset": f"{dataset} (reward)",
        "label": dataset,
        "is_reward": True,
        "count": finite(scores.get("count")),
        "final": finite(scores["reward"]),
        "interval": [finite(bound) for bound in scores.get("reward_interval", ())],
        "by_episode": by_episode,
        "episode_intervals": [[] for _ in by_episode],
    }


def _accuracy(dataset: str | None, scores: Mapping[str, Any]) -> Accuracy:
    count = finite(scores.get("gold_count", scores.get("count")))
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
