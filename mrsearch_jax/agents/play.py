"""An agent's view of one rollout. It makes the requests to the engine, and keeps one record of each model call."""

import copy
import dataclasses
import functools
import inspect
import numbers
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mrsearch_jax.agents.call_formats import parse_action
from mrsearch_jax.agents.chat import Tokens
from mrsearch_jax.agents.observations import Observation
from mrsearch_jax.agents.prompts import Prompts
from mrsearch_jax.agents.running_tools import Asked
from mrsearch_jax.agents.scoring import checked_components, checked_number, checked_signals
from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.agents.tools import RolloutView, Tool, usage_of
from mrsearch_jax.agents.trajectory import Episode, Trajectory, Watch
from mrsearch_jax.data.types import Question
from mrsearch_jax.engine.requests import Agent, Call, Generate, Request, Score, ToolReply, on_a_worker
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.runtime.templates import fill
from mrsearch_jax.search.base import Hit


class Overflow(UserError):
    """The context is full. The path ends there, and its unfinished episodes have no answer."""


@dataclass
class _Path:
    """Everything that differs between the branches of a rollout. Most rollouts have only one path."""

    trajectory: Trajectory
    number: int = 0
    episode: int = 0
    tool_states: dict[str, dict[str, Any]] = field(default_factory=dict)
    found: dict[str, Hit] = field(default_factory=dict)  # by id, the passages that have been shown
    last_call: Call | None = None  # of those made since the path branched off
    is_over: bool = False

    def branch(self, number: int) -> "_Path":
        """Returns a copy that shares this path's calls, its finished episodes and its `tool_runs`."""
        finished = self.trajectory.episodes[: self.episode]
        unfinished = self.trajectory.episodes[self.episode :]
        copies = [dataclasses.replace(episode, turns=list(episode.turns)) for episode in unfinished]
        trajectory = dataclasses.replace(self.trajectory, episodes=finished + copies)
        return _Path(trajectory, number, self.episode, copy.deepcopy(self.tool_states), dict(self.found))


def _needs_yield_from(method: Callable[..., Agent[Any]]) -> Callable[..., Agent[Any]]:
    """Makes a forgotten `yield from` an error at the next request. The generator would silently do nothing."""

    def run(play: "Play", *arguments: Any, **keywords: Any) -> Agent[Any]:
        play._unstarted_method = ""
        return (yield from method(play, *arguments, **keywords))

    @functools.wraps(method)
    def make(play: "Play", *arguments: Any, **keywords: Any) -> Agent[Any]:
        play._check_nothing_forgotten()
        play._unstarted_method = method.__name__
        return run(play, *arguments, **keywords)

    return make


