"""Environments in worker processes, for those that crash on threads or that use the global random generators.

An instance has state, so it must stay in one process. Each process is therefore a pool of its own, with one worker.
"""

import contextlib
import functools
import inspect
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
from joblib import cpu_count
from joblib.externals.loky.backend import get_context

from mrsearch_jax.envs.instance import Instance, Instances, Make
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.threads import in_background, stop_requested
from mrsearch_jax.runtime.user_code import users_code

_USERS_MODULES = "mrsearch_plugin_"  # how config/resolver.py names the module of a user's file
_GRACE_SECONDS = 2  # at the end, a call that is still running has so long before its worker is killed


class Processes:
    """Lends instances to rollouts. An instance that comes back is lent again, because making one can be slow."""

    def __init__(self, count: int, seconds: float) -> None:
        """A `count` of 0 means one process for each core. `seconds` limits each call, unless it is 0."""
        self._workers = [_Worker(seconds) for _ in range(count or cpu_count())]
        self._idle: dict[Make, list[RemoteInstance]] = defaultdict(list)
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def lend(self, make: Make) -> "RemoteInstance":
        with self._lock:
            idle = self._idle[make]
            if idle:
                return idle.pop()
            number = next(self._numbers)
            worker = self._workers[number % len(self._workers)]
            return RemoteInstance(worker, number, _pickled(make), give_back=idle.append)

    def close(self) -> None:
        """Closes every instance, and then ends the processes."""
        try:
            futures.wait([in_background(worker.close_instances) for worker in self._workers])
        finally:
            for worker in self._workers:
                worker.kill()


class RemoteInstance:
    """An instance of an environment that lives in a worker process."""

    def __init__(self, worker: "_Worker", number: int, pickled_make: bytes, give_back: Callable[..., None]) -> None:
        self._worker = worker
        self._number = number
        self._pickled_make = pickled_make
        self._give_back = give_back

    def call(self, place: str, function: Callable[..., Any], *arguments: Any, seed: int | None = None) -> Any:
        """Returns `function(environment, *arguments)`. `seed`, if any, first seeds the global random generators."""
        result = self._worker.run(place, _call, self._number, self._pickled_make, place, seed, function, arguments)
        self._pickled_make = b""  # the worker has made the instance by now
        return result

    def release(self) -> None:
        self._give_back(self)


class _Worker:
    """One process, which starts at its first call. Calls take turns, and waiting for a turn counts against no limit."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._turn = threading.Lock()
        self._pool: futures.ProcessPoolExecutor | None = None
        self._pid = 0
        self._last_call: futures.Future | None = None
        self._failure = ""  # why the process can take no more calls

    def run(self, place: str, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._turn:
            if self._failure:  # the other instances have gone too, but the first error names the cause
                raise UserError(self._failure)
            with users_code(place):
                self._last_call = self._started_pool().submit(function, *arguments)
                return self._wait(place, self._last_call)

    def _started_pool(self) -> futures.ProcessPoolExecutor:
        if self._pool is None:
            # loky starts a fresh interpreter: it does not fork JAX's threads, nor run the user's script again.
            # Its own executor would replace a worker whose memory grows, and the instances would be lost.
            self._pool = futures.ProcessPoolExecutor(1, get_context("loky"))
            self._pid = self._pool.submit(_set_up_worker, os.getpid()).result()
        return self._pool

    def _wait(self, place: str, call: futures.Future) -> Any:
        start = time.monotonic()
        while futures.wait([call], 0.1).not_done:
            if stop_requested.is_set():
                raise KeyboardInterrupt
            if 0 < self._seconds < time.monotonic() - start:
                self._failure = f"{place} passed the time limit of config.code_timeout, {self._seconds:g} s"
                self.kill()
                raise UserError(self._failure)
        if isinstance(call.exception(), futures.BrokenExecutor):
            self._failure = f"{place} ended its worker process: it crashed, exited or ran out of memory"
            self.kill()
            raise UserError(self._failure)
        return call.result()

    def close_instances(self) -> None:
        """Has the process close its instances, unless it has failed or is stuck in a call."""
        pool = self._pool
        if self._failure or not (pool and self._last_call):
            return
        self._failure = "the environments' worker processes have been closed"
        if futures.wait([self._last_call], _GRACE_SECONDS).done:
            futures.wait([pool.submit(_close_instances)], self._seconds or None)

    def kill(self) -> None:
        """Ends the process, and every process that its environments have started."""
        self._failure = self._failure or "the environments' worker processes have been closed"
        pool = self._pool
        self._pool = None
        if pool:
            if self._pid:
                with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS, if only a zombie is left
                    os.killpg(self._pid, signal.SIGKILL)
            pool.shutdown(cancel_futures=True)


@functools.lru_cache(maxsize=16)
def _pickled(make: Make) -> bytes:
    """Pickles `make` with the code of the user's files, since these have no name that a worker could import."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_USERS_MODULES)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(make)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(f"config.env.name cannot be sent to a worker process: {error}") from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


# The rest runs in the workers.

_lender = Instances(seconds=0)  # the parent keeps the time
_instances: dict[int, Instance] = {}
_generator_states: dict[int, tuple[Any, Any]] = {}  # by instance, those of `random` and of NumPy


def _set_up_worker(parent: int) -> int:
    """Returns the id of this process, which is also that of its process group."""

    def end_with_the_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os.killpg(0, signal.SIGKILL)

    os.environ["JAX_PLATFORMS"] = "cpu"  # the trainer holds the accelerators
    os.setsid()  # out of reach of Ctrl-C, and in a group of its own with whatever it starts
    # A scheduler sends SIGTERM to every process of a job, but the trainer must save first. The processes that an
    # environment starts must still obey it, and they would inherit SIG_IGN.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM]),
        after_in_child=_obey_sigterm,
    )
    multiprocessing.set_start_method(None, force=True)  # loky's method works only for its own kind of process
    in_background(end_with_the_parent)
    return os.getpid()


def _obey_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _call(
    number: int, pickled_make: bytes, place: str, seed: int | None, function: Callable[..., Any], arguments: tuple
) -> Any:
    """Calls one instance. Each has the global random generators to itself, as if it were alone in its process."""
    if number not in _instances:
        _instances[number] = _lender.lend(functools.partial(_make_environment, pickled_make))
    if seed is None:
        python_state, numpy_state = _generator_states[number]
        random.setstate(python_state)
        np.random.set_state(numpy_state)

    def seed_and_call(environment: Any) -> Any:
        if seed is not None:  # only once the instance is made, so that a new one and a reused one agree
            random.seed(seed)
            np.random.seed(seed)
        return function(environment, *arguments)

    try:
        return _instances[number].call(place, seed_and_call)
    finally:
        _generator_states[number] = random.getstate(), np.random.get_state()


def _make_environment(pickled_make: bytes) -> Any:
    make = cloudpickle.loads(pickled_make)
    # A `multiprocessing.Pool` pickles the user's functions by name, so their module must exist here too.
    for _, method in inspect.getmembers(getattr(make, "func", make), inspect.isfunction):
        if method.__module__.startswith(_USERS_MODULES):
            module = sys.modules.setdefault(method.__module__, ModuleType(method.__module__))
            vars(module).update(method.__globals__)
    return make()


def _close_instances() -> None:
    _lender.close()
