"""Tool calls in the format of the model's own chat template: JSON, or Qwen3.5's tags for functions and parameters.

The model ends its turn with its calls, and the replies come in the tool role. What stands around them is read off the
template, by rendering an example.
"""

import abc
import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mrsearch_jax.agents.call_formats import SCRIPTED_TURN, TagCalls, first_block
from mrsearch_jax.agents.chat import Chat, Frame, Tokens
from mrsearch_jax.agents.observations import Observation
from mrsearch_jax.agents.tools import JsonTool, Tool, schema_of
from mrsearch_jax.engine.requests import Agent, Use, on_a_worker
from mrsearch_jax.errors import UserError

Message = Mapping[str, Any]

_USER = {"role": "user", "content": "@message@"}
_FUNCTION = {"name": "f", "arguments": {"a": True}}
_TURN_WITH_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00000", "type": "function", "function": _FUNCTION}],
}
# For a template that asks for calls in this form, but leaves them in the message's text, as SmolLM3's does.
_TURN_WITH_CALL_AS_TEXT = {"role": "assistant", "content": f"<tool_call>\n{json.dumps(_FUNCTION)}\n</tool_call>"}
_REPLY = '@reply"@'

_BARE_JSON_CALL = r'(?=\{\s*"(?:name|type|arguments|parameters)")'
_decode_json = json.JSONDecoder(strict=False).raw_decode

_START_OF_XML_CALL = re.compile(r"<tool_call>|<function=")
_XML_FUNCTION = re.compile(r"(?:<tool_call>\s*)?<function=([^<>]+)>")
_XML_PARAMETER = re.compile(r"\s*<parameter=([^<>]+)>(.*?)</parameter>", re.DOTALL)
_END_OF_XML_FUNCTION = re.compile(r"\s*</function>")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def native_calls(chat: Chat, tools: Mapping[str, Tool]) -> "NativeCalls":
    """Returns the format of calls that the chat template has."""
    described = chat.with_tools([schema_of(tool) for tool in tools.values()])
    if tools and described.opening("") == chat.opening(""):
        raise UserError(f"config.agent.calls is native, but {chat.label} says nothing of tools: use tags")
    example = _render_example(described, _TURN_WITH_CALL)
    if "<function=f>" in example and "<parameter=a>" in example:
        return XmlCalls(described, tools, _TURN_WITH_CALL)
    if re.search(r'\{\s*"name"', example):
        return JsonCalls(described, tools, _TURN_WITH_CALL)
    if re.search(r'<tool_call>\s*\{"name"', described.render([_USER])):
        return JsonCalls(described, tools, _TURN_WITH_CALL_AS_TEXT)
    raise _unknown_format(chat)


def _unknown_format(chat: Chat) -> UserError:
    formats = "as JSON nor as <function=NAME><parameter=NAME>"
    return UserError(f"config.agent.calls is native, but {chat.label} writes calls neither {formats}: use tags")


def _render_example(chat: Chat, turn: Message, replies: Sequence[str] = (_REPLY,)) -> str:
    """Returns what the template writes after the user's message, for a turn with one call and for its replies."""
    messages = [{"role": "tool", "tool_call_id": "call00000", "name": "f", "content": reply} for reply in replies]
    return chat.render([_USER, turn, *messages]).partition("@message@")[2]


