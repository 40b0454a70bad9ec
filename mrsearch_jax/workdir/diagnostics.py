"""A training step's figures, from its trajectories. docs/training.md defines every name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.rewards import normalize_answer
from mrsearch_jax.workdir.scores import count_uses, episode_scores, final_scores, padded


def training_scores(groups: Sequence[Sequence[Trajectory]], episodes: int, tools: Iterable[str]) -> dict[str, float]:
    """Returns means over rollouts. A rollout that branches counts as the mean of its paths."""
    rollouts = [trajectory for group in groups for trajectory in group]
    paths = _Paths(rollouts)
    is_game = rollouts[0].is_game

    rewards_N = paths.mean(lambda path: [episode.reward for episode in padded(path, episodes)])
    scores = {
        "reward": rewards_N.mean(),
        **{f"reward_episode_{n}": reward for n, reward in enumerate(rewards_N, 1)},
        **_gold_scores([group for group in groups if group[0].has_gold], episodes),
        "searches": paths.mean(lambda path: count_uses(path.turns(), "search")),
        "tokens": paths.mean(lambda path: sum(call.tokens for call in path.turns())),
        "episodes": paths.mean(lambda path: sum(bool(episode.turns) for episode in path.episodes)),
        "invalid_share": paths.share(lambda path: [call.action == "invalid" for call in path.turns()]),
        "overflow_share": paths.mean(lambda path: path.overflowed),
        "cut_share": paths.share(lambda path: [call.cut for call in path.turns()]),
    }
    tokens_N = paths.mean(lambda path: [sum(call.tokens for call in calls) for calls in _by_episode(path, episodes)])
    searches_N = paths.mean(lambda path: [count_uses(calls, "search") for calls in _by_episode(path, episodes)])
    for n in range(episodes):
        scores[f"tokens_episode_{n + 1}"] = tokens_N[n]
        if not is_game:
            scores[f"searches_episode_{n + 1}"] = searches_N[n]
    if not is_game:
        scores |= _search_scores(paths)
    for tool in tools:
        scores[f"calls/{tool}"] = paths.mean(lambda path, tool=tool: count_uses(path.turns(), tool))  # type: ignore[misc]
    scores |= _failed_shares(rollouts)
    if any(trajectory.branches for trajectory in rollouts):
        scores["paths"] = np.mean([len(trajectory.paths()) for trajectory in rollouts])
    return {name: float(value) for name, value in scores.items()} | signal_means(rollouts)


def _gold_scores(groups: Sequence[Sequence[Trajectory]], episodes: int) -> dict[str, float]:
    """Returns the figures that tell right from wrong. There are none without a group that has a gold answer."""
    if not groups:
        return {}
    paths = _Paths(trajectory for group in groups for trajectory in group)
    is_game = groups[0][0].is_game

    def right(path: Trajectory) -> list[float]:
        return [episode_scores(path, episode)[0] for episode in padded(path, episodes)]

    def gain(path: Trajectory) -> float:
        return final_scores(path)[0] - right(path)[0]

    right_by_group = [np.array([right(path) for each in group for path in each.paths()]) for group in groups]
    scores = {
        "success" if is_game else "em": paths.mean(lambda path: final_scores(path)[0]),
        "all_right_share": np.mean([each.all() for each in right_by_group]),
        "all_wrong_share": 1 - np.mean([each.any() for each in right_by_group]),
        "fixed_share": paths.mean(lambda path: gain(path) > 0),
        "broken_share": paths.mean(lambda path: gain(path) < 0),
    }
    return scores if is_game else scores | {"recall": paths.mean(_saw_an_answer)}


def _failed_shares(rollouts: Iterable[Trajectory]) -> dict[str, float]:
    """Returns the share of calls that failed, for each tool that can fail and has been used."""
    counts = defaultdict(list)
    for trajectory in rollouts:
        for tool, runs_and_failures in trajectory.tool_runs.items():
            counts[tool].append(runs_and_failures)
    totals = {tool: np.sum(each, axis=0) for tool, each in sorted(counts.items())}
    return {f"failed_share/{tool}": failures / runs for tool, (runs, failures) in totals.items()}


class _Paths:
    """The paths of some rollouts, each weighed by its share of its rollout."""

    def __init__(self, rollouts: Iterable[Trajectory]) -> None:
        self.weighted = [(path, 1 / len(each.paths())) for each in rollouts for path in each.paths()]

    def mean(self, of_path: Callable[[Trajectory], Any]) -> Any:
        values = np.array([of_path(path) for path, _ in self.weighted], float)
        return np.average(values, axis=0, weights=[weight for _, weight in self.weighted])

    def share(self, flags_of_path: Callable[[Trajectory], Sequence[Any]]) -> float:
        """Returns the share of true flags, or 0 if there are no flags."""
        return self.ratio(lambda path: (sum(flags := flags_of_path(path)), len(flags)))

    def ratio(self, of_path: Callable[[Trajectory], tuple[float, float]]) -> float:
        part, whole = self.mean(of_path)
        return part / whole if whole else 0.0


def _by_episode(path: Trajectory, episodes: int) -> list[list[Call]]:
    return [episode.turns for episode in path.episodes] + [[]] * (episodes - len(path.episodes))


def signal_means(trajectories: Iterable[Trajectory]) -> dict[str, float]:
    """Returns each signal's mean over the calls that have it. A call counts by its share of its rollout's paths."""
    pairs = defaultdict(list)
    for path, weight in _Paths(trajectories).weighted:
        for call in path.turns():
            for name in call.signals:
                pairs[f"signal/{name}"].append((call.mean_signal(name), weight))
    columns = {name: np.array(each).T for name, each in sorted(pairs.items())}
    return {name: float(np.average(values, weights=weights)) for name, (values, weights) in columns.items()}


def _search_scores(paths: _Paths) -> dict[str, float]:
    def searches(path: Trajectory) -> list[Call]:
        return [call for call in path.turns() if count_uses([call], "search")]

    def failed(call: Call) -> bool:
        return any(reply.error for reply in call.replies)

    def repeats(path: Trajectory) -> tuple[int, int]:
        queries = [text for call in path.turns() for name, text in call.actions if name == "search"]
        return len(queries) - len(set(map(normalize_answer, queries))), len(queries)

    def shortened(path: Trajectory) -> tuple[int, int]:
        return sum(call.cut_hits for call in searches(path)), sum(len(call.hits) for call in searches(path))

    return {
        "unanswered_share": paths.share(lambda path: [episode.answer is None for episode in path.episodes]),
        "repeated_share": paths.ratio(repeats),
        "no_hits_share": paths.share(lambda path: [not call.hits for call in searches(path) if not failed(call)]),
        "shortened_share": paths.ratio(shortened),
    }


def _saw_an_answer(trajectory: Trajectory) -> bool:
    answers = [f" {words} " for words in map(normalize_answer, trajectory.question.golden_answers) if words]
    read = [f"{hit.title} {hit.text}" for call in trajectory.turns() for hit in call.hits]
    read += [call.observation for call in trajectory.turns() if count_uses([call], "open")]
    texts = (f" {normalize_answer(text)} " for text in read)
    return any(answer in text for text in texts for answer in answers)
