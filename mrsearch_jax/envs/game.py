"""One rollout's environment, held to the protocol."""

import dataclasses
import numbers
import random
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from mrsearch_jax.envs.protocol import WIN, Environment, Step
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.user_code import on_host, users_code

MAX_REWARD = 1e9  # so that its square is finite in float32


class Game:
    """It runs none of the environment's code before the first `restart`."""

    def __init__(
        self, name: str, make: Callable[[], Environment], task: int, sparse_rewards: bool = False, seconds: float = 0
    ) -> None:
        """`seconds` limits each call of the environment."""
        self.rules = ""
        self._name, self._make, self._task, self._sparse_rewards = name, make, task, sparse_rewards
        self._seconds = seconds
        self._place = f"{name}, in task {task},"
        self._environment: Any = None
        self._start: str | None = None

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._seconds:
            return on_host(self._place, self._seconds, function, *arguments)
        with users_code(self._place):
            return function(*arguments)

    def _reset(self) -> tuple[Any, Any]:
        if self._environment is None:
            self._environment = self._make()
        for method in ("reset", "step"):
            if not callable(getattr(self._environment, method, None)):
                raise UserError(f"{self._name} is not an environment: it has no method {method}")
        return self._environment.reset(self._task), getattr(self._environment, "rules", None)

    def restart(self) -> str:
        start, rules = self._run(self._reset)
        self._require(isinstance(start, str), "reset must return the first observation as text", start)
        self._require(isinstance(rules, str), "its `rules` must be text", rules)
        if self._start not in (None, start):
            raise UserError(
                f"{self._place} did not restart exactly: reset gave {self._start!r:.200} and then {start!r:.200}. "
                "Draw whatever is random from a generator of its own, such as random.Random(task)"
            )
        self.rules, self._start = str(rules), start
        return start

    def step(self, action: str) -> Step:
        """The reply has plain Python types and an anchor, and is `done` after a success."""
        step = self._run(self._environment.step, action)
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
        if not hasattr(self._environment, "teach"):
            raise UserError(f"{self._name} has no method teach for a warm start: set --config.warm_start.steps=0")
        action = self._run(self._environment.teach, endings, rng)
        self._require(isinstance(action, str), "teach must return an action as text", action)
        return action

    def _require(self, holds: bool, rule: str, found: object) -> None:
        if not holds:
            raise UserError(f"{self._place} broke the protocol: {rule}, not {found!r:.200}")
