"""Runs an agent for one rollout, either in the engine or with a script in the model's place."""

import inspect
from collections.abc import Callable
from typing import Any, cast

from mrsearch_jax.agents import rebuilt_contexts
from mrsearch_jax.agents.play import Play, run_guarded
from mrsearch_jax.agents.scoring import settle
from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.agents.trajectory import Trajectory, Watch
from mrsearch_jax.data.types import Question
from mrsearch_jax.engine.requests import Agent, Call, Generate, Score, UseTool, on_a_worker

Script = Callable[[Play, Generate], Call | None]  # it writes the model's next call. None ends the rollout there


def rollout(spec: RolloutSpec, question: Question, watch: Watch | None = None) -> Agent[Trajectory]:
    """Returns the generator that plays one rollout. It does nothing, not even make a game, until it is started."""
    return (yield from play_through(spec, Play(spec, question, watch)))


def play_through(spec: RolloutSpec, play: Play) -> Agent[Trajectory]:
    """Runs the agent to its end, and returns its trajectory with all its paths."""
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
        settle(users_parts[0].broke, trajectory, spec.chat)
    if spec.records_contexts:
        # This is not left to a worker thread, or the order of sampling would depend on which rollouts are logged.
        rebuilt_contexts.record(spec.chat, trajectory)
    return trajectory


def scripted(spec: RolloutSpec, question: Question, script: Script) -> Trajectory:
    """Plays the real agent and tools without a model, so that the contexts are exactly those of RL. Scores are 0."""
    play = Play(spec, question)
    agent = play_through(spec, play)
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
