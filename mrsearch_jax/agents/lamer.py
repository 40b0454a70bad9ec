"""LaMer: play, reflect and play again from the same start. The prompt is rebuilt for every call."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from mrsearch_jax.agents.chat import Tokens
from mrsearch_jax.agents.play import Play
from mrsearch_jax.agents.trajectory import Episode
from mrsearch_jax.engine.requests import Agent, Call, on_a_worker
from mrsearch_jax.envs.game import Game
from mrsearch_jax.envs.options import EnvOptions
from mrsearch_jax.runtime.templates import fill

REMARK_CHARACTERS = 2000


def lamer(env: EnvOptions, play: Play) -> Agent[None]:
    """Plays one trial: several episodes of one task, with a reflection between them."""
    game = play.game
    assert game
    settings = play.settings
    episodes = play.trajectory.episodes

    start = yield on_a_worker(game.restart)
    play.trajectory.question = dataclasses.replace(play.question, question=start)
    prompts = GamePrompts(env, settings.reveal_outcome, game.rules, start, play.chat.own)
    for index in range(settings.episodes):
        if index > 0:
            if settings.separate_reflection:
                context = _first_that_fits(play, prompts.reflect(episodes[-1]))
                call = yield from play.generate(context, ["remark"], reflection=True)
                call.argument = call.argument[:REMARK_CHARACTERS]
            yield on_a_worker(game.restart)
        yield from _play_episode(play, game, prompts)
        if settings.stop_on_success and episodes[-1].success:
            return


def _play_episode(play: Play, game: Game, prompts: "GamePrompts") -> Agent[None]:
    episodes = play.trajectory.episodes
    anchor = prompts.start
    for _ in range(play.settings.max_turns):
        has_begun = play.episode < len(episodes)
        so_far = episodes if has_begun else [*episodes, Episode()]
        call = yield from play.generate(_first_that_fits(play, prompts.play(so_far, game.choices)))
        step = yield on_a_worker(game.step, call.argument)
        call.action = "act" if step.valid else "invalid"
        call.observation = step.observation
        call.reward = step.reward
        call.anchor = anchor
        call.solved = play.settings.stop_on_success and step.success
        episodes[-1].success = step.success
        anchor = step.anchor
        if step.done:
            break
    yield from play.finish()


def _first_that_fits(play: Play, prompts: Iterable[str]) -> Tokens:
    """Returns the first prompt that leaves room for a whole turn, or else the last one."""
    for prompt in prompts:
        context = play.chat.opening(prompt)
        if len(context) + play.settings.turn_tokens <= play.settings.context_tokens:
            break
    return context


@dataclass(frozen=True)
class GamePrompts:
    """Builds prompts from what has happened. Their wording is in the config's `env` section.

    Each public method yields the whole prompt first, and then ever shorter ones, in case the context is too small.
    """

    env: EnvOptions
    reveal_outcome: bool
    rules: str
    start: str  # the first observation
    own: Callable[[str], str] = str  # `Chat.own`, which marks the tags of a template

    def play(self, episodes: Sequence[Episode], choices: str = "") -> Iterator[str]:
        """Yields prompts for the next action in the last of `episodes`."""
        turns = _actions(episodes[-1])
        longest = max(len(_actions(episode)) for episode in episodes)
        for shown_turns in range(min(self.env.history_turns, longest), -1, -1):
            yield self._fill(
                self.env.prompt_play,
                observation=self._latest_observation(turns),
                memory=self._memory(episodes, shown_turns),
                history=self._history(turns, max(shown_turns, 1), self.env.whole_observations),
                choices=choices,
            )

    def reflect(self, episode: Episode) -> Iterator[str]:
        """Yields prompts for a reflection on `episode`. They show no earlier episode or reflection."""
        turns = _actions(episode)
        for shown_turns in range(len(turns), 0, -1):
            yield self._fill(
                self.env.prompt_reflect,
                observation=self._latest_observation(turns),
                outcome=self._outcome(episode),
                history=self._history(turns, shown_turns, whole_observations=shown_turns),
            )

    def _fill(self, template: str, **values: object) -> str:
        return fill(self.own(template), rules=self.rules, start=self.start, question=self.start, **values)

    def _latest_observation(self, turns: Sequence[Call]) -> str:
        return turns[-1].observation if turns else self.start

    def _memory(self, episodes: Sequence[Episode], shown_turns: int) -> str:
        """Returns what the prompt recalls of all episodes but the last."""
        env = self.env
        if env.memory == "none" or len(episodes) == 1:
            return ""
        blocks = []
        for number, episode in enumerate(episodes[:-1], 1):
            history = ""
            if env.memory != "reflections":
                history = self._history(_actions(episode), shown_turns, env.whole_observations)
            remark = "" if env.memory == "history" else self._remark(next_episode=episodes[number])
            outcome = self._outcome(episode)
            blocks.append(self._fill(env.prompt_memory, number=number, outcome=outcome, history=history, remark=remark))
        return "".join(blocks) + self._fill(env.prompt_retry, number=len(episodes))

    def _remark(self, next_episode: Episode) -> str:
        """Returns the remark on an episode. A reflection is stored with the episode that follows it."""
        remark = "".join(turn.argument for turn in next_episode.turns if turn.action == "reflect")
        return self._fill(self.env.prompt_remark, remark=remark) if remark else ""

    def _history(self, turns: Sequence[Call], shown_turns: int, whole_observations: int) -> str:
        """Returns the last `shown_turns` turns. Only the last `whole_observations` keep all of their observations."""
        limit = self.env.cut_characters
        lines = []
        for index in range(max(len(turns) - shown_turns, 0), len(turns)):
            action = turns[index].argument
            observation = turns[index].observation
            if index < len(turns) - whole_observations and len(observation) > limit:
                observation = observation[:limit] + "..."
            lines.append(self._fill(self.env.prompt_turn, number=index + 1, action=action, observation=observation))
        return "".join(lines)

    def _outcome(self, episode: Episode) -> str:
        if not self.reveal_outcome:
            return ""
        return self._fill(self.env.prompt_won if episode.success else self.env.prompt_lost)


def _actions(episode: Episode) -> list[Call]:
    return [turn for turn in episode.turns if turn.action != "reflect"]
