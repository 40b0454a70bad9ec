"""Sees a job through to its end. The hosts keep all state, so a second supervisor can take over from a first."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import NoReturn

from mrsearch_jax.cloud.checkout import packed_checkout
from mrsearch_jax.cloud.gcloud import CallFailed
from mrsearch_jax.cloud.hosts import Hosts, States, job_id
from mrsearch_jax.cloud.jobs import start_job
from mrsearch_jax.cloud.options import say
from mrsearch_jax.cloud.slices import Sight, Slice
from mrsearch_jax.errors import UserError

_MAX_CRASHES = 3  # on one slice; more point to the job, not to the machines
_MAX_BLIND = 15  # looks in a row that may fail


class _Watch:
    """What is known of the job since it was last started."""

    def __init__(self) -> None:
        self.is_suspect = (
            False  # it had ended at the last look; a preemption ends it a little before the slice shows it
        )
        self._written, self._progressed = "", time.monotonic()

    def silent_seconds(self, states: States) -> float:
        """Only host 0 reports the steps, so output from any host counts."""
        written = "".join(state.written for state in states)
        if not written or written != self._written:
            self._written, self._progressed = written, time.monotonic()
        return time.monotonic() - self._progressed


class Supervisor:
    def __init__(self, slice_: Slice) -> None:
        self._slice, self._options, self._name = slice_, slice_.options, slice_.name
        self._retries = self._crashes = self._blind = 0  # used so far; on this slice; in a row
        self._watch: _Watch | None = None  # None while the job has to be started
        self._may_adopt = True  # a job that is running already, until this supervisor has changed anything
        self._is_expected = False  # the slice has been seen or asked for, and has not been deleted from here
        self._has_requested = False
        self._waiting_since = self._usable_at = time.monotonic()

    def run(self) -> NoReturn:
        packed_checkout()  # a fault in it shows before anything is rented
        sight, said = self._slice.look(), None
        self._slice.gcloud.waits_for_login = True
        while True:
            if said != (said := sight[:2]):
                say(f"{self._name} is {sight.state}" + (f" ({sight.detail})" if sight.detail else ""))
            self._act_on(sight)
            sight = self._next_look()

    def _next_look(self) -> Sight:
        while True:
            time.sleep(self._options.poll)
            try:
                return self._slice.look()
            except CallFailed as error:
                self._cannot_see(str(error))

    def _act_on(self, sight: Sight) -> None:
        now, is_waiting = time.monotonic(), sight.state in ("pending", "deleting")
        self._blind *= sight.state == "ready"
        self._waiting_since = self._waiting_since if is_waiting else now
        self._usable_at = self._usable_at if sight.state == "unhealthy" else now
        # A preempted slice is still listed. So this was somebody's wish, and must not be undone.
        if self._is_expected and (sight.state in ("absent", "deleting") or sight.suspended_by_user):
            raise UserError(f"{self._name} was deleted by another command; not creating it again")
        if sight.state == "absent":
            self._request()
        elif is_waiting:
            self._is_expected |= sight.state == "pending"
            if now - self._waiting_since > self._options.wait:
                raise UserError(
                    f"{self._name} is not ready after {self._options.wait} seconds; the request stands until deleted"
                )
        elif sight.state == "broken":
            if sight.hopeless and self._has_requested:  # a request from before may have had other options
                self._options.delete = True
                self._conclude(1, "asking again would not cure that; deleting the request")
            self._replace("the slice was preempted or has failed")
        else:
            self._is_expected = self._slice.granted = True
            tend = self._tend if sight.state == "ready" else self._tend_unhealthy
            tend(sight, hosts := self._slice.hosts(sight), hosts.states())

    def _request(self) -> None:
        try:
            self._slice.create()
        except CallFailed as error:
            if not self._retries:
                raise UserError(f"could not create {self._name}") from error
            return self._retry(f"could not create {self._name}")
        self._is_expected = self._has_requested = True
        self._crashes, self._watch, self._may_adopt = 0, None, False

    def _replace(self, reason: str) -> None:
        self._retry(reason)
        self._is_expected, self._watch, self._may_adopt = False, None, False
        with contextlib.suppress(CallFailed):  # the next look tells
            self._slice.delete()

    def _tend_unhealthy(self, sight: Sight, hosts: Hosts, states: States) -> None:
        """Google's word alone does not end a job that still runs, and maintenance may give the slice back."""
        if states.all("running", "finished") or (
            self._watch and states.any("stopped") and not states.any("unreachable")
        ):
            self._usable_at = time.monotonic()
            self._tend(sight, hosts, states)
        elif time.monotonic() - self._usable_at >= self._options.recover:
            self._replace(f"the slice has been unhealthy for {self._options.recover} seconds (see --recover)")
        else:
            self._crashes = 0  # the job is not to blame

    def _tend(self, sight: Sight, hosts: Hosts, states: States) -> None:
        if not hosts.all_succeeded() or states.any("unreachable"):
            return self._cannot_see("cannot reach every host")
        self._blind = 0
        if any(state.word == "running" and state.job_id != job_id(self._options.job) for state in states):
            raise UserError(f"another job is running on {self._name}: stop it first")
        if self._watch:
            self._watch_job(self._watch, hosts, states)
        elif self._may_adopt and states.any("running"):
            say("the job is already running; watching it")
            self._watch = _Watch()
        else:
            with contextlib.suppress(CallFailed):
                if hosts.install("tpu") and start_job(self._slice, sight, hosts):
                    say("the job has started")
                    self._watch = _Watch()
                    return None
            self._crashed("could not install and start the job")

    def _watch_job(self, watch: _Watch, hosts: Hosts, states: States) -> None:
        if states.all("finished"):
            self._conclude(0, "the job has finished")
        if states.any("stopped"):
            say(f"the job was stopped; {self._name} is kept, and billed, until you delete it")
            sys.exit(130)
        if states.all("running", "finished"):
            watch.is_suspect = False
            if 0 < self._options.stall < watch.silent_seconds(states):
                self._end_job(hosts, states, "running")
                self._crashed(f"the job made no progress for {self._options.stall} seconds (see --stall)")
        elif not watch.is_suspect:
            watch.is_suspect = True
        else:
            # 1 is the trainer's error, 2 a bad flag, 126 and 127 a bad command. But a peer that vanished can cause any.
            has_vanished = states.any("lost", "idle", "not-installed", "failed:130", "failed:143")
            is_mistake = states.any("failed:1", "failed:2", "failed:126", "failed:127") and not has_vanished
            self._end_job(hosts, states, "failed:1 " if is_mistake and states.any("failed:1") else "failed")
            if is_mistake:
                self._conclude(1, "the job failed with an error, which a restart would not cure")
            self._crashed("the job crashed or was interrupted")

    def _end_job(self, hosts: Hosts, states: States, telling: str) -> None:
        """First shows the logs of two hosts whose state begins with `telling`."""
        sys.stderr.write(hosts.describe(states))
        for host in [host for host, state in enumerate(states) if f"{state.word} ".startswith(telling)][:2]:
            hosts.show_log(host)
        hosts.end(300)

    def _crashed(self, reason: str) -> None:
        self._crashes += 1
        if self._crashes >= _MAX_CRASHES:
            self._conclude(1, f"{reason}, for the last of {_MAX_CRASHES} times on this slice; giving up")
        self._retry(reason)
        self._watch, self._may_adopt = None, False

    def _retry(self, reason: str) -> None:
        if self._retries >= self._options.retries:
            self._conclude(1, f"{reason}; giving up after {self._options.retries} retries")
        self._retries += 1
        say(f"{reason}; retry {self._retries} of {self._options.retries}")

    def _cannot_see(self, reason: str) -> None:
        """Perhaps only our own network is down, so nothing is deleted for this."""
        self._blind += 1
        if self._blind >= _MAX_BLIND:
            raise UserError(
                f"{reason}, {_MAX_BLIND} times in a row. The slice and job are left as they are: supervise again"
            )
        say(reason)

    def _conclude(self, code: int, message: str) -> NoReturn:
        """The job is known not to be running."""
        say(message)
        if not self._options.delete:
            say(f"{self._name} is kept, and billed, until you delete it")
            sys.exit(code)
        try:
            self._slice.delete()
        except CallFailed as error:
            raise UserError(f"could not delete {self._name}, which is still billed") from error
        sys.exit(code)


def rehearse(slice_: Slice) -> None:
    """Prints what `supervise` would do."""
    comment, options = slice_.gcloud.comment, slice_.options
    slice_.create()
    comment(f"every {options.poll:g} seconds, until the slice is ready:")
    hosts = slice_.hosts(sight := slice_.look())
    hosts.install("tpu")
    start_job(slice_, sight, hosts)
    comment(f"every {options.poll:g} seconds, until the job ends:")
    slice_.hosts(slice_.look()).states()
    comment(f"after a preemption, and then again from the top, {options.retries} times at most:")
    slice_.delete()
