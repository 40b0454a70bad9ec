"""Question answering with a search engine and any other tools, as the task of a run."""

import dataclasses
import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mrsearch_jax import rewards
from mrsearch_jax.agents.call_formats import TagCalls
from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.mr_search import mr_search
from mrsearch_jax.agents.native_calls import native_calls
from mrsearch_jax.agents.observations import Observer
from mrsearch_jax.agents.open_tool import open_tool
from mrsearch_jax.agents.running_tools import OnDevices, ToolRunner
from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.agents.teachers import follow_up, reading_teacher, second_look
from mrsearch_jax.agents.tool_failures import Failures, Record
from mrsearch_jax.agents.tools import JsonTool, RolloutView, Tool, schema_of
from mrsearch_jax.config.fields import AnyConfig, listed
from mrsearch_jax.config.resolver import resolve
from mrsearch_jax.config.saving import as_json
from mrsearch_jax.data import Question, dataset_name, read_questions
from mrsearch_jax.data.layouts import split_source
from mrsearch_jax.data.mixture import Mixture, weight_of
from mrsearch_jax.endpoints.chat import HostedCalls, HostedChat
from mrsearch_jax.endpoints.judge import JUDGE, Judge
from mrsearch_jax.endpoints.rubric import rubric_of
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.runtime.user_code import users_code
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
    "none": lambda prediction, golden_answers: 0.0,
}
_UNSUITED_SHARE = 0.1  # English data sets have a few such answers too
_WORLDS = {"relations": relations.make, "fork": fork.make, "doors": doors.make}
_SEARCH = {
    "tags": "To look something up, write <search>your query</search>.",
    "native": "Searches a collection of documents, and returns the passages that match the query best.",
}
_TAKEN = ("answer", "remark", "reflect", "invalid", "act", "write")  # names of actions
_JSON_PIECES = ['<tool_call>{"name": "', '", "arguments": {"', '": "', '"}}</tool_call>', "tool\n"]


