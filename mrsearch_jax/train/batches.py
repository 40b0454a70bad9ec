"""A step's questions, and what becomes of each group of rollouts when it ends."""

from collections.abc import Sequence

import numpy as np

from mrsearch_jax.agents.play import RolloutSpec
from mrsearch_jax.agents.player import rollout
from mrsearch_jax.agents.scoring import floor_silence
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.fields import Config
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Agent, Call, Generate, Rollout
from mrsearch_jax.workdir.scores import padded


def batch_indices(count: int, batch: int, seed: int, step: int) -> list[int]:
    """Step 1 takes the first batch of an endless stream of shuffled epochs, so there is no iterator to restore."""
    start = (step - 1) * batch
    epochs = range(start // count, (start + batch - 1) // count + 1)
    stream = np.concatenate([np.random.default_rng([seed, epoch]).permutation(count) for epoch in epochs])
    return stream[start % count :][:batch].tolist()


class Batch:
    def __init__(self, config: Config, spec: RolloutSpec, step: int, spares: Sequence[Question] = ()) -> None:
        """Under `config.resample`, a question that taught nothing gives way to one of `spares`."""
        self._config, self._spec, self._step, self._spares = config, spec, step, spares
        self.discarded: dict[int, list[list[Trajectory]]] = {}  # by group, on this host

    def agents(self, question: Question) -> list[Agent]:
        return [rollout(self._spec, question) for _ in range(self._config.group_size)]

    def on_group(self, members: Sequence[Rollout]) -> list[Agent] | None:
        config, place, group = self._config, members[0].group, [member.result for member in members]
        if self._spec.reward and not config.silence_may_pay:
            floor_silence(group)
        if self._spares and len(before := self.discarded.get(place, [])) < config.resample and self._all_agree(group):
            self.discarded[place] = [*before, group]
            # By its place and not by when it ended, so that a run repeats and resumes exactly.
            rng = np.random.default_rng([config.seed, self._step, place, len(before)])
            return self.agents(self._spares[int(rng.integers(len(self._spares)))])
        for member in members:  # credit sees only calls, so an empty one carries the reward of an unplayed episode
            unplayed = [(n, e.reward) for n, e in enumerate(member.result.episodes) if e.reward and not e.turns]
            member.calls += [Call(reward=reward, request=Generate((), 0, episode=n)) for n, reward in unplayed]
        return None

    def _all_agree(self, group: Sequence[Trajectory]) -> bool:
        return len({tuple(episode.reward for episode in padded(t, self._config.episodes)) for t in group}) == 1
