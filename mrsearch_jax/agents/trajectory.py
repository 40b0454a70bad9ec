"""What a rollout did, in a search or in a game. Logs and evaluations store these fields as JSON."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mrsearch_jax.data import Question
from mrsearch_jax.search import Hit


@dataclass
class Turn:
    """One model call. A separate reflection is the first turn of the episode that it prepares."""

    text: str  # what the model wrote
    action: str  # "search", "answer", "act" (in a game), "reflect" or "invalid"
    argument: str
    tokens: int
    hits: list[Hit] = field(default_factory=list)
    observation: str = ""  # a game's reply
    reward: float = 0.0
    advantage: float | None = None  # in training only; under a critic, the mean over its tokens


@dataclass
class Episode:
    turns: list[Turn] = field(default_factory=list)
    answer: str | None = None
    reward: float = 0.0
    success: bool | None = None  # in games only


@dataclass
class Trajectory:
    """It lacks the episodes that an early stop skipped. Those lost to an overflow are there, and empty."""

    question: Question  # in a game: the task's id, its first observation, and no answers
    episodes: list[Episode]
    overflowed: bool = False

    @property
    def answer(self) -> str | None:
        """The answer of the last episode that gave one."""
        return next((episode.answer for episode in reversed(self.episodes) if episode.answer is not None), None)

    @property
    def is_game(self) -> bool:
        return self.episodes[0].success is not None

    def turns(self) -> Iterator[Turn]:
        return (turn for episode in self.episodes for turn in episode.turns)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Trajectory":
        def turn(fields: Mapping[str, Any]) -> Turn:
            return Turn(**{**fields, "hits": [Hit(**hit) for hit in fields["hits"]]})

        question = Question(**stored["question"] | {"golden_answers": tuple(stored["question"]["golden_answers"])})
        episodes = [Episode(**fields | {"turns": list(map(turn, fields["turns"]))}) for fields in stored["episodes"]]
        return cls(question, episodes, stored["overflowed"])


Watch = Callable[[int, Turn], None]  # is shown each finished turn, with its episode's index
