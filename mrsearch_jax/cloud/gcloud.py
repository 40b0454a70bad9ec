"""Calls to `gcloud compute`, or in a dry run their text."""

from __future__ import annotations

import re
import shlex
import shutil
import subprocess
import sys
import time
from typing import NamedTuple

from mrsearch_jax.cloud.options import Options, say
from mrsearch_jax.errors import UserError

SLICE_TAG = "mrsearch-slice"  # the network tag that a search machine admits

# A preempted host just falls silent.
_SSH_FLAGS = ("--ssh-flag=-oConnectTimeout=30", "--ssh-flag=-oServerAliveInterval=30")
_SIGNED_OUT = re.compile(
    r"ERROR: \(gcloud\.[^)]*\) (There was a problem refreshing|You do not currently have an active)"
)


class CallFailed(UserError):
    """gcloud has said why, on standard error."""


class Reply(NamedTuple):
    ok: bool
    out: str = ""
    errors: str = ""


class Gcloud:
    def __init__(self, options: Options) -> None:
        self.options, self.dry_run = options, options.dry_run
        self.waits_for_login = False  # a supervisor does, because nobody would watch the slice if it gave up
        if not (self.dry_run or shutil.which("gcloud")):
            raise UserError("gcloud is not on the PATH: install the Google Cloud CLI, or try --dry-run")

    def comment(self, text: str) -> None:
        if self.dry_run:
            print(f"# {text}")

    def attempt(self, *words: str, given: bytes = b"", shown: bool = False) -> Reply:
        """Runs `gcloud compute`, with `given` as its input. If `shown`, its output goes to ours as it comes."""
        command = ["gcloud", "compute", *words, f"--project={self.options.project}", "--quiet"]
        if self.dry_run:
            print(shlex.join(command))
            return Reply(True)
        signed_out = False
        while True:
            ended = subprocess.run(
                command, input=given, stdout=None if shown else subprocess.PIPE, stderr=subprocess.PIPE
            )
            out, errors = ((text or b"").decode(errors="replace") for text in (ended.stdout, ended.stderr))
            if not (ended.returncode and self.waits_for_login and _SIGNED_OUT.search(errors)):
                return Reply(not ended.returncode, out, errors)
            if not signed_out:
                say("gcloud's login has expired. The job goes on; run `gcloud auth login`, and watching resumes")
            signed_out = True
            time.sleep(self.options.poll)

    def compute(self, *words: str) -> str:
        """Returns the output, or raises `CallFailed`."""
        reply = self.attempt(*words)
        sys.stderr.write(reply.errors)
        if not reply.ok:
            raise CallFailed(f"gcloud compute {' '.join(word for word in words if word[0] != '-')} failed")
        return reply.out

    def row_of(self, name: str, *words: str) -> list[str]:
        """Returns the cells of the listed row that begins with `name`, or none.

        Unlike `describe`, a list tells a thing that is absent from a call that failed.
        """
        rows = (line.split() for line in self.compute(*words).splitlines())
        return next((row for row in rows if row[:1] == [name]), [])

    def delete_if_present(self, name: str, group: str, scope: list[str], *flags: str) -> bool:
        """Returns whether there was something to delete. `scope` has the flags that list it."""
        if not (self.row_of(name, *group.split(), "list", *scope, "--format=value(name.basename())") or self.dry_run):
            return False
        self.comment(f"if that lists {name}:")
        self.compute(*group.split(), "delete", name, *flags)
        return True

    def internal_address(self, instance: str) -> str:
        flags = (f"--zone={self.options.zone}", "--format=value(networkInterfaces[0].networkIP)")
        return self.compute("instances", "describe", instance, *flags).strip() or "INTERNAL_IP"

    def ssh_flags(self) -> list[str]:
        return [f"--zone={self.options.zone}", *["--internal-ip"] * self.options.internal_ip, *_SSH_FLAGS]
