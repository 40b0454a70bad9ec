"""What an agent may ask of the engine. An agent is a generator that yields these requests and returns its result."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar


@dataclass(frozen=True)
class Generate:
    """Continue `context` until an end token, one of `stops`, or `max_tokens`. The reply is a `Call`."""

    context: tuple[int, ...]
    max_tokens: int
    stops: tuple[str, ...] = ()
    episode: int = 0
    reflection: bool = False  # a call between episodes; `episode` is the one that follows


@dataclass(frozen=True)
class UseTool:
    """Run `tool` on a worker thread. It gets the arguments of many rollouts at once, and returns a reply for each."""

    tool: Callable[[list[Any]], list[Any]]
    argument: Any


@dataclass
class Call:
    """The record of one model call. Its tokens, and no others, are trained on."""

    request: Generate
    tokens: tuple[int, ...] = ()
    log_probs: tuple[float, ...] = ()
    # The agent sets these.
    reward: float = 0.0
    invalid: bool = False  # the response did not parse
    solved: bool = False  # the rollout stops here, because it has won
    anchor: str = ""  # the state that the call was made in, for GiGPO
    # Training sets these; the last two only under a critic.
    advantage: float | None = None
    values: Sequence[float] = ()
    token_advantages: Sequence[float] = ()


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
