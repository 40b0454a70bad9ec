"""Local paths, as people type them."""

import os
from pathlib import Path


def expand_home(name: str | os.PathLike[str]) -> Path:
    """A shell leaves the ~ of --flag=~/file. `Path.expanduser` would raise on a name such as "~$book.csv"."""
    return Path(os.path.expanduser(name))  # noqa: PTH111
