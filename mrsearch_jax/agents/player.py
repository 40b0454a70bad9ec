"""Runs an agent for one rollout, either in the engine or with a script in the model's place."""

import inspect
from collections.abc import Callable
from typing import Any, cast

from mrsearch_jax.agents.play import Play, run_guarded
from mrsearch_jax.agents.scoring import checked_number, checked_signals
from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.agents.trajectory import Trajectory, Watch
from mrsearch_jax.data.types import Question
from mrsearch_jax.engine.requests import Agent, Call, Generate, Score, UseTool, on_a_worker
from mrsearch_jax.runtime.parts import Part

Script = Callable[[Play, Generate], Call | None]  # it writes the model's next call. None ends the rollout there


def rollout(spec: RolloutSpec, question: Question, watch: Watch | None = None) -> Agent[Trajectory]:
    """Returns the generator that plays one rollout. It does nothing, not even make a game, until it is started."""
    return (yield from _run(spec, Play(spec, question, watch)))


def _run(spec: RolloutSpec, play: Play) -> Agent[Trajectory]:
    agent = spec.agent.run(spec.agent.value, play)
    if not spec.agent.built_in and inspect.isgenerator(agent):
        agent = run_guarded(spec.agent, cast(Agent[Any], agent))
    yield from play.to_the_end(agent)
    if play.game:  # if a rollout is cut short, its game stays open until the task closes
        yield on_a_worker(play.game.close)

    trajectory, *branches = play.paths
    trajectory.branches = branches
    users_parts = [part for part in (spec.agent, spec.reward) if part and not part.built_in]
    if users_parts:
        _settle_users_changes(trajectory, users_parts[0])
    return trajectory


def _settle_users_changes(trajectory: Trajectory, part: Part) -> None:
    """Checks the rewards and signals that a user's code may have set, and brings what depends on them up to date."""
    for call in trajectory.distinct_calls():
        call.reward = checked_number(part, "a reward", call.reward)
        call.signals = checked_signals(part, call.signals)
        call.paths = 0
    for number, path in enumerate(trajectory.paths()):
        for episode in path.episodes:
            if episode.turns:
                episode.reward = sum(call.reward for call in episode.turns)
        for call in path.turns():
            call.paths |= 1 << number


def scripted(spec: RolloutSpec, question: Question, script: Script) -> Trajectory:
    """Plays the real agent and tools without a model, so that the contexts are exactly those of RL. Scores are 0."""
    play = Play(spec, question)
    agent = _run(spec, play)
    reply: Any = None
    while True:
        try:
            request = agent.send(reply)
        except StopIteration as end:
            return end.value
        if isinstance(request, Generate):
            reply = script(play, request)
            if reply is None:
                agent.close()
                if play.game:
                    play.game.close()
                return play.trajectory
        elif isinstance(request, Score):
            reply = (0.0,) * len(request.ids)
        else:
            assert isinstance(request, UseTool), "only a sampler can search on the devices"
            reply = request.tool([request.argument])[0]


def fits(spec: RolloutSpec, question: Question) -> bool:
    """Returns whether the question leaves the first call any room in the context."""
    return not scripted(spec, question, lambda *_: None).overflowed
