"""Runs a user's code, so that whatever goes wrong in it gives one error that says where."""

import asyncio
import contextlib
import functools
import importlib
import inspect
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.redaction import redacted
from mrsearch_jax.runtime.threads import in_background, stop_requested

NO_JAX = "it runs on the host while the step waits for it, so it must not use JAX: use NumPy"

# A traceback leaves out the frames whose files begin so.
_HIDDEN_FILES = (
    str(Path(__file__).parents[1]) + "/",
    str(Path(importlib.__file__).parent),
    str(Path(futures.__file__).parent),
    threading.__file__,
    "<frozen",
)
_event_loop_lock = threading.Lock()


class CodeFailed(UserError):
    """A user's code raised an exception or ran out of time. Unlike a broken contract, that may not happen again."""

    kind = "TimeoutError"  # the name of the exception's type


@contextlib.contextmanager
def users_code(name: str) -> Iterator[None]:
    """Turns an exception into a `UserError` whose traceback has the user's frames and none of ours.

    That includes the `SystemExit` of `sys.exit()`, which would otherwise end the run as if it had succeeded. Secrets
    are hidden, since an HTTP client's error often repeats its URL.
    """
    try:
        yield
    except (UserError, KeyboardInterrupt):
        raise
    except BaseException as error:
        if "Disallowed host-to-device transfer" in str(error):
            raise UserError(f"{name} broke its contract: {NO_JAX}") from error
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = _users_frames(report.stack) or report.stack[1:]
        hint = _hint(error)
        text = "".join(report.format(chain=not hint)).rstrip()
        message = f"{name} raised an exception:\n{redacted(text)}{hint}"
        if not isinstance(error, Exception):
            raise UserError(message) from error
        failure = CodeFailed(message)
        failure.kind = type(error).__name__
        raise failure from error


def _hint(error: BaseException) -> str:
    """Returns a line of advice for a common mistake, or else nothing."""
    if isinstance(error, SystemExit):
        return "\nIt called sys.exit(). Around code that may do so, such as the model's, catch SystemExit too."
    if isinstance(error, TypeError | AttributeError) and "generator" in str(error):
        return "\nWrite `yield from` before `attempt`, and before play's requests, such as generate and finish."
    if type(error).__name__.startswith(("Tracer", "Concretization")):
        return (
            "\nIt is traced, and the config's floats are arrays there: use jax.numpy, and jnp.where in place of `if`."
        )
    return ""


def on_host(name: str, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the result of a user's function, which may be async.

    It runs on a thread of its own, which is abandoned if it takes more than `seconds` or the run is stopped.
    """
    thread_id = 0
    coroutine: Any = None

    def guarded() -> Any:
        nonlocal thread_id, coroutine
        thread_id = threading.get_ident()
        with users_code(name), _forbidding_jax():
            result = function(*arguments)
            if inspect.isawaitable(result):
                coroutine = result
            return awaited(result)

    future = in_background(guarded)
    start = time.monotonic()
    while futures.wait([future], 0.1).not_done:
        if stop_requested.is_set():
            raise KeyboardInterrupt
        if 0 < seconds < time.monotonic() - start:
            frame = getattr(coroutine, "cr_frame", None) or sys._current_frames().get(thread_id)
            if frame:  # else it has not started, or has just ended
                place = "".join(traceback.format_list(_users_frames(traceback.extract_stack(frame)))).rstrip()
                raise CodeFailed(f"{name} passed the time limit of config.code_timeout, {seconds:g} s, at\n{place}")
    return future.result()


def awaited(result: Any) -> Any:
    """Returns `result`, or what it comes to if it is awaitable.

    All coroutines share one event loop, because the clients and locks that they share are tied to a loop.
    """
    if not inspect.isawaitable(result):
        return result

    async def wait(awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    with _event_loop_lock:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(wait(result), loop).result()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    def run_forever() -> None:
        with _forbidding_jax():
            while True:
                # These end `run_forever`, but the task that raised them passes them on to its caller too.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()

    loop = asyncio.new_event_loop()
    in_background(run_forever)
    return loop


def _forbidding_jax() -> contextlib.AbstractContextManager:
    """Makes any use of JAX on this thread an error, since JAX can deadlock while the step waits in a callback."""
    jax = sys.modules.get("jax")
    # Every use of JAX starts by moving a value to a device.
    return jax.transfer_guard("disallow_explicit") if jax else contextlib.nullcontext()


def _users_frames(frames: Iterable[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [
        frame for frame in frames if not frame.filename.startswith(_HIDDEN_FILES) and "/jax/_src/" not in frame.filename
    ]
