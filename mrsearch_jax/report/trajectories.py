"""Scores every stored trajectory, and chooses those that the page shows."""

import json
import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from mrsearch_jax.agents.trajectory import Episode, Trajectory
from mrsearch_jax.data.metadata import value_as_text
from mrsearch_jax.engine.requests import Call, Piece, ToolReply
from mrsearch_jax.errors import UserError
from mrsearch_jax.report.accuracy import finite
from mrsearch_jax.report.sampling import EvenSample
from mrsearch_jax.report.sources import Source
from mrsearch_jax.workdir.formats import read_trajectories
from mrsearch_jax.workdir.scores import episode_scores, final_scores

MAX_TRAJECTORIES = 2000
MAX_BYTES = 20_000_000  # of all the trajectories on a page
MAX_BYTES_EACH = 2_000_000

# By whether the first episode, and the final answer, are right. The rarer outcomes come first.
_OUTCOMES = {(True, False): "broken", (False, True): "fixed", (True, True): "right", (False, False): "wrong"}
_UNGRADED = "ungraded"  # without a gold answer


def survey(sources: Sequence[Source]) -> tuple[list[list[dict[str, Any]]], list[str]]:
    """Returns the counts of outcomes in each part of each source, and the sampled rollouts as JSON.

    A part is a step or a data set. Each path of a rollout counts as a trajectory, but they are sampled together.
    """
    sample = EvenSample(MAX_TRAJECTORIES, MAX_BYTES, MAX_BYTES_EACH)
    parts = [_survey_source(index, source, sample) for index, source in enumerate(sources)]
    return parts, sample.kept()


def _survey_source(index: int, source: Source, sample: EvenSample) -> list[dict[str, Any]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)  # by part and outcome
    group_counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    columns = list(dict.fromkeys(row["column"] for row in source.accuracy if "column" in row))
    for step, file in source.logs:
        for line, (dataset, rollout) in enumerate(read_trajectories(file), 1):
            part = str(dataset) if step is None else f"step {step}"
            try:
                outcomes = [_outcome(path) for path in rollout.paths()]
                groups = [f"{column}={value_as_text(rollout.question, column)}" for column in columns]
                place = {"source": index, "part": part, "line": line, "groups": groups}
                rarest = min(outcomes, key=[*_OUTCOMES.values(), _UNGRADED].index)
                sample.offer(
                    strata=(index, rarest, part, *groups),
                    order=(index, -(step or 0), line),
                    make_text=partial(_describe_rollout, rollout, place, source.has_true_rewards),
                    weight=len(outcomes),
                )
            except (IndexError, TypeError, AttributeError, ValueError) as error:
                raise UserError(f"{file}, line {line}: this is not a trajectory: {error!r:.200}") from error
            counts[part].update(outcomes)
            for group in groups:
                group_counts[part][group].update(outcomes)
    return [{"name": part, "counts": counts[part], "groups": list(group_counts[part].items())} for part in counts]


def _outcome(path: Trajectory) -> str:
    if not path.has_gold:
        return _UNGRADED
    first_em, _ = episode_scores(path, path.episodes[0])
    final_em, _ = final_scores(path)
    return _OUTCOMES[first_em == 1, final_em == 1]


def script_json(value: Any) -> str:
    """Returns ASCII JSON without a "<", which could end a <script> element or open a comment in it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _describe_rollout(rollout: Trajectory, place: dict[str, Any], has_true_rewards: bool) -> str:
    """Returns the JSON of each path, with commas between them."""
    question = rollout.question
    shared = {
        "id": str(question.id),
        "question": str(question.question),
        "golden": [str(answer) for answer in question.golden_answers],
        "is_game": rollout.is_game,
        "has_failed_tool": rollout.has_failed_tool,
        "has_rewards": has_true_rewards or rollout.is_game,
    }
    described = []
    for number, path in enumerate(rollout.paths()):
        own = {
            "branch": number if rollout.branches else None,
            "outcome": _outcome(path),
            "overflowed": bool(path.overflowed),
            "episodes": [_describe_episode(path, episode) for episode in path.episodes],
        }
        described.append(script_json(place | shared | own))
    return ",".join(described)


def _describe_episode(path: Trajectory, episode: Episode) -> dict[str, Any]:
    em, _ = episode_scores(path, episode)
    return {
        "answer": None if episode.answer is None else str(episode.answer),
        "right": em == 1 if path.has_gold else None,
        "reward": finite(episode.reward),
        "turns": [_describe_turn(turn) for turn in episode.turns],
    }


def _describe_turn(turn: Call) -> dict[str, Any]:
    return {
        **{name: str(getattr(turn, name)) for name in ("text", "action", "argument")},
        **{name: finite(getattr(turn, name)) for name in ("tokens", "reward", "advantage", "cut_hits", "branch")},
        "cut": bool(turn.cut),
        "signals": [_describe_signal(turn, name) for name in turn.signals],
        "calls": _describe_calls(turn),
        **({"token_texts": list(map(str, turn.token_texts))} if turn.token_texts else {}),
        **({"context": list(map(_describe_piece, turn.rebuilt_context))} if turn.rebuilt_context else {}),
    }


def _describe_signal(turn: Call, name: str) -> tuple[Any, ...]:
    """Returns the signal's name and its value. One for each token has its mean there, and then its numbers."""
    values = turn.signals[name]
    if not isinstance(values, tuple):
        return str(name), finite(values)
    if not values or len(values) != len(turn.token_texts):
        raise ValueError(f"the signal {name!r} has {len(values)} numbers for {len(turn.token_texts)} token_texts")
    shown = [None if finite(value) is None else float(f"{value:.4g}") for value in values]
    return str(name), None if None in shown else finite(turn.mean_signal(name)), shown


def _describe_piece(piece: Piece) -> Piece:
    if isinstance(piece, str):
        return piece
    start, end = piece
    return operator.index(start), operator.index(end)


def _describe_calls(turn: Call) -> list[dict[str, Any]]:
    """Returns each action of the model's with its reply, and then the replies of any tools that the agent ran."""
    replies = list(turn.split_replies())
    calls = []
    for action in turn.actions:
        own = next((each for each in replies if (each[0].tool, each[0].argument) == action), None)
        if own:
            replies.remove(own)
        calls.append(_describe_call(*own) if own else _describe_call(ToolReply(*action), "", []))
    return calls + [_describe_call(*each) | {"by_agent": True} for each in replies]


def _describe_call(reply: ToolReply, text: str, hits: Sequence[Any]) -> dict[str, Any]:
    return {
        "action": str(reply.tool),
        "argument": str(reply.argument),
        "observation": str(text),
        "hits": [{"id": str(hit.id), "title": str(hit.title), "text": str(hit.text)} for hit in hits],
        "cut_hits": finite(reply.cut_hits),
        **({"error": str(reply.error)} if reply.error else {}),
    }
