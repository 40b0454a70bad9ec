"""A command as one host's part of a job: how the hosts find each other, and how they all end.

A host that fails alone would leave the others waiting in a collective for ever. So the command runs on a thread of its
own, while the main thread takes signals and watches the coordinator's key-value store for word from the other hosts.
"""

import json
import os
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import jax
from jax.experimental import multihost_utils

from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.coordinator import bind_address
from mrsearch_jax.runtime.multihost import cluster, host_number
from mrsearch_jax.runtime.stopping import is_protected, stopping_on_signals
from mrsearch_jax.runtime.threads import stop_requested

JOIN_SECONDS = 300
HEARTBEAT_SECONDS = 60  # JAX aborts every process when one has been silent for so long
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 3  # for the command to end by itself, and tidy up, once another host has
_LEAVE_SECONDS = 10  # for the other hosts to hear of the end, before the coordinator goes

_VARIABLES = ("MRSEARCH_COORDINATOR", "MRSEARCH_HOSTS", "MRSEARCH_HOST")
_STOP = "mrsearch/stop"
_END = "mrsearch/end"


class _End(NamedTuple):
    code: int
    message: str
    host: int
    kind: str = "error"


def run(command: Callable[[], None], find_hosts: bool) -> None:
    """Runs `command`. Where this process is a host of a job, any failure ends the process from here."""
    named = _named_job()
    if not (named or find_hosts):
        with stopping_on_signals():
            return command()
    cluster()
    signals: list[int] = []
    joined = threading.Event()
    outcome = []

    def take_signals() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))

    def work() -> None:
        try:
            _join(named, joined)
            command()
            outcome.append(_End(0, "", host_number()))
        except BaseException as error:
            outcome.append(_end_of(error))

    take_signals()
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    store = _Store(joined)
    heard = None
    while worker.is_alive() and heard is None:
        worker.join(_POLL_SECONDS)
        take_signals()  # again, since a device's runtime may install handlers of its own as it loads
        heard = _watch(store, len(signals))
    worker.join(_GRACE_SECONDS)
    own = outcome[0] if outcome else None
    # Whatever breaks here once another host has ended is only a consequence.
    end = own if own and (heard is None or own.code in (0, 1, 130)) else heard
    assert end is not None
    if end.code:
        store.put(_END, end)
        _exit(end, joined.is_set())
    jax.distributed.shutdown()  # waits for all, so that the next command cannot meet this one's coordinator


def _named_job() -> dict[str, Any]:
    values = [os.environ.get(name, "") for name in _VARIABLES]
    coordinator, hosts, host = values
    if not any(values):
        return {}
    address = re.fullmatch(r"([^\s/]+):([0-9]{1,5})", coordinator)
    numbers = re.fullmatch(r"[0-9]{1,6} [0-9]{1,6}", f"{hosts} {host}")
    if not (address and 0 < int(address[2]) < 2**16 and numbers and int(host) < int(hosts)):
        found = ", ".join(f"{name}={value!r}" for name, value in zip(_VARIABLES, values, strict=True))
        raise UserError(
            f"a job needs MRSEARCH_COORDINATOR=HOST:PORT, MRSEARCH_HOSTS=N and MRSEARCH_HOST from 0 to N-1, not {found}"
        )
    if int(host) == 0:
        try:  # JAX would crash, or share the port with another job
            family, *_, place = socket.getaddrinfo(address[1].strip("[]"), int(address[2]))[0]
            socket.create_server(place, family=family).close()
        except (OSError, UnicodeError) as error:
            raise UserError(f"host 0 cannot listen on MRSEARCH_COORDINATOR={coordinator}: {error}") from error
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": bind_address(address[1], int(address[2]), int(hosts)) if int(host) == 0 else None,
        "num_processes": int(hosts),
        "process_id": int(host),
        "cluster_detection_method": "deactivate",
    }


def _join(named: dict[str, Any], joined: threading.Event) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    if named.get("num_processes") != 1:
        progress.note(f"Waiting up to {JOIN_SECONDS} s for any other hosts.")
    try:
        jax.distributed.initialize(
            **named, initialization_timeout=JOIN_SECONDS, heartbeat_timeout_seconds=HEARTBEAT_SECONDS
        )
    except ValueError:
        if named or cluster().coordinator_address:
            raise
        return  # chips without a cluster around them, as in a hosted notebook
    joined.set()
    multihost_utils.sync_global_devices("joined")  # devices connect under a short time limit, so while all are here
    if host_number():
        progress.note(f"This is host {host_number()} of {cluster().num_processes}. Host 0 shows the progress.")
        progress.mute()


class _Store:
    """The first value under a key stays. Without a coordinator, only this host sees it."""

    def __init__(self, joined: threading.Event) -> None:
        self._joined = joined
        self._known: dict[str, _End] = {}

    def put(self, key: str, end: _End) -> None:
        self._known.setdefault(key, end)
        if self._joined.is_set() and cluster().client:
            with suppress(jax.errors.JaxRuntimeError):  # another host was first, or the coordinator has gone
                cluster().client.key_value_set(key, json.dumps(end))

    def read(self) -> dict[str, _End]:
        if self._joined.is_set() and cluster().client:
            with suppress(jax.errors.JaxRuntimeError):  # a lost coordinator is for JAX's heartbeat to find
                stored = cluster().client.key_value_dir_get("mrsearch/")
                self._known |= {key: _End(*json.loads(value)) for key, value in stored}
        return self._known


def _watch(store: _Store, signals: int) -> _End | None:
    """Passes a signal on. Returns why the job is over, if it is."""
    if signals and _STOP not in store.read():
        store.put(_STOP, _end_of(KeyboardInterrupt()))
    news = store.read()
    if _STOP in news and _END not in news:
        if graceful := is_protected():
            stop_requested.set()
        if signals > 1 or not graceful:
            store.put(_END, news[_STOP])
    return news.get(_END)


def _end_of(error: BaseException) -> _End:
    if isinstance(error, KeyboardInterrupt):
        return _End(130, "", host_number())
    if isinstance(error, UserError | OSError):
        return _End(1, str(error), host_number())
    if isinstance(error, Outage):
        return _End(3, str(error), host_number())
    return _End(3, "".join(traceback.format_exception(error)).rstrip(), host_number(), "crashed")


def _exit(end: _End, joined: bool) -> NoReturn:
    """Skips Python's clean-up, which would wait for threads that are stuck in a collective or a search."""
    where = "" if end.host == host_number() else f"on host {end.host}: "
    message = "interrupted" if end.code == 130 else f"{end.kind}: {where}{end.message}"
    with suppress(OSError):  # nobody reads any more
        print(f"mrsearch: {message}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    if joined:
        leaving = threading.Thread(target=jax.distributed.shutdown, daemon=True)
        leaving.start()
        leaving.join(_LEAVE_SECONDS)
    os._exit(end.code)
