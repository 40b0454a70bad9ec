"""Text to token ids and back, in a model's own chat format."""

import copy
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from mrsearch_jax.errors import UserError

Tokens = tuple[int, ...]


class Chat:
    """Only the chat template can produce special tokens: in any other text they are spelled out as plain text."""

    def __init__(self, tokenizer: Any, end_tokens: Iterable[int] = ()) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"the tokenizer of {tokenizer.name_or_path} has no chat template: add chat_template.jinja")
        self._plain = copy.deepcopy(tokenizer.backend_tokenizer)
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.encode_special_tokens = True
        self.encode = functools.lru_cache(maxsize=4096)(self._encode)  # prompts and passages recur

        def around_messages(*roles: str) -> list[Tokens]:
            """What the template writes before, between and after the messages."""
            messages = [{"role": role, "content": f"@message{index}@"} for index, role in enumerate(roles)]
            text = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
            parts = re.split(r"@message\d@", text)
            if len(parts) != len(roles) + 1:
                raise UserError(f"the chat template of {tokenizer.name_or_path} drops or repeats messages")
            return [tuple(tokenizer.encode(part, add_special_tokens=False)) for part in parts]

        self._start, self._to_assistant = around_messages("user")
        *_, self._to_user, self._back_to_assistant = around_messages("user", "assistant", "user")
        # A base model names one end token and its template closes turns with another; either ends a turn.
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        closing = [token for token in self._to_user if token in special][:1]
        self.end_tokens = frozenset({*end_tokens, *closing, tokenizer.eos_token_id} - {None})
        self.size = len(tokenizer)

    def _encode(self, text: str) -> Tokens:
        return tuple(self._plain.encode(_valid_unicode(text), add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._plain.decode(tokens, skip_special_tokens=False)

    def opening(self, message: str) -> Tokens:
        """A conversation's first user message, up to where the assistant starts to write."""
        return self._start + self.encode(message) + self._to_assistant

    def follow_up(self, message: str) -> Tokens:
        """Closes the assistant's turn, adds a user message and opens the next turn."""
        return self._to_user + self.encode(message) + self._back_to_assistant

    def written(self, sampled: Tokens) -> Tokens:
        """An end token is trained on but not fed back, since the conversation goes on."""
        return sampled[:-1] if sampled[-1] in self.end_tokens else sampled

    def shorten(self, text: str, limit: int) -> Tokens:
        """At most `limit` tokens from the start of `text`, cut between characters."""
        text = _valid_unicode(text[: 64 * limit])  # so that a huge text costs no more than a long one
        while len(tokens := self.encode(text)) > limit:
            cut = self._plain.encode(text, add_special_tokens=False).offsets[limit][0]
            text = text[: min(cut, len(text) - 1)]
        return tokens

    def token_texts(self) -> list[str]:
        """How each token reads in mid-text. Some decoders drop the space from a token that comes first."""
        anchor = self.encode("a")
        skip = len(self.decode(anchor))
        pairs = [[*anchor, token] for token in range(self.size)]
        return [text[skip:] for text in self._plain.decode_batch(pairs, skip_special_tokens=False)]


def _valid_unicode(text: str) -> str:
    return text.encode(errors="replace").decode()  # JSON can hold lone surrogates, which tokenizers refuse
