"""MR-Search: answer, reflect and search again, N times in one context, without being told what was right."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from mrsearch_jax.agents.chat import Chat, Tokens
from mrsearch_jax.agents.prompts import Prompts, fill
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Agent, Generate, UseTool
from mrsearch_jax.search import Hit, Retriever


@dataclass
class Turn:
    text: str  # what the model wrote
    action: str  # "search", "answer" or "invalid"
    argument: str
    tokens: int
    hits: list[Hit] = field(default_factory=list)


@dataclass
class Episode:
    turns: list[Turn] = field(default_factory=list)
    answer: str | None = None
    reward: float = 0.0


@dataclass
class Trajectory:
    question: Question
    episodes: list[Episode]
    overflowed: bool = False

    @property
    def answer(self) -> str | None:
        """The answer of the last episode that gave one."""
        return next((episode.answer for episode in reversed(self.episodes) if episode.answer is not None), None)


@dataclass(frozen=True)
class MRSearch:
    chat: Chat
    retriever: Retriever
    prompts: Prompts
    score: Callable[[str, Sequence[str]], float]
    episodes: int
    context_tokens: int
    max_turns: int
    turn_tokens: int
    top_k: int
    observation_tokens: int
    memory: str
    stops: ClassVar[tuple[str, ...]] = ("</search>", "</answer>")

    def __call__(self, question: Question, watch: Callable[[int, Turn], None] | None = None) -> Agent[Trajectory]:
        """One meta-episode. `watch` is shown each finished turn, with its episode's index."""
        trajectory = Trajectory(question, [Episode() for _ in range(self.episodes)])
        prompt = self.opening(question)
        reflection = self.chat.follow_up(self.prompts.reflection)
        context = prompt
        attempt: Tokens = ()
        for n, episode in enumerate(trajectory.episodes):
            if n > 0:
                context = {"all": context, "last": prompt + attempt, "none": prompt}[self.memory] + reflection
            start = len(context)
            while episode.answer is None and len(episode.turns) < self.max_turns:
                # The overflow rule: nothing is ever cut from a context. When it is full the meta-episode
                # ends, and the episodes that have no answer score 0.
                room = self.context_tokens - len(context)
                if room < 1:
                    trajectory.overflowed = True
                    return trajectory
                call = yield Generate(context, min(self.turn_tokens, room), self.stops, episode=n)
                # An end token is trained on but not fed back, since the conversation goes on.
                written = call.tokens[:-1] if call.tokens[-1] in self.chat.end_tokens else call.tokens
                context += written
                text = self.chat.decode(written)
                turn = Turn(text, *parse_action(text), tokens=len(call.tokens))
                if turn.action == "answer":
                    episode.answer = turn.argument
                    episode.reward = call.reward = self.score(turn.argument, question.golden_answers)
                elif turn.action == "search":
                    turn.hits = yield UseTool(self._search, turn.argument)
                    context += self.observe(turn.hits)
                else:
                    trajectory.overflowed |= len(call.tokens) == room
                    context += self.chat.encode(self.prompts.invalid)
                episode.turns.append(turn)
                if watch:
                    watch(n, turn)
            attempt = context[start:]
        return trajectory

    def opening(self, question: Question) -> Tokens:
        return self.chat.opening(fill(self.prompts.question, question=question.question))

    def _search(self, queries: list[str]) -> list[list[Hit]]:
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
    if closing := re.search(r"</(search|answer)>", text):
        _, opening, content = text[: closing.start()].rpartition(f"<{closing[1]}>")
        if opening and content.strip():
            return closing[1], content.strip()
    return "invalid", ""
