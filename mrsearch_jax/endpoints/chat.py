"""What agents get in place of a tokenizer when the model is hosted: ids that turn back into chat messages."""

import itertools
import re
from collections.abc import Sequence

from mrsearch_jax.agents.chat import Chat, Tokens

# Roughly a real token each, so that the config's limits keep their meaning: a tag, a short word, or one character.
_PIECE = re.compile(r"</?[A-Za-z_]{1,30}>| ?[A-Za-z]{1,8}| ?[0-9]{1,3}|.", re.DOTALL)
# A server's tokenizer would obey these in a passage: <|im_end|> and its kind, and those of Gemma, Llama 2 and Mistral.
_CONTROL = re.compile(
    r"[<\[]([|｜][^\s<>]{1,40}[|｜]|(?<=<)(?:/?s|[be]os|\w+_of_turn|<?/?SYS>?)|(?<=\[)/?(?:INST|SYSTEM_PROMPT|TOOL_\w+))[>\]]"
)
_BREAK, _END = 0, 1


class HostedChat(Chat):
    """An id is its piece's bytes, as a number, and one bit more that says whether the model wrote it."""

    def __init__(self, system: str = "") -> None:
        self._system, self.end_tokens, self.size = system, frozenset({_END}), 256**35
        self.encode = self._encode  # type: ignore[assignment]

    def _encode(self, text: str) -> Tokens:
        return tuple(int.from_bytes(b"\1" + piece.encode(errors="replace")) << 1 for piece in _PIECE.findall(text))

    def decode(self, tokens: Sequence[int]) -> str:
        pieces = ((token >> 1).to_bytes((token.bit_length() + 6) // 8)[1:] for token in map(int, tokens))
        return b"".join(pieces).decode(errors="replace")

    def own(self, text: str) -> str:
        return text

    def opening(self, message: str) -> Tokens:
        return (_BREAK, *self.encode(message))

    def follow_up(self, message: str) -> Tokens:
        return self.opening(message)

    def shorten(self, text: str, limit: int) -> Tokens:
        return self.encode(text[: 64 * limit])[:limit]

    def sampled(self, text: str) -> Tokens:
        """As the model's own words."""
        return (*(token | 1 for token in self.encode(text)), _END)

    def messages(self, context: Tokens) -> list[dict[str, str]]:
        """No endpoint lets us write into the assistant's turn, so a tool's reply is a message of the user's."""
        messages = [{"role": "system", "content": self.decode(self.encode(self._system))}] if self._system else []
        for by_model, run in itertools.groupby(context, lambda token: token & 1):
            parts = [self.decode([*part]).strip() for _, part in itertools.groupby(run, _BREAK.__eq__)]
            role, text = "assistant" if by_model else "user", _CONTROL.sub(r"‹\1›", "\n\n".join(filter(None, parts)))
            if text and messages and messages[-1]["role"] == role:  # many templates need the roles to alternate
                messages[-1]["content"] += "\n\n" + text
            elif text:
                messages.append({"role": role, "content": text})
        return messages
