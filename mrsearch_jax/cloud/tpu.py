"""launch/tpu.sh: from nothing to a job on every host of a Cloud TPU slice, and back."""

from __future__ import annotations

import os
import re
import sys
import time

from mrsearch_jax.cloud.gcloud import CallFailed, Gcloud
from mrsearch_jax.cloud.jobs import VARIABLES, start_job, with_preparation
from mrsearch_jax.cloud.options import require, run_command, say
from mrsearch_jax.cloud.slices import GroupSlice, QueuedSlice, Slice, SliceOptions
from mrsearch_jax.cloud.supervisor import Supervisor, rehearse
from mrsearch_jax.errors import UserError

_ACTIONS = ("create", "install", "start", "status", "logs", "stop", "supervise", "delete")
_USAGE = f"""\
usage: launch/tpu.sh COMMAND NAME [OPTION ...] [-- JOB ...]

  create     request the slice NAME, and wait for it
  install    put this checkout, Python and the pinned packages on every host
  start      run JOB on every host, in the checkout; it outlives the connection
  status     show the state of the slice, and of the job on each host
  logs       print the output of one host
  stop       send SIGTERM to the job, and wait while it saves
  supervise  create, install and start, and again after each preemption, until JOB ends
  delete     delete the slice and its disks

Every command accepts every option. The job gets your signing key, and those of these variables that are set:
{", ".join(VARIABLES)}.

  --tpu=TYPE             such as v4-64, v6e-32, v5p-32 or v5e-16; needed by create and supervise
  --route=queued|mig     queued resources (the default), or a Compute Engine managed instance group
  --spot                 cheaper, and may be preempted
  --image=NAME           another runtime version (queued) or image family (mig)
  --env=NAME             one more variable that the job gets from here; may be repeated
  --no-check             do not try the devices before a JOB that is mrsearch train, table or a table's script
  --host=0               for logs
  --retries=20           for supervise: new slices and restarts, in all
  --stall=7200           for supervise: restart a job that prints nothing for so many seconds; 0 never does
  --recover=1200         for supervise: seconds that an unhealthy slice gets before it is replaced
  --delete               for supervise: delete the slice once the job has finished or failed"""


def main(words: list[str]) -> None:
    options = _parse(words)
    slice_ = (QueuedSlice if options.route == "queued" else GroupSlice)(Gcloud(options), options)
    if options.action in ("start", "supervise"):
        _prepare_job(options)
    elif options.job:
        raise UserError("only start and supervise take a job")
    nothing = f"there is no slice {options.name} in {options.zone} of {options.project} with --route={options.route}"
    if options.action == "create":
        _create(slice_)
    elif options.action == "supervise":
        rehearse(slice_) if options.dry_run else Supervisor(slice_).run()
    elif options.action == "delete":
        try:
            if not slice_.delete():
                raise UserError(f"{nothing}; nothing was deleted")
        except CallFailed as error:
            raise UserError(f"could not delete all of {options.name}") from error
    else:
        _on_existing(slice_, nothing)


def _parse(words: list[str]) -> SliceOptions:
    (options := SliceOptions()).parse(words, _ACTIONS, _USAGE)
    require("--route", options.route, "queued|mig", "queued or mig")
    if not all(re.fullmatch(r"[A-Za-z_]\w*", name) and name in os.environ for name in options.env):
        raise UserError("--env takes the name of an exported variable, without its value")  # which may be a secret
    return options


def _prepare_job(options: SliceOptions) -> None:
    if not options.job:
        example = "-- mrsearch train --config=C --workdir=gs://BUCKET/run"
        raise UserError(f"{options.action} needs a job after --, such as: {example}")
    if not (os.environ.get("TFDS_DATA_DIR") or "gs://").startswith("gs://"):
        say("warning: TFDS_DATA_DIR is no gs:// folder, so the hosts will look on their own disks")
    options.job = with_preparation(options.job, check=not options.no_check)


def _create(slice_: Slice) -> None:
    options, name, said = slice_.options, slice_.name, None
    deadline = time.monotonic() + options.wait
    if not options.dry_run and slice_.look().state != "absent":
        say(f"{name} exists already, and is left as it was made")
    else:
        try:
            slice_.create()
        except CallFailed as error:
            raise UserError(f"could not create {name}") from error
    while True:
        try:
            sight = slice_.look()
        except CallFailed as error:
            raise UserError(f"{error}; the request stands, and create waits for it again") from error
        if sight.state == "ready":
            break
        if sight.state not in ("pending", "unhealthy"):
            raise UserError(f"{name} is {sight.state} ({sight.detail}): delete it, and create it again")
        if said != (said := sight.detail):
            say(f"waiting for {name} ({sight.detail})")
        if time.monotonic() >= deadline:
            raise UserError(f"{name} is not ready after {options.wait} seconds; the request stands until deleted")
        time.sleep(options.poll)
    if not options.dry_run:
        say(f"{name} is ready, with {len(sight.hosts)} host(s)")


def _on_existing(slice_: Slice, nothing: str) -> None:
    options, name, sight = slice_.options, slice_.name, slice_.look()
    if sight.state == "absent":
        raise UserError(nothing)
    hosts, is_up = slice_.hosts(sight), sight.state in ("ready", "unhealthy")
    if options.action == "status":
        if not options.dry_run:
            print(f"{name}: {sight.state} ({sight.detail})")
        print(hosts.describe(hosts.states()) if is_up else "", end="")
        sys.exit(not hosts.all_succeeded())
    if not is_up:
        raise UserError(f"{name} is {sight.state} ({sight.detail})")
    if sight.state == "unhealthy":
        say(f"warning: {name} is unhealthy ({sight.detail}), and may refuse connections")
    if options.action == "install" and not hosts.install("tpu"):
        raise UserError("the installation failed")
    if options.action == "start":
        states = hosts.states()
        if not hosts.all_succeeded():
            raise UserError("cannot reach every host")
        if states.any("not-installed"):
            raise UserError("run install first")
        if states.any("running"):
            raise UserError(f"a job is running on {name}: stop it first")
        if not start_job(slice_, sight, hosts):
            raise UserError("could not start the job")
        if not options.dry_run:
            say(f"the job has started on {len(sight.hosts)} host(s); see status and logs")
    if options.action == "logs":
        if options.host >= len(sight.hosts):
            raise UserError(f"--host must be under {len(sight.hosts)}, the number of hosts")
        hosts.logs_command(options.host)
    if options.action == "stop":
        hosts.stop_command()


if __name__ == "__main__":
    run_command(main)
