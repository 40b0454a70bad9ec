"""Reads demonstrations for the warm start from a file of an evaluation's trajectories, or of chat messages."""

import dataclasses
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mrsearch_jax.agents.call_formats import parse_action, until_stop
from mrsearch_jax.agents.chat import Tokens
from mrsearch_jax.agents.observations import BLANKS, Observation
from mrsearch_jax.agents.play import Play
from mrsearch_jax.agents.player import scripted
from mrsearch_jax.agents.running_tools import ToolRunner
from mrsearch_jax.agents.spec import RolloutSpec
from mrsearch_jax.agents.tools import Tool, schema_of
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.data.fields import BadRecord, Record, as_text, with_field_names
from mrsearch_jax.data.layouts import Layout
from mrsearch_jax.data.messages import Message, read_messages
from mrsearch_jax.data.records import read_records
from mrsearch_jax.engine.requests import Call, Generate, Use
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.runtime.paths import bucket_errors
from mrsearch_jax.runtime.progress import note, warn
from mrsearch_jax.runtime.templates import fill

_TRACES = Layout(
    {"messages": "messages conversations conversation", "reward": "reward", "system": "system systemprompt"},
    required=("messages",),
    wrappers=("data",),
)
_START_OF_NATIVE_CALL = re.compile(r'<tool_call>|<\|python_tag\|>|\{\s*"name"')
_CLOSING_TAG = re.compile(r"</(\w+)>")


def read_traces(source: str, spec: RolloutSpec, min_reward: float) -> list[list[Call]]:
    """Returns the calls to learn from each trace that earned `min_reward`. Messages without a `reward` all count."""
    lessons: list[list[Call]] = []
    rejected: list[str] = []  # the turns of chat messages that the agent would not accept
    total = 0
    rewarded = 0
    with bucket_errors(source):
        for place, record in read_records(source, _TRACES):
            reward, lazy_calls = _read_trace(place, record, spec, rejected)
            total += 1
            if reward is None or reward >= min_reward:
                rewarded += 1
                if calls := list(lazy_calls):
                    lessons.append(calls)

    if rejected:
        warn(f"{source}: {len(rejected)} turns that the agent would reject are not learnt, such as {rejected[0]!r:.99}")
    if not total:
        raise UserError(f"{source}: there are no traces in it")
    if not rewarded:
        raise UserError(f"none of the {total} traces in {source} reaches config.warm_start.min_reward, {min_reward:g}")
    if not lessons:
        raise UserError(
            f"no trace in {source} has a valid call that fits config.context_tokens and config.agent.turn_tokens"
        )
    note(
        f"The warm start learns from {len(lessons)} of the {total} traces in {source}: "
        f"{total - rewarded} earned too little, and {rewarded - len(lessons)} have no valid call that fits."
    )
    return lessons


def _read_trace(
    place: str, record: Record, spec: RolloutSpec, rejected: list[str]
) -> tuple[float | None, Iterator[Call]]:
    """Returns a trace's reward, if it has one, and its calls, which cost nothing until they are asked for."""
    try:
        if "episodes" in record:
            trace = _read_trajectory(record)
            return float(trace.episodes[-1].reward), _replay(spec, trace)
        messages = _read_conversation(record)
        reward = _TRACES.get(with_field_names(record), "reward")
        return None if reward is None else float(reward), _from_messages(spec, messages, rejected)
    except BadRecord as error:
        raise UserError(f"{place}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{place}: this is neither a trajectory nor chat messages: {error!r:.200}") from None


def _with_end_token(spec: RolloutSpec, ids: Tokens) -> Tokens:
    return ids if ids and ids[-1] in spec.chat.end_tokens else (*ids, spec.chat.end_of_turn)


# Trajectories.


def _read_trajectory(record: Record) -> Trajectory:
    trace = Trajectory.from_json(record)
    texts = [trace.question.question]
    for call in trace.turns():
        texts += [call.text, call.observation]
        texts += [text for hit in call.hits for text in (hit.title, hit.text)]
    if not all(isinstance(text, str) for text in texts):
        raise BadRecord("the question, a turn's text and observation, and a passage's title and text must be text")
    return trace


