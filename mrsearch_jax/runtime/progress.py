"""Notes and progress bars on standard error."""

import re
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console
from rich.text import Text

_QUIET_SECONDS = 60  # without a terminal, a bar writes a line so often: silence would pass for a hang
_bars = progress.Progress(
    progress.TextColumn("{task.description}", markup=False),
    progress.BarColumn(),
    progress.MofNCompleteColumn(),
    progress.TimeElapsedColumn(),
    progress.TimeRemainingColumn(),
    console=Console(stderr=True),
    transient=True,
    redirect_stdout=False,
)


@contextmanager
def hidden(unless: bool = False) -> Iterator[None]:
    quiet = _bars.console.quiet
    _bars.console.quiet = quiet or not unless
    try:
        yield
    finally:
        _bars.console.quiet = quiet


def mute() -> None:
    """For good."""
    _bars.console.quiet = True


def note(message: str) -> None:
    _bars.console.print(plain(message), soft_wrap=True)


def warn(message: str) -> None:
    """Not even `hidden` keeps this back."""
    if _bars.console.quiet:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    else:
        note(f"Warning: {message}")


@contextmanager
def bar(description: str, total: int | None, completed: int = 0, stride: int = 1) -> Iterator[Callable[[], None]]:
    """Yields the function that advances it by `stride`. Bars nest."""
    task = _bars.add_task(description, total=total, completed=completed)
    if visible := _bars.console.is_terminal and not _bars.console.quiet:
        _bars.start()
    said = time.monotonic()

    def advance() -> None:
        nonlocal said, completed
        _bars.advance(task, stride)
        completed += stride
        if not visible and time.monotonic() - said > _QUIET_SECONDS:
            said = time.monotonic()
            note(f"{description}: {completed}/{total}")

    try:
        yield advance
    finally:
        _bars.remove_task(task)
        if visible and not _bars.tasks:
            _bars.stop()


def plain(text: str, style: str = "") -> Text:
    """Text from models and corpora is neither markup nor terminal commands."""
    return Text(re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text), style)
