"""What becomes of an exception in a user's tool or retriever, so that one bad call does not end a run of days.

workdir/futility.py stops a run in which too many calls fail, and an evaluation leaves their questions out.
"""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.threads import Workers, stop_requested
from mrsearch_jax.runtime.user_code import CodeFailed

RepliesTo = Callable[[list[Any]], list[Any]]  # runs a tool on some requests, and returns a reply to each

_MOST_IN_A_ROW = 20  # so many failures, with no success between them, are no accident
_FIRST_WAIT = 0.5  # seconds before the first retry. The wait then doubles
_LONGEST_WAIT = 30.0
_RETRIES_AT_ONCE = 8


@dataclass
class Record:
    """How one tool has fared in this process. The warm start, training and its evaluations share it."""

    has_worked: bool = False
    has_failed: bool = False
    failures_in_a_row: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class Failures:
    """Runs a tool that may fail."""

    tool: str
    retries: int  # as the tool has declared
    record: Record
    outlasts_outages: bool  # once the tool has worked, no number of failures is an error here
    warn: Callable[[str], None]

    def catching(self, replies_to: RepliesTo, requests: list[Any]) -> list[Any]:
        """Returns a reply to each request, or the `CodeFailed` in its place. An exception fails a whole batch."""
        replies = _attempt(replies_to, requests)
        for retry in range(self.retries):
            failed = [index for index, reply in enumerate(replies) if isinstance(reply, CodeFailed)]
            if not failed:
                break
            if stop_requested.wait(min(_FIRST_WAIT * 2**retry, _LONGEST_WAIT)):
                raise KeyboardInterrupt
            # Each is tried by itself, so that one bad argument does not fail the others again.
            with contextlib.closing(Workers(_RETRIES_AT_ONCE)) as workers:
                attempts = {index: workers.submit(_attempt, replies_to, [requests[index]]) for index in failed}
                for index, attempt in attempts.items():
                    (replies[index],) = attempt.result()
        self._take_note(replies)
        return replies

    def _take_note(self, replies: list[Any]) -> None:
        """Logs the tool's first traceback, and raises if the tool does nothing but fail."""
        failures = [reply for reply in replies if isinstance(reply, CodeFailed)]
        record = self.record
        with record.lock:
            is_first = bool(failures) and not record.has_failed
            record.has_failed |= bool(failures)
            if len(failures) < len(replies):
                record.has_worked = True
                record.failures_in_a_row = 0
            else:
                record.failures_in_a_row += 1
            is_broken = record.failures_in_a_row >= _MOST_IN_A_ROW and not (record.has_worked and self.outlasts_outages)
        if is_broken:
            raise UserError(f"the tool {self.tool} has failed {_MOST_IN_A_ROW} times in a row: {failures[0]}")
        if is_first:
            self.warn(f"the tool {self.tool} has failed. Only this first traceback is shown: {failures[0]}")


def _attempt(replies_to: RepliesTo, requests: list[Any]) -> list[Any]:
    try:
        return replies_to(requests)
    except CodeFailed as failure:
        return [failure] * len(requests)
