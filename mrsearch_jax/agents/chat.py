"""Turns text into token ids and back, in a model's own chat format."""

import copy
import datetime
import functools
import itertools
import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import AddedToken, decoders

from mrsearch_jax.errors import UserError

Tokens = tuple[int, ...]

# For base models. It is ordinary text, since a base model has not learnt the chat tokens that its vocabulary may hold.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:\n{% endif %}"
)

_TAG = re.compile(r"</?\w+>")
_MOST_TOKENS_OF_A_PIECE = 32  # a run of broken characters ends there, so that splitting it stays quick
_DATE = datetime.datetime(2024, 7, 26)  # in place of today's date. Llama 3's templates fall back on this one
_THINKING_OFF = "{%- if enable_thinking is not defined %}{%- set enable_thinking = false %}{%- endif -%}\n"
_THINKING_ON = _THINKING_OFF.replace("false", "true")


class Frame(NamedTuple):
    """The tokens that a chat template writes next to a message.

    The text outside the control tokens is encoded again with the message, because the two may share a token.
    """

    before: Tokens
    controlled: Tokens  # from the first control token to the last
    after: Tokens


class Chat:
    """A tokenizer and its chat template, which keep text from outside from becoming control tokens.

    Only the template can produce tokens such as <|im_end|>. Only text that `own` has marked can produce the tokens of
    tags such as <think>. In any other text, both are spelled out.
    """

    def __init__(
        self,
        tokenizer: Any,
        end_tokens: Iterable[int] = (),
        *,
        template: str = "",
        system: str = "",
        thinking: bool = False,
    ) -> None:
        """`template` is Jinja text or "plain". If it is empty, it is the tokenizer's own, or else the plain one."""
        self._tokenizer = tokenizer
        self._system = system
        self.thinking = thinking
        self.size = len(tokenizer)

        # Qwen's <tool_call> and the like are not marked special. Unlike added words, though, they are not normalised.
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self._control = {index: token for index, token in added.items() if token.special or not token.normalized}
        self._plain = _spelling_out(tokenizer.backend_tokenizer, self._control.values())
        self.encode = functools.lru_cache(maxsize=4096)(self._encode)  # prompts and passages recur
        self._token_text = functools.cache(lambda token: self._plain.decode([token], skip_special_tokens=False))
        # Other decoders look at a token's neighbours.
        self._decodes_token_by_token = isinstance(self._plain.decoder, decoders.ByteLevel)

        self.label = "config.chat.template" if template else f"the chat template of {tokenizer.name_or_path}"
        self.template = self._choose_template(template)
        self._tools: list[dict[str, Any]] | None = None  # see `with_tools`
        self._opening = self._frames_around("user")
        bare, padded = (self.render([{"role": "user", "content": text}]) for text in ("@", " @ "))
        self._trims_messages = bare == padded
        self._follow_up = self._frames_around("user", "assistant", "user")[-2:]
        self.turn_start = self._opening[-1].controlled + self._opening[-1].after  # from a message to the model's turn

        # A base model names one end token, and its template closes turns with another. Either ends a turn.
        from_assistant_to_user = self._follow_up[0].controlled
        special = [token for token in from_assistant_to_user if token in added and added[token].special]
        self.end_tokens = frozenset({*end_tokens, *special[:1], tokenizer.eos_token_id} - {None})
        used_end_tokens = (token for token in from_assistant_to_user if token in self.end_tokens)
        self.end_of_turn = next(used_end_tokens, min(self.end_tokens))

        self._stand_ins: dict[str, str] = {}  # by tag, what `own` writes in its place
        self._tag_ids: dict[int, int] = {}  # by the id of a stand-in, the id of its tag
        framing = {*self.end_tokens, *special, tokenizer.bos_token_id, tokenizer.unk_token_id, tokenizer.pad_token_id}
        for index, token in self._control.items():
            if index not in framing and _TAG.fullmatch(token.content):
                self._add_stand_in(index, token)

    def _choose_template(self, template: str) -> str:
        if not template and self._tokenizer.chat_template:
            template = self._tokenizer.get_chat_template()
        if self.thinking and "<think>" not in template:
            raise UserError(f"config.chat.thinking is on, but {self.label} has no <think>: ask for it in the prompts")
        if template in ("", "plain"):
            template = PLAIN_TEMPLATE
        # These settings go into the template's text, so that an exported model has them too.
        template = _with_thinking(_with_fixed_date(template), self.thinking)
        return _with_system_message(template, self._system)

    def _add_stand_in(self, index: int, token: AddedToken) -> None:
        stand_in = f"<{uuid.uuid4().hex}>"  # no text from outside can guess it
        self._plain.add_tokens([AddedToken(stand_in, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)])
        self._stand_ins[token.content] = stand_in
        self._tag_ids[self._plain.token_to_id(stand_in)] = index

    # Text and tokens.

    def own(self, text: str) -> str:
        """Marks the tags in trusted text, such as a prompt, so that `encode` gives the model's tokens for them."""
        if not self._stand_ins:
            return text
        return _TAG.sub(lambda tag: self._stand_ins.get(tag[0], tag[0]), text)

    def tag_id(self, tag: str) -> int | None:
        """Returns the token of a tag such as <think>, if the model has one for it."""
        return self.encode(self.own(tag))[0] if tag in self._stand_ins else None

    def _encode(self, text: str) -> Tokens:
        # Unlike the tokenizer's `encode`, this releases the GIL, for which a callback may be waiting.
        ids = self._plain.encode_batch_fast([_valid_unicode(text)], add_special_tokens=False)[0].ids
        if self._tag_ids:
            return tuple(self._tag_ids.get(token, token) for token in ids)
        return tuple(ids)

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text of `tokens`, control tokens included."""
        # Every device waits for this. Joining cached texts is several times faster, and right unless a character is
        # split between tokens.
        if self._decodes_token_by_token:
            text = "".join(map(self._token_text, tokens))
            if "\ufffd" not in text:
                return text
        return self._plain.decode(tokens, skip_special_tokens=False)

    def transcript(self, context: Tokens) -> str:
        """Returns a context as text for people to read."""
        return self.decode(context)

    def split(self, tokens: Tokens) -> tuple[str, ...]:
        """Returns the text that each token adds. A character that spans several tokens belongs to the last of them."""
        if self._decodes_token_by_token:
            pieces = tuple(map(self._token_text, tokens))
            if "\ufffd" not in "".join(pieces):
                return pieces
        texts = []
        start = 0  # of the tokens before the next piece, without which a decoder may drop its space
        done = 0
        for end in range(1, len(tokens) + 1):
            text = self.decode(tokens[start:end])
            if text.endswith("\ufffd") and end < len(tokens) and end - done < _MOST_TOKENS_OF_A_PIECE:
                texts.append("")
            else:
                texts.append(text[len(self.decode(tokens[start:done])) :])
                start = done
                done = end
        return tuple(texts)

    def token_texts(self) -> list[str]:
        """Returns each token's text as it reads after other text. Some decoders drop a first token's space."""
        prefix = self.encode("a")
        prefix_length = len(self.decode(prefix))
        texts = self._plain.decode_batch([[*prefix, token] for token in range(self.size)], skip_special_tokens=False)
        return [text[prefix_length:] for text in texts]

    def shorten(self, text: str, limit: int) -> Tokens:
        """Returns at most `limit` tokens from the start of `text`, without splitting a character."""
        text = _valid_unicode(text[: 64 * limit])  # so that a huge text costs no more than a long one
        while len(tokens := self.encode(text)) > limit:
            first_excess_character, _ = self._plain.encode(text, add_special_tokens=False).offsets[limit]
            text = text[: min(first_excess_character, len(text) - 1)]
        return tokens

    def pages(self, text: str, limit: int) -> list[str]:
        """Returns `text` in pieces of `limit` tokens, without splitting a character."""
        text = _valid_unicode(text)
        offsets = self._plain.encode(text, add_special_tokens=False).offsets
        starts = [start for start, _ in offsets[limit::limit]]
        return [text[start:end] for start, end in itertools.pairwise([0, *starts, None])]

    # Conversations.

    def opening(self, message: str) -> Tokens:
        """Returns a conversation's first user message, up to where the assistant starts to write."""
        return self.framed(self._opening, [message.strip() if self._trims_messages else message])

    def follow_up(self, message: str) -> Tokens:
        """Returns the tokens that close the assistant's turn, add a user message and open the next turn."""
        return self.framed(self._follow_up, [message.strip() if self._trims_messages else message])

    def written(self, sampled: Tokens) -> Tokens:
        """Returns a call's tokens without its end token, which is trained on but does not enter the next context."""
        return sampled[:-1] if sampled[-1] in self.end_tokens else sampled

    def find_empty_turns(self, context: Tokens) -> list[int]:
        """Returns each position at which `turn_start` is followed at once by the start of a `follow_up`."""
        if self.turn_start[:1] != (self.end_of_turn,):  # the template closes each role's messages in its own way
            return []
        empty_turn = self.turn_start + self._follow_up[0].before + self._follow_up[0].controlled
        found = []
        position = -1
        for _ in range(context.count(self.end_of_turn)):
            position = context.index(self.end_of_turn, position + 1)
            if context[position : position + len(empty_turn)] == empty_turn:
                found.append(position)
        return found

    def with_tools(self, schemas: Sequence[Mapping[str, Any]]) -> "Chat":
        """Returns a copy whose conversations begin by describing these functions, in the template's own way."""
        # A description may come from anybody's server, and the template would let its control tokens count.
        described = json.dumps(schemas)
        for text in map(self._token_text, self._control):
            disarmed = f"‹{text[1:]}"
            described = described.replace(json.dumps(text)[1:-1], json.dumps(disarmed)[1:-1])
        other = copy.copy(self)
        other._tools = json.loads(described)
        other._opening = other._frames_around("user")
        return other

    def render(self, messages: Sequence[Mapping[str, Any]], prompt: bool = True) -> str:
        """Returns the template's text for a conversation. With `prompt`, it also opens the assistant's next turn."""
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=self._tools,
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=prompt,
                strftime_now=_DATE.strftime,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"{self.label} fails: {error}") from error

    def _frames_around(self, *roles: str) -> list[Frame]:
        """Returns what the template writes before, between and after messages with these roles."""
        text = self.render([{"role": role, "content": f"@message{index}@"} for index, role in enumerate(roles)])
        parts = re.split(r"@message\d@", text)
        if len(parts) != len(roles) + 1:
            raise UserError(f"{self.label} drops or repeats messages: it must be Jinja text that writes each one once")
        if self._system.strip() not in text:
            raise UserError(f"{self.label} leaves out system messages, so config.chat.system would have no effect")
        return [self.frame(part) for part in parts]

    def frame(self, text: str) -> Frame:
        """Encodes text that the template has written, in which control tokens count."""
        ids = tuple(self._tokenizer.encode(_valid_unicode(text), add_special_tokens=False))
        positions = [position for position, token in enumerate(ids) if token in self._control]
        if not positions:
            return Frame((), (), ids)
        start = positions[0]
        end = positions[-1] + 1
        return Frame(ids[:start], ids[start:end], ids[end:])

    def framed(self, frames: Sequence[Frame], messages: Sequence[str]) -> Tokens:
        """Returns the tokens of `messages`, each of them between two of the frames."""
        tokens = frames[0].before + frames[0].controlled
        pending = self.decode(frames[0].after)  # the text since the last control token, which is encoded as a whole
        for message, frame in zip(messages, frames[1:], strict=True):
            pending += message + self.decode(frame.before)
            if frame.controlled:
                tokens += self.encode(pending) + frame.controlled
                pending = ""
            pending += self.decode(frame.after)
        return tokens + (frames[-1].after if frames[-1].controlled else self.encode(pending))


