"""What a run needs to know of its task, be it search or a game."""

import abc
import dataclasses
import functools
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

from mrsearch_jax.agents.call_formats import TagCalls
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.player import fits
from mrsearch_jax.agents.spec import RolloutSpec, Settings
from mrsearch_jax.agents.thinking import Thinking
from mrsearch_jax.config.contents import source_digest
from mrsearch_jax.config.fields import AnyConfig, freeze, is_own_retriever
from mrsearch_jax.config.options import WatchedOptions
from mrsearch_jax.config.resolver import resolve
from mrsearch_jax.config.saving import is_code
from mrsearch_jax.data import Question
from mrsearch_jax.data.mixture import Mixture
from mrsearch_jax.engine.stops import STATE_SHIFT
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.search import Retriever

Purpose = Literal["training", "evaluation", "warm start"]

_CHECKED = 200  # so many questions, evenly spread, are checked for room


class Task(abc.ABC):
    """It opens nothing, and loads none of the user's code, until it is asked to."""

    retriever: Retriever | None = None  # while the task is open, if it searches

    def __init__(self, config: AnyConfig) -> None:
        self.config = freeze(config)
        self.options = WatchedOptions(self.config.options)  # what the user's parts get

    @abc.abstractmethod
    def training_questions(self) -> Mixture: ...

    @abc.abstractmethod
    def held_out(self, limit: int) -> dict[str, list[Question]]:
        """Returns the held-out questions by data set: the first `limit` of each, or with 0 all."""

    @abc.abstractmethod
    def opened(self, home: Path) -> AbstractContextManager[str]:
        """Agents can play only within this. It yields the kind of retrieval; an index may be built in `home`."""

    @abc.abstractmethod
    def rollout_spec(self, chat: Chat, purpose: Purpose) -> RolloutSpec: ...

    @property
    @abc.abstractmethod
    def agent(self) -> Part: ...

    @property
    @abc.abstractmethod
    def teacher(self) -> Part: ...

    @functools.cached_property
    def group_reward(self) -> Part | None:
        return self._resolve("group_reward", {}) if self.config.group_reward else None

    def parts(self) -> dict[str, Part]:
        """Returns the parts that RL runs on the host, by config field."""
        return {"agent.name": self.agent} | ({"group_reward": self.group_reward} if self.group_reward else {})

    def check_parts(self) -> None:
        """Loads the parts that RL runs on the host, so that a mistake in one shows before the model is loaded."""
        self.parts()

    @abc.abstractmethod
    def vocabulary(self) -> list[str]:
        """Returns the pieces of text that the tiny model's tokenizer keeps whole."""

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """Returns its part of what a score depends on."""

    def environment_parts(self) -> dict[str, Part]:
        """Returns the user's retriever or game by its field, if the config names one."""
        names = {"search": is_own_retriever(self.config.search), "env.name": is_code("env.name", self.config.env.name)}
        return {name: self._resolve(name, {}) for name, is_users in names.items() if is_users}

    def corpus_key(self) -> Hashable:
        """Returns a value that two tasks share only if they would build the same index."""
        sources = (self.config.data.corpus, self.config.env.catalogue, self.config.search_options.encoder)
        return tuple(source and source_digest(source) for source in sources)

    def index_numbers(self) -> int:
        """Returns how many numbers the passages' vectors have, if the devices hold them. The task must be open."""
        index = getattr(self.retriever, "back_end", None) if self.config.search_options.on_devices else None
        return math.prod(getattr(index, "shape", [0]))

    def reports_reward(self) -> bool:
        """Returns whether an evaluation calls the reward, and reports it. Ask for `held_out` first."""
        return self.config.eval_reward

    def max_calls(self, episodes: int) -> int:
        agent = self.config.agent
        own = 0 if self.agent.built_in else self.agent.needs.extra_calls
        on_a_path = episodes * (agent.max_turns + own) + (episodes - 1) * agent.separate_reflection
        return on_a_path * self.agent.needs.branches

    def check_room(self, chat: Chat, questions: Sequence[Question], most_too_long: float) -> None:
        """Warns of questions that leave the model no room in its context, and raises past that share of them."""
        spec = self.rollout_spec(chat, "warm start")  # which calls no reward of the user's
        sample = questions[:: max(len(questions) // (8 if spec.new_game else _CHECKED), 1)]
        if too_long := [question for question in sample if not fits(spec, question)]:
            message = (
                f"config.context_tokens is {self.config.context_tokens}, but the prompt alone takes more for "
                f"{len(too_long)} of the {len(sample)} questions checked, such as {too_long[0].question!r:.80}"
            )
            shortest = min(questions, key=lambda question: len(question.question))
            if len(too_long) > most_too_long * len(sample) or not fits(spec, shortest):
                raise UserError(message)
            progress.warn(message)

    def _resolve(self, field: str, built_ins: Mapping[str, Any]) -> Part:
        return resolve(field, self.config[field], built_ins, self.config.code_timeout)

    def _rollout_spec(self, calls: TagCalls, purpose: Purpose, actions: tuple[str, ...], **members: Any) -> RolloutSpec:
        config = self.config
        episodes = {"evaluation": config.eval_episodes, "warm start": config.warm_start.episodes}.get(purpose)
        fields = {name: value for name, value in config.agent.items() if name not in ("name", "tools")}
        settings = Settings(episodes or config.episodes, config.context_tokens, **fields)
        if purpose == "evaluation":
            settings = dataclasses.replace(settings, agreement=config.eval_agreement)
        tags = tuple(
            dict.fromkeys([*calls.tags(actions), *["remark"] * settings.separate_reflection, *self.agent.needs.tags])
        )
        for tag in tags:
            if not re.fullmatch(r"[A-Za-z_]\w{0,29}", tag, re.ASCII):
                raise UserError(f"the name of a tool or a tag must be 1 to 30 ASCII letters, digits or _, not {tag!r}")
        if len(tags) >= STATE_SHIFT:
            raise UserError(f"an agent can have {STATE_SHIFT - 1} tools and tags in all, not {len(tags)}: {tags}")
        return RolloutSpec(
            self.agent,
            calls=calls,
            thinking=Thinking(calls.chat, settings.kept_thinking, settings.calls == "native"),
            settings=settings,
            options=self.options,
            actions=actions,
            tags=tags,
            max_calls=self.max_calls(settings.episodes),
            branches=self.agent.needs.branches if purpose == "training" else 1,
            group_reward=self.group_reward if purpose == "training" else None,
            records_contexts=purpose != "warm start",
            retriever=self.retriever,
            **members,
        )


def in_brackets(tags: Sequence[str]) -> list[str]:
    return [f"<{slash}{tag}>" for tag in tags for slash in ("", "/")]
