"""On a full disk Orbax raises one error, and a traceback for each other array would bury it."""

import functools
import logging
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

from mrsearch_jax.runtime.paths import lack_of_room


def hush_abandoned_writes() -> None:
    """For good, because the writes that were under way end at any time afterwards."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_is_news)
    warnings.filterwarnings("ignore", "coroutine '.*write_fragment' was never awaited", RuntimeWarning)
    if getattr(sys.unraisablehook, "func", None) is not _unless_abandoned:
        sys.unraisablehook = functools.partial(_unless_abandoned, sys.unraisablehook)


def _is_news(record: logging.LogRecord) -> bool:
    """Such a write finds no room, or that its folder has been cleared away."""
    error = str(record.exc_info[1]) if record.exc_info else ""
    return not (lack_of_room(error) or re.search(r"checkpoints/[0-9]+\.partial-", error))


def _unless_abandoned(report: Callable[[Any], object], unraisable: Any) -> None:
    """TensorStore tells of their ends to an event loop that Orbax has closed."""
    if str(unraisable.exc_value) != "Event loop is closed":
        report(unraisable)
