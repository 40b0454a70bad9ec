"""Threads that never keep the process alive, and how a Ctrl-C reaches the work that runs on them."""

import queue
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")

# Signals come to a process, so these belong to none of its trainers.
stop_requested = threading.Event()  # sampling ends at once; updates that have begun finish
stop_forced = threading.Event()  # they end too


def _fulfil(future: futures.Future, function: Callable[..., Any], arguments: tuple) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)


def in_background(function: Callable[..., Result], *arguments: Any) -> "futures.Future[Result]":
    future: futures.Future[Result] = futures.Future()
    threading.Thread(target=_fulfil, args=(future, function, arguments), daemon=True).start()
    return future


def shielded(work: Callable[[], Result]) -> Result:
    """A KeyboardInterrupt asks `work` to stop, and is raised once it has, so it never lands in the middle of it."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    future, interrupted = in_background(work), False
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
    """For a command: SIGTERM acts as Ctrl-C does, and a second signal does not wait for updates to finish."""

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


class Workers:
    """A pool of threads. Python would wait at its exit for those of a `ThreadPoolExecutor`, even if they hang."""

    def __init__(self, most: int) -> None:
        self._most, self._started, self._closed = most, 0, False
        self._tasks: queue.SimpleQueue[tuple | None] = queue.SimpleQueue()
        self._idle, self._lock = threading.Semaphore(0), threading.Lock()

    def submit(self, function: Callable[..., Result], *arguments: Any) -> "futures.Future[Result]":
        future: futures.Future[Result] = futures.Future()
        self._tasks.put((future, function, arguments))
        with self._lock:
            if not self._idle.acquire(blocking=False) and self._started < self._most:
                self._started += 1
                in_background(self._work)
        return future

    def _work(self) -> None:
        while (task := self._tasks.get()) and not self._closed:
            _fulfil(*task)
            self._idle.release()

    def close(self) -> None:
        """What has not started never will."""
        self._closed = True
        for _ in range(self._started):
            self._tasks.put(None)
