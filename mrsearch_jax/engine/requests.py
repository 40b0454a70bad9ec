"""What an agent may ask of the engine. An agent is a generator that yields these requests and returns its result."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, TypeVar


@dataclass(frozen=True)
class Generate:
    """Continue `context` until an end token, one of `stops`, or `max_tokens`. The reply is a `Call`."""

    context: tuple[int, ...]
    max_tokens: int
    stops: tuple[str, ...] = ()
    episode: int = 0


@dataclass(frozen=True)
class UseTool:
    """Run `tool` on a worker thread. It gets the arguments of many rollouts at once, and returns a reply for each."""

    tool: Callable[[list[Any]], list[Any]]
    argument: Any


@dataclass
class Call:
    """The record of one model call. Its tokens, and no others, are trained on. The agent sets its reward."""

    request: Generate
    tokens: tuple[int, ...] = ()
    log_probs: tuple[float, ...] = ()
    reward: float = 0.0


Result = TypeVar("Result")
Agent = Generator[Generate | UseTool, Any, Result]


@dataclass(eq=False)
class Rollout:
    """One run of an agent. Its random draws depend on its `index` in the batch, and not on where it runs."""

    index: int
    group: int  # rollouts of a group are likely to share a prefix
    agent: Agent[Any]
    calls: list[Call] = field(default_factory=list)
    result: Any = None
