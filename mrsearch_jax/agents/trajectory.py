"""What a rollout did, in a search or in a game. Logs and evaluations store it as JSON."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.search import Hit

_STORED = [each.name for each in dataclasses.fields(Call) if each.repr]


@dataclass
class Episode:
    turns: list[Call] = field(default_factory=list)  # a separate reflection is the first of the episode it prepares
    answer: str | None = None
    reward: float = 0.0  # the sum over its calls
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

    def turns(self) -> Iterator[Call]:
        return (turn for episode in self.episodes for turn in episode.turns)

    def to_json(self) -> dict[str, Any]:
        def turn(call: Call) -> dict[str, Any]:
            return {name: getattr(call, name) for name in _STORED} | {"hits": [dict(vars(hit)) for hit in call.hits]}

        episodes = [vars(episode) | {"turns": list(map(turn, episode.turns))} for episode in self.episodes]
        question = {name: getattr(self.question, name) for name in ("id", "question", "golden_answers")}
        return {"question": question, "episodes": episodes, "overflowed": self.overflowed}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Trajectory":
        def turn(fields: Mapping[str, Any]) -> Call:
            required = {name: fields[name] for name in ("text", "action", "argument", "tokens")}
            return Call(**{**fields, **required, "hits": [Hit(**hit) for hit in fields["hits"]]})

        question = Question(**stored["question"] | {"golden_answers": tuple(stored["question"]["golden_answers"])})
        episodes = [Episode(**fields | {"turns": list(map(turn, fields["turns"]))}) for fields in stored["episodes"]]
        return cls(question, episodes, stored["overflowed"])

    def __reduce__(self) -> tuple:
        """Among hosts it travels without its contexts, which are a thousand times its size."""
        return Trajectory.from_json, (self.to_json(),)


Watch = Callable[[int, Call], None]  # is shown each finished call, with its episode's index