def _replay(spec: RolloutSpec, trace: Trajectory) -> Iterator[Call]:
    """Plays a trace through this run's agent, prompts and tokenizer, with its own replies. Yields the valid calls.

    It ends where the agent's calls part from the trace's, or where a text does not fit: half an action is no lesson.
    """
    recorded = [(index, call) for index, episode in enumerate(trace.episodes) for call in episode.turns]
    written: list[Call] = []
    replies: list[Any] = []  # to the last call

    def write(_: Play, request: Generate) -> Call | None:
        if len(written) == len(recorded):
            return None
        episode, call = recorded[len(written)]
        if episode != request.episode or (call.action == "reflect") != request.reflection:
            return None
        text = _in_our_format(spec, call)
        ids = spec.calls.taught(text)
        if len(ids) > request.max_tokens:
            return None
        has_ended = call.cut or any(stop in text for stop in request.stops)
        if not (ids and has_ended):
            ids = _with_end_token(spec, ids)
        replies[:] = [text or hits for _, text, hits in call.split_replies()]
        written.append(Call.of(request, ids[: request.max_tokens]))
        return written[-1]

    def next_reply(_: list[str]) -> list[Any]:
        return [replies.pop(0) if len(replies) > 1 else replies[0]]

    tools = {
        name: ToolRunner(Part(Tool(name, "", next_reply), name), runner.observer) for name, runner in spec.tools.items()
    }
    scripted(dataclasses.replace(spec, tools=tools), trace.question, write)
    for ours, (_, theirs) in zip(written, recorded, strict=False):
        if not (ours.invalid or theirs.invalid):
            yield ours


def _in_our_format(spec: RolloutSpec, call: Call) -> str:
    """Returns the call's text in this run's format of calls, which may not be the trace's."""
    if not call.uses or spec.calls.uses(call.text, spec.actions):
        return spec.calls.write(call.text)
    said = _START_OF_NATIVE_CALL.split(call.text)[0]
    uses = [use for use in call.uses if use.tool in spec.tools]
    return spec.calls.write(said, uses[: spec.calls.most_uses])


# Chat messages.


def _read_conversation(record: Record) -> list[Message]:
    fields = with_field_names(record)
    given = _TRACES.get(fields, "messages")
    if given is None:
        raise BadRecord(f"a trace needs `episodes` or `messages`, and this has {', '.join(record)[:200]}")
    messages = read_messages(json.loads(given) if isinstance(given, str) else given)  # a table's cell is text
    system = _TRACES.get(fields, "system")
    if system and not any(message.role == "system" for message in messages):
        messages.insert(0, Message("system", as_text(system, "system prompt")))
    return messages


def _from_messages(spec: RolloutSpec, messages: Sequence[Message], rejected: list[str]) -> Iterator[Call]:
    """Yields the assistant's turns as calls, each with the context that it would have had in RL."""
    chat = spec.chat
    context: Tokens = ()
    # What has come since the assistant's last turn. All but the tools' replies makes one user message.
    replies: list[Observation] = []
    user_texts: list[str] = []
    for message in _with_replies_apart(spec, _with_calls_written(spec, messages)):
        if message.role in spec.tools:
            replies.append(spec.tools[message.role].observer(message.text, BLANKS))
            continue
        if message.role != "assistant":
            user_texts.append(message.text)
            continue

        added = spec.calls.joined(replies) if replies else ()
        if not context:
            added += chat.opening("\n\n".join(user_texts))
        elif user_texts:
            added += chat.follow_up("\n\n".join(user_texts))
        context += spec.calls.without_unused_turns(added)
        replies = []
        user_texts = []

        target = spec.calls.taught(spec.calls.write(message.text))
        if not message.text.endswith(tuple(f"</{tag}>" for tag in spec.tags)):
            target = _with_end_token(spec, target)
        if len(context) + len(target) > spec.settings.context_tokens:
            return
        if message.is_lesson and _is_accepted(spec, message.text):
            yield Call.of(Generate(context, len(target)), target)
        elif message.is_lesson:
            rejected.append(message.text)
        context += chat.written(target)


