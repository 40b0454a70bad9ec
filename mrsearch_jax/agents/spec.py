"""What all the rollouts of a run share."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mrsearch_jax.agents.call_formats import TagCalls
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.agents.running_tools import OnDevices, ToolRunner
from mrsearch_jax.agents.thinking import Thinking
from mrsearch_jax.agents.tools import schema_of
from mrsearch_jax.data.types import Question
from mrsearch_jax.envs.game import Game
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.runtime.redaction import redacted
from mrsearch_jax.search.base import Retriever


@dataclass(frozen=True)
class Settings:
    """The config's `agent` section, and the other fields that an agent keeps to."""

    episodes: int
    context_tokens: int
    max_turns: int
    turn_tokens: int
    top_k: int
    observation_tokens: int
    memory: str
    use_search: bool = True
    separate_reflection: bool = False
    reveal_outcome: bool = False
    stop_on_success: bool = False
    unseen_passages: bool = False
    snippet_tokens: int = 0
    calls: str = "tags"
    kept_thinking: str = ""
    agreement: int = 0  # stop once so many answers in a row agree; 0 never does


@dataclass(frozen=True)
class RolloutSpec:
    """The agent, and everything that it needs to play a rollout but the question."""

    agent: Part
    reward: Part | None  # None in a game, which gives its own rewards
    tools: Mapping[str, ToolRunner]
    calls: TagCalls  # the format in which the model calls tools
    thinking: Thinking
    prompts: Prompts
    settings: Settings
    options: Any  # `config.options`
    actions: tuple[str, ...]  # the tools and tags that a call may use, unless it names others
    tags: tuple[str, ...]  # every tag whose closing can end a call
    max_calls: int  # in one rollout
    branches: int = 1  # the most paths that a rollout plays. Only training plays more than one
    group_reward: Part | None = None  # only training has one
    forgives_tools: bool = True  # a tool's exception becomes its reply. Otherwise it is an error
    records_contexts: bool = True  # the rebuilt ones. It takes time, so a rollout that nobody will read does not
    retriever: Retriever | None = None
    new_game: Callable[[Question], Game] | None = None
    on_devices: OnDevices | None = None  # if the index is on the devices, this replaces the search tool

    @property
    def chat(self) -> Chat:
        return self.calls.chat

    @property
    def scores(self) -> tuple[str, ...]:
        """Returns the models that the agent or a reward may ask to score tokens."""
        parts = [part for part in (self.agent, self.reward, self.group_reward) if part]
        return tuple(sorted({model for part in parts for model in part.needs.scores}))

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        """Returns each tool's schema for a run to record, without the key in `def search(query, api_key=KEY)`."""
        schemas = [copy.deepcopy(schema_of(runner.part.value)) for runner in self.tools.values()]
        for schema in schemas:
            for name, parameter in schema["function"]["parameters"].get("properties", {}).items():
                if isinstance(parameter, dict) and "default" in parameter:
                    parameter["default"] = redacted({name: parameter["default"]})[name]
        return schemas
