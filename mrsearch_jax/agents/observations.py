"""Prepares a tool's reply for the context: it is made inert, shortened and wrapped."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mrsearch_jax.agents.chat import Chat, Tokens
from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.runtime.templates import fill
from mrsearch_jax.search.base import Hit

BLANKS = dict.fromkeys(Prompts.placeholders("question"), "")  # the placeholders of every prompt, all empty


class Observation(NamedTuple):
    """A tool's reply, which is either passages or text."""

    tokens: Tokens
    hits: list[Hit]  # as the model sees them
    text: str  # as the model sees it
    cut_hits: int  # how many of the passages were shortened
    whole_hits: Sequence[Hit] = ()  # as the tool returned them
    error: str = ""  # the type of the exception, if the tool failed


@dataclass(frozen=True, eq=False)
class Observer:
    """Turns tools' replies into observations."""

    chat: Chat
    prompts: Prompts
    limit: int  # the most tokens of one observation
    tags: tuple[str, ...]  # those that mean something to the agent or to its format of calls
    snippet: int = 0  # the most tokens of one passage; with 0, only `limit` applies

    def __call__(self, reply: str | Sequence[Hit], values: Mapping[str, object]) -> Observation:
        """Returns the observation of `reply`. `values` fill the prompts' placeholders."""
        if isinstance(reply, str):
            tokens, (kept,) = self._wrap([self.inert(reply)], values, self.limit)
            return Observation(tokens, [], self.chat.decode(kept), 0)
        return self._observe_passages(reply, values)

    def _observe_passages(self, reply: Sequence[Hit], values: Mapping[str, object]) -> Observation:
        hits = [dataclasses.replace(hit, title=self.inert(hit.title), text=self.inert(hit.text)) for hit in reply]
        fields = [
            {**values, "rank": rank, "id": self.inert(hit.id), "title": hit.title, "text": hit.text}
            for rank, hit in enumerate(hits, 1)
        ]
        lines = [fill(self.prompts.passage, **own_fields) for own_fields in fields]
        tokens, kept_lines = self._wrap(lines, values, self.snippet or self.limit)
        cut_hits = 0
        for index, line in enumerate(lines):
            kept_characters = len(self.chat.decode(kept_lines[index]))
            if kept_characters < len(line):
                hits[index] = self._visible_part(hits[index], fields[index], kept_characters)
                cut_hits += 1
        return Observation(tokens, hits, "", cut_hits, reply)

    def _visible_part(self, hit: Hit, fields: Mapping[str, object], kept_characters: int) -> Hit:
        """Returns what is left of a passage's title and text once its line is cut to `kept_characters`."""

        def visible(placeholder: str, text: str) -> str:
            start = len(fill(self.prompts.passage.partition(placeholder)[0], **fields))
            return text[: max(kept_characters - start, 0)]

        return dataclasses.replace(hit, title=visible("{title}", hit.title), text=visible("{text}", hit.text))

    def _wrap(self, lines: Sequence[str], values: Mapping[str, object], line_limit: int) -> tuple[Tokens, list[Tokens]]:
        """Returns the lines within `prompts.observation`, and what is left of each line.

        The lines are shortened before they are wrapped, so that the closing tag always survives.
        """
        before, _, after = self.prompts.observation.partition("{passages}")
        opening = self.chat.encode(fill(self.chat.own(before), **values, passages=""))
        closing = self.chat.encode(fill(self.chat.own(after), **values, passages=""))
        newline = self.chat.encode("\n")
        budget = self.limit - len(opening) - len(closing) - len(newline) * len(lines)

        # The lines get equal shares. The shortest goes first, and leaves what it does not need to the others.
        kept: list[Tokens] = [()] * len(lines)
        shortest_first = sorted(range(len(lines)), key=lambda index: len(lines[index]))
        for done, index in enumerate(shortest_first):
            share = max(budget, 0) // (len(lines) - done)
            kept[index] = self.chat.shorten(lines[index], min(share, line_limit))
            budget -= len(kept[index])
        body = sum((line + newline for line in kept if line), ())
        return opening + body + closing, kept

    def room(self, passages: int) -> bool:
        """Returns whether a reply of so many passages has room for any text, even if they have no titles."""
        observation = self([Hit("", "", "a", 0)] * passages, BLANKS)
        return any(hit.text for hit in observation.hits)

    def inert(self, text: str) -> str:
        """Returns `text` with other brackets around any tag that could close the reply, or pass for an action."""
        if "<" not in text:
            return text
        wrapper_tags = re.findall(r"</?(\w+)>", self.prompts.observation + self.prompts.passage)
        names = "|".join({*self.tags, "think", *wrapper_tags})
        return re.sub(rf"<(/?(?:{names}))>", r"‹\1›", text, flags=re.IGNORECASE)
