"""Question answering with a search engine and any other tools, as the task of a run."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mrsearch_jax import rewards
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.mr_search import mr_search
from mrsearch_jax.agents.play import RolloutSpec
from mrsearch_jax.agents.teachers import reading_teacher
from mrsearch_jax.agents.tools import Batched, Observer, OnDevices, Tool
from mrsearch_jax.config.fields import listed
from mrsearch_jax.config.resolver import resolve
from mrsearch_jax.config.saving import as_json
from mrsearch_jax.data import Question, dataset_name, read_questions
from mrsearch_jax.endpoints.judge import JUDGE, Judge
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.search import Hit
from mrsearch_jax.tasks import doors, fork, relations
from mrsearch_jax.tasks.retrieval import open_search
from mrsearch_jax.tasks.task import Purpose, Task, in_brackets
from mrsearch_jax.tasks.world import CORPUS, TEST, TRAIN, World

_REWARDS = {
    "em": rewards.exact_match,
    "f1": rewards.f1,
    "unicode_em": rewards.unicode_em,
    "unicode_f1": rewards.unicode_f1,
}
_WORLDS = {"relations": relations.make, "fork": fork.make, "doors": doors.make}
_SEARCH = "To look something up, write <search>your query</search>."


class SearchTask(Task):
    def training_questions(self) -> list[Question]:
        return [question for source in listed(self.config.data.train) for question in self._read(source)]

    def held_out(self, limit: int) -> dict[str, list[Question]]:
        datasets: dict[str, list[Question]] = {}
        for source in dict.fromkeys(listed(self.config.data.eval)):
            by_origin: dict[str, list[Question]] = {}  # one file may hold several benchmarks, as Search-R1's does
            for question in self._read(source):
                by_origin.setdefault(question.data_source, []).append(question)
            own_name = "world" if source in (TRAIN, TEST) else dataset_name(source)
            for origin, questions in by_origin.items():
                name = origin if origin and len(by_origin) > 1 else own_name
                longer = source if len(by_origin) == 1 else f"{source} {name}"
                datasets[longer if name in datasets else name] = questions[: limit or None]
        return datasets

    def _read(self, source: str) -> Sequence[Question]:
        if source in (TRAIN, TEST):
            return self.world.train if source == TRAIN else self.world.test
        return read_questions(source)

    @functools.cached_property
    def world(self) -> World:
        part = self._resolve("world", _WORLDS)
        world = part.trace(self.config.options) if callable(part.value) else part.value
        part.require(isinstance(world, World), "a world must be a mrsearch_jax.World", world)
        return world

    def corpus_key(self) -> Hashable:
        return super().corpus_key(), self.config.data.corpus == CORPUS and repr(self.world.passages)

    @contextmanager
    def opened(self, home: Path) -> Iterator[str]:
        if "search" not in self._tools:
            yield "none"
        elif not self._tools["search"].built_in:
            yield "unknown"
        else:
            corpus = self.world.passages if self.config.data.corpus == CORPUS else self.config.data.corpus
            with open_search(self.config, home, corpus) as self.retriever:
                yield self.retriever.kind

    @functools.cached_property
    def agent(self) -> Part:
        return self._resolve("agent.name", {"": mr_search})

    @functools.cached_property
    def teacher(self) -> Part:
        if not self.config.warm_start.teacher and self.config.data.train == TRAIN and self.world.teacher:
            if self.config.world in list(_WORLDS):
                return Part(self.world.teacher, "the world's teacher")
            return resolve("world", self.world.teacher, {}, self.config.code_timeout)
        search_once = functools.partial(reading_teacher, search_again=False)
        return self._resolve("warm_start.teacher", {"": reading_teacher, "search_once": search_once})

    @functools.cached_property
    def _reward(self) -> Part:
        if self.config.reward == JUDGE:
            return Part(Judge(self.config.judge, self.config.hosted), JUDGE)
        return self._resolve("reward", _REWARDS)

    @functools.cached_property
    def _tools(self) -> dict[str, Part]:
        config, tools = self.config, dict[str, Part]()
        for spec in listed(config.agent.tools):
            part = resolve("agent.tools", spec, {"search": Tool("search", _SEARCH, self._search)}, config.code_timeout)
            part.require(isinstance(part.value, Tool), "a tool must be a Tool(name, description, function)", part.value)
            if part.value.name in (*tools, "answer", "remark", "reflect", "invalid", "act", "write"):
                raise part.broke(f"the name {part.value.name!r} is taken")
            tools[part.value.name] = part
        return {name: part for name, part in tools.items() if name != "search" or config.agent.use_search}

    def _search(self, queries: list[str]) -> list[list[Hit]]:
        assert self.retriever is not None
        return self.retriever.search(queries, self.config.agent.top_k)

    def parts(self) -> dict[str, Part]:
        parts = {"agent.name": self.agent, "reward": self._reward} | self.environment_parts()
        return parts | {f"agent.tools: {name}": part for name, part in self._tools.items()}

    def reports_reward(self) -> bool:
        """In evaluations. The agent needs the reward there too, if it reveals outcomes or stops on success."""
        config = self.config
        needed = config.agent.reveal_outcome or config.agent.stop_on_success
        return config.eval_reward or (needed and config.reward not in list(_REWARDS))

    def rollout_spec(self, chat: Chat, purpose: Purpose) -> RolloutSpec:
        config = self.config
        wanted = purpose == "training" or (purpose == "evaluation" and self.reports_reward())
        is_free = purpose == "evaluation" and config.reward in list(_REWARDS)  # a warm start serves every reward
        reward = self._reward if wanted or is_free else resolve("reward", "em", _REWARDS)
        actions = tuple(dict.fromkeys(["search", "answer", *self._tools]))  # without its tool, a search is invalid
        tags = (*actions, "remark", *self.agent.needs.tags)
        observe = Observer(chat, config.prompts, config.agent.observation_tokens, tags)
        if self._tools and not observe.room(config.agent.top_k if "search" in self._tools else 1):
            raise UserError(
                f"config.agent.observation_tokens is {observe.limit}, which leaves no room for any text once "
                "prompts.observation and prompts.passage have taken theirs"
            )
        tools = {name: Batched(part, observe) for name, part in self._tools.items()}
        on_devices = None
        if config.search_options.on_devices and self.retriever and purpose != "warm start":  # which has no sampler
            index = getattr(self.retriever, "back_end", None)
            if self.retriever.kind != "dense-exact" or not hasattr(index, "best_of"):
                raise UserError("config.search_options.on_devices needs a flat dense index in a folder or a FAISS file")
            on_devices = OnDevices(index, config.agent.top_k, observe)
        return self._rollout_spec(chat, purpose, actions, reward=reward, tools=tools, on_devices=on_devices)

    def vocabulary(self) -> list[str]:
        tags = ["search", "answer", "information", *["remark"] * self.config.agent.separate_reflection]
        own = [tag for tag in (*self._tools, *self.agent.needs.tags) if tag not in tags]
        return [*in_brackets(tags), *self.world.words, *in_brackets(own)]

    def settings(self) -> dict[str, Any]:
        config = as_json(self.config)
        return {"questions": config["data"]["eval"], "search": config["search"], "prompts": config["prompts"]}
