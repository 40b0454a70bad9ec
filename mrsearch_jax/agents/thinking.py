"""Decides which of the model's earlier thoughts, between <think> and </think>, stay in its context."""

from collections.abc import Sequence

from mrsearch_jax.agents.chat import Chat, Tokens
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.errors import UserError


class Thinking:
    def __init__(self, chat: Chat, kept: str, is_native: bool) -> None:
        """`kept` is `config.agent.kept_thinking`, and `is_native` says whether the agent makes native calls."""
        self._chat = chat
        self._is_native = is_native
        self._open = chat.tag_id("<think>")
        self._close = chat.tag_id("</think>")

        # A template may begin the model's turn with an open thought, or with an empty one if thinking is off.
        start = chat.turn_start
        self._prefilled = start[start.index(self._open) :] if self._open in start else ()
        self._template_opens_thought = chat.decode(start).rstrip().endswith("<think>")

        has_tokens = self._open is not None and self._close is not None
        self.kept = kept or (self._kept_by_template() if is_native and has_tokens else "all")
        if self.kept != "all" and not has_tokens:
            raise UserError(f"config.agent.kept_thinking is {kept}, which needs a model with tokens for <think>")

    def _kept_by_template(self) -> str:
        """Returns the value of `kept_thinking` that describes what the chat template does."""
        thought = "" if self._close in self._prefilled else "hm"
        question = {"role": "user", "content": "@"}
        turn = {"role": "assistant", "content": f"<think>\n{thought}\n</think>\n\n@said@"}

        def keeps_thought_before(role: str) -> bool:
            text = self._chat.render([question, turn, {"role": role, "content": "@"}])
            return text.partition("@said@")[0].rstrip().endswith("</think>")

        if keeps_thought_before("user"):
            return "all"
        return "episode" if keeps_thought_before("tool") else "none"

    def is_open(self, context: Tokens) -> bool:
        """Returns whether `context` ends in a thought that the template has opened for the model."""
        turn_start = self._chat.turn_start
        return self._template_opens_thought and context[-len(turn_start) :] == turn_start

    def shown(self, context: Tokens, calls: Sequence[Call], episode: int) -> Tokens:
        """Returns `context` without the thoughts of those earlier `calls` that are not kept. Nothing is re-encoded."""
        if self.kept == "all":
            return context
        if self.kept == "episode":  # the thoughts since the last user message stay
            numbers = [number for number, call in enumerate(calls, 1) if self._user_spoke_after(call, episode)]
            calls = calls[: max(numbers, default=0)]

        prefilled = _as_string(self._prefilled)
        whole = _as_string(context)
        past = whole.removesuffix(prefilled)
        next_turn = whole[len(past) :]
        for call in calls:
            turn = self._chat.written(call.ids)
            if self._prefilled and call.context[-len(self._prefilled) :] == self._prefilled:
                turn = self._prefilled + turn
            past = past.replace(_as_string(turn), _as_string(self._without_thought(turn, call)), 1)
        end_of_turn = chr(self._chat.end_of_turn)
        past = past.replace(prefilled + end_of_turn, end_of_turn)  # turns in which the model was never called
        return tuple(map(ord, past + next_turn))

    def _user_spoke_after(self, call: Call, episode: int) -> bool:
        drew_complaint = self._is_native and call.invalid  # with native calls, a complaint is a user message
        return call.request.episode < episode or call.request.reflection or drew_complaint

    def _without_thought(self, turn: Tokens, call: Call) -> Tokens:
        """Returns what follows the turn's thought and the newlines after it."""
        if self._close not in turn:
            return turn
        end = turn.index(self._close) + 1
        if call.uses and not self._chat.decode(turn[:end]).lstrip().startswith("<think>"):
            return turn  # the tag stands in one of the call's arguments
        while end < len(turn) and not self._chat.decode(turn[end : end + 1]).strip("\n"):
            end += 1
        return turn[end:]


def _as_string(tokens: Tokens) -> str:
    """Returns one character for each token, so that `str.replace` can find runs of tokens."""
    return "".join(map(chr, tokens))
