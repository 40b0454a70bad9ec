"""Runs tools for the engine. Replies are tokenised on the worker threads, so that the devices need not wait."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mrsearch_jax.agents.observations import Observation, Observer
from mrsearch_jax.agents.tool_failures import Failures
from mrsearch_jax.agents.tools import JsonTool, Reply, RolloutView
from mrsearch_jax.engine.requests import Agent, Lookup, UseTool, on_a_worker
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.runtime.user_code import CodeFailed
from mrsearch_jax.search.base import Hit, search_without, tidy


class Asked(NamedTuple):
    """What one rollout asks of a tool."""

    argument: str
    values: Mapping[str, object]  # for the prompts' placeholders
    rollout: RolloutView
    is_forgiven: bool = False  # if the tool fails, the reply says so. Otherwise that is an error


@dataclass(frozen=True, eq=False)
class ToolRunner:
    """Runs one tool on the worker threads, and turns its replies into observations."""

    part: Part  # its value is the tool
    observer: Observer
    unseen: bool = False  # leave out the passages that the rollout has been shown before
    failures: Failures | None = None  # if it runs a user's code. The built-in search waits out its own outages

    def run(self, asked: Asked) -> Agent[Observation]:
        if isinstance(self.part.value, JsonTool):
            return (yield on_a_worker(self._run_one, asked))
        return (yield UseTool(self._run_batch, asked))

    def _run_one(self, asked: Asked) -> Observation:
        tool = self.part.value
        keywords = tool.keywords(asked.argument)
        if isinstance(keywords, str):  # the model is told of its mistake
            return self._observe(keywords, asked)
        extras = {"rollout": asked.rollout} if "rollout" in self._parameters else {}
        return self._observe_all(lambda _: [self.part.run(tool.call, keywords, extras)], [asked])[0]

    def _run_batch(self, batch: list[Asked]) -> list[Observation]:
        return self._observe_all(self._replies_to_batch, batch)

    def _replies_to_batch(self, batch: list[Asked]) -> list[Any]:
        function = self.part.value.function
        if "rollouts" in self._parameters:
            function = functools.partial(function, rollouts=[asked.rollout for asked in batch])
        replies = self.part.run(function, [asked.argument for asked in batch])
        rule = f"a tool must return a list with a reply for each of its {len(batch)} arguments"
        self.part.require(isinstance(replies, list | tuple) and len(replies) == len(batch), rule, replies)
        return list(replies)

    def _observe_all(self, replies_to: Callable[[list[Asked]], list[Any]], batch: list[Asked]) -> list[Observation]:
        replies = self.failures.catching(replies_to, batch) if self.failures else replies_to(batch)
        return [self._observe(reply, asked) for reply, asked in zip(replies, batch, strict=True)]

    @functools.cached_property
    def _parameters(self) -> tuple[str, ...]:
        """Returns the names of the parameters of the tool's function."""
        return Part(self.part.value.function, "").parameters

    def _observe(self, reply: Any, asked: Asked) -> Observation:
        if isinstance(reply, CodeFailed):
            if not asked.is_forgiven:
                raise reply
            # The exception's text may hold a secret, so the model is shown only its type.
            return self.observer(f"Error: {reply.kind}", asked.values)._replace(error=reply.kind)
        is_hits = isinstance(reply, list | tuple) and all(isinstance(hit, Hit) for hit in reply)
        self.part.require(is_hits or isinstance(reply, str), "a tool's reply must be text or a list of Hits", reply)
        if is_hits and self.unseen:
            reply = [hit for hit in reply if hit.id not in asked.rollout.found]
        return self.observer(reply, asked.values)


@dataclass(frozen=True, eq=False)
class OnDevices:
    """The search tool when the index is on the devices. Worker threads encode the queries and read the passages."""

    index: Any  # an exact `DenseRetriever`
    top_k: int
    observer: Observer
    unseen: bool  # leave out the passages that the rollout has been shown before
    depth: int  # how many passages one lookup ranks, including those that are then left out

    def run(self, asked: Asked) -> Agent[Observation]:
        vector = yield UseTool(self._encode, tidy(asked.argument))
        rows = (yield Lookup(vector)) if asked.argument.strip() else []
        return (yield UseTool(self._read, (rows, vector, asked)))

    def _encode(self, queries: list[str]) -> list[Any]:
        return list(self.index.encode(queries))

    def _read(self, lookups: list[tuple]) -> list[Observation]:
        return [self.observer(self._best_hits(rows, vector, asked), asked.values) for rows, vector, asked in lookups]

    def _best_hits(self, rows: list[int], vector: Any, asked: Asked) -> Reply:
        seen = asked.rollout.found if self.unseen else {}
        needed = self.top_k + len(seen)
        if rows and needed > self.depth:  # the agent has searched more often than its settings foretold
            return search_without(self.index.search, [tidy(asked.argument)], self.top_k, [seen])[0]
        ranked = self.index.best_of(rows, vector, needed)
        return [hit for hit in ranked if hit.id not in seen][: self.top_k]
