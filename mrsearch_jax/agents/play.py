"""An agent's view of one rollout. It turns the agent's wishes into requests, and keeps one record of each call."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mrsearch_jax.agents.actions import parse_action, without_reasoning
from mrsearch_jax.agents.chat import Chat, Tokens
from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.agents.scoring import score_episode
from mrsearch_jax.agents.tools import Batched, OnDevices
from mrsearch_jax.agents.trajectory import Episode, Trajectory, Watch
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Agent, Call, Generate, Score, UseTool
from mrsearch_jax.envs.game import Game
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.runtime.templates import fill


class Overflow(UserError):
    """The context is full. The rollout ends there, and its unfinished episodes have no answer."""


@dataclass(frozen=True)
class Settings:
    """The config's `agent` section, and the other fields that an agent keeps to."""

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


@dataclass(frozen=True)
class RolloutSpec:
    """What all the rollouts of a run share."""

    agent: Part
    reward: Part | None  # a game gives its own
    tools: Mapping[str, Batched]
    chat: Chat
    prompts: Prompts
    settings: Settings
    options: Any  # the config's
    actions: tuple[str, ...]  # the tags that end a call, unless it names others
    tags: tuple[str, ...]  # all that any call may name
    max_calls: int
    new_game: Callable[[Question], Game] | None = None
    on_devices: OnDevices | None = None  # it takes the place of the search tool

    @property
    def scores(self) -> tuple[str, ...]:
        """The models that may be asked to score."""
        return tuple(sorted({name for part in (self.agent, self.reward) if part for name in part.needs.scores}))


def _request(method: Callable[..., Agent[Any]]) -> Callable[..., Agent[Any]]:
    """A generator that nobody runs does nothing, silently. This remembers it, so that the next request can tell."""

    def run(play: "Play", *arguments: Any, **keywords: Any) -> Agent[Any]:
        play._unstarted = ""
        return (yield from method(play, *arguments, **keywords))

    @functools.wraps(method)
    def make(play: "Play", *arguments: Any, **keywords: Any) -> Agent[Any]:
        play.check_nothing_forgotten()
        play._unstarted = method.__name__
        return run(play, *arguments, **keywords)

    return make