def _spelling_out(backend: Any, control_tokens: Iterable[AddedToken]) -> Any:
    """Returns a copy of a tokenizer that encodes the text of each control token as ordinary text."""
    plain = copy.deepcopy(backend)
    plain.add_special_tokens([AddedToken(token.content, special=True) for token in control_tokens if not token.special])
    plain.encode_special_tokens = True
    plain.no_truncation()
    plain.no_padding()
    return plain


def _with_fixed_date(template: str) -> str:
    return re.sub(r"""strftime_now\((['"])(.*?)\1\)""", lambda call: repr(_DATE.strftime(call[2])), template)


def _with_thinking(template: str, thinking: bool) -> str:
    """Returns the template with a default for `enable_thinking`, if it reads that."""
    setting = _THINKING_ON if thinking else _THINKING_OFF
    for earlier_setting in (_THINKING_ON, _THINKING_OFF):
        if earlier_setting in template:  # the model is one of our exports
            return template.replace(earlier_setting, setting)
    return setting + template if "enable_thinking" in template else template


def _with_system_message(template: str, system: str) -> str:
    """Returns a template that begins with this system message, unless the conversation has one of its own."""
    if not system:
        return template
    first = json.dumps([{"role": "system", "content": _valid_unicode(system)}], ensure_ascii=False)
    return f"{{% if messages[0].role != 'system' %}}{{% set messages = {first} + messages %}}{{% endif %}}\n{template}"


def _valid_unicode(text: str) -> str:
    return text.encode(errors="replace").decode()  # JSON can hold lone surrogates, which tokenizers refuse
