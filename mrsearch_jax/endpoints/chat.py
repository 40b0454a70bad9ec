"""What agents get in place of a tokenizer when the model is hosted: ids that turn back into chat messages."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mrsearch_jax.agents.call_formats import TagCalls
from mrsearch_jax.agents.chat import Chat, Tokens
from mrsearch_jax.agents.native_calls import JsonCalls
from mrsearch_jax.agents.observations import Observation
from mrsearch_jax.agents.tools import Tool, schema_of

# Roughly a real token each, so that the config's limits keep their meaning: a tag, a short word, or one character.
_PIECE = re.compile(r"</?[A-Za-z_]{1,30}>| ?[A-Za-z]{1,8}| ?[0-9]{1,3}|.", re.DOTALL)
# A server's tokenizer would obey these in a passage: <|im_end|> and its kind, and those of Gemma, Llama 2 and Mistral.
_CONTROL = re.compile(
    r"[<\[]([|｜][^\s<>]{1,40}[|｜]|(?<=<)(?:/?s|[be]os|\w+_of_turn|<?/?SYS>?)|(?<=\[)/?(?:INST|SYSTEM_PROMPT|TOOL_\w+))[>\]]"
)
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)

# Three ids mark the structure of a conversation.
_USER_MESSAGE = 0
_END_OF_TURN = 1
_TOOL_MESSAGE = 2
# Any other id is some bytes after one of these, read as a number, and then one bit that says if the model wrote it.
_TEXT = b"\1"
_HIDDEN = b"\2"  # part of the JSON of a message's hidden fields, which agents never see
_HIDDEN_BYTES = 32  # in one id


class HostedChat(Chat):
    """Keeps a whole conversation in a context's ids, so that agents can join and rebuild contexts as they like."""

    def __init__(self, system: str = "") -> None:
        self._system = system
        self.encode = self._encode  # type: ignore[assignment]
        self.size = 256**35
        self.end_tokens = frozenset({_END_OF_TURN})
        self.end_of_turn = _END_OF_TURN
        self.turn_start = ()
        self.tools: Sequence[Mapping[str, Any]] = ()  # the schemas that go with each request

    def own(self, text: str) -> str:
        return text

    def tag_id(self, tag: str) -> None:
        return None

    def _encode(self, text: str) -> Tokens:
        return tuple(_as_id(_TEXT + piece.encode(errors="replace")) for piece in _PIECE.findall(text))

    def decode(self, tokens: Sequence[int]) -> str:
        return _content(tokens, _TEXT)

    def transcript(self, context: Tokens) -> str:
        stretches = ((role, self.decode(tokens)) for role, tokens in _split_by_role(context))
        return "\n\n".join(f"{role}:\n{text}" for role, text in stretches if text)

    def split(self, tokens: Tokens) -> tuple[str, ...]:
        return tuple(self.decode([token]) for token in tokens)

    def shorten(self, text: str, limit: int) -> Tokens:
        return self.encode(text[: 64 * limit])[:limit]

    def pages(self, text: str, limit: int) -> list[str]:
        pieces = _PIECE.findall(text)
        return ["".join(pieces[start : start + limit]) for start in range(0, len(pieces) or 1, limit)]

    def opening(self, message: str) -> Tokens:
        return (_USER_MESSAGE, *self.encode(message))

    def follow_up(self, message: str) -> Tokens:
        return self.opening(message)

    def sampled(self, text: str, hidden: Mapping[str, Any] | None = None) -> Tokens:
        """Returns the ids of a message of the model's. Its `hidden` fields go back to the endpoint with it."""
        data = json.dumps(hidden, ensure_ascii=False).encode(errors="replace") + b"\n" if hidden else b""
        parts = [data[start : start + _HIDDEN_BYTES] for start in range(0, len(data), _HIDDEN_BYTES)]
        ids = [*(_as_id(_HIDDEN + part) for part in parts), *self.encode(text)]
        return (*(token | 1 for token in ids), _END_OF_TURN)

    def messages(self, context: Tokens) -> list[dict[str, Any]]:
        """Returns the conversation that `context` holds.

        No endpoint lets us write into the assistant's turn, so the reply to a tag becomes a user message.
        """
        messages: list[dict[str, Any]] = []
        if self._system:
            messages.append({"role": "system", "content": self.decode(self.encode(self._system))})
        hidden_of_calls: list[dict[str, Any]] = []  # for each call of the last turn that has had no reply yet
        for role, tokens in _split_by_role(context):
            text = _CONTROL.sub(r"‹\1›", self.decode(tokens).strip())
            if role == "tool":
                _add_reply(messages, text, hidden_of_calls)
            elif text:
                if messages and messages[-1]["role"] == role:  # many templates need the roles to alternate
                    messages[-1]["content"] += "\n\n" + text
                else:
                    messages.append({"role": role, "content": text})
                hidden = _hidden_fields(tokens)
                hidden_of_calls = hidden.pop("tool_calls", [])
                messages[-1] |= hidden
        return messages


