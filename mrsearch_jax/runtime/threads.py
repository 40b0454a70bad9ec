"""Threads that never keep the process alive, and the flags by which the work on them learns that it should stop."""

import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

Result = TypeVar("Result")

# A signal comes to the whole process, so these belong to no one trainer. stopping.py sets them.
stop_requested = threading.Event()  # sampling ends at once, but updates that have begun finish
stop_forced = threading.Event()  # the updates end too


def in_background(function: Callable[..., Result], *arguments: Any) -> "futures.Future[Result]":
    """Starts `function` on a daemon thread of its own."""
    future: futures.Future[Result] = futures.Future()
    threading.Thread(target=_fulfil, args=(future, function, arguments), daemon=True).start()
    return future


def _fulfil(future: futures.Future, function: Callable[..., Any], arguments: tuple) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)


class Workers:
    """A pool of daemon threads. At its exit, Python would wait for those of a `ThreadPoolExecutor`, even hung ones."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._started = 0
        self._closed = False
        self._tasks: queue.SimpleQueue[tuple | None] = queue.SimpleQueue()
        self._idle_threads = threading.Semaphore(0)
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., Result], *arguments: Any) -> "futures.Future[Result]":
        future: futures.Future[Result] = futures.Future()
        self._tasks.put((future, function, arguments))
        with self._lock:
            has_idle_thread = self._idle_threads.acquire(blocking=False)
            if not has_idle_thread and self._started < self._most:
                self._started += 1
                in_background(self._work)
        return future

    def _work(self) -> None:
        while (task := self._tasks.get()) and not self._closed:
            _fulfil(*task)
            self._idle_threads.release()

    def close(self) -> None:
        """Lets the threads end. Tasks that have not started never will."""
        self._closed = True
        for _ in range(self._started):
            self._tasks.put(None)
