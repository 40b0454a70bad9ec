"""Instances of an environment in this process. processes.py has the kind that lives in a worker process."""

import logging
from collections.abc import Callable
from typing import Any

from mrsearch_jax.envs.protocol import Environment
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.user_code import awaited, on_host, users_code

Make = Callable[[], Environment]

warn = logging.getLogger(__package__).warning


class Instances:
    """Gives each rollout a new instance, and at the end closes those whose rollouts were cut short."""

    def __init__(self, seconds: float) -> None:
        """`seconds` limits each call, unless it is 0."""
        self._seconds = seconds
        self._unreleased: set[Instance] = set()

    def lend(self, make: Make) -> "Instance":
        instance = Instance(make, self._seconds, self._unreleased.discard)
        self._unreleased.add(instance)
        return instance

    def close(self) -> None:
        for instance in list(self._unreleased):
            try:
                instance.release()
            except UserError as error:  # it must not hide the error that cut the rollout short
                warn(str(error))


class Instance:
    """One environment, which is made at the first call."""

    def __init__(self, make: Make, seconds: float = 0, on_release: Callable[..., None] = lambda _: None) -> None:
        self._make = make
        self._seconds = seconds
        self._on_release = on_release
        self._environment: Environment | None = None
        self._place = ""  # of the last call

    def call(self, place: str, function: Callable[..., Any], *arguments: Any, seed: int | None = None) -> Any:
        """Returns `function(environment, *arguments)`. Errors begin with `place`.

        `seed` is not used, since all threads share the global random generators.
        """

        def work() -> Any:
            if self._environment is None:
                self._environment = self._make()
            return function(self._environment, *arguments)

        self._place = place
        return self._run(work)

    def release(self) -> None:
        """Calls the environment's `close`, if it has one."""
        close = getattr(self._environment, "close", None)
        self._environment = None
        self._on_release(self)
        if callable(close):
            self._run(lambda: awaited(close()))

    def _run(self, work: Callable[[], Any]) -> Any:
        if self._seconds:
            return on_host(self._place, self._seconds, work)
        with users_code(self._place):
            return work()