class NativeCalls(TagCalls, abc.ABC):
    """All that the formats share. A subclass reads and writes the calls themselves."""

    most_uses = 16

    def __init__(self, chat: Chat, tools: Mapping[str, Tool], example_turn: Message) -> None:
        """`chat` must describe the tools already. `example_turn` is a message from which it writes a call."""
        super().__init__(chat, tools)
        self._example_turn = example_turn
        self._reply_frames = functools.cache(self._find_reply_frames)
        example = _render_example(chat, example_turn)
        self._end_of_example_call = self._learn_from(example)
        self._trims_replies = _render_example(chat, example_turn, [f" {_REPLY} "]) == example
        self.reserved = tuple(dict.fromkeys(re.findall(r"</(\w+)>", example)))

    @abc.abstractmethod
    def _learn_from(self, example: str) -> int:
        """Notes how the template has written the example's call, and returns where that call ends."""

    @abc.abstractmethod
    def _read_calls(self, text: str) -> Iterator[Use | None]:
        """Yields each call in `text`, or None for one that is broken."""

    @abc.abstractmethod
    def _write_calls(self, said: str, calls: Sequence[tuple[str, Any]]) -> str:
        """Returns a turn that says `said` and then makes the calls, each of which is a name and its arguments."""

    def tags(self, actions: Sequence[str]) -> tuple[str, ...]:
        return tuple(action for action in actions if action not in self.tools)

    def uses(self, text: str, actions: Sequence[str]) -> list[Use] | None:
        if self.tools.keys().isdisjoint(actions):
            return []
        uses: list[Use] = []
        for use in self._read_calls(text):
            if not use or use.tool not in actions or len(uses) == self.most_uses:
                return None
            uses.append(use)
        return uses

    def _find_reply_frames(self, count: int) -> tuple[list[Frame], bool]:
        """Returns what stands around so many replies, and whether each is written as a JSON string, as in Llama 3."""
        text = _render_example(self.chat, self._example_turn, [_REPLY] * count)[self._end_of_example_call :]
        parts = re.split(r'@reply\\?"@', text)
        if len(parts) != count + 1:
            raise UserError(f"config.agent.calls is native, but {self.chat.label} drops or repeats a tool's reply")
        return [self.chat.frame(part) for part in parts], '@reply\\"@' in text

    def replies(self, observations: Sequence[Observation]) -> Agent[Tokens]:
        return (yield on_a_worker(self.joined, observations))

    def joined(self, observations: Sequence[Observation]) -> Tokens:
        frames, are_json_strings = self._reply_frames(len(observations))
        texts = [self.chat.decode(observation.tokens).removesuffix("\n") for observation in observations]
        if self._trims_replies:
            texts = [text.strip() for text in texts]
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
        return self._write_calls(said, [(use.tool, self._json_arguments(use)) for use in uses])

    def _split_off_call(self, said: str) -> tuple[str, Use | None]:
        """Returns the text before a tool call that is written in our tags, and that call, if there is one."""
        block = first_block(self.unquoted(said), list(self.tools)) if self.tools else None
        if block:
            tool, start, end = block
            before = said[: start - len(f"<{tool}>")]
            argument = said[start:end].strip()
        elif (turn := SCRIPTED_TURN.fullmatch(said)) and turn["tag"] in self.tools:  # its argument has a <think>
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


class JsonCalls(NativeCalls):
    """A call is a JSON object with a name and arguments, as in Qwen2.5, Qwen3, Llama 3 and SmolLM3."""

    quoting = "json"

    def _learn_from(self, example: str) -> int:
        found = re.search(r'\{\s*"name"', example)
        call, end = _json_at(example, found.start()) if found else (None, 0)
        keys = [key for key in ("arguments", "parameters") if key in (call or {})]
        if not (found and keys):
            raise _unknown_format(self.chat)
        self._arguments_key = keys[0]
        conversation = self.chat.render([_USER, {"role": "assistant", "content": "@message@"}, _USER])
        from_user_to_assistant = conversation.split("@message@")[1]
        self._opening = example[: found.start()].removeprefix(from_user_to_assistant)  # such as "<tool_call>\n"
        self._closing = example[end:].partition(self.chat.decode([self.chat.end_of_turn]))[0]
        return end + len(self._closing)

    def _read_calls(self, text: str) -> Iterator[Use | None]:
        unquoted = self.unquoted(text)
        next_call = re.compile(self._first_call_pattern())
        position = 0
        while start := next_call.search(unquoted, position):
            call, position = _json_at(text, start.end())
            if start.groupdict().get("marker") or self._is_meant_as_call(call, text[start.end() :]):
                yield self.use_of(call.get("name"), call.get("arguments", call.get("parameters"))) if call else None
                next_call = re.compile(self._later_call_pattern())

    def _first_call_pattern(self) -> str:
        """Returns a pattern that ends where a call's JSON starts. Llama 3 writes no marker before it."""
        marker = re.escape(self._opening.strip())
        return rf"(?P<marker>{marker})\s*" if marker else _BARE_JSON_CALL

    def _later_call_pattern(self) -> str:
        """Returns the pattern of a further call, which a model may put in the same block, with no marker."""
        return f"{self._first_call_pattern()}|{_BARE_JSON_CALL}"

    def _is_meant_as_call(self, found: dict[str, Any] | None, text: str) -> bool:
        """Returns whether the JSON that `text` starts with has arguments or a tool's name. Else it is only data."""
        if found is not None and not found.keys().isdisjoint(("arguments", "parameters")):
            return True
        name = re.match(r'[^}]*?"name"\s*:\s*"([\w-]+)"', text)
        return bool(name and name[1] in self.tools)

    def _write_calls(self, said: str, calls: Sequence[tuple[str, Any]]) -> str:
        objects = [json.dumps({"name": name, self._arguments_key: given}, ensure_ascii=False) for name, given in calls]
        written = "\n".join(self._opening + each + self._closing for each in objects)
        if not self._opening:  # such a template shows no text beside a call
            return written
        if said and not said.endswith("\n"):
            said += "\n"
        return said + written