def _with_calls_written(spec: RolloutSpec, messages: Sequence[Message]) -> Iterator[Message]:
    """Writes `tool_calls` as text, and gives each reply its tool's name for a role. In tags, each call is a turn."""
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        uses = [use for name, arguments in message.calls if (use := _use_of(spec, name, arguments))]
        if len(uses) < len(message.calls):  # the rest of the trace would rest on a tool that this agent lacks
            yield message._replace(text=f"{message.text}<tool_call>{message.calls}</tool_call>", calls=())
            return
        if not uses:
            yield message
        for start in range(0, len(uses), spec.calls.most_uses):
            turn = uses[start : start + spec.calls.most_uses]
            yield message._replace(text=spec.calls.write("" if start else message.text, turn))
            for use in turn:
                if waiting and waiting[0].role == "tool":
                    yield Message(use.tool, waiting.popleft().text)


def _use_of(spec: RolloutSpec, name: Any, arguments: Any) -> Use | None:
    """Returns a trace's call without the null arguments that its tool does not require.

    Parquet and Arrow give every call the arguments of all the others, as nulls, and so do files made from them.
    """
    if isinstance(arguments, dict) and isinstance(name, str) and name in spec.tools:
        required = schema_of(spec.tools[name].part.value)["function"]["parameters"].get("required", ())
        arguments = {
            key: _without_nulls(value) for key, value in arguments.items() if value is not None or key in required
        }
    return spec.calls.use_of(name, arguments)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _is_accepted(spec: RolloutSpec, text: str) -> bool:
    """Returns whether the agent would take `text` as a turn."""
    if spec.calls.uses(text, spec.actions):
        return True
    tags = [*spec.tags, *spec.tools]
    action, argument = parse_action(text, tags)
    if action == "invalid" and (spec.agent.built_in or any(f"<{tag}>" in text for tag in tags)):
        return False  # only an agent of the user's can ask for plain text
    if action == "search" and action not in spec.tools:
        return False
    # A block in any other tags is another agent's call, or the reply to one.
    prompted = set(_CLOSING_TAG.findall(spec.prompts.question)) - set(_CLOSING_TAG.findall(spec.prompts.observation))
    return set(_CLOSING_TAG.findall(text.replace(argument, ""))) <= {*tags, *prompted, "think"}


def _with_replies_apart(spec: RolloutSpec, messages: Iterable[Message]) -> Iterator[Message]:
    """Makes each reply to a call in tags a message, with the tool's name for a role.

    In the file, such a reply may be the next message, or may stand within the assistant's own.
    """
    wrapped_replies, bare_reply = _reply_patterns(spec)
    tool = ""  # whose reply is due
    for message in messages:
        if message.calls or message.role in spec.tools:  # these were apart in the file
            yield Message(message.role, message.text, message.is_lesson)
            continue
        patterns = wrapped_replies
        rest = message.text.strip()
        while rest:
            reply = next(filter(None, (pattern.match(rest) for pattern in patterns)), None) if tool else None
            if reply:
                speaker = tool
                text = reply["reply"].strip()
                rest = rest[reply.end() :].strip()
            elif message.role == "assistant":
                speaker = "assistant"
                text = until_stop(rest, [f"</{name}>" for name in spec.tools])
                rest = rest[len(text) :].strip()
                patterns = [*wrapped_replies, bare_reply]
            else:
                speaker = tool or ("user" if message.role == "tool" else message.role)
                text = rest
                rest = ""
            tool = next((name for name in spec.tools if speaker == "assistant" and text.endswith(f"</{name}>")), "")
            yield Message(speaker, text, message.is_lesson)


def _reply_patterns(spec: RolloutSpec) -> tuple[list[re.Pattern[str]], re.Pattern[str]]:
    """Returns the patterns of a reply in our wrapper or in other tags, and of one that runs to the next action."""
    before, _, after = spec.prompts.observation.partition("{passages}")
    opening = re.escape(fill(before, **BLANKS, passages="").strip())
    closing = re.escape(fill(after, **BLANKS, passages="").strip())
    ours = "|".join([*spec.tags, *spec.tools, "think"])
    wrapped = [rf"{opening}(?P<reply>.*?){closing}"] if opening and closing else []
    wrapped.append(rf"<(?!(?:{ours})>)(\w+)[^<>]*>(?P<reply>.*?)</\1>")
    bare = rf"(?!<(?:{ours})>)(?P<reply>.+?)(?=<(?:{ours})>|\Z)"
    return [re.compile(pattern, re.DOTALL) for pattern in wrapped], re.compile(bare, re.DOTALL)
