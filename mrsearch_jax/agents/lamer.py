"""LaMer: play, reflect and play again from the same start, with a context that is rebuilt for every call."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from mrsearch_jax.agents import limits
from mrsearch_jax.agents.chat import Chat, Tokens
from mrsearch_jax.agents.lamer_prompts import GamePrompts
from mrsearch_jax.agents.prompts import tagged
from mrsearch_jax.agents.trajectory import Episode, Trajectory, Turn, Watch
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Agent, Call, Generate, UseTool
from mrsearch_jax.envs.game import Game
from mrsearch_jax.envs.options import EnvOptions

REMARK_CHARACTERS = 2000


@dataclass(frozen=True)
class LaMer:
    chat: Chat
    new_game: Callable[[Question], Game]
    env: EnvOptions
    episodes: int
    context_tokens: int
    max_turns: int
    turn_tokens: int
    separate_reflection: bool = True
    reveal_outcome: bool = True
    stop_on_success: bool = True

    @property
    def stops(self) -> tuple[str, ...]:
        return ("</action>", "</remark>")

    @property
    def max_calls(self) -> int:
        return limits.max_calls(self.episodes, self.max_turns, self.separate_reflection)

    def __call__(self, question: Question, watch: Watch | None = None) -> Agent[Trajectory]:
        """One trial."""
        game, watch = self.new_game(question), watch or (lambda *_: None)
        start = yield _on_a_worker(game.restart)
        prompts = GamePrompts(self.env, self.reveal_outcome, game.rules, start)
        episodes = [Episode(success=False) for _ in range(self.episodes)]
        trajectory = Trajectory(dataclasses.replace(question, question=start), episodes)
        try:
            for n, episode in enumerate(episodes):
                if n:
                    if self.separate_reflection:
                        yield from self._reflect(prompts, trajectory, n, watch)
                    yield _on_a_worker(game.restart)
                yield from self._play(game, prompts, trajectory, n, watch)
                if self.stop_on_success and episode.success:
                    del episodes[n + 1 :]
                    break
        except limits.Overflow:
            trajectory.overflowed = True
        return trajectory

    def _play(self, game: Game, prompts: GamePrompts, trajectory: Trajectory, n: int, watch: Watch) -> Agent[None]:
        episode, anchor = trajectory.episodes[n], prompts.start
        for _ in range(self.max_turns):
            call, text, action = yield from self._write(
                prompts.play(trajectory.episodes[: n + 1]), "action", trajectory, n
            )
            step = yield _on_a_worker(game.step, action)
            call.reward, call.invalid, call.anchor = step.reward, not step.valid, anchor
            call.solved = self.stop_on_success and step.success
            turn = Turn(text, "act" if step.valid else "invalid", action, len(call.tokens))
            turn.observation, turn.reward, anchor = step.observation, step.reward, step.anchor
            episode.turns.append(turn)
            episode.reward += step.reward
            episode.success = step.success
            watch(n, turn)
            if step.done:
                break

    def _reflect(self, prompts: GamePrompts, trajectory: Trajectory, n: int, watch: Watch) -> Agent[None]:
        call, text, remark = yield from self._write(
            prompts.reflect(trajectory.episodes[n - 1]), "remark", trajectory, n
        )
        call.invalid = not remark
        trajectory.episodes[n].turns.append(turn := Turn(text, "reflect", remark[:REMARK_CHARACTERS], len(call.tokens)))
        watch(n, turn)

    def _write(self, prompts: Iterable[str], tag: str, trajectory: Trajectory, n: int) -> Agent[tuple[Call, str, str]]:
        """One model call: its record, its text, and what it put between the tags."""
        context = self._fitting(prompts)
        allowed = limits.tokens_allowed(context, self.context_tokens, self.turn_tokens)
        call = yield Generate(context, allowed, (f"</{tag}>",), n, reflection=tag == "remark")
        text = self.chat.decode(self.chat.written(call.tokens))
        content = tagged(text, tag)
        trajectory.overflowed |= not content and len(call.tokens) == allowed < self.turn_tokens
        return call, text, content

    def _fitting(self, prompts: Iterable[str]) -> Tokens:
        """The first prompt that leaves room for a whole turn, or else the last."""
        for prompt in prompts:
            if len(context := self.chat.opening(prompt)) + self.turn_tokens <= self.context_tokens:
                break
        return context

    def opening(self, question: Question) -> Tokens:
        start = (game := self.new_game(question)).restart()
        return self._fitting(GamePrompts(self.env, self.reveal_outcome, game.rules, start).play([Episode()]))


def _on_a_worker(function: Callable[..., Any], *arguments: Any) -> UseTool:
    """As a tool of its own, so that a slow environment holds up neither the exchange nor a batch of other rollouts."""
    return UseTool(lambda _: [function(*arguments)], None)
