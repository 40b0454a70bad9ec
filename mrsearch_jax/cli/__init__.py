"""The `mrsearch` command. Modules here import JAX and the like only inside their handlers, so help is instant."""

import argparse
import atexit
import functools
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from mrsearch_jax import __version__
from mrsearch_jax.cli import data, examples, experiments, plan, report, runs, search
from mrsearch_jax.errors import Outage, UserError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mrsearch", description="Train and run search agents that learn from their own earlier attempts."
    )
    parser.add_argument("--version", action="version", version=f"mrsearch-jax {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (runs, plan, experiments, report, search, data, examples):
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    # Config fields are open-ended, so argparse cannot declare their flags.
    words = sys.argv[1:] if argv is None else argv
    if argv is None:  # the process is the command's own
        sys.unraisablehook = functools.partial(report_unraisable, sys.unraisablehook)
    overrides = [word for word in words if word.startswith("--config.")]
    args, extra = parser.parse_known_args([word for word in words if word not in overrides])
    if (overrides or extra) and not hasattr(args, "overrides"):
        parser.error(f"unrecognized arguments: {' '.join(overrides + extra)}")
    args.overrides = overrides + extra
    try:
        args.run(args)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError, Outage) as error:
        print(f"mrsearch: error: {error}", file=sys.stderr)
        return 3 if isinstance(error, Outage) else 1
    except KeyboardInterrupt:
        print("mrsearch: interrupted", file=sys.stderr)
        return exit_without_destructors(130) if argv is None else 130
    return 0


def exit_without_destructors(status: int) -> NoReturn:
    """XLA goes on with a compilation that was interrupted, and crashes if its libraries are unloaded meanwhile."""
    atexit._run_exitfuncs()  # which delete temporary folders
    with suppress(OSError):  # nobody reads any more
        sys.stdout.flush()
    os._exit(status)


def report_unraisable(report: Callable[[Any], object], unraisable: Any) -> None:
    """After a failed save, TensorStore tells a closed event loop of each other write, which would bury our error."""
    if str(unraisable.exc_value) != "Event loop is closed":
        report(unraisable)
