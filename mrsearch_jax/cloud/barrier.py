"""Runs on each host of a slice once it is prepared, and ends when all of them are.

Their downloads can end hours apart, and JAX waits only minutes for a host to join. The hosts ask host 0 again and
again, instead of waiting on one connection, because Google's firewall drops a connection that idles for ten minutes.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from typing import NamedTuple

from mrsearch_jax.cloud.host_commands import run_on_host
from mrsearch_jax.errors import Outage

VARIABLE = "MRSEARCH_BARRIER"  # a `Barrier`, as JSON
PORT = 8483
_POLL_SECONDS = 1.0
_REPLY_SECONDS = 10.0
_GO = b"go"


class Barrier(NamedTuple):
    """One host's view of the barrier."""

    address: str  # host 0's, inside the network
    port: int
    hosts: int
    host: int
    seconds: float  # the longest that this host waits

    def wait(self) -> None:
        """Returns once every host has called this."""
        if self.hosts == 1:
            return
        deadline = time.monotonic() + self.seconds
        if self.host == 0:
            self._gather(deadline)
            return
        print("This host is prepared. Waiting for the others; host 0 says which.", flush=True)
        while not self._may_go():
            if time.monotonic() >= deadline:
                raise Outage(f"the other hosts were not prepared after {self.seconds:g} s: see their logs")
            time.sleep(_POLL_SECONDS)

    def _may_go(self) -> bool:
        """Tells host 0 that this host is prepared, and returns whether all are."""
        try:
            with socket.create_connection((self.address, self.port), _REPLY_SECONDS) as connection:
                connection.sendall(str(self.host).encode())
                return connection.recv(len(_GO)) == _GO
        except OSError:  # host 0 is not prepared yet
            return False

    def _gather(self, deadline: float) -> None:
        """Answers the other hosts until each of them has been told to go."""
        unprepared = set(range(1, self.hosts))
        not_told = set(unprepared)
        announced: set[int] = set()
        with socket.create_server((self.address, self.port), backlog=self.hosts) as server:
            server.settimeout(_POLL_SECONDS)
            while not_told:
                # Only a change is printed, since the supervisor takes any output for progress.
                if unprepared and unprepared != announced:
                    print(f"Waiting until these hosts are prepared: {sorted(unprepared)}", flush=True)
                    announced = set(unprepared)
                if time.monotonic() >= deadline:
                    late = sorted(unprepared or not_told)
                    raise Outage(f"the hosts {late} were not prepared after {self.seconds:g} s: see their logs")
                with contextlib.suppress(OSError, ValueError), server.accept()[0] as connection:  # or nobody came
                    connection.settimeout(_REPLY_SECONDS)
                    host = int(connection.recv(16))
                    unprepared.discard(host)
                    if not unprepared:
                        connection.sendall(_GO)
                        not_told.discard(host)


if __name__ == "__main__":
    run_on_host(Barrier(*json.loads(os.environ[VARIABLE])).wait)
