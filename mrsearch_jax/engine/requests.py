"""What an agent may ask of the engine. An agent is a generator that yields these requests and returns its result."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

Tokens = tuple[int, ...]
Signal = float | tuple[float, ...]  # one number for a call, or one for each token that it sampled
Piece = str | tuple[int, int]  # of a rebuilt context; see agents/rebuilt_contexts.py


@dataclass(frozen=True)
class Generate:
    """Asks the model to continue `context` until an end token, a stop string or `max_tokens`. The reply is a `Call`."""

    context: Tokens
    max_tokens: int
    stops: tuple[str, ...] = ()
    episode: int = 0
    reflection: bool = False  # the call stands between two episodes, and `episode` is the later one
    in_thought: bool = False  # the context ends in an open <think>, within which stop strings do nothing
    actions: tuple[str, ...] = ()  # the tags and tools that the agent will accept, which a teacher needs to know


@dataclass(frozen=True)
class UseTool:
    """Asks for `tool` to run on a worker thread. It gets many rollouts' arguments, and returns a reply to each."""

    tool: Callable[[list[Any]], list[Any]]
    argument: Any


@dataclass(frozen=True)
class Score:
    """Asks for the log-probability of each of `ids` after `context`, at temperature 1. Nothing is trained on."""

    context: Tokens
    ids: Tokens
    model: str = "policy"


@dataclass(frozen=True)
class Lookup:
    """Asks for the rows of the on-device index that score highest for `vector`, a NumPy array of float32."""

    vector: Any


@dataclass(frozen=True)
class Use:
    """One native tool call. The model may make several in one turn."""

    tool: str
    argument: str


@dataclass(frozen=True)
class ToolReply:
    """Says how much of a call's `hits` and `observation` came from one run of a tool."""

    tool: str
    argument: str
    hits: int = 0
    characters: int = 0
    cut_hits: int = 0
    error: str = ""  # the type of the exception, if the tool failed


@dataclass
class Call:
    """The only record of a model call. Training, logs and reports all read it."""

    text: str = ""  # what the model wrote
    action: str = ""  # the tag or the tool that it used, such as "search" or "answer"; or "act", "reflect" or "invalid"
    argument: str = ""  # what stood between the tags
    tokens: int = 0  # how many tokens were sampled
    hits: list[Any] = field(default_factory=list)  # the passages that came back, as the model saw them
    observation: str = ""  # the text that came back, from tools or from a game
    reward: float = 0.0
    advantage: float | None = None  # set in training only; with a critic, it is the mean over the call's tokens
    signals: dict[str, Signal] = field(default_factory=dict)
    cut: bool = False  # the call reached its token limit
    cut_hits: int = 0  # how many of the passages were shortened
    uses: list[Use] = field(default_factory=list)  # its native calls; `action` and `argument` repeat the first
    branch: int = 0  # the number of the first path that the call lies on
    replies: list[ToolReply] = field(default_factory=list)  # one for each run of a tool, in order
    token_texts: tuple[str, ...] = ()  # the text of each sampled token, if a signal has a number for each
    rebuilt_context: tuple[Piece, ...] = ()  # what the model saw, if that did not continue the call before

    # The other fields are not stored with a trajectory.
    request: Generate = field(default=Generate((), 0), repr=False, compare=False)
    ids: Tokens = field(default=(), repr=False, compare=False)  # the sampled tokens; only these are trained on
    log_probs: tuple[float, ...] = field(default=(), repr=False, compare=False)  # as the sampler computed them
    solved: bool = field(default=False, repr=False, compare=False)  # the rollout stopped early after this call
    paths: int = field(default=1, repr=False, compare=False)  # bit b is set if the call lies on the rollout's path b
    anchor: str = field(default="", repr=False, compare=False)  # the state in which the call was made, for GiGPO
    rescored: Sequence[float] = field(default=(), repr=False, compare=False)  # the trainer's log-probabilities
    values: Sequence[float] = field(default=(), repr=False, compare=False)  # the critic's, for each token
    token_advantages: Sequence[float] = field(default=(), repr=False, compare=False)  # set only with a critic
    origin: Any = field(default=None, repr=False, compare=False)  # set by `Trainer.rollout`; see train/replay.py

    @classmethod
    def of(cls, request: Generate, ids: Tokens = (), log_probs: tuple[float, ...] = ()) -> "Call":
        """Returns the record of a call in which the model wrote `ids`."""
        return cls(tokens=len(ids), request=request, ids=ids, log_probs=log_probs or (0.0,) * len(ids))

    @property
    def context(self) -> Tokens:
        return self.request.context

    @property
    def actions(self) -> list[tuple[str, str]]:
        """Returns each action that the model took in this call, with its argument."""
        return [(use.tool, use.argument) for use in self.uses] or [(self.action, self.argument)]

    @property
    def invalid(self) -> bool:
        """Returns whether the model's text did not parse."""
        return self.action == "invalid" or (self.action == "reflect" and not self.argument)

    def mean_signal(self, name: str) -> float:
        """Returns the signal of that name, or its mean if it has a number for each token."""
        value = self.signals[name]
        return sum(value) / len(value) if isinstance(value, tuple) else value

    def split_replies(self) -> Iterator[tuple[ToolReply, str, list[Any]]]:
        """Yields each reply of a tool, with its own text and its own passages."""
        whole = ToolReply(self.action, self.argument, len(self.hits), len(self.observation), self.cut_hits)
        first_character = 0
        first_hit = 0
        for reply in self.replies or [whole]:  # a game records no replies, and neither did earlier releases
            text = self.observation[first_character : first_character + reply.characters]
            yield reply, text, self.hits[first_hit : first_hit + reply.hits]
            first_character += reply.characters
            first_hit += reply.hits


Request = Generate | UseTool | Score | Lookup
Result = TypeVar("Result")
Agent = Generator[Request, Any, Result]


@dataclass(eq=False)
class Rollout:
    """One run of an agent. Its random draws depend on its `index` in the batch, and not on where it runs."""

    index: int
    group: int  # the rollouts of a group are likely to share a prefix
    agent: Agent[Any]
    calls: list[Call] = field(default_factory=list)
    result: Any = None
    discarded_calls: int = 0  # made by earlier agents at this index. Counting them gives this agent fresh draws


def on_a_worker(function: Callable[..., Any], *arguments: Any) -> UseTool:
    """Returns a request to run one function on a worker thread, in no batch, so that it delays no other rollout."""
    return UseTool(lambda _: [function(*arguments)], None)
