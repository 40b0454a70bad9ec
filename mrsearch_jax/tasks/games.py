"""A game as the task of a run. Its questions only name tasks, as "17" or, in a harder setting, "17 mines=4"."""

import dataclasses
import functools
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mrsearch_jax import plugins
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.lamer import LaMer
from mrsearch_jax.agents.teachers import demonstrate
from mrsearch_jax.agents.trajectory import Turn
from mrsearch_jax.data import Passage, Question
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.envs import FIRST_HELD_OUT
from mrsearch_jax.envs.game import Game
from mrsearch_jax.envs.minesweeper import MineSweeper
from mrsearch_jax.envs.options import EnvOptions
from mrsearch_jax.envs.sokoban import Sokoban
from mrsearch_jax.envs.webshop import WebShop
from mrsearch_jax.envs.webshop_catalogue import Catalogue
from mrsearch_jax.errors import UserError
from mrsearch_jax.search import Retriever
from mrsearch_jax.tasks.retrieval import open_search

_BOARD_GAMES: dict[str, Callable[..., Any]] = {"sokoban": Sokoban, "minesweeper": MineSweeper}


class GameTask:
    def __init__(self, config: ConfigDict) -> None:
        self._config, self._env = config, EnvOptions(**config.env)
        self._settings, self._is_shop = self._env.settings(), self._env.name == "webshop"
        self._retriever: Retriever | None = None

    def training_questions(self) -> list[Question]:
        count = self._env.train_tasks
        if self._is_shop and not (count := min(count, len(self._catalogue.training_goals))):
            raise UserError(f"{self._env.catalogue} is too small: all of its products with goals are held out")
        return _questions(range(count), "")

    def held_out(self, limit: int) -> dict[str, list[Question]]:
        count = min(self._env.eval_tasks, limit or self._env.eval_tasks)
        if self._is_shop and count and not (count := min(count, len(self._catalogue.held_out_goals))):
            raise UserError(f"{self._env.catalogue} is too small to hold a product out: set --config.env.eval_tasks=0")
        name, tasks = self._env.name.rpartition(":")[2], range(FIRST_HELD_OUT, FIRST_HELD_OUT + count)
        return {f"{name} {change}".strip(): _questions(tasks, change) for change in self._settings if count}

    @contextmanager
    def opened(self, home: Path) -> Iterator[str]:
        with ExitStack() as stack:
            if self._is_shop:
                products = (Passage(asin, "", product.contents) for asin, product in self._catalogue.products.items())
                self._retriever = stack.enter_context(closing(open_search(self._config, home, products)))
            for change in self._settings:  # so that a mistake shows before the model is loaded
                self._check_keywords(change)
                self.new_game(_questions(range(1), change)[0]).restart()
            yield self._retriever.kind if self._retriever else "none"

    def new_game(self, question: Question) -> Game:
        task, _, change = question.id.partition(" ")
        make = functools.partial(self._maker(), **self._settings[change])
        return Game(self._env.name, make, int(task), self._env.sparse_rewards)

    def player(self, chat: Chat, evaluating: bool) -> LaMer:
        config = self._config
        episodes = (evaluating and config.eval_episodes) or config.episodes
        fields = ("max_turns", "turn_tokens", "separate_reflection", "reveal_outcome", "stop_on_success")
        agent = {name: config.agent[name] for name in fields}
        return LaMer(chat, self.new_game, self._env, episodes, config.context_tokens, **agent)

    def demonstrate(self, player: LaMer, question: Question, rng: random.Random) -> list[Call]:
        """The environment's teacher acts, and each reflection names the action on which its episode ended."""
        game, memory = self.new_game(question), self._env.memory
        reminded = memory in ("history", "both") or (memory == "reflections" and player.separate_reflection)

        def act(_: LaMer, __: Question, episodes: list[list[Turn]], rng: random.Random) -> str:
            last_actions = [turns[-1].argument for turns in episodes[:-1] if reminded]
            return f"<action>{game.teach(last_actions, rng)}</action>"

        def reflect(_: LaMer, __: Question, episodes: list[list[Turn]], rng: random.Random) -> str:
            return f"<remark>{episodes[-2][-1].argument}</remark>"

        # A single-episode baseline is shown all the fresh attempts that it is tested on. Else it would start RL from
        # half as many demonstrated episodes as LaMer, and far behind.
        attempts = self._config.eval_episodes if player.episodes == 1 and memory == "none" else 0
        player = dataclasses.replace(player, new_game=lambda _: game, episodes=attempts or player.episodes)
        return demonstrate(player, act, question, rng, reflect)

    def vocabulary(self) -> list[str]:
        tags = [f"<{slash}{tag}>" for tag in ("action", "remark") for slash in ("", "/")]
        if self._env.name not in _BOARD_GAMES:
            return tags
        self._check_keywords("")
        return tags + self._maker()(**self._settings[""]).vocabulary()

    def settings(self) -> dict[str, Any]:
        return {"env": self._config.env.to_dict(), "search": self._config.search}

    def _maker(self) -> Callable[..., Any]:
        if self._is_shop:
            assert self._retriever is not None
            return functools.partial(WebShop, self._catalogue, self._retriever)
        return self._class

    def _check_keywords(self, change: str) -> None:
        try:
            signature = inspect.signature(self._maker())
        except ValueError:  # written in C
            return
        try:
            signature.bind(**self._settings[change])
        except TypeError as error:
            field, known = "harder" if change else "options", ", ".join(signature.parameters) or "none"
            raise UserError(
                f"config.env.{field} does not suit {self._env.name}: {error}. Its options: {known}"
            ) from None

    @functools.cached_property
    def _class(self) -> Callable[..., Any]:
        return _BOARD_GAMES.get(self._env.name) or plugins.load(self._env.name)

    @functools.cached_property
    def _catalogue(self) -> Catalogue:
        return Catalogue(self._env.catalogue, self._env.attributes)


def _questions(tasks: range, change: str) -> list[Question]:
    return [Question(name, name, ()) for name in (f"{task} {change}".strip() for task in tasks)]
