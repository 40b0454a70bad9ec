"""Checks the rewards and signals that a user's code gives, and keeps silence from paying."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.engine.requests import Call, Signal
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.user_code import NO_JAX

Blame = Callable[[str], UserError]  # takes a rule that was broken, and returns an error that says by whom

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def checked_number(blame: Blame, what: str, value: Any) -> float:
    """Returns `value` as a float, or raises an error through `blame`."""
    if type(value).__module__.startswith("jax"):
        raise blame(NO_JAX)
    is_scalar = isinstance(value, numbers.Real | np.bool_) or (isinstance(value, np.ndarray) and value.shape == ())
    if not (is_scalar and abs(value) <= _FLOAT32_MAX):
        raise blame(f"{what} must be a finite number that float32 can hold, not {value!r:.200}")
    return float(value)


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def checked_numbers(blame: Blame, what: str, values: Any, count: int, things: str) -> tuple[float, ...]:
    """Returns `values`, which must be a number for each of `count` things, as a tuple of floats."""
    rule = f"{what} must have one number for each of the {count} {things}"
    if not is_sequence(values):
        raise blame(f"{rule}, as a list, a tuple or a NumPy array, not {values!r:.200}")
    if len(values) != count:
        raise blame(f"{rule}, and has {len(values)}")
    values = values.tolist() if isinstance(values, np.ndarray) else values
    # A step may have millions of these, so plain floats are checked together.
    if set(map(type, values)) <= {float} and (np.abs(values) <= _FLOAT32_MAX).all():
        return tuple(values)
    return tuple(checked_number(blame, f"each item of {what}", value) for value in values)


def checked_components(blame: Blame, components: Mapping[Any, Any]) -> dict[str, float]:
    """Returns the named components of a reward as floats."""
    _check_names(blame, components)
    return {name: checked_number(blame, f"the signal {name!r}", value) for name, value in components.items()}


def checked_signals(blame: Blame, signals: Any, tokens: int) -> dict[str, Signal]:
    """Returns the signals of a call that sampled so many tokens, each as a float or as a tuple of floats."""
    _check_names(blame, signals)
    checked: dict[str, Signal] = {}
    for name, value in signals.items():
        if is_sequence(value):
            checked[name] = checked_numbers(blame, f"the signal {name!r}", value, tokens, "tokens of its call")
        else:
            checked[name] = checked_number(blame, f"the signal {name!r}", value)
    return checked


def _check_names(blame: Blame, signals: Any) -> None:
    if not (isinstance(signals, Mapping) and all(isinstance(name, str) for name in signals)):
        raise blame(f"signals must be a dict from names to numbers, not {signals!r:.200}")


def settle_signals(blame: Blame, call: Call, chat: Chat) -> None:
    """Checks a call's signals. If one has a number for each token, the call also keeps each token's text."""
    call.signals = checked_signals(blame, call.signals, len(call.ids))
    has_token_signal = any(isinstance(value, tuple) for value in call.signals.values())
    call.token_texts = chat.split(call.ids) if has_token_signal else ()


def settle(blame: Blame, trajectory: Trajectory, chat: Chat) -> None:
    """Checks the rewards and signals that a user's code may have set, and brings what depends on them up to date."""
    for call in trajectory.distinct_calls():
        call.reward = checked_number(blame, "a reward", call.reward)
        settle_signals(blame, call, chat)
        call.paths = 0
    for number, path in enumerate(trajectory.paths()):
        for episode in path.episodes:
            if episode.turns:
                episode.reward = sum(call.reward for call in episode.turns)
        for call in path.turns():
            call.paths |= 1 << number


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