class Play:
    """Write `yield from` before `generate`, `use`, `score` and `finish`. docs/extending.md describes every member."""

    def __init__(self, spec: RolloutSpec, question: Question, watch: Watch | None = None) -> None:
        self.chat, self.prompts, self.settings, self.options = spec.chat, spec.prompts, spec.settings, spec.options
        self.tools = {name: tool.part.value for name, tool in spec.tools.items()}
        self.game = spec.new_game and spec.new_game(question)
        self.trajectory = Trajectory(question, [])
        self.episode = 0  # the index of the one under way
        self._spec, self._watch, self._unstarted, self._speaker = spec, watch, "", spec.agent
        self._calls, self._unshown = 0, list[Call]()

    @property
    def question(self) -> Question:
        return self.trajectory.question

    def fill(self, template: str, **values: object) -> str:
        """The template's own tags become the model's tokens for them, if it has any. Those in the values do not."""
        return fill(self.chat.own(template), **self._placeholders() | values)

    def _placeholders(self) -> dict[str, object]:
        return {
            "question": self.question.question,
            "answer": self.trajectory.answer or "",
            "episode": self.episode + 1,
            "episodes": self.settings.episodes,
            "tools": "\n".join(tool.description for tool in self.tools.values()),
        }

    def opening(self) -> Tokens:
        """`prompts.question` as the first message. The default one describes search, so other tools go before it."""
        others = [tool.description + "\n" for name, tool in self.tools.items() if name != "search"]
        preface = "".join(others) if self.prompts.question == Prompts.question else ""
        return self.chat.opening(self.chat.own(preface) + self.fill(self.prompts.question))

    @_request
    def generate(
        self, context: Tokens, tags: Sequence[str] | None = None, max_tokens: int = 0, reflection: bool = False
    ) -> Agent[Call]:
        """The model continues `context` until it closes one of `tags`. Nothing is ever cut from a context."""
        spec, settings = self._spec, self.settings
        tags = spec.actions if tags is None else (tags,) if isinstance(tags, str) else tuple(tags)
        context = self._tokens("a context", context)
        if self._speaker is not spec.agent:
            raise self._speaker.broke("a reward may score tokens, but not generate them")
        if undeclared := [tag for tag in tags if tag not in spec.tags]:
            raise spec.agent.broke(f"it stops at the tag {undeclared[0]!r}, so it needs @declare(tags={undeclared})")
        self._check_episode()
        if self._calls == spec.max_calls:
            raise spec.agent.broke(f"a rollout has at most {spec.max_calls} calls: raise @declare(extra_calls=...)")
        self._show()
        if (room := settings.context_tokens - len(context)) < 1:
            raise Overflow
        allowed, self._calls = min(max_tokens or settings.turn_tokens, room), self._calls + 1
        episode = self.current_episode()
        call = yield Generate(context, allowed, tuple(f"</{tag}>" for tag in tags), self.episode, reflection)
        call.text = self.chat.decode(written := self.chat.written(call.ids))
        call.action, call.argument = parse_action(call.text, tags)
        said = call.text if "think" in tags else without_reasoning(call.text)
        call.cut |= len(written) == allowed and not any(stop in said for stop in call.request.stops)
        self.trajectory.overflowed |= call.invalid and call.tokens == room
        call.action = "reflect" if reflection else call.action
        episode.turns.append(call)
        self._unshown.append(call)
        return call

    @_request
    def use(self, tool: str, argument: str) -> Agent[Tokens]:
        """The tool's reply, ready to join a context. The episode's last call keeps it too."""
        self._speaker.require(tool in self.tools, f"a tool must be one of config.agent.tools, {[*self.tools]}", tool)
        if tool == "search" and self._spec.on_devices:
            seen = yield from self._spec.on_devices.search(argument, self._placeholders())
        else:
            seen = yield UseTool(self._spec.tools[tool], (argument, self._placeholders()))
        if self.episode < len(self.trajectory.episodes) and (turns := self.current_episode().turns):
            turns[-1].hits += seen.hits
            turns[-1].observation += seen.text
            turns[-1].cut_hits += seen.cut_hits
        return seen.tokens

    @_request
    def score(self, context: Tokens, ids: Tokens, model: str = "policy") -> Agent[tuple[float, ...]]:
        """The log-probability of each of `ids` after `context`. Their lengths may add up to `context_tokens`."""
        if model not in self._speaker.needs.scores:
            raise self._speaker.broke(f"it asks for a score, so it needs @declare(scores=[{model!r}])")
        context, ids, limit = (
            self._tokens("a context", context),
            self._tokens("what is scored", ids),
            self.settings.context_tokens,
        )
        length = len(context + ids)
        self._speaker.require(length <= limit, f"it may score config.context_tokens tokens at once, {limit}", length)
        return (yield Score(context, ids, model))

    @_request
    def finish(self, answer: str | None = None) -> Agent[float]:
        """Ends the episode, has it scored, and returns its reward."""
        self._check_episode()
        self._speaker.require(isinstance(answer, str | None), "an answer must be text or None", answer)
        episode, reward = self.current_episode(), self._spec.reward
        if not episode.turns:
            raise self._speaker.broke(f"episode {self.episode} was finished before the model had been called in it")
        episode.answer = answer
        if reward:
            self._speaker = reward
            value, components = yield from score_episode(reward, self)
            self.check_nothing_forgotten()
            self._speaker = self._spec.agent
            episode.turns[-1].reward += value
            episode.turns[-1].signals |= components
        episode.reward = sum(call.reward for call in episode.turns)
        self._show()
        self.episode += 1
        return episode.reward

    def current_episode(self) -> Episode:
        if self.episode == len(self.trajectory.episodes):
            self.trajectory.episodes.append(Episode(success=False if self.game else None))
        return self.trajectory.episodes[self.episode]

    def check_nothing_forgotten(self) -> None:
        if self._unstarted:
            raise self._speaker.broke(f"play.{self._unstarted}(...) does nothing without `yield from` before it")

    def _check_episode(self) -> None:
        if self.episode >= (count := self.settings.episodes):
            raise self._speaker.broke(f"it reached the episode index {self.episode}, but config.episodes is {count}")

    def _tokens(self, what: str, tokens: Any) -> Tokens:
        if not self._speaker.built_in:
            ids = isinstance(tokens, tuple | list) and tokens and all(isinstance(t, numbers.Integral) for t in tokens)
            known = ids and min(tokens) >= 0 and max(tokens) < self.chat.size
            self._speaker.require(known, f"{what} must be some token ids, such as play.chat gives", tokens)
        return tuple(tokens)

    def _show(self) -> None:
        while self._watch and self._unshown:
            call = self._unshown.pop(0)
            self._watch(call.request.episode, call)
