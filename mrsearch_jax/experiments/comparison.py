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


def compare(first: Side, second: Side, *, trust: bool = False) -> dict[str, Any]:
    """The EM of `second` less that of `first`, question by question, with 95% intervals; under "f1", the same for F1.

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
    folders, scores = [*sides[0], *sides[1]], {folder: _by_question(folder) for folder in settings}
    tables = {}  # by data set, [folder, question, EM or F1]
    for name, questions in scores[folders[0]].items():
        if all(name in each for each in scores.values()):
            if odd := [folder for folder in folders if scores[folder][name].keys() != questions.keys()]:
                raise UserError(
                    f"{folders[0]} and {odd[0]} scored different questions of {name}, so they cannot be paired"
                )
            tables[name] = np.array([[scores[folder][name][key] for key in questions] for folder in folders])
    if not tables:
        raise UserError(f"{' and '.join(folders)} have no data set in common")

    def figures(score: int) -> dict[str, Any]:
        split = {name: np.split(table[..., score], [len(sides[0])]) for name, table in tables.items()}
        datasets = {name: _summary([pair], paired) for name, pair in split.items()}
        return {"datasets": datasets, "mean": _summary(list(split.values()), paired)}

    before, after = (settings[side[0]] for side in sides)
    different = [name for name in before | after if before.get(name) != after.get(name) and name != "training"]
    if (trained := before.get("training")) and (other := after.get("training")):
        different += [name for name in trained | other if trained.get(name) != other.get(name)]
    return figures(0) | {
        "f1": figures(1),
        "seeds": list(map(len, sides)),
        "paired_seeds": paired,
        "different_settings": list(dict.fromkeys(different)),
    }


def _summary(datasets: Sequence[Sequence[np.ndarray]], paired: bool) -> dict[str, Any]:
    """Each data set has an array [seed, question] for each side."""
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
    """Student's 95% interval of a sample's mean; of the sum of two independent samples' means, Welch's."""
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
    """EM and F1, for each data set. A question that a data set repeats counts each time."""
    samples = read_results(folder)["settings"]["samples"]
    scores: dict[str, dict[tuple, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    seen: Counter[tuple] = Counter()
    for name, trajectory in read_trajectories(as_path(folder) / "trajectories.jsonl"):
        key = (name, trajectory.question)
        scores[name][trajectory.question, seen[key] // samples] += np.array(final_scores(trajectory)) / samples
        seen[key] += 1
    return scores


def _evaluation(source: Any, trust: bool) -> str:
    """Of a workdir or a checkpoint, it is `eval-step-STEP` in the workdir, which is made again unless it is current."""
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