class SearchTask(Task):
    def __init__(self, config: AnyConfig) -> None:
        super().__init__(config)
        self._held_out_lacks_gold = False  # of the questions that `held_out` last gave
        self._tool_records: dict[str, Record] = defaultdict(Record)

    def training_questions(self) -> Mixture:
        sources = listed(self.config.data.train)
        weights = list(map(weight_of, sources))
        pools = list(map(self._read, sources))
        self._check_reward_can_score(list(zip(sources, pools, strict=True)))
        return Mixture(pools, weights)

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
        self._held_out_lacks_gold = not all(question.golden_answers for each in datasets.values() for question in each)
        if self.reports_reward():
            self._check_reward_can_score([(f"the held-out {name}", each) for name, each in datasets.items()])
        return datasets

    def _check_reward_can_score(self, sources: Sequence[tuple[str, Sequence[Question]]]) -> None:
        """Raises unless every question of the named sources has the gold answer or rubric that the reward needs."""
        reward = self.config.reward
        column = self.config.judge.rubric if reward == JUDGE else ""
        has_any_rubric = False
        for name, questions in sources:
            without_rubric = [each for each in questions if not rubric_of(each, column)] if column else questions
            has_any_rubric |= len(without_rubric) < len(questions)
            lacking = [question for question in without_rubric if not question.golden_answers]
            if lacking and (cure := self._cure_for_missing_gold(column)):
                first = lacking[0]
                raise UserError(
                    f"{name}: {len(lacking)} of the {len(questions)} questions have no gold answer, such as "
                    f"{first.id!r}, {first.question!r:.80}. {cure}. If another field holds the answers, name it with "
                    f"SOURCE#answer=FIELD; that question has ({', '.join(first.metadata)[:200]})"
                )
        if column and sources and not has_any_rubric:
            progress.warn(f"{sources[0][0]}: no question has a rubric in {column!r}, so the judge goes by gold answers")

    def _cure_for_missing_gold(self, rubric_column: str) -> str:
        """Returns why the reward needs gold answers and what to do about that, or "" if it needs none."""
        reward = self._reward
        if self.config.reward == "none":
            return ""
        if self.config.reward == JUDGE:
            if rubric_column:
                return f"They have no rubric in {rubric_column!r} either, and the judge needs one or the other"
            return "The judge needs one, or a rubric: name its column with --config.judge.rubric=FIELD"
        if reward.built_in:
            return (
                f"The reward {reward.label} needs one. To grade by a rubric, set config.reward=judge and "
                "config.judge.rubric; or name a reward of your own, or none"
            )
        if "golden_answers" in reward.parameters or not {"trajectory", "play"} & set(reward.parameters):
            return f"{reward.label} takes the gold answers. A reward that can do without takes `trajectory` instead"
        return ""

    def _read(self, source: str) -> Sequence[Question]:
        if (name := split_source(source)[0]) in (TRAIN, TEST):
            return self.world.train if name == TRAIN else self.world.test
        questions = read_questions(source)
        unsuited = sum(rewards.needs_unicode_scorer(question.golden_answers) for question in questions)
        if self.config.reward in ("em", "f1") and unsuited > _UNSUITED_SHARE * len(questions):
            progress.warn(
                f"{source}: exact match and F1 do not suit the script or the punctuation of {unsuited} of the "
                f"{len(questions)} answers: add --config.reward=unicode_{self.config.reward} --config.eval_reward=true"
            )
        return questions

    @functools.cached_property
    def world(self) -> World:
        part = self._resolve("world", _WORLDS)
        world = part.trace(self.options) if callable(part.value) else part.value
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
            with open_search(self.config, home, corpus, self.options) as self.retriever:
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
        built_ins = {
            "": reading_teacher,
            "search_once": functools.partial(reading_teacher, search_again=False),
            "second_look": second_look,
            "follow_up": lambda *arguments: follow_up(self.retriever, *arguments),
        }
        return self._resolve("warm_start.teacher", built_ins)

    @functools.cached_property
    def _reward(self) -> Part:
        if self.config.reward == JUDGE:
            return Part(Judge(self.config.judge, self.config.hosted), JUDGE)
        return self._resolve("reward", _REWARDS)

    @functools.cached_property
    def _tools(self) -> dict[str, Part]:
        config = self.config
        tools: dict[str, Part] = {}
        built_ins = {"search": Tool("search", _SEARCH[config.agent.calls], self._search), "open": open_tool(None)}
        for spec in listed(config.agent.tools):
            part = resolve("agent.tools", spec, built_ins, config.code_timeout)
            if inspect.isfunction(part.value) or inspect.ismethod(part.value):
                with users_code(part.label):
                    part = dataclasses.replace(part, value=JsonTool.of(part.value))
            rule = "a tool must be a function or a Tool(name, description, function)"
            part.require(isinstance(part.value, Tool), rule, part.value)
            rule = "a tool's name must be 1 to 64 ASCII letters, digits, - or _"
            part.require(re.fullmatch(r"[\w-]{1,64}", str(part.value.name), re.ASCII), rule, part.value.name)
            if part.value.name in (*tools, *_TAKEN):
                raise part.broke(f"the name {part.value.name!r} is taken")
            tools[part.value.name] = part
        return {name: part for name, part in tools.items() if name != "search" or config.agent.use_search}

    def _search(self, queries: list[str], rollouts: list[RolloutView]) -> list[list[Hit]]:
        assert self.retriever is not None
        seen = [rollout.found for rollout in rollouts] if self.config.agent.unseen_passages else ()
        return self.retriever.search(queries, self.config.agent.top_k, seen)

    def parts(self) -> dict[str, Part]:
        parts = super().parts() | {"reward": self._reward} | self.environment_parts()
        return parts | {f"agent.tools: {name}": part for name, part in self._tools.items()}

    def reports_reward(self) -> bool:
        """Without a gold answer, the reward is the only score. An agent needs it if it acts on its outcomes."""
        config = self.config
        needed = config.agent.reveal_outcome or config.agent.stop_on_success
        is_only_score = self._held_out_lacks_gold and config.reward != "none"
        return config.eval_reward or is_only_score or (needed and config.reward not in list(_REWARDS))

    def rollout_spec(self, chat: Chat, purpose: Purpose) -> RolloutSpec:
        config = self.config
        wanted = purpose == "training" or (purpose == "evaluation" and self.reports_reward())
        is_free = purpose == "evaluation" and config.reward in list(_REWARDS)  # a warm start serves every reward
        reward = self._reward if wanted or is_free else resolve("reward", "em", _REWARDS)
        agent = config.agent
        parts = dict(self._tools)
        is_native = agent.calls == "native"
        can_open = "open" in parts and parts["open"].built_in
        prompts = config.prompts.suited_to(is_native, can_open)
        call_format = (HostedCalls if isinstance(chat, HostedChat) else native_calls) if is_native else TagCalls
        calls = call_format(chat, {name: part.value for name, part in parts.items()})
        # In tags, a search without its tool still ends the call, and is invalid.
        actions = tuple(dict.fromkeys([*["search"] * (not is_native), "answer", *parts]))
        tags = (*actions, "remark", *self.agent.needs.tags, *calls.reserved)
        observe = Observer(calls.chat, prompts, agent.observation_tokens, tags, agent.snippet_tokens)
        if parts and not observe.room(agent.top_k if "search" in parts else 1):
            limit = "snippet_tokens" if 0 < agent.snippet_tokens < observe.limit else "observation_tokens"
            raise UserError(
                f"config.agent.{limit} is {agent[limit]}, which leaves no room for any text once "
                "prompts.observation and prompts.passage have taken theirs"
            )
        if can_open:
            parts["open"] = Part(open_tool(observe), "open")
        tools = {
            name: ToolRunner(part, observe, agent.unseen_passages, self._failures_of(name, part, purpose))
            for name, part in parts.items()
        }
        on_devices = self._on_devices(observe) if purpose != "warm start" else None  # which has no sampler
        members = {"reward": reward, "tools": tools, "prompts": prompts, "on_devices": on_devices}
        return self._rollout_spec(calls, purpose, actions, **members)

    def _failures_of(self, name: str, tool: Part, purpose: Purpose) -> Failures | None:
        """Returns what catches the tool's exceptions, if it is the user's or asks a retriever of the user's."""
        users = self.environment_parts().get("search") if tool.built_in else Part(tool.value.function, tool.label)
        if not users:
            return None
        # A warm start passes over a demonstration in which a tool fails, so an outage would change what it teaches.
        return Failures(name, users.needs.retries, self._tool_records[name], purpose != "warm start", progress.warn)

    def _on_devices(self, observe: Observer) -> OnDevices | None:
        if not (self.config.search_options.on_devices and self.retriever):
            return None
        index = getattr(self.retriever, "back_end", None)
        agent = self.config.agent
        if self.retriever.kind != "dense-exact" or not hasattr(index, "best_of"):
            raise UserError("config.search_options.on_devices needs a flat dense index in a folder or a FAISS file")
        return OnDevices(index, agent.top_k, observe, agent.unseen_passages, self.config.search_depth)

    def vocabulary(self) -> list[str]:
        tags = ["search", "answer", "information", *["remark"] * self.config.agent.separate_reflection]
        own = [tag for tag in (*self._tools, *self.agent.needs.tags) if tag not in tags]
        words = [*in_brackets(tags), *self.world.words, *in_brackets(own)]
        if self.config.agent.calls == "native":
            functions = [schema_of(part.value)["function"] for part in self._tools.values()]
            words += [*_JSON_PIECES, *self._tools, *(key for f in functions for key in f["parameters"]["properties"])]
        return words

    def settings(self) -> dict[str, Any]:
        config = as_json(self.config)
        return {"questions": config["data"]["eval"], "search": config["search"], "prompts": config["prompts"]}