def _json_at(text: str, start: int) -> tuple[dict[str, Any] | None, int]:
    """Returns the JSON object that starts there, or None if there is none, and the position to go on from."""
    try:
        found, end = _decode_json(text, start)
    except (ValueError, RecursionError):
        return None, start + 1
    return found if isinstance(found, dict) else None, end


class XmlCalls(NativeCalls):
    """A call is <function=NAME>, with <parameter=NAME>value</parameter> for each argument, as in Qwen3.5.

    A value is bare text, so only the tool's schema tells the string "5" from the number.
    """

    quoting = "parameters"

    def _learn_from(self, example: str) -> int:
        self._writes_python_constants = "True" in example  # later templates write JSON's
        call = re.search(r"<tool_call>\s*<function=f>.*?</tool_call>", example, re.DOTALL)
        if not call:
            raise _unknown_format(self.chat)
        return call.end()

    def _read_calls(self, text: str) -> Iterator[Use | None]:
        unquoted = self.unquoted(text)
        position = 0
        while start := _START_OF_XML_CALL.search(unquoted, position):
            function = _XML_FUNCTION.match(text, start.start())
            name = function[1].strip() if function else ""
            if not (function and name in self.tools):
                yield None
                return
            arguments = {}
            position = function.end()
            while parameter := _XML_PARAMETER.match(text, position):
                key = parameter[1].strip()
                value = parameter[2].removeprefix("\n").removesuffix("\n")  # these two belong to the format
                arguments[key] = _typed(self.tools[name], key, value)
                position = parameter.end()
            yield self.use_of(name, arguments) if _END_OF_XML_FUNCTION.match(text, position) else None

    def _write_calls(self, said: str, calls: Sequence[tuple[str, Any]]) -> str:
        lines = [said.rstrip(), ""] if said.strip() else []
        for name, arguments in calls:
            lines += ["<tool_call>", f"<function={name}>"]
            for key, value in self._by_name(name, arguments).items():
                lines += [f"<parameter={re.sub('[<>]', '', key)}>", self._as_text(value), "</parameter>"]
            lines += ["</function>", "</tool_call>"]
        return "\n".join(lines)

    def _by_name(self, name: str, arguments: Any) -> Mapping[str, Any]:
        """Returns a call's arguments by their names. Those that the schema refuses are still text."""
        tool = self.tools[name]
        return tool.parse(arguments) if isinstance(arguments, str) and isinstance(tool, JsonTool) else arguments

    def _as_text(self, value: Any) -> str:
        """Returns a value as the template writes it. The format has no escapes, so its closing tag is disarmed."""
        is_bare = isinstance(value, str) or (self._writes_python_constants and not isinstance(value, dict | list))
        text = str(value) if is_bare else json.dumps(value, ensure_ascii=False)
        return text.replace("</parameter>", "‹/parameter›")


def _typed(tool: Tool, name: str, text: str) -> Any:
    """Returns the value that an argument's text spells in JSON, unless the tool's schema wants the text itself."""
    if not isinstance(tool, JsonTool):
        return text
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON_CONSTANTS.get(text.strip(), text), strict=False)
        if not isinstance(value, str) and (tool.allows(name, value) or not tool.allows(name, text)):
            return value
    return text