def _as_id(data: bytes) -> int:
    return int.from_bytes(data) << 1


def _content(tokens: Sequence[int], kind: bytes) -> str:
    """Returns what the ids of one kind hold."""
    pieces = ((token >> 1).to_bytes((token.bit_length() + 6) // 8) for token in map(int, tokens))
    return b"".join(piece[1:] for piece in pieces if piece.startswith(kind)).decode(errors="replace")


def _hidden_fields(tokens: Sequence[int]) -> dict[str, Any]:
    try:
        return json.loads(_content(tokens, _HIDDEN).partition("\n")[0])
    except ValueError:  # there are none, or the agent has cut the turn
        return {}


def _split_by_role(context: Tokens) -> Iterator[tuple[str, list[int]]]:
    """Yields the role and the ids of each stretch of `context` that has one speaker."""
    role = "user"
    stretch: list[int] = []
    for token in context:
        if token == _USER_MESSAGE:
            speaker = "user"
        elif token == _TOOL_MESSAGE:
            speaker = "tool"
        elif token & 1:
            speaker = "assistant"
        else:
            speaker = "tool" if role == "tool" else "user"
        if speaker != role or token in (_USER_MESSAGE, _TOOL_MESSAGE):
            yield role, stretch
            role = speaker
            stretch = []
        stretch.append(token)
    yield role, stretch


def as_text(function: Mapping[str, Any]) -> str:
    """Returns one of a reply's `tool_calls` as the agents read it."""
    call = json.dumps({"name": function.get("name"), "arguments": function.get("arguments")}, ensure_ascii=False)
    without_tags = call.replace("<", "\\u003c")
    return f"<tool_call>{without_tags}</tool_call>"


def _add_reply(messages: list[dict[str, Any]], text: str, hidden_of_calls: list[dict[str, Any]]) -> None:
    """Moves the assistant's next call from its text to its `tool_calls`, and adds a reply with the same id."""
    turn: dict[str, Any] = next((message for message in reversed(messages) if message["role"] != "tool"), {})
    found = _CALL.search(turn["content"]) if turn.get("role") == "assistant" else None
    if not found:  # the agent has used a tool of its own accord
        messages.append({"role": "user", "content": text})
        return
    turn["content"] = turn["content"].replace(found[0], "", 1).strip()
    written = json.loads(found[1], strict=False)
    arguments = written.get("arguments") or {}
    function = {
        "name": written["name"],
        "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
    }
    call = {"type": "function", "function": function, **(hidden_of_calls.pop(0) if hidden_of_calls else {})}
    used_ids = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    if not call.get("id") or call["id"] in used_ids:
        call["id"] = f"call{len(messages):05d}"  # Mistral wants nine characters
    turn.setdefault("tool_calls", []).append(call)
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})


class HostedCalls(JsonCalls):
    """Native calls through an endpoint, whose server applies the chat template."""

    reserved = ("tool_call", "tool_response")
    quoting = ""  # `as_text` has escaped the tags in a call's arguments

    def __init__(self, chat: Chat, tools: Mapping[str, Tool]) -> None:
        assert isinstance(chat, HostedChat)
        TagCalls.__init__(self, chat, tools)
        chat.tools = [schema_of(tool) for tool in tools.values()]
        self._opening = "<tool_call>"
        self._closing = "</tool_call>"
        self._arguments_key = "arguments"

    def _later_call_pattern(self) -> str:
        return self._first_call_pattern()  # the server has split the calls already

    def joined(self, observations: Sequence[Observation]) -> Tokens:
        return tuple(token for observation in observations for token in (_TOOL_MESSAGE, *observation.tokens))
