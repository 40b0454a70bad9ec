"""The one value that passes from sampling to credit and the update. It lives on the host, as all tokens do."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from jax.sharding import Mesh

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.engine.packing import Segment
from mrsearch_jax.engine.requests import Agent, Call, Rollout
from mrsearch_jax.runtime import multihost

Groups = Sequence[Sequence[Agent]]  # for each question, the agents of its rollouts


@dataclass
class Rollouts:
    """This host's share of a batch of groups. Each data shard has a run of whole groups.

    Sampling fills it with calls. A teacher or an earlier step can supply them instead.
    """

    by_shard: dict[int, list[Rollout]]
    is_played: bool = False  # the calls are there already, so there is nothing to sample
    stale: frozenset[int] = frozenset()  # the indexes of the rollouts that other weights sampled
    counts: Counter[str] = dataclasses.field(default_factory=Counter)  # of the work done on it
    packed: dict[int, list[list[Segment]]] = dataclasses.field(default_factory=dict)  # each shard's present rows

    @classmethod
    def of_agents(cls, groups: Groups, mesh: Mesh, first: int = 0) -> Self:
        """Returns rollouts that are yet to be sampled, numbered from `first`.

        An agent does nothing until it is started, so each host reads and searches for its own share alone.
        """
        members = ((group, agent) for group, agents in enumerate(groups) for agent in agents)
        rollouts = [Rollout(index, group, agent) for index, (group, agent) in enumerate(members, first)]
        return cls(_deal(rollouts, len(groups), mesh))

    @classmethod
    def of_calls(cls, groups: Sequence[Sequence[list[Call]]], group_size: int, mesh: Mesh) -> Self:
        """Returns rollouts that have been played. A group may have fewer than `group_size`, or none."""
        rollouts = [
            Rollout(group * group_size + member, group, _finished(), calls)
            for group, members in enumerate(groups)
            for member, calls in enumerate(members)
        ]
        return cls(_deal(rollouts, len(groups), mesh), is_played=True)

    def __iter__(self) -> Iterator[Rollout]:
        return (rollout for share in self.by_shard.values() for rollout in share)

    def all_results(self, with_tokens: bool = False) -> list[Trajectory]:
        """Returns the trajectories of every host, in the order of the batch.

        Unless they are wanted `with_tokens`, they travel without their contexts, which are a thousand times their size.
        """
        own = {rollout.index: rollout.result for rollout in self}
        if multihost.count() > 1 and not with_tokens:
            shares = multihost.gather({index: trajectory.to_json() for index, trajectory in own.items()})
            shares = [{index: Trajectory.from_json(stored) for index, stored in share.items()} for share in shares]
        else:
            shares = multihost.gather(own)
        return [result for _, result in sorted(pair for share in shares for pair in share.items())]


def shard_of(group: int, groups: int, mesh: Mesh) -> int:
    """Returns the data shard of a group in a batch of so many."""
    return group // -(-groups // mesh.shape["data"])


def _deal(rollouts: Sequence[Rollout], groups: int, mesh: Mesh) -> dict[int, list[Rollout]]:
    return {
        shard: [rollout for rollout in rollouts if shard_of(rollout.group, groups, mesh) == shard]
        for shard in multihost.local_shards(mesh)
    }


def _finished() -> Agent[None]:
    yield from ()
