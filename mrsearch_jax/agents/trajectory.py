"""What a rollout did, in a search or in a game. Logs and evaluations store it as JSON."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mrsearch_jax.data import Question
from mrsearch_jax.data.metadata import as_json
from mrsearch_jax.engine.requests import Call, Use
from mrsearch_jax.search import Hit

_STORED = [each.name for each in dataclasses.fields(Call) if each.repr]
_OPTIONAL = ("uses", "branch", "branches", "metadata")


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
    branches: list["Trajectory"] = field(default_factory=list)  # the other paths, each whole, if the agent branched

    def paths(self) -> list["Trajectory"]:
        """Itself, which is path 0, and then its branches."""
        return [self, *self.branches]

    def distinct_calls(self) -> Iterator[Call]:
        """The calls of all its paths, with a shared one only once."""
        return (call for number, path in enumerate(self.paths()) for call in path.turns() if call.branch == number)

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
            nested = {"hits": [dict(vars(hit)) for hit in call.hits], "uses": [dict(vars(use)) for use in call.uses]}
            return _without_unused({name: getattr(call, name) for name in _STORED} | nested)

        def path(of: Trajectory) -> dict[str, Any]:
            episodes = [vars(episode) | {"turns": list(map(turn, episode.turns))} for episode in of.episodes]
            return {"episodes": episodes, "overflowed": of.overflowed}

        question = {name: getattr(self.question, name) for name in ("id", "question", "golden_answers")}
        question["metadata"] = self.question.metadata and as_json(self.question.metadata)
        branches = list(map(path, self.branches))
        return _without_unused({"question": _without_unused(question), **path(self), "branches": branches})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Trajectory":
        def turn(fields: Mapping[str, Any]) -> Call:
            required = {name: fields[name] for name in ("text", "action", "argument", "tokens")}
            hits, uses = [Hit(**hit) for hit in fields["hits"]], [Use(**use) for use in fields.get("uses", ())]
            return Call(**{**fields, **required, "hits": hits, "uses": uses})

        def path(of: Mapping[str, Any]) -> Trajectory:
            episodes = [Episode(**fields | {"turns": list(map(turn, fields["turns"]))}) for fields in of["episodes"]]
            return cls(question, episodes, of["overflowed"])

        question = Question(**stored["question"] | {"golden_answers": tuple(stored["question"]["golden_answers"])})
        return dataclasses.replace(path(stored), branches=list(map(path, stored.get("branches", ()))))


def _without_unused(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value or name not in _OPTIONAL}


Watch = Callable[[int, Call], None]  # is shown each finished call, with its episode's index
