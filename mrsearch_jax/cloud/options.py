"""The command line that both launch scripts share, and how they report."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mrsearch_jax.errors import UserError

COMMON_USAGE = """\
  --zone=ZONE            default: $CLOUDSDK_COMPUTE_ZONE
  --project=PROJECT      default: $CLOUDSDK_CORE_PROJECT
  --network=NAME         default: default
  --subnet=NAME
  --create-flag=FLAG     one more flag for the gcloud command that describes the machines; may be repeated
  --internal-ip          connect to internal addresses, from inside the network
  --follow, --lines=100  for logs
  --force                for stop: SIGKILL, so nothing is saved
  --poll=60              seconds between looks
  --wait=86400           seconds to wait for machines, for a server or for a job to stop
  --dry-run              print the gcloud commands and call nothing
See docs/launch.md."""


@dataclass
class Options:
    """Each field but the first three is an option: `dry_run` is --dry-run. One that is a list may be repeated."""

    action: str = ""
    name: str = ""
    job: list[str] = field(default_factory=list)  # all that follows --
    zone: str = field(default_factory=lambda: os.environ.get("CLOUDSDK_COMPUTE_ZONE", ""))
    project: str = field(default_factory=lambda: os.environ.get("CLOUDSDK_CORE_PROJECT", ""))
    network: str = "default"
    subnet: str = ""
    create_flag: list[str] = field(default_factory=list)
    internal_ip: bool = False
    follow: bool = False
    lines: int = 100
    force: bool = False
    poll: float = 60.0
    wait: int = 86400
    dry_run: bool = False

    @property
    def region(self) -> str:
        return self.zone.rpartition("-")[0]

    def parse(self, words: Sequence[str], actions: Sequence[str], usage: str) -> None:
        positional: list[str] = []
        for place, word in enumerate(words):
            if word == "--":
                self.job = list(words[place + 1 :])
                break
            if word in ("-h", "--help"):
                print(usage, COMMON_USAGE, sep="\n")
                sys.exit()
            if word.startswith("-"):
                self._set(*word.partition("="))
            elif len(positional) == 2:
                raise UserError(f"unexpected argument '{word}' (see --help)")
            else:
                positional.append(word)
        self.action, self.name = [*positional, "", ""][:2]
        require("the command", self.action, "|".join(actions), f"one of {', '.join(actions)}")
        require(
            "NAME", self.name, "[a-z]([a-z0-9-]{0,38}[a-z0-9])?", "1 to 40 lower-case letters, digits and inner hyphens"
        )
        require("--zone", self.zone, "[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", "a zone such as us-east5-a")
        require("--project", self.project, "[a-z][a-z0-9.:-]*", "a project id")

    def _set(self, flag: str, equals: str, text: str) -> None:
        name = flag[2:].replace("-", "_")
        present: Any = None if name in ("action", "name", "job") else vars(self).get(name)
        if present is None or isinstance(present, bool) == bool(equals):
            raise UserError(f"unknown option {flag}; values are written --option=VALUE (see --help)")
        if type(present) is int:
            require(flag, text, "[0-9]{1,9}", "a whole number")
        if type(present) is float:
            require(flag, text, r"[0-9]{1,5}(\.[0-9]+)?", "a number of seconds")
        vars(self)[name] = [*present, text] if isinstance(present, list) else type(present)(text) if equals else True


def require(what: str, value: str, pattern: str, meaning: str) -> None:
    if not re.fullmatch(pattern, value):
        raise UserError(f"{what} must be {meaning}, not '{value}'")


def say(message: str) -> None:
    script = Path(sys.argv[0]).stem
    print(f"{script}.sh: {message}", file=sys.stderr, flush=True)


def run_command(command: Callable[[list[str]], None]) -> None:
    try:
        command(sys.argv[1:])
    except UserError as error:
        say(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
