"""What a run needs to know of its task, be it search or a game."""

import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from mrsearch_jax.agents.chat import Chat, Tokens
from mrsearch_jax.agents.trajectory import Trajectory, Watch
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Agent, Call


class Player(Protocol):
    @property
    def episodes(self) -> int: ...

    @property
    def stops(self) -> tuple[str, ...]: ...

    @property
    def max_calls(self) -> int: ...

    def opening(self, question: Question) -> Tokens:
        """The first call's context."""

    def __call__(self, question: Question, watch: Watch | None = None) -> Agent[Trajectory]:
        """One rollout, with a `Turn` for each call."""


class Task(Protocol):
    """It opens nothing until it is asked to."""

    def training_questions(self) -> Sequence[Question]: ...

    def held_out(self, limit: int) -> dict[str, list[Question]]:
        """By data set; the first `limit` of each, or with 0 all."""

    def opened(self, home: Path) -> AbstractContextManager[str]:
        """Players work only within this. It yields the kind of retrieval; an index may be built in `home`."""

    def player(self, chat: Chat, evaluating: bool) -> Player: ...

    def demonstrate(self, player: Any, question: Question, rng: random.Random) -> list[Call]:
        """A scripted teacher's rollout, for the warm start."""

    def vocabulary(self) -> list[str]:
        """Pieces of text that the tiny model's tokenizer keeps whole."""

    def settings(self) -> dict[str, Any]:
        """Its part of what a score depends on."""
