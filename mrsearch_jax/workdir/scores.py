"""Figures that summarise trajectories.

In a game, winning takes the place of an exact match. A question without a gold answer has no exact match or F1.
"""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mrsearch_jax import rewards
from mrsearch_jax.agents.trajectory import Episode, Trajectory
from mrsearch_jax.engine.requests import Call

_RESAMPLES = 2000


def behaviour(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """Returns counts per rollout, the share of actions that are invalid, and the share of contexts that overflow."""
    turns = [turn for trajectory in trajectories for turn in trajectory.turns()]
    played = [episode for trajectory in trajectories for episode in trajectory.episodes if episode.turns]
    return {
        "searches": count_uses(turns, "search") / len(trajectories),
        "tokens": sum(turn.tokens for turn in turns) / len(trajectories),
        "episodes": len(played) / len(trajectories),
        "invalid_share": sum(turn.action == "invalid" for turn in turns) / max(len(turns), 1),
        "overflow_share": sum(trajectory.overflowed for trajectory in trajectories) / len(trajectories),
    }


def count_uses(calls: Iterable[Call], tool: str) -> int:
    return sum(name == tool for call in calls for name, _ in call.actions)


def final_scores(trajectory: Trajectory) -> tuple[float, float]:
    """Returns EM and F1 of the last answer given, or whether any episode was won. Check `has_gold` first."""
    won = any(episode.success for episode in trajectory.episodes)
    return episode_scores(trajectory, Episode(answer=trajectory.answer, success=won))


def episode_scores(trajectory: Trajectory, episode: Episode) -> tuple[float, float]:
    if trajectory.is_game:
        return float(bool(episode.success)), float(bool(episode.success))
    golden = trajectory.question.golden_answers
    return rewards.exact_match(episode.answer, golden), rewards.f1(episode.answer, golden)


def evaluation_scores(
    trajectories: Sequence[Trajectory], episodes: int, samples: int = 1, intervals: bool = True
) -> dict[str, Any]:
    """Returns the scores that docs/evaluation.md defines. It takes each question's `samples` side by side."""
    by_question = in_groups(trajectories, samples)
    with_gold = [group for group in by_question if group[0].has_gold]
    scores: dict[str, Any] = {"count": len(by_question)}
    if 0 < len(with_gold) < len(by_question):
        scores["gold_count"] = len(with_gold)
    if with_gold:
        scores |= _gold_scores(with_gold, episodes, intervals)
    return scores | behaviour(trajectories)


def in_groups(trajectories: Sequence[Trajectory], samples: int) -> list[Sequence[Trajectory]]:
    """Returns the trajectories of each question."""
    return [trajectories[start : start + samples] for start in range(0, len(trajectories), samples)]


def without_tool_failures(trajectories: Sequence[Trajectory], samples: int) -> list[Trajectory]:
    """Returns the trajectories of the questions on which no tool failed. The others say nothing of the model."""
    groups = in_groups(trajectories, samples)
    return [each for group in groups if not any(other.has_failed_tool for other in group) for each in group]


def reward_scores(trajectories: Sequence[Trajectory], episodes: int, samples: int, intervals: bool) -> dict[str, Any]:
    """Returns the mean reward of the last episode, and of each."""
    rewards_QGN = np.reshape([[e.reward for e in padded(t, episodes)] for t in trajectories], (-1, samples, episodes))
    last_Q = rewards_QGN[..., -1].mean(axis=1)
    scores = {"reward": float(last_Q.mean()), "reward_by_episode": rewards_QGN.mean(axis=(0, 1)).tolist()}
    # A reward has no known range, so equal values give no interval.
    return scores | ({"reward_interval": bootstrap_interval(last_Q)} if intervals and np.ptp(last_Q) else {})


def _gold_scores(by_question: Sequence[Sequence[Trajectory]], episodes: int, intervals: bool) -> dict[str, Any]:
    samples = len(by_question[0])
    em_Q, f1_Q = np.array([[final_scores(t) for t in group] for group in by_question]).mean(axis=1).T
    each = [[[episode_scores(t, episode) for episode in padded(t, episodes)] for t in group] for group in by_question]
    em_QGN, f1_QGN = np.moveaxis(np.array(each), -1, 0)

    def mean(name: str, values_Q: np.ndarray) -> dict[str, Any]:
        return {name: float(values_Q.mean())} | ({f"{name}_interval": score_interval(values_Q)} if intervals else {})

    scores = {
        **mean("em", em_Q),
        **mean("f1", f1_Q),
        "em_by_episode": em_QGN.mean(axis=(0, 1)).tolist(),
        "f1_by_episode": f1_QGN.mean(axis=(0, 1)).tolist(),
        "best_of_n_em": float(em_QGN.max(axis=(1, 2)).mean()),
    }
    if by_question[0][0].is_game:
        scores["pass_at"] = np.maximum.accumulate(em_QGN, axis=2).mean(axis=(0, 1)).tolist()
        if samples > 1:
            scores["diversity"] = float(np.mean([diversity(group) for group in by_question]))
    elif samples > 1:
        votes = [rewards.exact_match(majority(group), group[0].question.golden_answers) for group in by_question]
        scores |= mean("majority_em", np.array(votes))
    return scores


def mean_over_datasets(datasets: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns means in which each data set weighs alike, as in the papers. One that lacks a score is left out of it."""
    names = dict.fromkeys(name for scores in datasets.values() for name in scores if not name.endswith("_interval"))
    means = {
        name: np.mean([each[name] for each in datasets.values() if name in each], axis=0).tolist() for name in names
    }
    totals = {"count": sum(scores["count"] for scores in datasets.values())}
    if "left_out" in means:
        totals["left_out"] = sum(scores.get("left_out", 0) for scores in datasets.values())
    with_gold = sum(scores.get("gold_count", scores["count"]) for scores in datasets.values() if "em" in scores)
    if 0 < with_gold < totals["count"]:
        totals["gold_count"] = with_gold
    return means | totals


def breakdown(results: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the scores that `eval --by` made, under names such as "hotpotqa, type=bridge"."""
    return {
        f"{dataset}, {field}={value}": scores
        for field, datasets in results.get("by", {}).items()
        for dataset, values in datasets.items()
        for value, scores in values.items()
    }


def majority(trajectories: Sequence[Trajectory]) -> str | None:
    """Returns the commonest final answer, once normalised. A tie goes to the earliest sample."""
    answers = [trajectory.answer for trajectory in trajectories if trajectory.answer is not None]
    votes = Counter(map(rewards.normalize_answer, answers))
    return max(answers, key=lambda answer: votes[rewards.normalize_answer(answer)], default=None)


def diversity(trajectories: Sequence[Trajectory]) -> float:
    """Returns the entropy, in nats, of the distinct sequences of actions and observations played on one task."""
    paths = Counter(
        tuple((turn.argument, turn.observation) for turn in episode.turns if turn.action != "reflect")
        for trajectory in trajectories
        for episode in trajectory.episodes
        if episode.turns
    )
    return sum(count / paths.total() * math.log(paths.total() / count) for count in paths.values())


def score_interval(scores_Q: np.ndarray) -> list[float]:
    """Returns the interval of scores from 0 to 1. If all are equal, the bootstrap would claim certainty."""
    return bootstrap_interval(scores_Q) if np.ptp(scores_Q) else wilson_interval(scores_Q[0], len(scores_Q))


def wilson_interval(share: float, count: float) -> list[float]:
    """Returns Wilson's 95% interval. It stays wide at 0 and 1, and the share need not be one of whole questions."""
    z2 = NormalDist().inv_cdf(0.975) ** 2 / count
    centre = share + z2 / 2
    margin = math.sqrt(z2 * share * (1 - share) + z2**2 / 4)
    return [float(np.clip((centre + sign * margin) / (1 + z2), 0, 1)) for sign in (-1, 1)]


def bootstrap_interval(*datasets: ArrayLike) -> list[float]:
    """Returns the 95% percentile interval of the mean of the data sets' means. It resamples each one's questions."""
    from scipy import stats

    def mean(*samples: np.ndarray, axis: int) -> np.ndarray:
        return np.mean([sample.mean(axis=axis) for sample in samples], axis=0)

    samples = [np.resize(values, max(np.size(values), 2)) for values in datasets]  # SciPy wants at least two values
    with warnings.catch_warnings(action="ignore"):  # that all the values are equal
        found = stats.bootstrap(samples, mean, n_resamples=_RESAMPLES, batch=100, method="percentile", rng=0)
    return list(map(float, found.confidence_interval))


def padded(trajectory: Trajectory, episodes: int) -> list[Episode]:
    """Returns so many episodes. Those that an early stop skipped repeat the last one played."""
    return trajectory.episodes + trajectory.episodes[-1:] * (episodes - len(trajectory.episodes))
