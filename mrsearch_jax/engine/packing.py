"""From model calls to packed training rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mrsearch_jax.engine.messages import Array
from mrsearch_jax.engine.requests import Call


class Row(NamedTuple):
    """Sequences laid end to end, [T]. A position of 0 starts a new segment, so each padding token is its own."""

    tokens: Array
    positions: Array
    targets: Array  # the token sampled after each input, which need not be the next input
    log_probs: Array  # the bits of the sampler's log-probability of the target
    records: Array  # which call sampled the target; -1 where nothing is trained
    values: Array  # under a critic, the bits of its value before the target, and of the target's advantage
    advantages: Array


@dataclass
class Segment:
    """One token sequence, and the calls (by record number) whose samples it scores."""

    tokens: tuple[int, ...]
    calls: list[tuple[int, Call]]


def blank_row(length: int) -> Row:
    row = Row(*np.zeros((len(Row._fields), length), np.int32))
    row.records[:] = -1
    return row


def segments_of(calls: Iterable[tuple[int, Call]]) -> list[Segment]:
    """One rollout's calls, in order. A call that extends the one before joins its segment; any other starts one.

    A segment ends with the last call given, so leaving out the calls that need no training drops their tails.
    """
    segments: list[Segment] = []
    for record, call in calls:
        context = call.request.context
        earlier = segments[-1].tokens if segments else None
        if earlier is None or len(context) <= len(earlier) or context[: len(earlier)] != earlier:
            segments.append(Segment((), []))
        segments[-1].tokens = context + call.tokens[:-1]
        segments[-1].calls.append((record, call))
    return segments


def pack(segments: Iterable[Segment], length: int) -> list[list[Segment]]:
    """Longest first, each into the first row with room."""
    ordered = sorted(segments, key=lambda segment: -len(segment.tokens))
    rows: list[list[Segment]] = []
    room = np.full(len(ordered), length)
    for segment in ordered:
        index = int(np.flatnonzero(room[: len(rows) + 1] >= len(segment.tokens))[0])
        if index == len(rows):
            rows.append([])
        rows[index].append(segment)
        room[index] -= len(segment.tokens)
    return rows


def spans(segments: Sequence[Segment]) -> Iterator[tuple[int, Call, slice]]:
    """For each call in a row: its record, and the positions at which its tokens are predicted."""
    start = 0
    for segment in segments:
        for record, call in segment.calls:
            first = start + len(call.request.context) - 1
            yield record, call, slice(first, first + len(call.tokens))
        start += len(segment.tokens)


def fill_row(segments: Sequence[Segment], length: int) -> Row:
    row, start = blank_row(length), 0
    for segment in segments:
        end = start + len(segment.tokens)
        row.tokens[start:end] = segment.tokens
        row.positions[start:end] = np.arange(end - start)
        start = end
    for record, call, span in spans(segments):
        row.targets[span], row.records[span] = call.tokens, record
        row.log_probs.view(np.float32)[span] = call.log_probs
        if call.token_advantages:
            row.values.view(np.float32)[span] = call.values
            row.advantages.view(np.float32)[span] = call.token_advantages
    return row
