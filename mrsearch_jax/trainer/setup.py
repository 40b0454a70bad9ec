"""From a config to the things that it names: a task, a model, its players and their sampler."""

from collections.abc import Iterable
from dataclasses import dataclass

from ml_collections import ConfigDict

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.data import Question
from mrsearch_jax.engine.stops import stop_table
from mrsearch_jax.errors import UserError
from mrsearch_jax.tasks.protocol import Player, Task
from mrsearch_jax.tasks.search import SearchTask
from mrsearch_jax.trainer.models import Model
from mrsearch_jax.trainer.sampler import Sampler


def make_task(config: ConfigDict) -> Task:
    if config.env.name:
        from mrsearch_jax.tasks.games import GameTask

        return GameTask(config)
    return SearchTask(config)


@dataclass(frozen=True)
class Setup:
    config: ConfigDict
    task: Task
    model: Model
    player: Player
    tested_player: Player  # the same under the config's eval_ fields
    sampler: Sampler

    @classmethod
    def create(cls, config: ConfigDict, model_name: str, task: Task) -> "Setup":
        model = Model(model_name, config, task.vocabulary())
        chat = Chat(model.card.tokenizer, model.card.end_tokens)
        player = task.player(chat, evaluating=False)
        sampler = Sampler(
            config, model.mesh, player.stops, stop_table(chat.token_texts(), player.stops, chat.end_tokens)
        )
        return cls(config, task, model, player, task.player(chat, evaluating=True), sampler)

    def check_room(self, questions: Iterable[Question]) -> None:
        """Long questions fall under the overflow rule. If even the shortest does, the config is at fault."""
        needed = len(self.player.opening(min(questions, key=lambda question: len(question.question))))
        if needed >= self.config.context_tokens:
            raise UserError(
                f"config.context_tokens is {self.config.context_tokens}, but the prompt alone takes {needed}"
            )
