"""The record of what a rollout did, in a search or in a game. Logs and evaluations store it as JSON."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mrsearch_jax.data.types import Question, metadata_as_json
from mrsearch_jax.engine.requests import Call, ToolReply, Use
from mrsearch_jax.search.base import Hit

Watch = Callable[[int, Call], None]  # is shown each finished call, after the index of its episode

_STORED_CALL_FIELDS = [each.name for each in dataclasses.fields(Call) if each.repr]
_REQUIRED_CALL_FIELDS = ("text", "action", "argument", "tokens")
_STORED_ONLY_IF_SET = (
    "uses",
    "replies",
    "branch",
    "branches",
    "metadata",
    "token_texts",
    "rebuilt_context",
    "error",
    "tool_runs",
)


@dataclass
class Episode:
    turns: list[Call] = field(default_factory=list)  # a separate reflection is the first call of the next episode
    answer: str | None = None
    reward: float = 0.0  # the sum over its calls
    success: bool | None = None  # None, except in a game


@dataclass
class Trajectory:
    """The episodes of one rollout. Those that an early stop skipped are absent; those lost to an overflow are empty."""

    question: Question  # in a game, it has the task's id, its first observation, and no answers
    episodes: list[Episode]
    overflowed: bool = False
    branches: list["Trajectory"] = field(default_factory=list)  # if the agent branched, the other paths, each whole
    # For each tool that can fail, how often it ran and how often it failed. The counts cover all paths.
    tool_runs: dict[str, tuple[int, int]] = field(default_factory=dict, compare=False)

    def paths(self) -> list["Trajectory"]:
        """Returns this trajectory, which is path 0, and then its branches."""
        return [self, *self.branches]

    def turns(self) -> Iterator[Call]:
        """Yields the calls of all the episodes of this path."""
        for episode in self.episodes:
            yield from episode.turns

    def distinct_calls(self) -> Iterator[Call]:
        """Yields the calls of all paths. A call that several paths share comes only once."""
        for number, path in enumerate(self.paths()):
            yield from (call for call in path.turns() if call.branch == number)

    @property
    def answer(self) -> str | None:
        """Returns the answer of the last episode that gave one."""
        return next((episode.answer for episode in reversed(self.episodes) if episode.answer is not None), None)

    @property
    def is_game(self) -> bool:
        return self.episodes[0].success is not None

    @property
    def has_gold(self) -> bool:
        """Returns whether it can be told right from wrong: by a gold answer, or by the game."""
        return bool(self.question.golden_answers) or self.is_game

    @property
    def has_failed_tool(self) -> bool:
        return any(failures for _, failures in self.tool_runs.values())

    def to_json(self) -> dict[str, Any]:
        question = {
            "id": self.question.id,
            "question": self.question.question,
            "golden_answers": self.question.golden_answers,
            "metadata": self.question.metadata and metadata_as_json(self.question.metadata),
        }
        rest = {"branches": [_path_to_json(branch) for branch in self.branches], "tool_runs": dict(self.tool_runs)}
        return _without_unset({"question": _without_unset(question), **_path_to_json(self), **rest})

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Trajectory":
        golden_answers = tuple(stored["question"]["golden_answers"])
        question = Question(**stored["question"] | {"golden_answers": golden_answers})
        trajectory = _path_from_json(question, stored)
        trajectory.branches = [_path_from_json(question, branch) for branch in stored.get("branches") or ()]
        for tool, (runs, failures) in (stored.get("tool_runs") or {}).items():
            trajectory.tool_runs[tool] = (runs, failures)
        return trajectory


def _path_to_json(path: Trajectory) -> dict[str, Any]:
    episodes = [vars(episode) | {"turns": list(map(_call_to_json, episode.turns))} for episode in path.episodes]
    return {"episodes": episodes, "overflowed": path.overflowed}


def _call_to_json(call: Call) -> dict[str, Any]:
    stored = {name: getattr(call, name) for name in _STORED_CALL_FIELDS}
    for name in ("hits", "uses", "replies"):
        stored[name] = [_without_unset(vars(item)) for item in stored[name]]
    return _without_unset(stored)


def _without_unset(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value or name not in _STORED_ONLY_IF_SET}


def _path_from_json(question: Question, stored: Mapping[str, Any]) -> Trajectory:
    episodes = []
    for episode in stored["episodes"]:
        turns = [_call_from_json(turn) for turn in episode["turns"]]
        episodes.append(Episode(**episode | {"turns": turns}))
    return Trajectory(question, episodes, stored["overflowed"])


def _call_from_json(stored: Mapping[str, Any]) -> Call:
    uses = stored.get("uses") or ()
    # Earlier releases stored the size of each native call's reply with the call itself.
    replies = stored.get("replies") or [use for use in uses if "characters" in use]
    fields = {**stored, **{name: stored[name] for name in _REQUIRED_CALL_FIELDS}}
    fields["hits"] = [Hit(**hit) for hit in stored["hits"]]
    fields["uses"] = [Use(use["tool"], use["argument"]) for use in uses]
    fields["replies"] = [ToolReply(**reply) for reply in replies]
    fields["signals"] = {name: _as_tuple(value) for name, value in (stored.get("signals") or {}).items()}
    fields["token_texts"] = tuple(stored.get("token_texts") or ())
    fields["rebuilt_context"] = tuple(map(_as_tuple, stored.get("rebuilt_context") or ()))
    return Call(**fields)


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
