"""A part is a reward, tool, agent, estimator or the like: a built-in one or a user's. config/resolver.py finds them."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.user_code import on_host, users_code

Declared = TypeVar("Declared")

MAX_BRANCHES = 16
MAX_RETRIES = 10


@dataclass(frozen=True)
class Requirements:
    """What a part must say before the step is compiled, because the step holds only what some part needs."""

    tags: tuple[str, ...] = ()  # agent: its own tags, whose closing ends a call
    extra_calls: int = 1  # agent: its calls in an episode, beyond `agent.max_turns`
    branches: int = 1  # agent: the most paths that `play.branch` makes of one rollout
    scores: tuple[str, ...] = ()  # agent or reward: the models that `play.score` may ask, "policy" or "reference"
    retries: int = 0  # tool or retriever: it is safe to repeat, so a call that fails is tried again so often
    reference: bool = False  # loss: `batch.reference_log_probs`
    entropy: bool = False  # loss: `batch.entropy`
    call_sums: bool = False  # loss: `batch.sum_over_call`
    token_signals: tuple[str, ...] = ()  # loss: the names in `batch.signals`
    all_rows: bool = True  # loss: it may have a gradient where the advantage is 0


def declare(**needs: Any) -> Callable[[Declared], Declared]:
    """Returns a decorator for an agent, a reward, a tool or a loss. The keywords are the fields of `Requirements`."""
    for name in {"tags", "scores", "token_signals"} & needs.keys():
        needs[name] = (needs[name],) if isinstance(needs[name], str) else tuple(needs[name])
    declared = Requirements(**needs)
    if unknown := set(declared.scores) - {"policy", "reference"}:
        raise ValueError(f"scores may name 'policy' and 'reference', not {min(unknown)!r}")
    if not (isinstance(declared.branches, int) and 1 <= declared.branches <= MAX_BRANCHES):
        raise ValueError(f"branches must be from 1 to {MAX_BRANCHES}, not {declared.branches!r}")
    if not (isinstance(declared.retries, int) and 0 <= declared.retries <= MAX_RETRIES):
        raise ValueError(f"retries must be from 0 to {MAX_RETRIES}, not {declared.retries!r}")

    def decorate(part: Any) -> Any:
        part.mrsearch_needs = declared
        return part

    return decorate


@dataclass(frozen=True, eq=False)
class Part:
    value: Any
    label: str  # for messages; a user's part has its file in it
    built_in: bool = True
    seconds: float = 0  # that a call on the host may take; 0 is no limit

    @property
    def needs(self) -> Requirements:
        return getattr(self.value, "mrsearch_needs", Requirements())

    @functools.cached_property
    def parameters(self) -> tuple[str, ...]:
        try:
            return tuple(inspect.signature(self.value).parameters)
        except (TypeError, ValueError):  # it is not callable, or is written in C
            return ()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls some of this part's code on the host."""
        return function(*arguments) if self.built_in else on_host(self.label, self.seconds, function, *arguments)

    def trace(self, *arguments: Any, **offered: Any) -> Any:
        """Calls it where JAX is allowed, with those of `offered` that it has a parameter for."""
        call = self.bound(*arguments, **offered)
        if self.built_in:
            return call()
        with users_code(self.label):
            return call()

    def bound(self, *arguments: Any, **offered: Any) -> Callable[[], Any]:
        return functools.partial(self.value, *arguments, **{k: v for k, v in offered.items() if k in self.parameters})

    def broke(self, rule: str) -> UserError:
        return UserError(f"{self.label} broke its contract: {rule}")

    def require(self, holds: object, rule: str, found: object) -> None:
        if not holds:
            raise self.broke(f"{rule}, not {found!r:.200}")
