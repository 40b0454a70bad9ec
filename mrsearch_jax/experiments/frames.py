"""Results as pandas frames. Each function takes a sweep's results, or folders."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.experiments.results import Result, whole_rows
from mrsearch_jax.runtime.paths import PathLike, as_path
from mrsearch_jax.workdir.formats import read_results, read_trajectories
from mrsearch_jax.workdir.scores import count_uses, episode_scores, final_scores

if TYPE_CHECKING:
    from pandas import DataFrame

Sources = Result | PathLike | Iterable[Result | PathLike]


def scores_frame(evaluations: Sources) -> "DataFrame":
    """Returns a row for each evaluation and data set. A list becomes columns, such as `em_episode_1` and `em_low`."""
    rows = []
    for about, folder in _folders(evaluations, "evaluation"):
        for dataset, scores in read_results(folder)["datasets"].items():
            rows.append(row := about | {"dataset": dataset})
            for name, value in scores.items():
                if name.endswith("_interval"):
                    row |= {name.replace("interval", end): x for end, x in zip(("low", "high"), value, strict=True)}
                elif isinstance(value, list):
                    row |= {f"{name.replace('_by_', '_')}_{n}": x for n, x in enumerate(value, 1)}
                else:
                    row[f"{name}_played" if name == "episodes" else name] = value
    return _frame(rows)


def metrics_frame(runs: Sources) -> "DataFrame":
    """Returns a row for each run and step. The metric `episodes` is named `episodes_played`, unlike the config's."""
    return _frame(
        about | {f"{name}_played" if name == "episodes" else name: value for name, value in row.items()}
        for about, folder in _folders(runs, "workdir")
        for row in whole_rows(folder)
    )


def questions_frame(evaluations: Sources) -> "DataFrame":
    """Returns a row for each evaluated trajectory. A score that it does not have is left empty."""
    rows = []
    for about, folder in _folders(evaluations, "evaluation"):
        has_rewards = any("reward" in scores for scores in read_results(folder)["datasets"].values())
        for dataset, trajectory in read_trajectories(as_path(folder) / "trajectories.jsonl"):
            row = {
                "dataset": dataset,
                **{name: getattr(trajectory.question, name) for name in ("id", "question", "golden_answers")},
                **{f"metadata.{name}": value for name, value in trajectory.question.metadata.items()},
                "answer": trajectory.answer,
            }
            row |= {"left_out": True} if trajectory.has_failed_tool else _scores(trajectory, has_rewards)
            rows.append(about | row | {"searches": count_uses(trajectory.turns(), "search")})
    return _frame(rows)


def _scores(trajectory: Trajectory, has_rewards: bool) -> dict[str, float]:
    scores = {}
    if trajectory.has_gold:
        scores["em"], scores["f1"] = final_scores(trajectory)
        for number, episode in enumerate(trajectory.episodes, 1):
            scores[f"em_episode_{number}"] = episode_scores(trajectory, episode)[0]
    if has_rewards:
        scores["reward"] = trajectory.episodes[-1].reward
    return scores


def _folders(sources: Any, attribute: str) -> Iterable[tuple[dict[str, Any], str]]:
    """Yields each folder after the columns that say whose it is."""
    for each in sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]:
        if isinstance(each, Result):
            run = each.run
            folder = getattr(each, attribute)
            label = {"label": run.label} if run.label else {}
            yield {"config": run.config, **label, **run.changes, **run.eval_changes, "folder": folder}, folder
        else:
            inner = as_path(each) / "eval"  # where a sweep's workdir has its final evaluation
            is_inside = attribute == "evaluation" and inner.exists() and not (as_path(each) / "results.json").exists()
            yield {"folder": str(each)}, str(inner if is_inside else each)


def _frame(rows: Iterable[dict[str, Any]]) -> "DataFrame":
    import pandas

    return pandas.DataFrame(list(rows))
