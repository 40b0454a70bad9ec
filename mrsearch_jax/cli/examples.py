"""The command that copies the examples out of an installed package."""

import argparse
import shutil
from pathlib import Path

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import expand_home


def register(commands: argparse._SubParsersAction) -> None:
    summary = "copy the example ideas and the tutorial's data into a folder"
    parser = commands.add_parser("examples", help=summary, description=summary)
    parser.add_argument("folder", nargs="?", type=expand_home, default=Path("examples"), help="by default, examples")
    parser.set_defaults(run=_copy)


def _copy(args: argparse.Namespace) -> None:
    package = Path(__file__).parents[1]
    source = package / "examples" if (package / "examples").is_dir() else package.parent / "examples"  # or a checkout's
    if args.folder.exists():
        raise UserError(f"{args.folder} exists already: name a new folder")
    shutil.copytree(source, args.folder, ignore=shutil.ignore_patterns("__pycache__"))
    print(f"Wrote {args.folder}")