class Play:
    """What an agent plays a rollout through. docs/extending.md describes its members.

    Write `yield from` before `generate`, `use`, `respond`, `score`, `finish` and `branch`.
    """

    def __init__(self, spec: RolloutSpec, question: Question, watch: Watch | None = None) -> None:
        self.chat = spec.chat
        self.prompts = spec.prompts
        self.settings = spec.settings
        self.options = spec.options
        self.tools = {name: runner.part.value for name, runner in spec.tools.items()}
        self.game = spec.new_game(question) if spec.new_game else None

        self._spec = spec
        self._path = _Path(Trajectory(question, []))
        self._paths = {0: self._path}
        self._running_part = spec.agent  # or the reward, while it scores an episode. Errors name this part
        self._unstarted_method = ""
        self._call_count = 0
        self._silent_contexts: list[Tokens] = []  # those after which the model wrote nothing
        self._watch = watch
        self._unwatched_calls: list[Call] = []

    @classmethod
    def for_group_reward(cls, reward: Part, plays: Sequence["Play"]) -> "Play":
        """Returns what the reward of a group scores tokens through. It belongs to none of the rollouts `plays`."""
        play = cls(dataclasses.replace(plays[0]._spec, new_game=None), plays[0].question)
        play._running_part = reward
        play._silent_contexts = [context for each in plays for context in each._silent_contexts]
        return play

    @property
    def trajectory(self) -> Trajectory:
        """Returns the trajectory of the path under way."""
        return self._path.trajectory

    @property
    def paths(self) -> list[Trajectory]:
        return [path.trajectory for path in self._paths.values()]

    @property
    def episode(self) -> int:
        """Returns the index of the episode under way."""
        return self._path.episode

    @property
    def question(self) -> Question:
        return self.trajectory.question

    def current_episode(self) -> Episode:
        """Returns the episode under way, and adds it to the trajectory if it is new."""
        if self.episode == len(self.trajectory.episodes):
            self.trajectory.episodes.append(self._new_episode())
        return self.trajectory.episodes[self.episode]

    def _new_episode(self) -> Episode:
        return Episode(success=False if self.game else None)

    # Prompts.

    def fill(self, template: str, **values: object) -> str:
        """Fills in a prompt. The template's tags become the model's tokens for them, but those in the values do not."""
        return fill(self.chat.own(template), **self._placeholders() | values)

    def _placeholders(self) -> dict[str, object]:
        return {
            "question": self.question.question,
            "answer": self.trajectory.answer or "",
            "episode": self.episode + 1,
            "episodes": self.settings.episodes,
            "tools": "\n".join(map(usage_of, self.tools.values())),
        }

    def opening(self) -> Tokens:
        """Returns `prompts.question` as the first user message."""
        preface = ""
        if self.prompts.question == Prompts.question:  # the default prompt describes only the search tool
            preface = "".join(self._usage(tool) + "\n" for name, tool in self.tools.items() if name != "search")
        return self.chat.opening(preface + self.fill(self.prompts.question))

    def _usage(self, tool: Tool) -> str:
        """Returns a tool's line in the prompt. It may come from anybody's server, so only the tool's own tag counts."""
        return re.sub(f"</?{tool.name}>", lambda tag: self.chat.own(tag[0]), usage_of(tool))

    # Calling the model.

    @_needs_yield_from
    def generate(
        self, context: Tokens, tags: Sequence[str] | None = None, max_tokens: int = 0, reflection: bool = False
    ) -> Agent[Call]:
        """Has the model continue `context` until it closes one of `tags`. A context is never cut to make it fit."""
        spec = self._spec
        if tags is None:
            tags = spec.actions
        actions = (tags,) if isinstance(tags, str) else tuple(tags)
        given_context = self._checked_tokens("a context", context)
        self._check_may_generate(actions)
        self._show_finished_calls()

        context = spec.calls.without_unused_turns(given_context, self._silent_contexts)
        context = spec.thinking.shown(context, list(self.trajectory.turns()), self.episode)
        room = self.settings.context_tokens - len(context)
        if room < 1:
            raise Overflow
        self._call_count += 1
        episode = self.current_episode()
        call = yield Generate(
            context,
            max_tokens=min(max_tokens or self.settings.turn_tokens, room),
            stops=tuple(f"</{tag}>" for tag in spec.calls.tags(actions)),
            episode=self.episode,
            reflection=reflection,
            in_thought=spec.thinking.is_open(context),
            actions=actions,
        )

        self._parse(call)
        if call.invalid and call.tokens == room:
            self.trajectory.overflowed = True
        if reflection:
            call.action = "reflect"
        if not call.text:
            self._silent_contexts.append(given_context)
        call.branch = self._path.number
        episode.turns.append(call)
        self._path.last_call = call
        self._unwatched_calls.append(call)
        return call

    def _parse(self, call: Call) -> None:
        """Fills in the call's text, and the action that the text asks for."""
        request = call.request
        call_format = self._spec.calls
        written = self.chat.written(call.ids)
        call.text = self.chat.decode(written)
        text = "<think>" + call.text if request.in_thought else call.text
        tags = call_format.tags(request.actions)
        unquoted = call_format.unquoted(text, tags)

        uses = call_format.uses(text, request.actions)
        if uses:
            call.uses = uses
            call.action = uses[0].tool
            call.argument = uses[0].argument
        elif uses is None or (request.actions and not tags):
            call.action = "invalid"
        else:
            call.action, call.argument = parse_action(text if tags else call.text, tags, unquoted)
        if len(written) == request.max_tokens and not any(stop in unquoted for stop in request.stops):
            call.cut = True

    @_needs_yield_from
    def score(self, context: Tokens, ids: Tokens, model: str = "policy") -> Agent[tuple[float, ...]]:
        """Returns the log-probability of each of `ids` after `context`. Together they must fit in a context."""
        part = self._running_part
        if model not in part.needs.scores:
            raise part.broke(f"it asks for a score, so it needs @declare(scores=[{model!r}])")
        context = self._checked_tokens("a context", context)
        context = self._spec.calls.without_unused_turns(context, self._silent_contexts)
        ids = self._checked_tokens("what is scored", ids)
        length = len(context) + len(ids)
        limit = self.settings.context_tokens
        part.require(length <= limit, f"it may score config.context_tokens tokens at once, {limit}", length)
        return (yield Score(context, ids, model))

    # Running tools.

    @_needs_yield_from
    def use(self, tool: str, argument: str) -> Agent[Tokens]:
        """Runs a tool, and returns its reply as tokens. The episode's last call records the reply."""
        observation = yield from self._run_tool(tool, argument)
        return (yield from self._spec.calls.replies([observation]))

    @_needs_yield_from
    def respond(self, call: Call) -> Agent[Tokens]:
        """Runs every tool that `call` asked for, and returns their replies. If it asked for none, it is invalid."""
        if call.action not in self.tools:
            call.action = "invalid"
            return self._spec.calls.complaint(self.fill(self.prompts.invalid))
        observations = []
        for tool, argument in call.actions:  # one after another, so that each knows what the last has found
            observations.append((yield from self._run_tool(tool, argument)))
        return (yield from self._spec.calls.replies(observations))

    def _run_tool(self, tool: str, argument: str) -> Agent[Observation]:
        spec = self._spec
        path = self._path
        rule = f"a tool must be one of config.agent.tools, {list(self.tools)}"
        self._running_part.require(tool in self.tools, rule, tool)
        state = path.tool_states.setdefault(tool, {})
        view = RolloutView(self.question, self.trajectory, state, self.options, spec.retriever, path.found)
        runner = spec.on_devices if tool == "search" and spec.on_devices else spec.tools[tool]

        # A reward that uses a tool must not take a failure for its reply.
        is_forgiven = spec.forgives_tools and self._running_part is spec.agent
        seen = yield from runner.run(Asked(argument, self._placeholders(), view, is_forgiven))
        if spec.tools[tool].failures:
            runs, failures = self.trajectory.tool_runs.get(tool, (0, 0))
            self.trajectory.tool_runs[tool] = (runs + 1, failures + bool(seen.error))
        path.found |= {hit.id: hit for hit in seen.whole_hits}
        call = path.last_call
        if call and call.request.episode == self.episode:
            call.hits += seen.hits
            call.observation += seen.text
            call.cut_hits += seen.cut_hits
            call.replies.append(ToolReply(tool, argument, len(seen.hits), len(seen.text), seen.cut_hits, seen.error))
        return seen

    # Ending episodes and paths.

    @_needs_yield_from
    def finish(self, answer: str | None = None) -> Agent[float]:
        """Ends the episode, has it scored, and returns its reward."""
        part = self._running_part
        self._check_episode()
        part.require(isinstance(answer, str | None), "an answer must be text or None", answer)
        episode = self.current_episode()
        if not episode.turns or episode.turns[-1] is not self._path.last_call:
            where = "it, on this branch" if episode.turns else "it"
            raise part.broke(f"episode {self.episode} was finished before the model had been called in {where}")

        episode.answer = answer
        if self._spec.reward:
            reward, components = yield from self._ask_reward(self._spec.reward)
            episode.turns[-1].reward += reward
            episode.turns[-1].signals |= components
        episode.reward = sum(call.reward for call in episode.turns)
        self._show_finished_calls()
        self._path.episode += 1
        return episode.reward

    def _ask_reward(self, reward: Part) -> Agent[tuple[float, dict[str, float]]]:
        """Returns the reward of the last episode, and the named components that it is the sum of, if any."""
        answer = self.trajectory.episodes[-1].answer
        golden_answers = self.question.golden_answers
        if reward.built_in and "trajectory" not in reward.parameters:  # EM and F1 take less time than a thread would
            return reward.value(answer, golden_answers), {}
        if "trajectory" in reward.parameters or "play" in reward.parameters:
            function = reward.bound(
                prediction=answer,
                golden_answers=golden_answers,
                question=self.question,
                trajectory=self.trajectory,
                options=self.options,
                play=self,
            )
        else:
            function = reward.bound(answer or "", golden_answers)

        signals_before = [(call, copy.copy(call.signals)) for call in self.trajectory.turns()]
        value = yield from self.run_reward(reward, function)
        for call, before in signals_before:  # the agent's are checked at the rollout's end, under its own name
            checked_signals(reward.broke, _set_since(before, call.signals), len(call.ids))
        if isinstance(value, Mapping):
            components = checked_components(reward.broke, value)
            return sum(components.values()), components
        return checked_number(reward.broke, "a reward", value), {}

    def run_reward(self, reward: Part, function: Callable[[], Any]) -> Agent[Any]:
        """Calls a reward's function on a worker thread, passes on its requests for scores, and returns its result."""
        caller = self._running_part
        self._running_part = reward
        value = yield on_a_worker(reward.run, function)
        if isinstance(value, Generator):
            value = yield from run_guarded(reward, value, on_workers=True)
        self._check_nothing_forgotten()
        self._running_part = caller
        return value

    @_needs_yield_from
    def branch(self, count: int, continuation: Callable[[], Agent[Any]]) -> Agent[list[Any]]:
        """Plays `continuation()` `count` times from here, each to the rollout's end. Returns what each returned.

        Only training plays more than the first.
        """
        agent = self._spec.agent
        declared = agent.needs.branches
        agent.require(isinstance(count, int) and count > 0, "the number of branches must be at least 1", count)
        agent.require(not self.game, "a game cannot be copied, so its agent must not branch", count)
        self._check_episode()
        needed = len(self._paths) + count - 1
        if needed > declared:
            raise agent.broke(f"it plays {needed} paths, so it needs @declare(branches={needed})")

        parent = self._path
        results = []
        for sibling in range(count if self._spec.branches > 1 else 1):
            number = len(self._paths) if sibling else parent.number  # the first sibling continues the parent's path
            agent.require(number < declared, "@declare(branches=...) must count nested branches", number + 1)
            self._path = parent.branch(number)
            self._paths[number] = self._path
            results.append((yield from self.to_the_end(continuation())))
        return results

    def to_the_end(self, agent: Agent[Any]) -> Agent[Any]:
        """Runs `agent` on the path under way, closes that path, and returns the agent's result."""
        rule = "an agent must be a generator, which writes `yield from`"
        self._spec.agent.require(inspect.isgenerator(agent), rule, agent)
        result = None
        try:
            result = yield from agent
            self._check_nothing_forgotten()
            if not self._path.is_over:  # if the agent branched, each continuation has closed its own path
                self._end_normally()
        except Overflow:
            yield from self._end_after_overflow()
        self._path.is_over = True
        return result

    def _end_normally(self) -> None:
        episodes = self.trajectory.episodes
        if not self._path.last_call or self.episode < len(episodes):
            rule = "it must end each episode with `yield from play.finish(answer)`"
            raise self._spec.agent.broke(f"{rule}, and left {self.episode}")
        if len(episodes) < self.settings.episodes:
            episodes[-1].turns[-1].solved = True

    def _end_after_overflow(self) -> Agent[None]:
        """Finishes the episode under way without an answer, and leaves the later ones empty."""
        self.trajectory.overflowed = True
        episodes = self.trajectory.episodes
        if self.episode < len(episodes) and self._path.last_call:
            yield from self.finish(None)
        while len(episodes) < self.settings.episodes:
            episodes.append(self._new_episode())

    def _show_finished_calls(self) -> None:
        """Shows the watcher the calls so far. It sees each one late, once the replies of its tools are in."""
        while self._watch and self._unwatched_calls:
            call = self._unwatched_calls.pop(0)
            self._watch(call.request.episode, call)

    # Holding agents and rewards to their contract.

    def _check_nothing_forgotten(self) -> None:
        if self._unstarted_method:
            method = f"play.{self._unstarted_method}(...)"
            raise self._running_part.broke(f"{method} does nothing without `yield from` before it")

    def _check_may_generate(self, actions: Sequence[str]) -> None:
        spec = self._spec
        if self._running_part is not spec.agent:
            raise self._running_part.broke("a reward may score tokens, but not generate them")
        undeclared = [tag for tag in spec.calls.tags(actions) if tag not in spec.tags]
        if undeclared:
            raise spec.agent.broke(f"it stops at the tag {undeclared[0]!r}, so it needs @declare(tags={undeclared})")
        self._check_episode()
        if self._call_count == spec.max_calls:
            raise spec.agent.broke(f"a rollout has at most {spec.max_calls} calls: raise @declare(extra_calls=...)")

    def _check_episode(self) -> None:
        part = self._running_part
        count = self.settings.episodes
        if self._path.is_over:
            raise part.broke("each branch plays to the rollout's end, so nothing can be played after them")
        if self.episode >= count:
            raise part.broke(f"it reached the episode index {self.episode}, but config.episodes is {count}")

    def _checked_tokens(self, what: str, tokens: Any) -> Tokens:
        if not self._running_part.built_in:
            rule = f"{what} must be some token ids, such as play.chat gives"
            self._running_part.require(_are_token_ids(tokens, self.chat.size), rule, tokens)
        return tuple(tokens)


