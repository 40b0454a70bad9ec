"""Question answering with a search engine, as the task of a run."""

import dataclasses
import math
import numbers
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mrsearch_jax import plugins, rewards
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.mr_search import MRSearch
from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.agents.teachers import demonstrate, hasty_teacher, reading_teacher
from mrsearch_jax.data import Question, dataset_name, read_questions, world
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.errors import UserError
from mrsearch_jax.search import Retriever
from mrsearch_jax.tasks.retrieval import open_search


class SearchTask:
    def __init__(self, config: ConfigDict) -> None:
        self._config, self._score = config, _scorer(config.reward)
        self._retriever: Retriever | None = None

    def training_questions(self) -> list[Question]:
        return [question for dataset in _load_datasets(self._config.data.train).values() for question in dataset]

    def held_out(self, limit: int) -> dict[str, list[Question]]:
        return _load_datasets(self._config.data.eval, limit)

    @contextmanager
    def opened(self, home: Path) -> Iterator[str]:
        config = self._config
        if not config.agent.use_search:
            yield "none"
            return
        corpus = world.generate()[0] if config.data.corpus == world.CORPUS else config.data.corpus
        with closing(open_search(config, home, corpus)) as self._retriever:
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


def _load_datasets(sources: str, limit: int = 0) -> dict[str, list[Question]]:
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
