"""MR-Search: answer, reflect and search again, N times in one context, without being told what was right."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mrsearch_jax.agents import limits
from mrsearch_jax.agents.chat import Chat, Tokens
from mrsearch_jax.agents.prompts import Prompts, fill, tagged
from mrsearch_jax.agents.trajectory import Episode, Trajectory, Turn, Watch
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Agent, Call, Generate, UseTool
from mrsearch_jax.rewards import normalize_answer
from mrsearch_jax.search import Hit, Retriever

_ACTION_STOPS, _REMARK_STOPS = ("</search>", "</answer>"), ("</remark>",)


@dataclass(frozen=True)
class MRSearch:
    chat: Chat
    retriever: Retriever | None
    prompts: Prompts
    score: Callable[[str, Sequence[str]], float]
    episodes: int
    context_tokens: int
    max_turns: int
    turn_tokens: int
    top_k: int
    observation_tokens: int
    memory: str
    use_search: bool = True
    separate_reflection: bool = False
    reveal_outcome: bool = False
    stop_on_success: bool = False
    agreement: int = 0  # stop once so many answers in a row agree; 0 never does

    @property
    def stops(self) -> tuple[str, ...]:
        return _ACTION_STOPS + _REMARK_STOPS * self.separate_reflection

    @property
    def max_calls(self) -> int:
        return limits.max_calls(self.episodes, self.max_turns, self.separate_reflection)

    def __call__(self, question: Question, watch: Watch | None = None) -> Agent[Trajectory]:
        """One meta-episode."""
        trajectory = Trajectory(question, [Episode() for _ in range(self.episodes)])
        watch = watch or (lambda *_: None)
        context = lasting = self.opening(question)  # `lasting` outlives the attempts: the prompt, and any remarks
        try:
            for n, episode in enumerate(trajectory.episodes):
                attempt = yield from self._attempt(context, trajectory, n, watch)
                if n == self.episodes - 1 or self._may_stop(trajectory.episodes[: n + 1]):
                    del trajectory.episodes[n + 1 :]
                    break
                verdict, remark = "", tuple[int, ...]()
                if self.reveal_outcome:
                    verdict = self.prompts.right if episode.reward >= 1 else self.prompts.wrong
                if self.separate_reflection:
                    remark = self.chat.follow_up(verdict + self.prompts.review)
                    remark += yield from self._reflect(context + attempt + remark, trajectory, n + 1, watch)
                    verdict = ""
                seen = {"all": context + attempt, "last": lasting + attempt, "none": lasting}[self.memory]
                context = seen + remark + self.chat.follow_up(verdict + self.prompts.reflection)
                lasting += remark
        except limits.Overflow:
            trajectory.overflowed = True
        return trajectory

    def _attempt(self, before: Tokens, trajectory: Trajectory, n: int, watch: Watch) -> Agent[Tokens]:
        """Plays episode n, and returns what it added to the context."""
        episode, context, anchor = trajectory.episodes[n], before, ""
        for _ in range(self.max_turns):
            call = yield from self._generate(context, _ACTION_STOPS, n)
            call.anchor = anchor
            context += (written := self.chat.written(call.tokens))
            text = self.chat.decode(written)
            turn = Turn(text, *parse_action(text), tokens=len(call.tokens))
            if turn.action == "answer":
                episode.answer = turn.argument
                episode.reward = turn.reward = call.reward = self.score(
                    turn.argument, trajectory.question.golden_answers
                )
                call.solved = self.stop_on_success and call.reward >= 1
            elif turn.action == "search" and self.use_search:
                turn.hits = yield UseTool(self._search, turn.argument)
                context += self.observe(turn.hits)
                anchor = repr([hit.id for hit in turn.hits])
            else:
                turn.action, call.invalid = "invalid", True
                trajectory.overflowed |= len(call.request.context + call.tokens) == self.context_tokens
                context += self.chat.encode(self.prompts.invalid)
            episode.turns.append(turn)
            watch(n, turn)
            if turn.action == "answer":
                break
        return context[len(before) :]

    def _reflect(self, context: Tokens, trajectory: Trajectory, n: int, watch: Watch) -> Agent[Tokens]:
        call = yield from self._generate(context, _REMARK_STOPS, n, reflection=True)
        text = self.chat.decode(written := self.chat.written(call.tokens))
        remark = tagged(text, "remark")
        call.invalid = not remark
        trajectory.episodes[n].turns.append(turn := Turn(text, "reflect", remark, len(call.tokens)))
        watch(n, turn)
        return written

    def _generate(self, context: Tokens, stops: tuple[str, ...], n: int, reflection: bool = False) -> Agent[Call]:
        allowed = limits.tokens_allowed(context, self.context_tokens, self.turn_tokens)
        return (yield Generate(context, allowed, stops, n, reflection))

    def _may_stop(self, played: Sequence[Episode]) -> bool:
        if self.stop_on_success and played[-1].reward >= 1:
            return True
        answers = [normalize_answer(episode.answer) for episode in played[-self.agreement :] if episode.answer]
        return 0 < self.agreement == len(answers) and len(set(answers)) == 1

    def opening(self, question: Question) -> Tokens:
        return self.chat.opening(fill(self.prompts.question, question=question.question))

    def _search(self, queries: list[str]) -> list[list[Hit]]:
        assert self.retriever is not None
        return self.retriever.search(queries, self.top_k)

    def observe(self, hits: Sequence[Hit]) -> Tokens:
        """The passages, shortened to fit and then wrapped, so that the closing tag always survives."""
        before, _, after = map(self.chat.encode, self.prompts.observation.partition("{passages}"))
        newline = self.chat.encode("\n")
        lines = [fill(self.prompts.passage, rank=i + 1, title=hit.title, text=hit.text) for i, hit in enumerate(hits)]
        budget = self.observation_tokens - len(before) - len(after) - len(newline) * len(lines)
        kept: list[Tokens] = [()] * len(lines)
        # Equal shares; the shortest passage goes first and leaves what it does not need to the others.
        for done, index in enumerate(sorted(range(len(lines)), key=lambda i: len(lines[i]))):
            kept[index] = self.chat.shorten(lines[index], max(budget, 0) // (len(lines) - done))
            budget -= len(kept[index])
        return before + sum((line + newline for line in kept if line), ()) + after


def parse_action(text: str) -> tuple[str, str]:
    """The block that the first closing tag ends, as ("search" or "answer", its content), or ("invalid", "")."""
    if (closing := re.search(r"</(search|answer)>", text)) and (content := tagged(text, closing[1])):
        return closing[1], content
    return "invalid", ""
