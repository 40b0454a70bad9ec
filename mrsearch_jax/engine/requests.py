"""What an agent may ask of the engine. An agent is a generator that yields these requests and returns its result."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Generate:
    """Continue `context` until an end token, one of `stops`, or `max_tokens`. The reply is a `Call`."""

    context: Tokens
    max_tokens: int
    stops: tuple[str, ...] = ()
    episode: int = 0
    reflection: bool = False  # a call between episodes; `episode` is the one that follows
    in_thought: bool = False  # the context has opened a <think>, within which stops do nothing
    actions: tuple[str, ...] = ()  # the tags and tools that the agent will accept; a teacher is told these


@dataclass(frozen=True)
class UseTool:
    """Run `tool` on a worker thread. It gets the arguments of many rollouts at once, and returns a reply for each."""

    tool: Callable[[list[Any]], list[Any]]
    argument: Any


@dataclass(frozen=True)
class Score:
    """The reply is the log-probability of each of `ids` after `context`, at temperature 1. Nothing is trained."""

    context: Tokens
    ids: Tokens
    model: str = "policy"


@dataclass(frozen=True)
class Lookup:
    """The reply is the rows of the devices' index that score highest for `vector`, a NumPy array of float32."""

    vector: Any


@dataclass(frozen=True)
class Use:
    """One of the tools that a call asked for, in the model's own format, which allows several at once."""

    tool: str
    argument: str
    hits: int = 0  # its share of the call's `hits`, and of the characters of its `observation`
    characters: int = 0


@dataclass
class Call:
    """The one record of a model call: what is trained on, and what logs and reports show."""

    text: str = ""  # what the model wrote
    action: str = ""  # the tag that it closed, such as "search" or "answer"; or "act", "reflect" or "invalid"
    argument: str = ""  # what stood between the tags
    tokens: int = 0  # how many it sampled
    hits: list[Any] = field(default_factory=list)  # the passages that came back, as the model saw them
    observation: str = ""  # any other reply, of a tool or a game
    reward: float = 0.0
    advantage: float | None = None  # in training only; under a critic, the mean over its tokens
    signals: dict[str, float] = field(default_factory=dict)
    cut: bool = False  # it reached its limit of tokens
    cut_hits: int = 0  # so many of the passages were shortened
    uses: list[Use] = field(default_factory=list)  # `action` and `argument` are those of the first
    branch: int = 0  # the number of the first path that it lies on

    # Logs leave the rest out.
    request: Generate = field(default=Generate((), 0), repr=False, compare=False)
    ids: Tokens = field(default=(), repr=False, compare=False)  # these, and no others, are trained on
    log_probs: tuple[float, ...] = field(default=(), repr=False, compare=False)  # the sampler's
    solved: bool = field(default=False, repr=False, compare=False)  # the rollout stops here, and its reward stands
    paths: int = field(default=1, repr=False, compare=False)  # bit b is set if it lies on the rollout's path b
    anchor: str = field(default="", repr=False, compare=False)  # the state that the call was made in, for GiGPO
    rescored: Sequence[float] = field(default=(), repr=False, compare=False)  # the trainer's log-probabilities
    values: Sequence[float] = field(default=(), repr=False, compare=False)  # these two under a critic only
    token_advantages: Sequence[float] = field(default=(), repr=False, compare=False)
    origin: Any = field(default=None, repr=False, compare=False)  # set by `Trainer.rollout`; see train/replay.py

    @classmethod
    def of(cls, request: Generate, ids: Tokens = (), log_probs: tuple[float, ...] = ()) -> "Call":
        """As if the model had written `ids`."""
        return cls(tokens=len(ids), request=request, ids=ids, log_probs=log_probs or (0.0,) * len(ids))

    @property
    def context(self) -> Tokens:
        return self.request.context

    @property
    def actions(self) -> list[tuple[str, str]]:
        """Each action that it took, with its argument."""
        return [(use.tool, use.argument) for use in self.uses] or [(self.action, self.argument)]

    @property
    def invalid(self) -> bool:
        """The response did not parse."""
        return self.action == "invalid" or (self.action == "reflect" and not self.argument)


Request = Generate | UseTool | Score | Lookup
Result = TypeVar("Result")
Agent = Generator[Request, Any, Result]


@dataclass(eq=False)
class Rollout:
    """One run of an agent. Its random draws depend on its `index` in the batch, and not on where it runs."""

    index: int
    group: int  # rollouts of a group are likely to share a prefix
    agent: Agent[Any]
    calls: list[Call] = field(default_factory=list)
    result: Any = None
    discarded_calls: int = 0  # of agents that had this place before, so that this one's draws differ from theirs


def on_a_worker(function: Callable[..., Any], *arguments: Any) -> UseTool:
    """As a tool of its own, so that a slow call holds up neither the exchange nor a batch of other rollouts."""
    return UseTool(lambda _: [function(*arguments)], None)
