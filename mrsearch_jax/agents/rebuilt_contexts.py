"""Records what the model saw wherever an agent built its context anew, as after a summary.

Any other context can be read off the trajectory. An agent such as LaMer rebuilds every one, and each is mostly the one
before. So a context is kept as a list of pieces, to be joined with line breaks: a text is new,
and a pair [start, end] stands for those lines of the path's previous rebuilt context.
"""

import itertools
from collections.abc import Sequence

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.engine.requests import Call, Piece

_SHORTEST_REFERENCE = 24  # characters. Less than that is shorter, and clearer, written out


def record(chat: Chat, trajectory: Trajectory) -> None:
    """Sets the `rebuilt_context` of each call that has one. A call that paths share has the same past on each."""
    for path in trajectory.paths():
        earlier: list[str] = []
        for before, call in itertools.pairwise(path.turns()):
            if not _continues(chat, before, call):
                lines = chat.transcript(call.context).split("\n")
                call.rebuilt_context = as_pieces(lines, earlier)
                earlier = lines


def _continues(chat: Chat, before: Call, call: Call) -> bool:
    """Returns whether the call's context begins with all that the call before it saw and wrote."""
    seen = len(before.context)
    written = chat.written(before.ids)
    return call.context[:seen] == before.context and call.context[seen : seen + len(written)] == written


def as_pieces(lines: Sequence[str], earlier: Sequence[str]) -> tuple[Piece, ...]:
    """Returns `lines`, with a reference in place of each run of them that `earlier` has too."""
    first_place = {line: place for place, line in reversed(list(enumerate(earlier)))}
    pieces: list[Piece] = []
    new: list[str] = []
    position = 0
    while position < len(lines):
        start = first_place.get(lines[position], len(earlier))
        length = _shared_lines(lines, position, earlier, start)
        if sum(map(len, earlier[start : start + length])) + length > _SHORTEST_REFERENCE:
            pieces += ["\n".join(new)] if new else []
            pieces.append((start, start + length))
            new = []
            position += length
        else:
            new.append(lines[position])
            position += 1
    return (*pieces, "\n".join(new)) if new else tuple(pieces)


def _shared_lines(lines: Sequence[str], position: int, earlier: Sequence[str], start: int) -> int:
    most = min(len(lines) - position, len(earlier) - start)
    return next((count for count in range(most) if lines[position + count] != earlier[start + count]), most)
