"""Reads and writes the model's tool calls, either as our tags or as the JSON of its own chat template.

A tag inside the model's reasoning, or inside a string of a JSON call, is only a quotation. engine/stops.py applies the
same two rules on the device, so that the model is stopped exactly where its action ends.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mrsearch_jax.agents.chat import Chat, Frame, Tokens
from mrsearch_jax.agents.observations import Observation
from mrsearch_jax.agents.tools import JsonTool, Tool, schema_of
from mrsearch_jax.engine.requests import Agent, Use, on_a_worker
from mrsearch_jax.errors import UserError

_THOUGHT = r"<think>.*?(?:</think>|\Z)"
_THOUGHT_OPENED_BY_TEMPLATE = r"\A(?:(?!<think>).)*?</think>"
_REASONING = re.compile(f"{_THOUGHT}|{_THOUGHT_OPENED_BY_TEMPLATE}", re.DOTALL)

# JSON begins at {"key": and lasts while every character outside its strings could belong to JSON.
_JSON = r'\{\s*"\w+"\s*:(?:[\w\s{}\[\]:,.+-]|"(?:[^"\\]|\\.?)*+"?)*+'
_THOUGHT_OR_JSON = re.compile(f"{_THOUGHT}|(?P<json>{_JSON})", re.DOTALL | re.ASCII)
_BARE_CALL = r'(?=\{\s*"(?:name|type|arguments|parameters)")'

# A turn as a teacher writes it: perhaps a thought, then plain words, and last an action.
_SCRIPTED_TURN = re.compile(
    r"(?P<before>(?:\s*<think>.*</think>)?[^<]*)<(?P<tag>\w+)>(?P<argument>.*)</(?P=tag)>\s*", re.DOTALL
)
_USER = {"role": "user", "content": "@message@"}
_decode_json = json.JSONDecoder(strict=False).raw_decode


def without_reasoning(text: str) -> str:
    """Returns `text` with spaces in place of its reasoning, so that every other character keeps its position."""
    if "think>" not in text:
        return text
    return _REASONING.sub(lambda thought: " " * len(thought[0]), text)


def without_tags_in_json(text: str) -> str:
    """Returns `text` with a space in place of each "<" that stands in a JSON string."""
    return _THOUGHT_OR_JSON.sub(lambda found: found[0].replace("<", " ") if found["json"] else found[0], text)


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
    block = _first_block(unquoted, tags)
    if not block:
        return "invalid", ""
    tag, start, end = block
    content = text[start:end].strip()
    return (tag, content) if content else ("invalid", "")


def _first_block(text: str, tags: Sequence[str]) -> tuple[str, int, int] | None:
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
    quotes_json = False  # whether a tag inside a JSON string is plain text

    def __init__(self, chat: Chat, tools: Mapping[str, Tool]) -> None:
        self.chat = chat
        self.tools = tools

    # Reading what the model wrote.

    def tags(self, actions: Sequence[str]) -> tuple[str, ...]:
        """Returns those of `actions` that are written as tags. The closing tag of each is a stop string."""
        return tuple(actions)

    def unquoted(self, text: str, tags: Sequence[str] = ()) -> str:
        """Returns `text` with spaces in place of its quoted tags. If "think" is among `tags`, thoughts are actions."""
        if self.quotes_json:
            text = without_tags_in_json(text)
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
        turn = _SCRIPTED_TURN.fullmatch(said)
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

        if self.quotes_json:
            text = without_tags_in_json(text)
        action = re.search(r"</(\w+)>\s*\Z", text)
        block = action and _first_block(without_reasoning(text), [action[1]])
        if block:
            _, start, end = block
            text = text[:start] + text[start:end].replace("<", " ") + text[end:]
        return _REASONING.sub(keep_outer_tags, text)


class JsonCalls(TagCalls):
    """The model ends its turn with JSON calls, and the replies come in the tool role, as its chat template has it."""

    most_uses = 16
    quotes_json = True

    def __init__(self, chat: Chat, tools: Mapping[str, Tool]) -> None:
        super().__init__(chat.with_tools([schema_of(tool) for tool in tools.values()]), tools)
        if tools and self.chat.opening("") == chat.opening(""):
            raise UserError(f"config.agent.calls is native, but {chat.label} says nothing of tools: use tags")
        self._reply_frames = functools.cache(self._find_reply_frames)

        # The template's text for one call shows what stands around a call, and what it names the arguments.
        example = self._render_example(replies=1)
        start, end, self._arguments_key = self._find_example_call(example)
        conversation = self.chat.render([_USER, {"role": "assistant", "content": "@message@"}, _USER])
        from_user_to_assistant = conversation.split("@message@")[1]
        self._opening = example[:start].removeprefix(from_user_to_assistant)  # such as "<tool_call>\n"
        self._closing = example[end:].partition(self.chat.decode([chat.end_of_turn]))[0]
        self._end_of_example_call = end + len(self._closing)
        self.reserved = tuple(dict.fromkeys(re.findall(r"</(\w+)>", example)))

    def _render_example(self, replies: int) -> str:
        """Returns what the template writes after the user's message, for one call and so many replies."""
        call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
        turn: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": [call]}
        reply = {"role": "tool", "tool_call_id": "call00000", "name": "f", "content": '@reply"@'}
        return self.chat.render([_USER, turn, *[reply] * replies]).partition("@message@")[2]

    def _find_example_call(self, example: str) -> tuple[int, int, str]:
        """Returns where the call's JSON starts and ends, and the key of its arguments."""
        start = re.search(r'\{\s*"name"', example)
        call, end = _json_at(example, start.start()) if start else (None, 0)
        keys = [key for key in ("arguments", "parameters") if key in (call or {})]
        if not (start and keys):
            raise UserError(
                f"config.agent.calls is native, but {self.chat.label} does not write calls as JSON: use tags"
            )
        return start.start(), end, keys[0]

    def _find_reply_frames(self, count: int) -> tuple[list[Frame], bool]:
        """Returns what stands around so many replies, and whether each is written as a JSON string, as in Llama 3."""
        text = self._render_example(count)[self._end_of_example_call :]
        parts = re.split(r'@reply\\?"@', text)
        if len(parts) != count + 1:
            raise UserError(f"config.agent.calls is native, but {self.chat.label} drops or repeats a tool's reply")
        return [self.chat.frame(part) for part in parts], '@reply\\"@' in text

    def tags(self, actions: Sequence[str]) -> tuple[str, ...]:
        return tuple(action for action in actions if action not in self.tools)

    def uses(self, text: str, actions: Sequence[str]) -> list[Use] | None:
        if self.tools.keys().isdisjoint(actions):
            return []
        unquoted = self.unquoted(text)
        first_call = re.compile(self._first_call_pattern())
        later_call = re.compile(self._later_call_pattern())
        uses: list[Use] = []
        position = 0
        while start := (later_call if uses else first_call).search(unquoted, position):
            call, end = _json_at(text, start.end())
            if start.groupdict().get("marker") or self._is_meant_as_call(call, text[start.end() :]):
                use = self._read_call(call)
                if not use or use.tool not in actions or len(uses) == self.most_uses:
                    return None
                uses.append(use)
            position = end
        return uses

    def _first_call_pattern(self) -> str:
        """Returns a pattern that ends where a call's JSON starts. Llama 3 writes no marker before it."""
        marker = re.escape(self._opening.strip())
        return rf"(?P<marker>{marker})\s*" if marker else _BARE_CALL

    def _later_call_pattern(self) -> str:
        """Returns the pattern of a further call, which a model may put in the same block, with no marker."""
        return f"{self._first_call_pattern()}|{_BARE_CALL}"

    def _is_meant_as_call(self, found: dict[str, Any] | None, text: str) -> bool:
        """Returns whether the JSON that `text` starts with has arguments or a tool's name. Else it is only data."""
        if found is not None and not found.keys().isdisjoint(("arguments", "parameters")):
            return True
        name = re.match(r'[^}]*?"name"\s*:\s*"([\w-]+)"', text)
        return bool(name and name[1] in self.tools)

    def _read_call(self, call: dict[str, Any] | None) -> Use | None:
        if call is None:
            return None
        return self.use_of(call.get("name"), call.get("arguments", call.get("parameters")))

    def replies(self, observations: Sequence[Observation]) -> Agent[Tokens]:
        return (yield on_a_worker(self.joined, observations))

    def joined(self, observations: Sequence[Observation]) -> Tokens:
        frames, are_json_strings = self._reply_frames(len(observations))
        texts = [self.chat.decode(observation.tokens).removesuffix("\n") for observation in observations]
        if are_json_strings:
            texts = [json.dumps(text, ensure_ascii=False)[1:-1] for text in texts]
        return self.chat.framed(frames, texts)

    def complaint(self, text: str) -> Tokens:
        return self.chat.follow_up(text.strip())

    def without_unused_turns(self, context: Tokens, silent_contexts: Sequence[Tokens] = ()) -> Tokens:
        # `turn_start` closes the message before it, and so does the follow-up that comes next. So all of it can go.
        length = len(self.chat.turn_start)
        result = context
        for start in reversed(self.chat.find_empty_turns(context)):
            if context[: start + length] not in silent_contexts:
                result = result[:start] + result[start + length :]
        return result

    def write(self, said: str, uses: Sequence[Use] = ()) -> str:
        said, own_use = self._split_off_call(said)
        uses = [own_use, *uses] if own_use else uses
        if not uses:
            return super().write(said)
        calls = [{"name": use.tool, self._arguments_key: self._json_arguments(use)} for use in uses]
        written = "\n".join(self._opening + json.dumps(call, ensure_ascii=False) + self._closing for call in calls)
        if not self._opening:  # such a template shows no text beside a call
            return written
        if said and not said.endswith("\n"):
            said += "\n"
        return said + written

    def _split_off_call(self, said: str) -> tuple[str, Use | None]:
        """Returns the text before a tool call that is written in our tags, and that call, if there is one."""
        block = _first_block(self.unquoted(said), list(self.tools)) if self.tools else None
        if block:
            tool, start, end = block
            before = said[: start - len(f"<{tool}>")]
            argument = said[start:end].strip()
        elif (turn := _SCRIPTED_TURN.fullmatch(said)) and turn["tag"] in self.tools:  # its argument has a <think>
            tool = turn["tag"]
            before = turn["before"]
            argument = turn["argument"].strip()
        else:
            return said, None
        return (before, Use(tool, argument)) if argument else (said, None)

    def _json_arguments(self, use: Use) -> Any:
        tool = self.tools[use.tool]
        if isinstance(tool, JsonTool):
            keywords = tool.keywords(use.argument)
            return keywords if isinstance(keywords, dict) else use.argument
        return dict.fromkeys(schema_of(tool)["function"]["parameters"]["required"], use.argument)

    def taught(self, text: str) -> Tokens:
        tokens = super().taught(text)
        if self.uses(text, list(self.tools)):  # no stop string ends such a turn
            return (*tokens, self.chat.end_of_turn)
        return tokens


def _json_at(text: str, start: int) -> tuple[dict[str, Any] | None, int]:
    """Returns the JSON object that starts there, or None if there is none, and the position to go on from."""
    try:
        found, end = _decode_json(text, start)
    except (ValueError, RecursionError):
        return None, start + 1
    return found if isinstance(found, dict) else None, end
