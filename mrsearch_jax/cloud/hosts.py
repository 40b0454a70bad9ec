"""Installs, starts, watches and stops a job on every host. The other end is launch/lib/on_host.sh."""

from __future__ import annotations

import os
import shlex
import sys
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from mrsearch_jax.cloud.checkout import CHECKOUT, packed_checkout
from mrsearch_jax.cloud.gcloud import Gcloud, Reply
from mrsearch_jax.cloud.options import say
from mrsearch_jax.errors import UserError

_AGENT = ".mrsearch/on_host.sh"
_MAX_CONNECTIONS = 16  # each is a gcloud process


class State(NamedTuple):
    word: str  # unreachable, not-installed, idle, running, finished, failed:CODE, stopped or lost
    job_id: str = ""
    written: str = ""  # how much a running job has printed


class States(list):  # of State, one for each host
    def any(self, *words: str) -> bool:
        return any(state.word in words for state in self)

    def all(self, *words: str) -> bool:
        return all(state.word in words for state in self)


def job_id(job: Sequence[str]) -> str:
    return str(zlib.crc32(b"\0".join(map(os.fsencode, job))))


class Hosts:
    def __init__(self, gcloud: Gcloud, names: Sequence[str], route: Callable[[int], list[str]]) -> None:
        """`route` gives the words of the gcloud command that connects to a host."""
        self.names, self._gcloud, self._route, self._options = names, gcloud, route, gcloud.options
        self._replies: list[Reply] = []  # to what was last asked of all

    def ssh(self, host: int, command: str, given: bytes = b"", shown: bool = False) -> Reply:
        words = [*self._route(host), *self._gcloud.ssh_flags(), f"--command={command}"]
        return self._gcloud.attempt(*words, given=given, shown=shown)

    def tell(self, host: int, *words: str, shown: bool = False) -> Reply:
        command = f"if [ -e {_AGENT} ]; then bash {_AGENT} {shlex.join(words)}; else echo not-installed; fi"
        return self.ssh(host, command, shown=shown)

    def _on_each(self, action: Callable[[int], Reply]) -> list[Reply]:
        with ThreadPoolExecutor(1 if self._gcloud.dry_run else _MAX_CONNECTIONS) as pool:
            self._replies = list(pool.map(action, range(len(self.names))))
        return self._replies

    def all_succeeded(self) -> bool:
        """Shows the last words of each host that did not."""
        for host, reply in enumerate(self._replies):
            if not reply.ok:
                show(host, (reply.out + reply.errors).splitlines()[-20:])
        return all(reply.ok for reply in self._replies)

    def states(self) -> States:
        def state(reply: Reply) -> State:
            lines = reply.out.splitlines()  # the state follows any greeting
            if not (reply.ok and lines):
                return State("unreachable")
            word, _, job = lines[-1].partition(" ")
            return State(word, job, "".join(line for line in lines if line.startswith("written ")))

        replies = self._on_each(lambda host: self.tell(host, "state"))
        return States([] if self._gcloud.dry_run else map(state, replies))

    def describe(self, states: States) -> str:
        return "".join(f"host {host} ({self.names[host]}): {state.word}\n" for host, state in enumerate(states))

    def reach(self, host: int) -> Reply:
        """A new machine takes a minute or two to accept connections."""
        for _ in range(9):
            if (reply := self.ssh(host, "true")).ok:
                return reply
            time.sleep(self._options.poll)
        return self.ssh(host, "true")

    def install(self, extra: str) -> bool:
        folder, dry_run = ".mrsearch/incoming", self._gcloud.dry_run
        unpack = f"rm -rf {folder} && mkdir -p {folder} && tar -xzf - -C {folder}"
        archive = b"" if dry_run else packed_checkout()

        def install_on(host: int) -> Reply:
            if not (dry_run or (reply := self.reach(host)).ok):
                return reply
            return self.ssh(host, f"{unpack} && bash {folder}/launch/lib/on_host.sh install {extra}", archive)

        if not dry_run:
            say(f"installing on {len(self.names)} host(s)")
        self._replies = [self.reach(0)]  # alone at first: gcloud may have to make and publish an SSH key
        if self._replies[0].ok:
            self._gcloud.comment(f"standard input: {CHECKOUT}, as a .tar.gz")
            self._on_each(install_on)
        return self.all_succeeded()

    def start(self, job: Sequence[str], variables: Callable[[int], Mapping[str, str]]) -> bool:
        """Starts `job` on every host, or on none. `variables` gives a host's environment."""

        def start_on(host: int) -> Reply:
            # Values travel on standard input, since others can read a command line. `end` shows all came.
            records = "".join(f"{name}={value}\0" for name, value in variables(host).items()) + "end\0"
            self._gcloud.comment(f"standard input, the job's variables: {' '.join(variables(host)) or 'none'}")
            return self.ssh(host, f"bash {_AGENT} start {job_id(job)} {shlex.join(job)}", os.fsencode(records))

        self._on_each(start_on)
        if self.all_succeeded():
            return True
        say("the job did not start on every host; stopping it on the others")
        self.end(60)
        return False

    def stop(self, signal: str, seconds: float) -> bool:
        """Returns whether the job is known to have ended on every host by then."""
        deadline = time.monotonic() + seconds
        self._on_each(lambda host: self.tell(host, "signal", signal))
        if not self.all_succeeded():
            return False
        while (states := self.states()).any("running"):
            if time.monotonic() >= deadline:
                return False
            time.sleep(min(self._options.poll, 5))
        return not states.any("unreachable")

    def end(self, seconds: float) -> None:
        """Asks the job to stop, and kills it after so long."""
        if not self.stop("TERM", seconds):
            self.stop("KILL", 60)

    def stop_command(self) -> None:
        if not self.stop("KILL" if self._options.force else "TERM", self._options.wait):
            raise UserError("the job may still be running; see status, or use --force")
        print(self.describe(self.states()), end="")

    def logs_command(self, host: int) -> None:
        reply = self.tell(host, "logs", str(self._options.lines), str(self._options.follow).lower(), shown=True)
        sys.stderr.write(reply.errors)
        if not reply.ok:
            sys.exit(1)

    def show_log(self, host: int) -> None:
        show(host, self.tell(host, "logs", "30", "false").out.splitlines())


def show(host: int, lines: Sequence[str]) -> None:
    sys.stderr.writelines(f"host {host}: {line}\n" for line in lines)


def exported(*names: str) -> dict[str, str]:
    """Returns those of these environment variables that are set."""
    return {name: os.environ[name] for name in names if name in os.environ}
