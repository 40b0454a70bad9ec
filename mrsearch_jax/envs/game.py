"""One rollout's environment, with a check that it keeps to the protocol."""

import dataclasses
import numbers
import random
from collections.abc import Callable
from typing import Any, Protocol, cast

import numpy as np

from mrsearch_jax.envs.protocol import WIN, Step
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.user_code import awaited

MAX_REWARD = 1e9  # so that its square is finite in float32


class AnyInstance(Protocol):
    """An instance of an environment, in this process or in a worker process."""

    def call(self, place: str, function: Callable[..., Any], *arguments: Any, seed: int | None = None) -> Any:
        """Returns `function(environment, *arguments)`, which runs where the environment lives."""

    def release(self) -> None:
        """Says that the rollout has ended."""


class Game:
    """An environment and one of its tasks. None of the environment's code runs before the first `restart`."""

    def __init__(self, name: str, instance: AnyInstance, task: int, sparse_rewards: bool = False) -> None:
        self.rules = ""
        self.choices = ""  # the actions that are possible now, if the environment lists them
        self._name = name
        self._instance = instance
        self._task = task
        self._sparse_rewards = sparse_rewards
        self._place = f"{name}, in task {task},"
        self._first_observation: str | None = None
        self._closed = False

    def restart(self) -> str:
        """Starts an episode, and returns its first observation."""
        observation, rules = self._call("reset", self._task)
        self._require(isinstance(observation, str), "reset must return the first observation as text", observation)
        self._require(isinstance(rules, str), "its `rules` must be text", rules)
        if self._first_observation not in (None, observation):
            raise UserError(
                f"{self._place} did not restart exactly: reset gave {self._first_observation!r:.200} and then "
                f"{observation!r:.200}. Draw whatever is random from a generator of its own, such as "
                "random.Random(task)"
            )
        self.rules = str(rules)
        self._first_observation = observation
        return observation

    def step(self, action: str) -> Step:
        """Returns the environment's reply with plain Python types and an anchor. After a success, it is `done`."""
        step, _ = self._call("step", action)
        self._require(isinstance(step, Step), "step must return a mrsearch_jax.envs.Step", step)
        self._require(isinstance(step.observation, str), "a Step's observation must be text", step.observation)
        self._require(isinstance(step.anchor, str | None), "a Step's anchor must be text or None", step.anchor)
        in_range = isinstance(step.reward, numbers.Real) and -MAX_REWARD <= cast(float, step.reward) <= MAX_REWARD
        self._require(in_range, f"a Step's reward must be a number within ±{MAX_REWARD:,.0f}", step.reward)
        for flag in ("done", "success", "valid"):
            value = getattr(step, flag)
            self._require(isinstance(value, bool | np.bool_), f"a Step's {flag} must be True or False", value)
        return dataclasses.replace(
            step,
            reward=WIN * bool(step.success) if self._sparse_rewards else float(step.reward),
            done=bool(step.done or step.success),
            success=bool(step.success),
            valid=bool(step.valid and action),
            anchor=step.observation if step.anchor is None else step.anchor,
        )

    def teach(self, endings: list[str], rng: random.Random) -> str:
        """Returns the next action of the environment's scripted teacher."""
        (action, rng_state), _ = self._call("teach", endings, rng)
        rng.setstate(rng_state)  # a worker process drew from a copy
        self._require(isinstance(action, str), "teach must return an action as text", action)
        return action

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._instance.release()

    def _call(self, method: str, *arguments: Any) -> tuple[Any, Any]:
        """Returns the result of one of the environment's methods, and the environment's rules."""
        if self._closed:  # its instance may be another rollout's by now
            raise UserError(f"{self._place} was used after its rollout had ended")
        seed = self._task if method == "reset" else None
        result, rules, choices = self._instance.call(self._place, _ask, self._name, method, arguments, seed=seed)
        self._require(isinstance(choices, list | tuple), "its `choices` must be a list of actions", choices)
        self.choices = ", ".join(map(str, choices))
        return result, rules

    def _require(self, holds: bool, rule: str, found: object) -> None:
        if not holds:
            raise UserError(f"{self._place} broke the protocol: {rule}, not {found!r:.200}")


def _ask(environment: Any, name: str, method: str, arguments: tuple) -> tuple[Any, Any, Any]:
    """Runs where the environment lives. Returns the method's result, and the environment's rules and choices."""
    for needed in ("reset", "step"):
        if not callable(getattr(environment, needed, None)):
            raise UserError(f"{name} is not an environment: it has no method {needed}")
    if not hasattr(environment, method):
        raise UserError(f"{name} has no method teach for a warm start: set --config.warm_start.steps=0")
    result = awaited(getattr(environment, method)(*arguments))
    if method == "teach":
        _, rng = arguments
        result = result, rng.getstate()
    return result, getattr(environment, "rules", None), getattr(environment, "choices", ())