def _set_since(before: Any, signals: Any) -> Any:
    """Returns those of `signals` that are not as they were `before`."""
    if not (isinstance(before, Mapping) and isinstance(signals, Mapping)):
        return {}
    return {name: value for name, value in signals.items() if name not in before or before[name] is not value}


def _are_token_ids(tokens: Any, vocabulary_size: int) -> bool:
    if not (isinstance(tokens, tuple | list) and tokens):
        return False
    if not all(isinstance(token, numbers.Integral) for token in tokens):
        return False
    return min(tokens) >= 0 and max(tokens) < vocabulary_size


def run_guarded(part: Part, generator: Agent[Any], on_workers: bool = False) -> Agent[Any]:
    """Runs a user's generator from one request to the next, under its part's time limit and error handling."""

    def resume(reply: Any) -> tuple[bool, Any]:
        """Returns whether the generator has ended, and its result or else its next request."""
        try:
            return False, generator.send(reply)
        except StopIteration as end:
            return True, end.value

    reply = None
    while True:
        if on_workers:
            has_ended, value = yield on_a_worker(part.run, resume, reply)
        else:
            has_ended, value = part.run(resume, reply)
        if has_ended:
            return value
        rule = "it must write `yield from play.METHOD(...)`, and yield nothing else"
        part.require(isinstance(value, Request), rule, value)
        reply = yield value
