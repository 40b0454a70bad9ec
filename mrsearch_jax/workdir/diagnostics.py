"""A training step's figures, from its trajectories. docs/training.md defines every name."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.rewards import normalize_answer
from mrsearch_jax.workdir.scores import behaviour, episode_scores, final_scores, padded


def training_scores(groups: Sequence[Sequence[Trajectory]], episodes: int, tools: Iterable[str]) -> dict[str, float]:
    trajectories = [trajectory for group in groups for trajectory in group]
    calls = [call for trajectory in trajectories for call in trajectory.turns()]
    rewards_N = np.mean([[episode.reward for episode in padded(t, episodes)] for t in trajectories], axis=0)
    right_QGN = np.array([[[episode_scores(t, e)[0] for e in padded(t, episodes)] for t in group] for group in groups])
    first, final = right_QGN[..., 0].ravel(), np.array([final_scores(t)[0] for t in trajectories])
    scores = {
        "reward": rewards_N.mean(),
        **{f"reward_episode_{n}": reward for n, reward in enumerate(rewards_N, 1)},
        "success" if trajectories[0].is_game else "em": final.mean(),
        **behaviour(trajectories),
        "cut_share": _share(call.cut for call in calls),
        "all_right_share": right_QGN.all(axis=(1, 2)).mean(),
        "all_wrong_share": 1 - right_QGN.any(axis=(1, 2)).mean(),
        "fixed_share": (final > first).mean(),
        "broken_share": (final < first).mean(),
    }
    for n in range(episodes):
        own = [call for t in trajectories for episode in t.episodes[n : n + 1] for call in episode.turns]
        scores[f"tokens_episode_{n + 1}"] = sum(call.tokens for call in own) / len(trajectories)
        if not trajectories[0].is_game:
            scores[f"searches_episode_{n + 1}"] = sum(call.action == "search" for call in own) / len(trajectories)
    if not trajectories[0].is_game:
        scores |= _search_scores(trajectories)
    scores |= {f"calls/{tool}": sum(call.action == tool for call in calls) / len(trajectories) for tool in tools}
    return {name: float(value) for name, value in scores.items()} | signal_means(trajectories)


def signal_means(trajectories: Iterable[Trajectory]) -> dict[str, float]:
    values = defaultdict(list)
    for call in (call for trajectory in trajectories for call in trajectory.turns()):
        for name, value in call.signals.items():
            values[f"signal/{name}"].append(value)
    return {name: float(np.mean(each)) for name, each in sorted(values.items())}


def _search_scores(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    searches = [[call for call in t.turns() if call.action == "search"] for t in trajectories]
    count, hits = sum(map(len, searches)), sum(len(call.hits) for calls in searches for call in calls)
    distinct = sum(len({normalize_answer(call.argument) for call in calls}) for calls in searches)
    return {
        "unanswered_share": _share(episode.answer is None for t in trajectories for episode in t.episodes),
        "recall": _share(map(_saw_an_answer, trajectories)),
        "repeated_share": (count - distinct) / max(count, 1),
        "no_hits_share": _share(not call.hits for calls in searches for call in calls),
        "shortened_share": sum(call.cut_hits for calls in searches for call in calls) / max(hits, 1),
    }


def _saw_an_answer(trajectory: Trajectory) -> bool:
    answers = [f" {words} " for words in map(normalize_answer, trajectory.question.golden_answers) if words]
    texts = (f" {normalize_answer(f'{hit.title} {hit.text}')} " for call in trajectory.turns() for hit in call.hits)
    return any(answer in text for text in texts for answer in answers)


def _share(flags: Iterable[bool]) -> float:
    return float(np.mean(list(flags) or [False]))
