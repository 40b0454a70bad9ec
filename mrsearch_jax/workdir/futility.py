"""Noticing that a run cannot learn."""

import shlex
from collections.abc import Callable, Sequence
from itertools import takewhile

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.workdir.formats import Row

_PATIENCE = 3  # steps before a warning that chance alone could cause
_MOST_FAILURES = 0.5  # the share of a tool's calls in a step
_LONG_WAIT = 10  # seconds


def futile_streak(rows: Sequence[Row]) -> int:
    """Returns how many of the last steps cannot have taught anything, or have passed since a tool began to fail."""
    _, failing = _failing_tool(rows)
    since_failing = sum(row["step"] >= failing[-1]["step"] for row in rows) if failing else 0
    return max(len(_futile_rows(rows)), since_failing)


def _futile_rows(rows: Sequence[Row]) -> list[Row]:
    return list(takewhile(_cause, reversed(rows)))


def _failing_tool(rows: Sequence[Row]) -> tuple[str, list[Row]]:
    """Returns the tool of the last step that has been failing for longest, and those steps, the latest first.

    A step that does not use the tool does not end its streak, because a policy soon learns to avoid it.
    """

    def streak(metric: str) -> tuple[str, list[Row]]:
        using = (row for row in reversed(rows) if metric in row)
        return metric.partition("/")[2], list(takewhile(lambda row: row[metric] > _MOST_FAILURES, using))

    streaks = [streak(metric) for row in rows[-1:] for metric in row if metric.startswith("failed_share/")]
    return max(streaks, key=lambda pair: len(pair[1]), default=("", []))


def check_futility(rows: Sequence[Row], most: int, rewind_to: Callable[[], str | None] = lambda: None) -> None:
    """Warns once for each streak of futile steps, and ends the run with the `most`th.

    `rewind_to` gives the path of the last checkpoint from before the streak, if there is one.
    """

    def warn_or_stop(message: str, streak: int, patience: int) -> None:
        if 0 < most <= streak:
            message += ". To train on regardless, set config.max_futile_steps=0"
            if checkpoint := rewind_to():
                command = shlex.join(["mrsearch", "train", f"--fork-from={checkpoint}", "--workdir=NEW"])
                message += f". To rewind, run this with your changes, such as a lower learning rate:\n  {command}"
            multihost.raise_together(UserError(message))
        if streak == patience:
            progress.warn(message + (f". The run stops after {most} such steps in a row." if most else ""))

    tool, failing = _failing_tool(rows)
    if failing:
        message = f"most calls of the tool {tool} have failed in {_last_steps(len(failing))} that used it"
        warn_or_stop(message, len(failing), patience=1)
    if streak := len(_futile_rows(rows)):
        message = f"{_last_steps(streak)} cannot have taught anything: {_cause(rows[-1])}"
        may_be_chance = rows[-1]["grad_norm"] == 0 and not _is_broken(rows[-1])
        warn_or_stop(message, streak, _PATIENCE if may_be_chance else 1)


def _last_steps(count: int) -> str:
    return f"the last {count} steps" if count > 1 else "the last step"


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
    has_gold = "all_wrong_share" in row
    all_failed = row["all_wrong_share"] == 1 if has_gold else (row.get("reward") or 0) <= 0
    if row.get("grad_norm") == 0 and all_failed:
        if row.get("overflow_share") == 1:
            return "every rollout ran out of config.context_tokens"
        if row.get("invalid_share", 0) > 0.9:
            return "hardly any action could be parsed. A small model needs a warm start"
        return f"no episode was {'right' if has_gold else 'rewarded'}, and the rewards of each group all agreed"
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
