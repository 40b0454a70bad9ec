"""The paired comparison of two methods, each on one seed or several."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from mrsearch_jax.errors import UserError
from mrsearch_jax.experiments.results import Result
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.environment import prepare_jax
from mrsearch_jax.runtime.paths import PathLike, as_path, reachable
from mrsearch_jax.workdir.formats import read_results, read_trajectories
from mrsearch_jax.workdir.scores import bootstrap_interval, final_scores

Side = PathLike | Result | Sequence[PathLike | Result]

_SCORES = ("em", "f1", "reward")  # of one question, which has NaN for any that it lacks


def compare(first: Side, second: Side, *, trust: bool = False) -> dict[str, Any]:
    """Returns the EM of `second` less that of `first`, question by question, with 95% intervals.

    The same for F1 is under "f1". Both cover the questions that have a gold answer, and are absent if none has. If
    any has none, the same for the reward is under "reward". A question on which a tool failed is left out of all.

    A side is an evaluation's folder, a workdir or a sweep's result, or a list of them with one for each seed.
    `interval` covers the choice of questions. `seed_interval`, with several on each side, covers that of seeds: in
    pairs if the two sides have the same seeds. Also names the settings in which the sides differ, those of training
    included. `trust` is as for `load_policy`.
    """
    sides = [
        [_evaluation(each, trust) for each in (side if isinstance(side, list | tuple) else [side])]
        for side in (first, second)
    ]
    if not all(sides):
        raise UserError("each side of a comparison needs at least one evaluation")
    if repeated := [folder for side in sides for folder, count in Counter(side).items() if count > 1]:
        raise UserError(f"{repeated[0]} is named twice, and would count as two seeds")
    settings = {folder: read_results(folder)["settings"] for side in sides for folder in side}
    seeds = [[settings[folder].get("seed") for folder in side] for side in sides]
    if paired := set(seeds[0]) == set(seeds[1]) and all(len(set(each)) == len(each) for each in seeds):
        sides[1] = [sides[1][seeds[1].index(seed)] for seed in seeds[0]]
    tables = _paired_scores([*sides[0], *sides[1]])

    def figures(score: str) -> dict[str, Any]:
        split = {}
        for name, table in tables.items():
            values_FQ = table[..., _SCORES.index(score)]
            values_FQ = values_FQ[:, ~np.isnan(values_FQ).any(axis=0)]
            if values_FQ.size:
                split[name] = np.split(values_FQ, [len(sides[0])])
        datasets = {name: _summary([pair], paired) for name, pair in split.items()}
        return {"datasets": datasets, "mean": _summary(list(split.values()), paired)} if split else {}

    comparison = figures("em") | {name: found for name in ("f1", "reward") if (found := figures(name))}
    if not comparison:
        raise UserError(f"no question has a gold answer or a reward in all of {', '.join(settings)}")
    return comparison | {
        "seeds": list(map(len, sides)),
        "paired_seeds": paired,
        "different_settings": _different_settings(*(settings[side[0]] for side in sides)),
    }


def _paired_scores(folders: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns an array [folder, question, score] for each data set that all the folders have."""
    scores = {folder: _by_question(folder) for folder in folders}
    tables = {}
    for name, questions in scores[folders[0]].items():
        if all(name in each for each in scores.values()):
            if odd := [folder for folder in folders if scores[folder][name].keys() != questions.keys()]:
                raise UserError(
                    f"{folders[0]} and {odd[0]} scored different questions of {name}, so they cannot be paired"
                )
            tables[name] = np.array([[scores[folder][name][key] for key in questions] for folder in folders])
    if not tables:
        raise UserError(f"{' and '.join(folders)} have no data set in common")
    return tables


def _different_settings(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    different = [name for name in before | after if before.get(name) != after.get(name) and name != "training"]
    if (trained := before.get("training")) and (other := after.get("training")):
        different += [name for name in trained | other if trained.get(name) != other.get(name)]
    return list(dict.fromkeys(different))


def _summary(datasets: Sequence[Sequence[np.ndarray]], paired: bool) -> dict[str, Any]:
    """Returns the means and their difference. Each data set has an array [seed, question] for each side."""
    before, after = (np.mean([pair[side].mean(axis=1) for pair in datasets], axis=0) for side in (0, 1))
    summary = {
        "count": sum(pair[0].shape[1] for pair in datasets),
        "first": float(before.mean()),
        "second": float(after.mean()),
        "difference": float(after.mean() - before.mean()),
        "interval": bootstrap_interval(*(second.mean(axis=0) - first.mean(axis=0) for first, second in datasets)),
    }
    if min(len(before), len(after)) > 1:
        summary["seed_interval"] = t_interval(after - before) if paired else t_interval(after, -before)
    return summary


def t_interval(*samples: Any) -> list[float]:
    """Returns Student's 95% interval of a sample's mean, or Welch's of the sum of two independent samples' means."""
    from scipy import stats

    if not any(np.ptp(sample) for sample in samples):  # SciPy gives no interval without any spread
        return [float(sum(map(np.mean, samples)))] * 2
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # that one side's seeds all agree
        if len(samples) == 1:
            test = stats.ttest_1samp(samples[0], 0)
        else:
            test = stats.ttest_ind(samples[0], np.negative(samples[1]), equal_var=False)
    return list(map(float, test.confidence_interval()))


def _by_question(folder: PathLike) -> dict[str, dict[tuple, np.ndarray]]:
    """Returns the `_SCORES` of each data set's questions. A question that a data set repeats counts each time."""
    results = read_results(folder)
    samples = results["settings"]["samples"]
    datasets = results["datasets"].values()
    lacks_gold = any("em" not in each or "gold_count" in each for each in datasets)
    compares_rewards = lacks_gold and all("reward" in each for each in datasets)
    scores: dict[str, dict[tuple, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(len(_SCORES))))
    seen: Counter[tuple] = Counter()
    for name, trajectory in read_trajectories(as_path(folder) / "trajectories.jsonl"):
        own = np.full(len(_SCORES), np.nan)
        if trajectory.has_gold and not trajectory.has_failed_tool:
            own[:2] = final_scores(trajectory)
        if compares_rewards and not trajectory.has_failed_tool:
            own[2] = trajectory.episodes[-1].reward
        key = (name, trajectory.question)
        scores[name][trajectory.question, seen[key] // samples] += own / samples
        seen[key] += 1
    return scores


def _evaluation(source: Any, trust: bool) -> str:
    """Returns the evaluation's folder. That of a workdir or a checkpoint is made, unless it is there and current."""
    if isinstance(source, Result):
        return source.evaluation
    path = reachable(source)
    if not any((p / "run.json").exists() for p in [path, *[path.parent.parent] * (path.parent.name == "checkpoints")]):
        return str(source)
    prepare_jax()
    from mrsearch_jax.evaluate.policy import config_for
    from mrsearch_jax.evaluate.scoring import evaluate
    from mrsearch_jax.workdir.folder import Workdir

    checkpoint = Workdir.find_checkpoint(str(path))
    assert checkpoint
    out = checkpoint[0].path / f"eval-step-{checkpoint[1]}"
    progress.note(f"The scores of {source} are kept in {out}.")
    evaluate(config_for(str(path), None, trust=trust), str(path), out, reuse=True)
    return str(out)
