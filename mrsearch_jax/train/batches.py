"""A step's batch: which questions it asks, and what becomes of each group of rollouts when it ends."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mrsearch_jax.agents.group_reward import rewarded_together
from mrsearch_jax.agents.player import rollout
from mrsearch_jax.agents.scoring import floor_silence
from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.fields import Config
from mrsearch_jax.data import Question
from mrsearch_jax.data.mixture import Mixture
from mrsearch_jax.engine.requests import Agent, Call, Generate, Rollout
from mrsearch_jax.runtime import multihost
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.workdir.outcomes import Outcome
from mrsearch_jax.workdir.scores import final_scores, padded

Group = list[Trajectory]


class History(NamedTuple):
    """For each training question, sums over all its rollouts so far."""

    rollouts: np.ndarray
    successes: np.ndarray  # exact matches of the final answer, or games won; see `_success`
    reward: np.ndarray  # of the last episode


def choose_questions(
    curriculum: Part | None, config: Config, questions: Mixture, step: int, outcomes: Sequence[Sequence[Outcome]]
) -> list[list[int]]:
    """Returns, for each group of a step, the position of its question and then those of its `resample` spares.

    They depend on nothing but the arguments, so a run repeats and resumes exactly.
    """
    count = config.questions_per_step
    if curriculum:
        table = np.array([outcome for of_step in outcomes for outcome in of_step]).reshape(-1, len(Outcome._fields))
        history = History(*(np.bincount(table[:, 0].astype(int), column, len(questions)) for column in table.T[1:]))
        ask = functools.partial(curriculum.trace, questions, count, history=history, step=step, options=config.options)
        rng = np.random.default_rng([config.seed, step])
        rounds = [_checked(curriculum, ask(rng=rng), count, len(questions)) for _ in range(1 + config.resample)]
        return [list(positions) for positions in zip(*rounds, strict=True)]

    def spare(group: int, number: int) -> int:
        return questions.draw(np.random.default_rng([config.seed, step, group, number]))

    first = questions.batch(count, config.seed, step)
    return [[position, *(spare(group, n) for n in range(config.resample))] for group, position in enumerate(first)]


def _checked(curriculum: Part, chosen: Sequence[int], count: int, questions: int) -> list[int]:
    chosen = list(chosen) if isinstance(chosen, Sequence) or np.ndim(chosen) == 1 else chosen
    is_valid = isinstance(chosen, list) and all(isinstance(x, int | np.integer) and 0 <= x < questions for x in chosen)
    rule = f"a curriculum must return {count} positions among the {questions} questions"
    curriculum.require(is_valid and len(chosen) == count, rule, chosen)
    return list(map(int, chosen))


class Batch:
    def __init__(
        self, config: Config, spec: RolloutSpec, questions: Sequence[Sequence[Question]], is_returned: bool = False
    ) -> None:
        """Each group has a question, and perhaps spares that take its place in turn while all its rewards agree.

        Unless the batch `is_returned` to the user, nobody reads more of it than the rollouts that are logged.
        """
        self._is_returned = is_returned
        self._config = config
        self._spec = spec
        self._questions = questions
        self._discarded: dict[int, list[Group]] = {}  # by group, on this host

    def agents(self) -> list[list[Agent]]:
        return [self._agents_for(place, first) for place, (first, *_) in enumerate(self._questions)]

    def _agents_for(self, place: int, question: Question) -> list[Agent]:
        size = self._config.group_size
        is_read = self._is_returned or place * size < self._config.logged_trajectories
        spec = dataclasses.replace(self._spec, records_contexts=is_read)
        if spec.group_reward:
            return rewarded_together(spec, spec.group_reward, question, size)
        return [rollout(spec, question) for _ in range(size)]

    def on_group(self, members: Sequence[Rollout]) -> list[Agent] | None:
        """Settles the rewards of a group that has ended. Returns the agents that replace it, if any do."""
        place = members[0].group
        group = [member.result for member in members]
        if self._spec.reward and not self._config.silence_may_pay:
            floor_silence(group)
        discarded = self._discarded.setdefault(place, [])
        spares = self._questions[place][1 + len(discarded) :]
        if spares and self._all_agree(group):
            discarded.append(group)
            return self._agents_for(place, spares[0])
        for member in members:
            member.calls += unplayed_calls(member.result)
        return None

    def _all_agree(self, group: Group) -> bool:
        paths = (path for trajectory in group for path in trajectory.paths())
        return len({tuple(episode.reward for episode in padded(path, self._config.episodes)) for path in paths}) == 1

    def draws(self, groups: Sequence[Group]) -> list[list[Group]]:
        """Returns, for each of the `groups` that stayed, all that were played in its place, itself last."""
        shares = multihost.gather(self._discarded) if self._config.resample else []
        discarded = {place: each for share in shares for place, each in share.items()}
        return [[*discarded.get(place, []), group] for place, group in enumerate(groups)]


def unplayed_calls(trajectory: Trajectory) -> list[Call]:
    """Returns an empty call to carry the reward of each episode that never ran, because credit sees only calls."""
    return [
        Call(reward=episode.reward, branch=branch, paths=1 << branch, request=Generate((), 0, episode=number))
        for branch, path in enumerate(trajectory.paths())
        for number, episode in enumerate(path.episodes)
        if episode.reward and not episode.turns
    ]


def _success(path: Trajectory) -> float:
    """Returns the exact match. Without a gold answer, it returns the last reward, held between 0 and 1."""
    return final_scores(path)[0] if path.has_gold else min(max(path.episodes[-1].reward, 0), 1)


def outcomes_of(positions: Sequence[Sequence[int]], draws: Sequence[Sequence[Group]]) -> list[Outcome]:
    """Returns how each question that was played has fared. A rollout that branches counts as the mean of its paths."""

    def outcome(position: int, group: Group) -> Outcome:
        means = [np.mean([(_success(p), p.episodes[-1].reward) for p in t.paths()], axis=0) for t in group]
        return Outcome(position, len(group), *np.sum(means, axis=0).tolist())

    return [
        outcome(*pair) for own, played in zip(positions, draws, strict=True) for pair in zip(own, played, strict=False)
    ]
