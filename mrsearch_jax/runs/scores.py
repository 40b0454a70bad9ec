"""Figures that summarise trajectories."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mrsearch_jax import rewards
from mrsearch_jax.agents.mr_search import Trajectory


def behaviour(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """Searches and tokens per meta-episode, the share of actions that are invalid, and of contexts that overflow."""
    turns = [turn for trajectory in trajectories for episode in trajectory.episodes for turn in episode.turns]
    return {
        "searches": sum(turn.action == "search" for turn in turns) / len(trajectories),
        "tokens": sum(turn.tokens for turn in turns) / len(trajectories),
        "invalid_share": sum(turn.action == "invalid" for turn in turns) / max(len(turns), 1),
        "overflow_share": sum(trajectory.overflowed for trajectory in trajectories) / len(trajectories),
    }


def training_scores(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    by_episode = np.mean([[episode.reward for episode in t.episodes] for t in trajectories], axis=0)
    scores = {f"reward_episode_{n}": float(reward) for n, reward in enumerate(by_episode, 1)}
    return {"reward": float(by_episode.mean()), **scores, **behaviour(trajectories)}


def evaluation_scores(trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    """`em` and `f1` are of the last answer given. In `em_by_episode`, an episode without an answer scores 0."""
    em = float(np.mean([rewards.exact_match(t.answer, t.question.golden_answers) for t in trajectories]))
    by_episode = [[rewards.exact_match(e.answer, t.question.golden_answers) for e in t.episodes] for t in trajectories]
    return {
        "count": len(trajectories),
        "em": em,
        "em_interval": wilson_interval(em, len(trajectories)),
        "f1": float(np.mean([rewards.f1(t.answer, t.question.golden_answers) for t in trajectories])),
        "em_by_episode": np.mean(by_episode, axis=0).tolist(),
        **behaviour(trajectories),
    }


def wilson_interval(share: float, count: int) -> list[float]:
    """The 95% interval of a proportion, which stays sensible near 0 and 1."""
    k = 1.96**2 / count
    half = (k * share * (1 - share) + k**2 / 4) ** 0.5
    return [max((share + k / 2 - half) / (1 + k), 0.0), min((share + k / 2 + half) / (1 + k), 1.0)]


def json_lines(trajectories: Iterable[Trajectory], **fields: Any) -> str:
    return "".join(json.dumps(fields | dataclasses.asdict(t) | {"answer": t.answer}) + "\n" for t in trajectories)
