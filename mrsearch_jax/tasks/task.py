"""What a run needs to know of its task, be it search or a game."""

import abc
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

from ml_collections import ConfigDict

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.play import RolloutSpec, Settings
from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.config.resolver import resolve
from mrsearch_jax.data import Question
from mrsearch_jax.engine.stops import STATE_SHIFT
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.parts import Part

Purpose = Literal["training", "evaluation", "warm start"]


class Task(abc.ABC):
    """It opens nothing, and loads none of the user's code, until it is asked to."""

    def __init__(self, config: ConfigDict) -> None:
        self.config = config

    @abc.abstractmethod
    def training_questions(self) -> Sequence[Question]: ...

    @abc.abstractmethod
    def held_out(self, limit: int) -> dict[str, list[Question]]:
        """By data set; the first `limit` of each, or with 0 all."""

    @abc.abstractmethod
    def opened(self, home: Path) -> AbstractContextManager[str]:
        """Casts work only within this. It yields the kind of retrieval; an index may be built in `home`."""

    @abc.abstractmethod
    def cast(self, chat: Chat, purpose: Purpose) -> RolloutSpec: ...

    @property
    @abc.abstractmethod
    def agent(self) -> Part: ...

    @property
    @abc.abstractmethod
    def teacher(self) -> Part: ...

    @abc.abstractmethod
    def parts(self) -> dict[str, Part]:
        """By config field, those that RL runs on the host."""

    @abc.abstractmethod
    def vocabulary(self) -> list[str]:
        """Pieces of text that the tiny model's tokenizer keeps whole."""

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """Its part of what a score depends on."""

    def reports_reward(self) -> bool:
        """In evaluations."""
        return self.config.eval_reward

    def max_calls(self, episodes: int) -> int:
        agent = self.config.agent
        own = 0 if self.agent.built_in else self.agent.needs.extra_calls
        return episodes * (agent.max_turns + own) + (episodes - 1) * agent.separate_reflection

    def _resolve(self, field: str, built_ins: Mapping[str, Any]) -> Part:
        return resolve(field, self.config[field], built_ins, self.config.code_timeout)

    def _cast(self, chat: Chat, purpose: Purpose, actions: tuple[str, ...], **members: Any) -> RolloutSpec:
        config = self.config
        episodes = {"evaluation": config.eval_episodes, "warm start": config.warm_start.episodes}.get(purpose)
        fields = {name: value for name, value in config.agent.items() if name not in ("name", "tools")}
        settings = Settings(episodes or config.episodes, config.context_tokens, **fields)
        if purpose == "evaluation":
            settings = dataclasses.replace(settings, agreement=config.eval_agreement)
        tags = tuple(dict.fromkeys([*actions, *["remark"] * settings.separate_reflection, *self.agent.needs.tags]))
        for tag in tags:
            if not re.fullmatch(r"[A-Za-z_]\w{0,29}", tag, re.ASCII):
                raise UserError(f"the name of a tool or a tag must be 1 to 30 ASCII letters, digits or _, not {tag!r}")
        if len(tags) >= STATE_SHIFT:
            raise UserError(f"an agent can have {STATE_SHIFT - 1} tools and tags in all, not {len(tags)}: {tags}")
        shared = {"chat": chat, "prompts": Prompts(**config.prompts), "settings": settings, "options": config.options}
        make = functools.partial(RolloutSpec, self.agent, actions=actions, tags=tags, **shared)
        return make(max_calls=self.max_calls(settings.episodes), **members)


def in_brackets(tags: Sequence[str]) -> list[str]:
    return [f"<{slash}{tag}>" for tag in tags for slash in ("", "/")]
