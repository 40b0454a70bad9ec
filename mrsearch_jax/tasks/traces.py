"""Demonstrations for the warm start from a file: an evaluation's trajectories, or chat messages."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mrsearch_jax.agents.play import Cast, Play
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.agents.tools import Batched
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.engine.requests import Call, Generate
from mrsearch_jax.errors import UserError
from mrsearch_jax.paths import reachable
from mrsearch_jax.plugins.resolver import Part
from mrsearch_jax.progress import note


def read_traces(source: str, cast: Cast, min_reward: float) -> list[list[Call]]:
    """Those whose last episode earned `min_reward`. Messages are all taken, unless they come with a lower `reward`."""
    lessons, count = [], 0
    with reachable(source).open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            count += 1
            try:
                row = json.loads(line)
                if "messages" in row:
                    reward, calls = row.get("reward", min_reward), _from_messages(cast, row["messages"])
                else:
                    trace = Trajectory.from_json(row)
                    reward, calls = trace.episodes[-1].reward, _replayed(cast, trace)
                if reward >= min_reward and (lesson := list(calls)):
                    lessons.append(lesson)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise UserError(
                    f"{source}, line {number}: this is neither a trajectory nor chat messages: {error!r:.200}"
                ) from error
    if not lessons:
        raise UserError(
            f"none of the {count} traces in {source} both reaches config.warm_start.min_reward, {min_reward:g}, "
            "and fits config.context_tokens and config.agent.turn_tokens"
        )
    note(f"The warm start learns from {len(lessons)} of the {count} traces in {source}.")
    return lessons


def _replayed(cast: Cast, trace: Trajectory) -> Iterator[Call]:
    """Through this run's agent, prompts and tokenizer, with the replies that the trace had.

    It ends where the agent's calls part from the trace's, or a text does not fit: half an action is no lesson.
    """
    turns = [(n, call) for n, episode in enumerate(trace.episodes) for call in episode.turns]
    written: list[Call] = []

    def write(_: Play, request: Generate) -> Call | None:
        if len(written) == len(turns):
            return None
        episode, call = turns[len(written)]
        ids = cast.chat.encode(call.text)
        if (episode, call.action == "reflect") != (request.episode, request.reflection):
            return None
        if not 0 < len(ids) <= request.max_tokens:
            return None
        written.append(Call.of(request, ids))
        return written[-1]

    def reply(_: list[str]) -> list[Any]:
        call = turns[len(written) - 1][1]
        return [call.observation or call.hits]

    tools = {
        name: Batched(Part(dataclasses.replace(tool.part.value, function=reply), name), tool.observer)
        for name, tool in cast.tools.items()
    }
    scripted(dataclasses.replace(cast, tools=tools), trace.question, write)
    yield from (call for call in written if not call.invalid)


def _from_messages(cast: Cast, messages: Sequence[Mapping[str, str]]) -> Iterator[Call]:
    """The assistant's are learnt. Whatever comes between two of them is one user message."""
    chat, context, waiting = cast.chat, tuple[int, ...](), []
    for message in messages:
        if not isinstance(text := message["content"], str):
            raise TypeError("a message's content must be text")
        if message["role"] != "assistant":
            waiting.append(text)
            continue
        if waiting or not context:
            context += (chat.follow_up if context else chat.opening)("\n\n".join(waiting))
        ids, waiting = chat.encode(text), []
        ends_itself = text.endswith(tuple(f"</{tag}>" for tag in cast.tags))
        target = ids if ends_itself else (*ids, min(chat.end_tokens))
        if len(context + target) > cast.settings.context_tokens:
            return
        yield Call.of(Generate(context, len(target)), target)
        context += ids
