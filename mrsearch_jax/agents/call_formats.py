"""Reads and writes the model's actions as our tags. native_calls.py adds the formats of chat templates.

A tag inside the model's reasoning, or inside an argument of a native call, is only a quotation. engine/stops.py applies
the same rules on the device, so that the model is stopped exactly where its action ends.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mrsearch_jax.agents.chat import Chat, Tokens
from mrsearch_jax.agents.observations import Observation
from mrsearch_jax.agents.tools import JsonTool, Tool
from mrsearch_jax.engine.requests import Agent, Use

_THOUGHT = r"<think>.*?(?:</think>|\Z)"
_THOUGHT_OPENED_BY_TEMPLATE = r"\A(?:(?!<think>).)*?</think>"
_REASONING = re.compile(f"{_THOUGHT}|{_THOUGHT_OPENED_BY_TEMPLATE}", re.DOTALL)

# JSON begins at {"key": and lasts while every character outside its strings could belong to JSON.
_JSON = r'\{\s*"\w+"\s*:(?:[\w\s{}\[\]:,.+-]|"(?:[^"\\]|\\.?)*+"?)*+'
_PARAMETER = r"<parameter=(?P<argument>.*?)(?:</parameter>|\Z)"
# By `TagCalls.quoting`. These pass over thoughts, in which no argument begins.
_ARGUMENTS = {
    quoting: re.compile(f"{_THOUGHT}|{pattern}", re.DOTALL | re.ASCII)
    for quoting, pattern in (("json", f"(?P<argument>{_JSON})"), ("parameters", _PARAMETER))
}

# A turn as a teacher writes it: perhaps a thought, then plain words, and last an action.
SCRIPTED_TURN = re.compile(
    r"(?P<before>(?:\s*<think>.*</think>)?[^<]*)<(?P<tag>\w+)>(?P<argument>.*)</(?P=tag)>\s*", re.DOTALL
)


def without_reasoning(text: str) -> str:
    """Returns `text` with spaces in place of its reasoning, so that every other character keeps its position."""
    if "think>" not in text:
        return text
    return _REASONING.sub(lambda thought: " " * len(thought[0]), text)


def without_tags_in_arguments(text: str, quoting: str) -> str:
    """Returns `text` with a space in place of each "<" that stands in a JSON string, or in a <parameter=...>."""

    def blanked(found: re.Match[str]) -> str:
        if not found["argument"]:
            return found[0]
        start, end = found.span("argument")
        return text[found.start() : start] + found["argument"].replace("<", " ") + text[end : found.end()]

    return _ARGUMENTS[quoting].sub(blanked, text) if quoting else text


def until_stop(text: str, stops: Sequence[str]) -> str:
    """Returns `text` up to the end of the first stop string outside its reasoning, where the engine would stop."""
    unquoted = text if "</think>" in stops else without_reasoning(text)
    ends = [unquoted.index(stop) + len(stop) for stop in stops if stop in unquoted]
    return text[: min(ends, default=None)]


def parse_action(text: str, tags: Sequence[str], unquoted: str | None = None) -> tuple[str, str]:
    """Returns the tag and the content of the first closed block, or ("invalid", ""). Without tags, any text will do.

    Tags are looked for in `unquoted`, which is `text` with its quotations blanked out; by default, its reasoning.
    """
    if not tags:
        return "write", text.strip()
    if unquoted is None:
        unquoted = text if "think" in tags else without_reasoning(text)
    block = first_block(unquoted, tags)
    if not block:
        return "invalid", ""
    tag, start, end = block
    content = text[start:end].strip()
    return (tag, content) if content else ("invalid", "")


def first_block(text: str, tags: Sequence[str]) -> tuple[str, int, int] | None:
    """Returns the tag that is closed first, and where its content starts and ends."""
    closing = re.search(f"</({'|'.join(tags)})>", text)
    if not closing:
        return None
    opening = f"<{closing[1]}>"
    start = text.rfind(opening, 0, closing.start())
    return (closing[1], start + len(opening), closing.start()) if start >= 0 else None


class TagCalls:
    """The model writes <search>query</search>, and the reply follows within its own turn."""

    reserved: tuple[str, ...] = ()  # the format's own tags, which a tool's reply must not contain
    most_uses = 1  # the most tool calls in one turn
    quoting = ""  # "json" or "parameters" if a tag inside such an argument is plain text

    def __init__(self, chat: Chat, tools: Mapping[str, Tool]) -> None:
        self.chat = chat
        self.tools = tools

    # Reading what the model wrote.

    def tags(self, actions: Sequence[str]) -> tuple[str, ...]:
        """Returns those of `actions` that are written as tags. The closing tag of each is a stop string."""
        return tuple(actions)

    def unquoted(self, text: str, tags: Sequence[str] = ()) -> str:
        """Returns `text` with spaces in place of its quoted tags. If "think" is among `tags`, thoughts are actions."""
        text = without_tags_in_arguments(text, self.quoting)
        return text if "think" in tags else without_reasoning(text)

    def uses(self, text: str, actions: Sequence[str]) -> list[Use] | None:
        """Returns the native calls in `text`, or None if one of them is broken."""
        return []

    def use_of(self, name: Any, arguments: Any) -> Use | None:
        """Returns a function call in the form that agents see, or None if no tool could take it."""
        if arguments is None or arguments == "":  # how some endpoints call a tool that takes nothing
            arguments = {}
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                return None
        if not (isinstance(name, str) and name in self.tools and isinstance(arguments, dict)):
            return None
        if isinstance(self.tools[name], JsonTool):
            return Use(name, json.dumps(arguments, ensure_ascii=False))
        match list(arguments.values()):  # any other tool takes one string, under whatever name
            case [str(text)] if text.strip():
                return Use(name, text.strip())
        return None

    # Replying to the model.

    def replies(self, observations: Sequence[Observation]) -> Agent[Tokens]:
        """Returns what `joined` does, from a worker thread if it is slow."""
        yield from ()
        return self.joined(observations)

    def joined(self, observations: Sequence[Observation]) -> Tokens:
        """Returns the tokens that follow a turn, given the replies to its calls."""
        return sum((observation.tokens for observation in observations), ())

    def complaint(self, text: str) -> Tokens:
        """Returns the tokens that follow a turn that does not parse."""
        return self.chat.encode(text)

    def without_unused_turns(self, context: Tokens, silent_contexts: Sequence[Tokens] = ()) -> Tokens:
        """Returns `context` without the assistant's turns that a reply opened, but that the model never got to write.

        `silent_contexts` are those after which the model was called and wrote nothing. Such empty turns stay.
        """
        return context

    # Writing in the model's place, for the warm start.

    def write(self, said: str, uses: Sequence[Use] = ()) -> str:
        """Returns the turn of a model that says `said` and then makes the calls `uses`.

        `said` may itself end in an action, written in our tags.
        """
        turn = SCRIPTED_TURN.fullmatch(said)
        if turn and turn["tag"] != "think" and not self._is_action(said, turn["tag"]):
            said = turn["before"] + self._in_tags(turn["tag"], turn["argument"])
        return said + "".join(self._in_tags(use.tool, use.argument) for use in uses)

    def _is_action(self, text: str, tag: str) -> bool:
        return parse_action(text, [tag, "answer", *self.tools])[0] != "invalid"

    def _in_tags(self, tag: str, argument: str) -> str:
        """Returns an action. Its argument may be copied from a question, so tags that would break it are disarmed."""
        disruptive = "|".join(["think", *(f"/{name}" for name in ("think", tag, "answer", *self.tools))])
        return f"<{tag}>" + re.sub(f"<({disruptive})>", r"‹\1›", argument) + f"</{tag}>"

    def taught(self, text: str) -> Tokens:
        """Returns the tokens that the model would have sampled to write `text`, which comes from `write`.

        Tags become the model's own tokens for them, if it has any. Those within a thought or an argument do not, since
        they may be copied from a question or a passage.
        """
        structure = self._structure(text)

        def marked(tag: re.Match[str]) -> str:
            return self.chat.own(tag[0]) if structure[tag.start()] == "<" else tag[0]

        return self.chat.encode(re.sub(r"</?\w+>", marked, text))

    def _structure(self, text: str) -> str:
        """Returns `text` with a space in place of each "<" within a thought or an action's argument."""

        def keep_outer_tags(thought: re.Match[str]) -> str:
            inside = thought[0].removeprefix("<think>").removesuffix("</think>")
            return thought[0].replace(inside, inside.replace("<", " "), 1)

        text = without_tags_in_arguments(text, self.quoting)
        action = re.search(r"</(\w+)>\s*\Z", text)
        block = action and first_block(without_reasoning(text), [action[1]])
        if block:
            _, start, end = block
            text = text[:start] + text[start:end].replace("<", " ") + text[end:]
        return _REASONING.sub(keep_outer_tags, text)
