"""Tools, and how their replies enter the context."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mrsearch_jax.agents.chat import Chat, Tokens
from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.engine.requests import Agent, Lookup, UseTool
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.runtime.templates import fill
from mrsearch_jax.search import Hit
from mrsearch_jax.search.retriever import tidy


@dataclass(frozen=True)
class Tool:
    """The model writes <name>argument</name>. `function` takes a list of arguments, and gives a reply to each.

    A reply is text, or a list of `Hit`s.
    """

    name: str
    description: str
    function: Callable[[list[str]], Sequence[str | Sequence[Hit]]]


class Observation(NamedTuple):
    tokens: Tokens
    hits: list[Hit]  # these two as the model sees them
    text: str
    cut_hits: int


@dataclass(frozen=True, eq=False)
class Observer:
    chat: Chat
    prompts: Prompts
    limit: int  # of tokens
    tags: tuple[str, ...]  # the agent's

    def __call__(self, reply: str | Sequence[Hit], values: Mapping[str, object]) -> Observation:
        """Shortened to fit and then wrapped, so that the closing tag always survives."""
        if isinstance(reply, str):
            tokens, (kept,) = self._wrapped([self._inert(reply)], values)
            return Observation(tokens, [], self.chat.decode(kept), 0)
        hits = [dataclasses.replace(hit, title=self._inert(hit.title), text=self._inert(hit.text)) for hit in reply]
        fields = [{**values, "rank": rank, "title": hit.title, "text": hit.text} for rank, hit in enumerate(hits, 1)]
        lines = [fill(self.prompts.passage, **each) for each in fields]
        tokens, kept_lines = self._wrapped(lines, values)
        shown = list(map(self.chat.decode, kept_lines))
        cut = [index for index, line in enumerate(lines) if len(shown[index]) < len(line)]
        for index in cut:
            seen = {}
            for name in ("title", "text"):
                start = len(fill(self.prompts.passage.partition(f"{{{name}}}")[0], **fields[index]))
                seen[name] = getattr(hits[index], name)[: max(len(shown[index]) - start, 0)]
            hits[index] = dataclasses.replace(hits[index], **seen)
        return Observation(tokens, hits, "", len(cut))

    def room(self, passages: int) -> bool:
        """Whether any text would be left, even of passages without titles."""
        blank = dict.fromkeys(Prompts.placeholders("question"), "")
        return any(hit.text for hit in self([Hit("", "", "a", 0)] * passages, blank).hits)

    def _wrapped(self, lines: Sequence[str], values: Mapping[str, object]) -> tuple[Tokens, list[Tokens]]:
        before, _, after = self.prompts.observation.partition("{passages}")
        opening, closing = (
            self.chat.encode(fill(self.chat.own(part), **values, passages="")) for part in (before, after)
        )
        newline = self.chat.encode("\n")
        budget = self.limit - len(opening) - len(closing) - len(newline) * len(lines)
        kept: list[Tokens] = [()] * len(lines)
        # Equal shares; the shortest passage goes first and leaves what it does not need to the others.
        for done, index in enumerate(sorted(range(len(lines)), key=lambda i: len(lines[i]))):
            kept[index] = self.chat.shorten(lines[index], max(budget, 0) // (len(lines) - done))
            budget -= len(kept[index])
        return opening + sum((line + newline for line in kept if line), ()) + closing, kept

    def _inert(self, text: str) -> str:
        """A reply cannot close its own block, or pass for the model's action."""
        if "<" not in text:
            return text
        names = {*self.tags, "think", *re.findall(r"</?(\w+)>", self.prompts.observation + self.prompts.passage)}
        return re.sub(rf"<(/?(?:{'|'.join(names)}))>", r"‹\1›", text, flags=re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Batched:
    """A tool as the engine runs it. Tokenising its replies here, on its worker thread, keeps the devices going."""

    part: Part
    observer: Observer

    def __call__(self, uses: list[tuple[str, Mapping[str, object]]]) -> list[Observation]:
        replies: Any = self.part.run(self.part.value.function, [argument for argument, _ in uses])
        whole = isinstance(replies, list | tuple) and len(replies) == len(uses)
        self.part.require(
            whole, f"a tool must return a list with a reply for each of its {len(uses)} arguments", replies
        )
        for reply in replies:
            hits = isinstance(reply, list | tuple) and all(isinstance(hit, Hit) for hit in reply)
            self.part.require(hits or isinstance(reply, str), "a tool's reply must be text or a list of Hits", reply)
        return [self.observer(reply, values) for reply, (_, values) in zip(replies, uses, strict=True)]


@dataclass(frozen=True, eq=False)
class OnDevices:
    """The search tool, when the devices scan the vectors. Worker threads encode the query, and read the passages."""

    index: Any  # an exact `DenseRetriever`
    top_k: int
    observer: Observer

    def search(self, query: str, values: Mapping[str, object]) -> Agent[Observation]:
        vector = yield UseTool(self._encode, tidy(query))
        rows = (yield Lookup(vector)) if query.strip() else []
        return (yield UseTool(self._read, (rows, vector, values)))

    def _encode(self, queries: list[str]) -> list[Any]:
        return list(self.index.encode(queries))

    def _read(self, found: list[tuple]) -> list[Observation]:
        return [self.observer(self.index.best_of(rows, vector, self.top_k), values) for rows, vector, values in found]
