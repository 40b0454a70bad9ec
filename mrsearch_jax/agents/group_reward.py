"""Plays a question's rollouts under `config.group_reward`, which sees them all once they have ended.

The last rollout to end runs it before returning. So the engine needs no notion of it: its work goes to a worker thread
and its scores to the device, like those of any rollout, while other groups go on sampling.
"""

from mrsearch_jax.agents.play import Play
from mrsearch_jax.agents.player import play_through
from mrsearch_jax.agents.scoring import checked_numbers, settle
from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.data.types import Question
from mrsearch_jax.engine.requests import Agent
from mrsearch_jax.runtime.parts import Part


def rewarded_together(spec: RolloutSpec, reward: Part, question: Question, size: int) -> list[Agent[Trajectory]]:
    """Returns the agents of one group. They must all take their turns on one thread, as a data shard's do."""
    ended: dict[int, tuple[Play, Trajectory]] = {}

    def member(number: int) -> Agent[Trajectory]:
        play = Play(spec, question)
        trajectory = yield from play_through(spec, play)
        ended[number] = (play, trajectory)
        if len(ended) == size:
            plays, group = zip(*(ended[each] for each in range(size)), strict=True)
            yield from _reward(reward, Play.for_group_reward(reward, plays), group)
        return trajectory

    return [member(number) for number in range(size)]


def _reward(reward: Part, play: Play, group: tuple[Trajectory, ...]) -> Agent[None]:
    # The group is a tuple, because a list that had been sorted in place would give the numbers to the wrong rollouts.
    function = reward.bound(group, question=play.question, options=play.options, play=play)
    returned = yield from play.run_reward(reward, function)
    amounts = checked_numbers(reward.broke, "a group's reward", returned, len(group), "rollouts")
    for trajectory, amount in zip(group, amounts, strict=True):
        settle(reward.broke, trajectory, play.chat)
        _add_to_last_episodes(trajectory, amount)


def _add_to_last_episodes(trajectory: Trajectory, amount: float) -> None:
    """Adds `amount` to the last episode of each path. One that never ran has no call, and holds the reward itself."""
    last_episodes = [path.episodes[-1] for path in trajectory.paths()]
    paid: set[int] = set()  # the ids of calls. A path whose context filled as it branched off ends on a shared one
    for episode in sorted(last_episodes, key=lambda episode: len(episode.turns)):
        if episode.turns and paid.isdisjoint(map(id, episode.turns)):
            episode.turns[-1].reward += amount
            paid.add(id(episode.turns[-1]))
        episode.reward = sum(call.reward for call in episode.turns) if episode.turns else episode.reward + amount
