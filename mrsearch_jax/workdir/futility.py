"""Noticing that a run cannot learn."""

import shlex
from collections.abc import Callable, Sequence
from itertools import takewhile

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.workdir.formats import Row

_PATIENCE = 3  # steps before a warning that chance alone could cause
_LONG_WAIT = 10  # seconds


def futile_streak(rows: Sequence[Row]) -> int:
    """Returns how many of the last steps in a row cannot have taught anything."""
    return len(list(takewhile(_cause, reversed(rows))))


def check_futility(rows: Sequence[Row], most: int, rewind_to: Callable[[], str | None] = lambda: None) -> None:
    """Warns once for each streak of futile steps, and ends the run with the `most`th.

    `rewind_to` gives the path of the last checkpoint from before the streak, if there is one.
    """
    if not (streak := futile_streak(rows)):
        return
    message = f"the last {streak} steps" if streak > 1 else "the last step"
    message += f" cannot have taught anything: {_cause(rows[-1])}"
    if 0 < most <= streak:
        message += ". To train on regardless, set config.max_futile_steps=0"
        if checkpoint := rewind_to():
            command = shlex.join(["mrsearch", "train", f"--fork-from={checkpoint}", "--workdir=NEW"])
            message += f". To rewind, run this with your changes, such as a lower learning rate:\n  {command}"
        multihost.raise_together(UserError(message))
    if streak == (_PATIENCE if rows[-1]["grad_norm"] == 0 and not _is_broken(rows[-1]) else 1):
        progress.warn(message + (f". The run stops after {most} such steps in a row." if most else ""))


def _is_broken(row: Row) -> str:
    if row.get("skipped_updates", 0) >= row.get("updates", 1):
        return "every update was skipped, because its gradient was not finite. Is the reward or the loss huge?"
    if row.get("no_hits_share") == 1:
        return "every search came back empty. Check the retriever and its index"
    return ""


def _cause(row: Row) -> str:
    """Returns why a step was futile, or "". A policy that has settled on some right answers is not at fault."""
    if broken := _is_broken(row):
        return broken
    if row.get("grad_norm") == 0 and row.get("all_wrong_share") == 1:
        if row["overflow_share"] == 1:
            return "every rollout ran out of config.context_tokens"
        if row["invalid_share"] > 0.9:
            return "hardly any action could be parsed. A small model needs a warm start"
        return "no episode was right, and the rewards of each group all agreed"
    return ""


def note_waiting(waited: float, seconds: float) -> bool:
    """Warns if a step has mostly waited for tools, and returns whether it has."""
    if waited < max(seconds / 2, _LONG_WAIT):
        return False
    progress.warn(
        f"this step waited for search or other tools for about {waited:.0f} of its {seconds:.0f} s. "
        "docs/search.md says how to measure a retriever, and how to search on the devices"
    )
    return True
