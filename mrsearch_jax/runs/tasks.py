"""What a run needs to know of its task, be it search or a game."""

import json
import random
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from ml_collections import ConfigDict

from mrsearch_jax.agents.chat import Chat, Tokens
from mrsearch_jax.agents.trajectory import Trajectory, Watch
from mrsearch_jax.data import Passage, Question
from mrsearch_jax.engine.requests import Agent, Call
from mrsearch_jax.errors import UserError
from mrsearch_jax.search import Retriever, SearchOptions, ensure_index, open_retriever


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


def open_search(config: ConfigDict, home: Path, corpus: str | Iterable[Passage]) -> Retriever:
    """Indexes `corpus` first if need be. Without `config.search`, the index lives in `home`."""
    spec, options = config.search or str(home / "index"), SearchOptions(**config.search_options)
    if spec.startswith(("http://", "https://")):
        pass  # a /retrieve server has an index of its own
    elif not isinstance(corpus, str):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "generated.jsonl")
            file.write_text("".join(json.dumps(vars(passage)) + "\n" for passage in corpus))
            ensure_index(str(file), spec, options)
    elif corpus:
        ensure_index(corpus, spec, options)
    elif not config.search and not Path(spec).exists():
        raise UserError("there is nothing to search: set --config.data.corpus=FILE, or --config.search to an index")
    return open_retriever(spec, options)
