"""From a config to the things that it names: a task, a model, the casts of its agent, and their sampler."""

import functools
from collections.abc import Sequence

import numpy as np

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.play import RolloutSpec
from mrsearch_jax.agents.player import fits
from mrsearch_jax.data import Question
from mrsearch_jax.engine.stops import stop_table
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.runtime import progress
from mrsearch_jax.step.sampler import Sampler
from mrsearch_jax.tasks.task import Purpose, Task
from mrsearch_jax.workdir.models import Model

_CHECKED = 200  # questions, evenly spread


class Setup:
    def __init__(self, task: Task, model: "str | Setup") -> None:
        """The model is named, or is that of another setup."""
        self.task, self.config = task, task.config
        if isinstance(model, Setup):
            self.model: Model = model.model
            self.chat: Chat = model.chat
        else:
            self.model = Model(model, self.config, task.vocabulary())
            self.chat = Chat(self.model.card.tokenizer, self.model.card.end_tokens, **self.config.chat)

    def stage(self, purpose: Purpose) -> tuple[RolloutSpec, Sampler]:
        cast = self.task.cast(self.chat, purpose)
        stops = tuple(f"</{tag}>" for tag in cast.tags)
        return cast, Sampler(self.config, self.model.mesh, stops, _stop_table(self.chat, stops), cast.scores)

    def load_reference(self, name: str) -> Decoder:
        reference = Model(name, self.config, self.task.vocabulary())
        if reference.card.tokenizer.get_vocab() != self.model.card.tokenizer.get_vocab():
            raise UserError(f"config.reference_model, {name}, has another tokenizer than the policy, {self.model.name}")
        return reference.load()

    def check_room(self, questions: Sequence[Question], most_too_long: float) -> None:
        """A question that leaves the model no room earns nothing. Past that share of them, it is an error."""
        cast = self.task.cast(self.chat, "warm start")  # which calls no reward of the user's
        sample = questions[:: max(len(questions) // (8 if cast.new_game else _CHECKED), 1)]
        too_long = [question for question in sample if not fits(cast, question)]
        if too_long:
            message = (
                f"config.context_tokens is {self.config.context_tokens}, but the prompt alone takes more for "
                f"{len(too_long)} of the {len(sample)} questions checked, such as {too_long[0].question!r:.80}"
            )
            shortest = min(questions, key=lambda question: len(question.question))
            if len(too_long) > most_too_long * len(sample) or not fits(cast, shortest):
                raise UserError(message)
            progress.warn(message)


@functools.lru_cache(maxsize=4)
def _stop_table(chat: Chat, stops: tuple[str, ...]) -> np.ndarray:
    return stop_table(chat.token_texts(), stops, chat.end_tokens)
