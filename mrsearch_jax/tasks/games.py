"""A game as the task of a run. Its questions only name tasks, as "17" or, in a harder setting, "17 mines=4"."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from mrsearch_jax.agents.call_formats import TagCalls
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.lamer import lamer
from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.agents.teachers import game_teacher
from mrsearch_jax.config.fields import AnyConfig
from mrsearch_jax.config.saving import as_json
from mrsearch_jax.data import Passage, Question
from mrsearch_jax.data.mixture import Mixture
from mrsearch_jax.envs import FIRST_HELD_OUT
from mrsearch_jax.envs.alfworld import AlfWorld
from mrsearch_jax.envs.game import Game
from mrsearch_jax.envs.guess import Guess
from mrsearch_jax.envs.instance import Instances, Make
from mrsearch_jax.envs.minesweeper import MineSweeper
from mrsearch_jax.envs.options import EnvOptions
from mrsearch_jax.envs.processes import Processes
from mrsearch_jax.envs.sokoban import Sokoban
from mrsearch_jax.envs.webshop import WebShop
from mrsearch_jax.envs.webshop_catalogue import Catalogue
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.tasks.retrieval import open_search
from mrsearch_jax.tasks.task import Purpose, Task, in_brackets

_BOARD_GAMES: dict[str, Callable[..., Any]] = {"sokoban": Sokoban, "minesweeper": MineSweeper, "guess": Guess}


class GameTask(Task):
    def __init__(self, config: AnyConfig) -> None:
        super().__init__(config)
        self._env = EnvOptions(**as_json(config)["env"])
        self._settings = self._env.settings()
        self._is_shop = self._env.name == "webshop"
        self._processes: Processes | None = None
        self._makers: dict[str, Make] = {}

    def training_questions(self) -> Mixture:
        count = self._env.train_tasks
        if self._is_shop:
            count = min(count, len(self._catalogue.training_goals))
        if not count:
            raise UserError(f"{self._env.catalogue} is too small: all of its products with goals are held out")
        return Mixture([_questions(range(count), "")])

    def held_out(self, limit: int) -> dict[str, list[Question]]:
        count = min(self._env.eval_tasks, limit or self._env.eval_tasks)
        if not count:
            return {}
        if self._is_shop:
            count = min(count, len(self._catalogue.held_out_goals))
        if not count:
            raise UserError(f"{self._env.catalogue} is too small to hold a product out: set --config.env.eval_tasks=0")
        name = self._env.name.rpartition(":")[2]
        tasks = range(FIRST_HELD_OUT, FIRST_HELD_OUT + count)
        return {f"{name} {change}".strip(): _questions(tasks, change) for change in self._settings}

    @contextmanager
    def opened(self, home: Path) -> Iterator[str]:
        with ExitStack() as stack:
            if self._is_shop:
                products = (Passage(asin, "", product.contents) for asin, product in self._catalogue.products.items())
                self.retriever = stack.enter_context(open_search(self.config, home, products))
            stack.callback(self._instances.close)
            if self._env.processes or getattr(self._class.value, "needs_processes", False):
                if self._is_shop:
                    raise UserError("config.env.processes does not suit webshop, whose games share one search index")
                self._processes = stack.enter_context(closing(Processes(self._env.processes, self.config.code_timeout)))
            self._makers = {}
            for question in self._first_questions():  # so that a mistake shows before the model is loaded
                with closing(self.new_game(question)) as game:
                    game.restart()
            yield self.retriever.kind if self.retriever else "none"

    def new_game(self, question: Question) -> Game:
        task, _, change = question.id.partition(" ")
        instance = (self._processes or self._instances).lend(self._make(change))
        return Game(self._env.name, instance, int(task), self._env.sparse_rewards)

    def _make(self, change: str) -> Make:
        """Returns the function that makes the environment of one setting.

        It is the same object each time, by which the worker processes know which instances they may reuse.
        """
        if change not in self._makers:
            self._check_keywords(change)
            self._makers[change] = functools.partial(self._maker(), **self._settings[change])
        return self._makers[change]

    def _first_questions(self) -> list[Question]:
        return [_questions(range(1), change)[0] for change in self._settings]

    @functools.cached_property
    def agent(self) -> Part:
        return self._resolve("agent.name", {"": functools.partial(lamer, self._env)})

    @functools.cached_property
    def teacher(self) -> Part:
        return self._resolve("warm_start.teacher", {"": functools.partial(game_teacher, self._env.memory)})

    def parts(self) -> dict[str, Part]:
        return super().parts() | {"env.name": self._class}

    def rollout_spec(self, chat: Chat, purpose: Purpose) -> RolloutSpec:
        # A single-episode baseline is shown all the fresh attempts that it is tested on. Otherwise it would start RL
        # from half as many demonstrated episodes as LaMer, and far behind.
        is_baseline = self.config.episodes == 1 and self._env.memory == "none"
        if purpose == "warm start" and is_baseline and not self.config.warm_start.episodes:
            purpose = "evaluation"
        return self._rollout_spec(
            TagCalls(chat, {}),
            purpose,
            actions=("action",),
            reward=None,
            tools={},
            prompts=self.config.prompts,
            new_game=self.new_game,
        )

    def vocabulary(self) -> list[str]:
        tags = in_brackets(["action", "remark", *self.agent.needs.tags])
        if self._env.name not in _BOARD_GAMES:
            return tags
        self._check_keywords("")
        return tags + self._maker()(**self._settings[""]).vocabulary()

    def settings(self) -> dict[str, Any]:
        return {name: as_json(self.config)[name] for name in ("env", "search")}

    def _maker(self) -> Callable[..., Any]:
        if self._is_shop:
            assert self.retriever is not None
            return functools.partial(WebShop, self._catalogue, self.retriever)
        return self._class.value

    def _check_keywords(self, change: str) -> None:
        try:
            signature = inspect.signature(self._maker())
        except ValueError:  # the class is written in C
            return
        try:
            signature.bind(**self._settings[change])
        except TypeError as error:
            field = "harder" if change else "options"
            known = ", ".join(signature.parameters) or "none"
            raise UserError(
                f"config.env.{field} does not suit {self._env.name}: {error}. Its options: {known}"
            ) from None

    @functools.cached_property
    def _class(self) -> Part:
        return self._resolve("env.name", _BOARD_GAMES | {"webshop": WebShop, "alfworld": AlfWorld})

    @functools.cached_property
    def _instances(self) -> Instances:
        return Instances(self._class.seconds)

    @functools.cached_property
    def _catalogue(self) -> Catalogue:
        return Catalogue(self._env.catalogue, self._env.attributes)


def _questions(tasks: range, change: str) -> list[Question]:
    names = [f"{task} {change}".strip() for task in tasks]
    return [Question(name, name, ()) for name in names]
