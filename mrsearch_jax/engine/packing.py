"""From model calls to packed training rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mrsearch_jax.engine.messages import Array
from mrsearch_jax.engine.pages import as_array, common_length
from mrsearch_jax.engine.requests import Call


class Row(NamedTuple):
    """Segments laid end to end, [T], each without the tokens that it shares. Padding has position 0."""

    tokens: Array
    positions: Array
    targets: Array  # the token sampled after each input, which need not be the next input
    log_probs: Array  # the bits of the sampler's log-probability of the target
    old_log_probs: Array  # the same, or the trainer's own if the call has been scored again
    records: Array  # which call sampled the target; -1 where nothing is trained
    values: Array  # under a critic, the bits of its value before the target, and of the target's advantage
    advantages: Array
    signals: Any = None  # by name, the bits of the token signals that the loss reads


@dataclass
class Segment:
    """One token sequence, and the calls (by record number) whose samples it scores."""

    tokens: tuple[int, ...]
    calls: list[tuple[int, Call]]
    shared: int = 0  # so many of its first tokens are those of the segment before it in its row

    @property
    def size(self) -> int:
        return len(self.tokens) - self.shared

    @property
    def prompt(self) -> tuple[int, ...]:
        """What comes before its first target. A place has one target, so no more than this can be shared."""
        return self.calls[0][1].request.context[:-1]


def blank_row(*shape: int, signals: Sequence[str] = ()) -> Row:
    columns = np.zeros((len(Row._fields) - 1, *shape), np.int32)
    row = Row(*columns)._replace(signals={name: np.zeros(shape, np.int32) for name in signals})
    row.records[:] = -1
    return row


def segments_of(calls: Iterable[tuple[int, Call]]) -> list[Segment]:
    """Returns the sequences of one rollout's calls. A call joins the segment of the one before if it extends that.

    A segment ends with the last call given, so leaving out the calls that need no training drops their tails.
    """
    runs: list[list[tuple[int, Call]]] = []
    for record, call in calls:
        if not (runs and _extends(call.request.context, runs[-1][-1][1])):
            runs.append([])
        runs[-1].append((record, call))
    return [Segment(run[-1][1].request.context + run[-1][1].ids[:-1], run) for run in runs]


def _extends(context: tuple[int, ...], call: Call) -> bool:
    """Returns whether `context` starts with all that the call read, and goes on."""
    before = call.request.context
    read = call.ids[:-1]
    start = len(before)
    end = start + len(read)
    return len(context) > end and context[start:end] == read and context[:start] == before


def pack(segments: Sequence[Segment], length: int, share: bool) -> list[list[Segment]]:
    """Returns the segments in rows of `length`, in whichever of three orders leaves least to compute.

    Longest first packs tightly. Prompt by prompt, a group shares its prompt. Call by call, rollouts that made the same
    search share its results too, at the price of reading some sampled tokens twice.
    """
    longest_first = sorted(segments, key=lambda segment: -len(segment.tokens))
    packings = [_first_fit(longest_first, length, share=False)]
    if share:
        by_call = [segments_of([pair])[0] for segment in longest_first for pair in segment.calls]
        for pieces in (longest_first, by_call):
            packings.append(_first_fit(sorted(pieces, key=lambda segment: segment.prompt), length, share=True))
    return min(packings, key=lambda rows: (len(rows), sum(segment.size for row in rows for segment in row)))


def _first_fit(ordered: Sequence[Segment], length: int, share: bool) -> list[list[Segment]]:
    """Puts each segment into the first of the rows with room in which it shares the longest prefix."""
    rows: list[list[Segment]] = []
    room = np.full(len(ordered), length)
    common = np.zeros(len(ordered), int)  # tokens that a row's last segment and the present one both start with
    for before, segment in zip([None, *ordered], ordered, strict=False):
        if share and before:
            common = np.minimum(common, common_length(as_array(before.tokens), as_array(segment.tokens)))
        shared = np.minimum(common[: len(rows) + 1], len(segment.prompt))
        index = int(np.where(room[: len(rows) + 1] + shared >= len(segment.tokens), shared, -1).argmax())
        if index == len(rows):
            rows.append([])
        rows[index].append(replace(segment, shared=int(shared[index])))
        room[index] -= rows[index][-1].size
        common[index] = len(segment.tokens) * share
    return rows


def spans(segments: Sequence[Segment]) -> Iterator[tuple[int, Call, slice]]:
    """Yields each call in a row, with its record and the positions at which its tokens are predicted."""
    start = 0
    for segment in segments:
        for record, call in segment.calls:
            first = start + len(call.request.context) - 1 - segment.shared
            yield record, call, slice(first, first + len(call.ids))
        start += segment.size


def fill_row(segments: Sequence[Segment], length: int, signals: Sequence[str] = ()) -> Row:
    row = blank_row(length, signals=signals)
    start = 0
    for segment in segments:
        end = start + segment.size
        row.tokens[start:end] = as_array(segment.tokens)[segment.shared :]
        row.positions[start:end] = np.arange(segment.shared, len(segment.tokens))
        start = end
    for record, call, span in spans(segments):
        row.targets[span] = as_array(call.ids)
        row.records[span] = record
        for name in signals:  # a call's single number goes to each of its tokens
            row.signals[name].view(np.float32)[span] = call.signals.get(name, 0)
        row.log_probs.view(np.float32)[span] = call.log_probs
        row.old_log_probs.view(np.float32)[span] = call.rescored or call.log_probs
        if call.token_advantages:
            row.values.view(np.float32)[span] = call.values
            row.advantages.view(np.float32)[span] = call.token_advantages
    return row
