"""Running an agent for one rollout: in the engine, or with a script in the model's place."""

import inspect
from collections.abc import Callable
from typing import Any

from mrsearch_jax.agents.play import Overflow, Play, RolloutSpec
from mrsearch_jax.agents.relay import relay
from mrsearch_jax.agents.scoring import checked_signals, number
from mrsearch_jax.agents.trajectory import Episode, Trajectory, Watch
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Agent, Call, Generate, Score, UseTool

Script = Callable[[Play, Generate], Call | None]  # None ends the rollout there


def rollout(spec: RolloutSpec, question: Question, watch: Watch | None = None) -> Agent[Trajectory]:
    """It does nothing until it is started."""
    return (yield from _run(spec, Play(spec, question, watch)))


def _run(spec: RolloutSpec, play: Play) -> Agent[Trajectory]:
    part, trajectory, episodes = spec.agent, play.trajectory, play.trajectory.episodes
    agent = part.run(part.value, play)
    part.require(inspect.isgenerator(agent), "an agent must be a generator, which writes `yield from`", agent)
    try:
        yield from agent if part.built_in else relay(part, agent)
        play.check_nothing_forgotten()
        if not play.episode or play.episode < len(episodes):
            raise part.broke(f"it must end each episode with `yield from play.finish(answer)`, and left {play.episode}")
        episodes[-1].turns[-1].solved |= len(episodes) < spec.settings.episodes
    except Overflow:
        trajectory.overflowed = True
        if play.episode < len(episodes):
            yield from play.finish(None)
        while len(episodes) < spec.settings.episodes:
            episodes.append(Episode(success=False if play.game else None))
    for writer in [each for each in (part, spec.reward) if each and not each.built_in][:1]:
        for episode in filter(lambda episode: episode.turns, episodes):
            for call in episode.turns:
                call.reward, call.signals = (
                    number(writer, "a reward", call.reward),
                    checked_signals(writer, call.signals),
                )
            episode.reward = sum(call.reward for call in episode.turns)
    return trajectory


def scripted(spec: RolloutSpec, question: Question, script: Script) -> Trajectory:
    """The real agent and tools without a model, so that contexts are exactly those of RL. Every score is 0."""
    play = Play(spec, question)
    agent = _run(spec, play)
    reply: Any = None
    while True:
        try:
            request = agent.send(reply)
        except StopIteration:
            return play.trajectory
        if isinstance(request, Generate):
            if (reply := script(play, request)) is None:
                return play.trajectory
        elif isinstance(request, Score):
            reply = (0.0,) * len(request.ids)
        else:
            assert isinstance(request, UseTool), "only a sampler can search on the devices"
            reply = request.tool([request.argument])[0]


def fits(spec: RolloutSpec, question: Question) -> bool:
    """Whether the first call has any room."""
    return not scripted(spec, question, lambda *_: None).overflowed
