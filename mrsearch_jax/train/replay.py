"""From the groups that `Trainer.rollout` returned, perhaps filtered or edited, back to `Rollouts` for an update."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.scoring import settle_signals
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.fields import Config
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.errors import UserError
from mrsearch_jax.step.parts import TracedParts
from mrsearch_jax.step.rollouts import Rollouts
from mrsearch_jax.train.batches import Group, unplayed_calls


class Origin(NamedTuple):
    """What a call was when `rollout` returned it, so that an update can tell what has changed since."""

    weights: str  # a name of the weights that sampled it
    entropy: float  # for each token of its batch
    reward: float
    advantage: float | None


def stamp(groups: Sequence[Group], weights: str, entropy: float) -> None:
    for call in _all_calls(groups):
        call.origin = Origin(weights, entropy, call.reward, call.advantage)


def _all_calls(groups: Sequence[Group]) -> list[Call]:
    return [call for group in groups for trajectory in group for call in trajectory.distinct_calls()]


class Replay:
    """Copies of the user's groups, with their edits settled, laid out as a batch."""

    def __init__(self, groups: Any, config: Config, parts: TracedParts, chat: Chat) -> None:
        self._config = config
        self._chat = chat
        self._parts = parts
        is_nested = isinstance(groups, Sequence) and all(isinstance(group, Sequence) for group in groups)
        if not is_nested or not all(isinstance(each, Trajectory) for group in groups for each in group):
            raise UserError(f"update takes a list of groups, each a list of trajectories, not {groups!r:.100}")
        self.groups = [self._copy_group(group, number) for number, group in enumerate(groups) if group]
        if not self.groups:
            raise UserError("update was given no trajectory. If a filter may leave none, sample again")
        per_step = config.questions_per_step
        self.size = per_step * math.ceil(len(self.groups) / per_step)  # few sizes, so few compilations

    def rollouts(self, mesh: Mesh, weights: str) -> Rollouts:
        """Returns this host's share. `weights` names those of now."""
        group_size = self._config.group_size
        calls = [[[*each.distinct_calls(), *unplayed_calls(each)] for each in group] for group in self.groups]
        rollouts = Rollouts.of_calls(calls + [[]] * (self.size - len(calls)), group_size, mesh)
        stale = (r.index for r in rollouts if any(call.tokens and call.origin.weights != weights for call in r.calls))
        return dataclasses.replace(rollouts, stale=frozenset(stale))

    def sampling_metrics(self) -> dict[str, float]:
        """Returns the figures that only the sampler knew."""
        calls = _all_calls(self.groups)
        tokens = max(sum(call.tokens for call in calls), 1)
        return {
            "entropy": sum(call.origin.entropy * call.tokens for call in calls) / tokens,
            "log_prob": sum(sum(call.log_probs) for call in calls) / tokens,
        }

    def _copy_group(self, group: Sequence[Trajectory], number: int) -> Group:
        size = self._config.group_size
        if len(group) > size:
            raise UserError(f"group {number} has {len(group)} trajectories, and config.group_size is {size}")
        # Credit compares a whole group. What is left of a group keeps the advantages that it had there.
        is_credited = len(group) == size or self._parts.has_critic
        return [self._copy(each, f"trajectory {n} of group {number}", is_credited) for n, each in enumerate(group)]

    def _copy(self, trajectory: Trajectory, place: str, is_credited: bool) -> Trajectory:
        copies: dict[int, Call] = {}  # by the id of the original, which several paths may share
        paths = []
        for branch, path in enumerate(trajectory.paths()):
            for call in path.turns():
                self._check(call, place)
                blank: Any = {"branch": branch, "paths": 0, "rescored": (), "values": (), "token_advantages": ()}
                copies.setdefault(id(call), dataclasses.replace(call, **blank)).paths |= 1 << branch
            episodes = [dataclasses.replace(e, turns=[copies[id(call)] for call in e.turns]) for e in path.episodes]
            for original, episode in zip(path.episodes, episodes, strict=True):
                if original.turns:
                    episode.turns[-1].reward = original.turns[-1].reward + _added_reward(original, place)
                    episode.reward = sum(call.reward for call in episode.turns)
            paths.append(dataclasses.replace(path, episodes=episodes, branches=[]))
        paths[0].branches = paths[1:]
        calls = len(copies) + len(unplayed_calls(paths[0]))
        if calls > self._parts.max_calls or len(paths) > self._parts.branches:
            raise UserError(f"{place} has more calls or paths than this trainer's agent can have")
        for call in copies.values():
            settle_signals(lambda rule: UserError(f"in {place}, {rule}"), call, self._chat)
            self._settle_advantage(call, place, is_credited)
        return paths[0]

    def _check(self, call: Call, place: str) -> None:
        if call.origin is None:
            raise UserError(f"{place} is not from trainer.rollout(), which alone keeps the tokens that were sampled")
        if not call.tokens == len(call.ids) == len(call.log_probs):
            raise UserError(f"{place} has a call whose tokens, ids and log_probs differ in number")
        if len(call.context) + call.tokens > self._config.context_tokens:
            raise UserError(f"{place} is longer than config.context_tokens, {self._config.context_tokens}")
        if call.request.episode >= self._config.episodes:
            raise UserError(f"{place} has more episodes than config.episodes, {self._config.episodes}")
        for name, value in {"reward": call.reward, "advantage": call.advantage or 0}.items():
            _check_number(value, f"a call's {name} in {place}")

    def _settle_advantage(self, call: Call, place: str, is_credited: bool) -> None:
        """Leaves the call an advantage only if that is to stand. The step's estimator fills in the others."""
        is_set = call.advantage is not None and call.advantage != call.origin.advantage
        if is_set and self._parts.has_critic:
            raise UserError(f"{place} has an advantage of yours, but under the estimator gae each token has its own")
        if is_credited and not is_set:
            call.advantage = None
        elif not is_set and (call.advantage is None or call.reward != call.origin.reward):
            raise UserError(
                f"{place} needs new credit, but its group is not whole. Keep all {self._config.group_size} "
                "trajectories, or set each call's advantage"
            )


def _added_reward(episode: Any, place: str) -> float:
    """Returns what an edit of the episode's own `reward` adds to the sum of its calls'."""
    _check_number(episode.reward, f"an episode's reward in {place}")
    before = sum(call.origin.reward for call in episode.turns)
    now = sum(call.reward for call in episode.turns)
    if any(math.isclose(episode.reward, total, abs_tol=1e-9) for total in (before, now)):
        return 0.0
    if now != before:
        raise UserError(f"{place} has an episode whose reward and whose calls' rewards were both edited, and disagree")
    return episode.reward - now


def _check_number(value: Any, what: str) -> None:
    if not (isinstance(value, numbers.Real | np.bool_) and abs(float(value)) <= float(np.finfo(np.float32).max)):
        raise UserError(f"{what} must be a finite number, not {value!r:.100}")
