"""Checks the rewards and signals that a user's code gives, and keeps silence from paying."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.runtime.user_code import NO_JAX

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def checked_number(part: Part, what: str, value: Any) -> float:
    """Returns `value` as a float, or raises an error that names `part`."""
    if type(value).__module__.startswith("jax"):
        raise part.broke(NO_JAX)
    is_scalar = isinstance(value, numbers.Real | np.bool_) or (isinstance(value, np.ndarray) and value.shape == ())
    is_finite = is_scalar and abs(value) <= _FLOAT32_MAX
    part.require(is_finite, f"{what} must be a finite number that float32 can hold", value)
    return float(value)


def checked_signals(part: Part, signals: Any) -> dict[str, float]:
    """Returns `signals` as a dict of floats, or raises an error that names `part`."""
    has_names = isinstance(signals, Mapping) and all(isinstance(name, str) for name in signals)
    part.require(has_names, "signals must be a dict from names to numbers", signals)
    return {name: checked_number(part, f"the signal {name!r}", value) for name, value in signals.items()}


def floor_silence(group: Sequence[Trajectory]) -> None:
    """Lowers rewards so that saying nothing never beats answering.

    An episode without an answer earns at most what the group's worst answer did. An episode that was never played
    earns the lowest reward of all.
    """
    episodes = [episode for trajectory in group for path in trajectory.paths() for episode in path.episodes]
    worst_answer = min((episode.reward for episode in episodes if episode.answer is not None), default=np.inf)
    for episode in episodes:
        if episode.turns and episode.answer is None and episode.reward > worst_answer:
            episode.turns[-1].reward += worst_answer - episode.reward
            episode.reward = worst_answer
    lowest = min(episode.reward for episode in episodes)
    for episode in episodes:
        if not episode.turns:
            episode.reward = lowest
