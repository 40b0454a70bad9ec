"""How work is stopped without losing any: one mechanism, for a notebook, a command and a job of several hosts.

Work that must not be cut in the middle runs under `protected`. An interrupt then only sets `stop_requested`, which the
step's callbacks look at, so the work ends by itself at a point where its state is whole.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import TypeVar

from mrsearch_jax.runtime.threads import in_background, stop_forced, stop_requested

Result = TypeVar("Result")

_under_way: list[None] = []  # an entry for each call of `protected`


def protected(work: Callable[[], Result]) -> Result:
    """Runs `work`. A KeyboardInterrupt asks it to stop, and is raised once it has."""
    _under_way.append(None)
    try:
        # Python raises a KeyboardInterrupt on the main thread alone, so the work leaves that thread free to take it.
        is_main = threading.current_thread() is threading.main_thread()
        return _wait_for(in_background(work)) if is_main else work()
    finally:
        _under_way.pop()


def is_protected() -> bool:
    """Returns whether a signal should ask for a stop. Otherwise nothing is at stake, and it may end the job at once."""
    return bool(_under_way)


def _wait_for(future: "futures.Future[Result]") -> Result:
    interrupted = False
    while not future.done():
        try:
            futures.wait([future], 0.1)  # in short waits, for notebooks that interrupt without a signal
        except KeyboardInterrupt:
            interrupted = True
            stop_requested.set()
    if interrupted:
        stop_requested.clear()
        stop_forced.clear()
        raise future.exception() or KeyboardInterrupt
    return future.result()


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Makes SIGTERM act as Ctrl-C does, for a command. A second signal does not wait for updates to finish."""

    def stop(*_: object) -> None:
        if stop_requested.is_set():
            stop_forced.set()
        raise KeyboardInterrupt

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, stop) for number in signals}
    try:
        yield
    finally:
        stop_forced.clear()
        for number, handler in handlers.items():
            signal.signal(number, handler)
