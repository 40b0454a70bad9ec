"""What a run needs to know of its task, be it search or a game, and the search task itself."""

import dataclasses
import math
import numbers
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from ml_collections import ConfigDict

from mrsearch_jax import plugins, rewards
from mrsearch_jax.agents.chat import Chat, Tokens
from mrsearch_jax.agents.mr_search import MRSearch
from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.agents.teachers import demonstrate, hasty_teacher, reading_teacher
from mrsearch_jax.agents.trajectory import Trajectory, Watch
from mrsearch_jax.data import Question, dataset_name, read_questions, world
from mrsearch_jax.engine.requests import Agent, Call
from mrsearch_jax.errors import UserError
from mrsearch_jax.search import Retriever, SearchOptions, ensure_index, open_retriever


class Player(Protocol):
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


class SearchTask:
    def __init__(self, config: ConfigDict) -> None:
        self._config, self._score = config, _scorer(config.reward)
        self._retriever: Retriever | None = None

    def training_questions(self) -> list[Question]:
        return [question for dataset in load_datasets(self._config.data.train).values() for question in dataset]

    def held_out(self, limit: int) -> dict[str, list[Question]]:
        return load_datasets(self._config.data.eval, limit)

    @contextmanager
    def opened(self, home: Path) -> Iterator[str]:
        """Indexes the config's corpus first if need be. Without `search`, the index lives in `home`."""
        config = self._config
        if not config.agent.use_search:
            yield "none"
            return
        spec, corpus = config.search or str(home / "index"), config.data.corpus
        options = SearchOptions(**config.search_options)
        if spec.startswith(("http://", "https://")):
            corpus = ""  # a /retrieve server has an index of its own
        if corpus == world.CORPUS:
            with tempfile.TemporaryDirectory() as folder:
                world.write_corpus(Path(folder, "world.jsonl"))
                ensure_index(f"{folder}/world.jsonl", spec, options)
        elif corpus:
            ensure_index(corpus, spec, options)
        elif not config.search and not Path(spec).exists():
            raise UserError("there is nothing to search: set --config.data.corpus=FILE, or --config.search to an index")
        with closing(open_retriever(spec, options)) as self._retriever:
            yield self._retriever.kind

    def player(self, chat: Chat, evaluating: bool) -> MRSearch:
        config = self._config
        agent = MRSearch(
            chat,
            self._retriever,
            Prompts(**config.prompts),
            self._score,
            config.episodes,
            config.context_tokens,
            **config.agent,
        )
        if evaluating:
            return dataclasses.replace(
                agent, episodes=config.eval_episodes or config.episodes, agreement=config.eval_agreement
            )
        return agent

    def demonstrate(self, player: MRSearch, question: Question, rng: random.Random) -> list[Call]:
        teacher = hasty_teacher if self._config.data.train == world.TRAIN else reading_teacher
        return demonstrate(player, teacher, question, rng)

    def vocabulary(self) -> list[str]:
        tags = ["search", "answer", "information", *["remark"] * self._config.agent.separate_reflection]
        return [*(f"<{slash}{tag}>" for tag in tags for slash in ("", "/")), *world.vocabulary()]

    def settings(self) -> dict[str, Any]:
        config = self._config
        return {"questions": config.data.eval, "search": config.search, "prompts": config.prompts.to_dict()}


def load_datasets(sources: str, limit: int = 0) -> dict[str, list[Question]]:
    datasets: dict[str, list[Question]] = {}
    for source in filter(None, map(str.strip, sources.split(","))):
        if source in (world.TRAIN, world.TEST):
            _, train, test = world.generate()
            name, questions = "world", train if source == world.TRAIN else test
        else:
            name, questions = dataset_name(source), read_questions(source)
        datasets[source if name in datasets else name] = questions[: limit or None]
    return datasets


def _scorer(name: str) -> Callable[[str, Sequence[str]], float]:
    if name in ("em", "f1"):
        return rewards.exact_match if name == "em" else rewards.f1
    function = plugins.load(name)

    def score(prediction: str, golden_answers: Sequence[str]) -> float:
        with plugins.users_code(name):
            reward = function(prediction, golden_answers)
        if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
            raise UserError(f"{name} must return a finite number, but gave {reward!r:.100} for {prediction!r:.100}")
        return float(reward)

    return score
