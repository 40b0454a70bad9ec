"""The two routes to a slice: queued resources, and a managed instance group."""

from __future__ import annotations

import abc
import re
import subprocess
from dataclasses import dataclass, field
from typing import NamedTuple

from mrsearch_jax.cloud.gcloud import SLICE_TAG, CallFailed, Gcloud
from mrsearch_jax.cloud.hosts import Hosts
from mrsearch_jax.cloud.options import Options, require
from mrsearch_jax.errors import UserError

_SCOPES = "--scopes=https://www.googleapis.com/auth/cloud-platform"  # the bucket is written with the machine's account
_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_TOPOLOGIES = {
    "v5p": {8: "", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8", 512: "4x8x8"},
    "v6e": {1: "", 4: "", 8: "", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"},
}
_OLDEST_BULK_GCLOUD = 562
# A bad argument, no such thing, no permission, an unmet condition, out of range, unsupported, no credentials. A queued
# resource has the numbers of google.rpc.Code, and a group has names.
_HOPELESS = r"3|5|7|9|11|12|16|INVALID.*|.*NOT_FOUND|PERMISSION.*|.*ACCESS_DENIED|CONDITION_NOT_MET|UNSUPPORTED.*"


@dataclass
class SliceOptions(Options):
    tpu: str = ""
    route: str = "queued"
    spot: bool = False
    image: str = ""
    env: list[str] = field(default_factory=list)
    no_check: bool = False
    host: int = 0
    retries: int = 20
    stall: int = 7200
    recover: int = 1200
    delete: bool = False


class Sight(NamedTuple):
    """What one look at a slice has found."""

    state: str  # absent, pending, ready, unhealthy, broken or deleting
    detail: str = ""  # Google's word for the state, and its reason for a failure
    hosts: tuple[str, ...] = ()
    hopeless: bool = False  # the same request would fail again
    suspended_by_user: bool = False  # as on its way to being deleted


class Slice(abc.ABC):
    def __init__(self, gcloud: Gcloud, options: SliceOptions) -> None:
        self.gcloud, self.options, self.name, self._zone = gcloud, options, options.name, f"--zone={options.zone}"
        self.granted = False  # the same request has been met before
        self.family, self.size, self.host_count = "", 0, 1
        if options.tpu or options.action in ("create", "supervise"):
            require("--tpu", options.tpu, "(v4|v5e|v5litepod|v5p|v6e)-[1-9][0-9]{0,4}", "v4-N, v5e-N, v5p-N or v6e-N")
            self.family, size = options.tpu.replace("v5e", "v5litepod").split("-")
            self.size = int(size)
            if self.size > 8:  # a host has four chips; the names of v4 and v5p count cores, two to a chip
                self.host_count = self.size // (8 if self.family in ("v4", "v5p") else 4)

    @abc.abstractmethod
    def create(self) -> None: ...

    @abc.abstractmethod
    def delete(self) -> bool:
        """Returns whether there was something to delete."""

    @abc.abstractmethod
    def _look(self) -> Sight: ...

    @abc.abstractmethod
    def hosts(self, sight: Sight) -> Hosts: ...

    def place(self, sight: Sight) -> dict[str, str]:
        """Returns the variables with which the hosts find each other, if JAX cannot do so by itself."""
        return {}

    def look(self) -> Sight:
        try:
            sight = self._look()
        except CallFailed as error:
            raise CallFailed(f"cannot look up {self.name}") from error
        if not self.gcloud.dry_run:
            return sight
        if not self.options.tpu:
            self.gcloud.comment("as for one host; --tpu shows them all")
        return Sight("ready", hosts=tuple(f"HOST_{host}" for host in range(self.host_count)))

    def _failed(self, sight: Sight, failure: list[str]) -> Sight:
        """`failure` is Google's code and the words of its message."""
        if not failure:
            return sight
        code, message = failure[0], re.sub(r"[\x00-\x1f\x7f]", " ", " ".join(failure[1:]))
        # 8 also means that the zone is full, which passes. So does a quota that the last slice still holds.
        over_quota = code in ("8", "QUOTA_EXCEEDED") and "quota" in message.lower() and not self.granted
        detail = f"{sight.detail}; Google says: {message} [code {code}]"
        return sight._replace(detail=detail, hopeless=over_quota or bool(re.fullmatch(_HOPELESS, code)))


class QueuedSlice(Slice):
    def create(self) -> None:
        options = self.options
        flags = [
            f"--accelerator-type={self.family}-{self.size}",
            f"--runtime-version={options.image or _RUNTIMES[self.family]}",
        ]
        flags += [f"--network={options.network}", *[f"--subnetwork={options.subnet}"] * bool(options.subnet)]
        flags += [*["--spot"] * options.spot, f"--tags={SLICE_TAG}", _SCOPES, *options.create_flag]
        self.gcloud.compute(
            "tpus", "queued-resources", "create", self.name, self._zone, f"--node-id={self.name}", *flags
        )

    def delete(self) -> bool:
        return self.gcloud.delete_if_present(self.name, "tpus queued-resources", [self._zone], self._zone, "--force")

    def _look(self) -> Sight:
        columns = "--format=value(name.basename(),state.state,state.stateInitiator)"
        row = self.gcloud.row_of(self.name, "tpus", "queued-resources", "list", self._zone, columns)
        _, detail, initiator = [*row, "", "", ""][:3]
        if detail == "ACTIVE" or self.gcloud.dry_run:
            return self._look_at_node()
        if detail == "FAILED":
            columns = "--format=value(state.failedData.error.code,state.failedData.error.message)"
            failure = self.gcloud.attempt("tpus", "queued-resources", "describe", self.name, self._zone, columns)
            return self._failed(Sight("broken", detail), failure.out.split())
        # SUSPENDING is pending too, since it cannot be deleted yet.
        state = {"SUSPENDED": "broken", "DELETING": "deleting"}.get(detail, "pending" if row else "absent")
        return Sight(state, detail, suspended_by_user=detail.startswith("SUSPEND") and initiator == "USER")

    def _look_at_node(self) -> Sight:
        columns = "--format=value(state,health,networkEndpoints[].ipAddress)"
        row = self.gcloud.compute("tpus", "tpu-vm", "describe", self.name, self._zone, columns).rstrip("\n")
        detail, health, addresses = [*row.split("\t"), "", ""][:3]  # a healthy node may leave `health` empty
        hosts = tuple(filter(None, addresses.split(";")))
        if detail == "READY":
            is_unhealthy = health in ("TIMEOUT", "UNHEALTHY_MAINTENANCE")
            return Sight("unhealthy", health, hosts) if is_unhealthy else Sight("ready", detail, hosts)
        return Sight(
            "broken" if detail in ("PREEMPTED", "TERMINATED", "STOPPED", "UNKNOWN") else "pending", detail, hosts
        )

    def hosts(self, sight: Sight) -> Hosts:
        # One connection for each host, not --worker=all, so that each has its own input and exit code.
        return Hosts(self.gcloud, sight.hosts, lambda host: ["tpus", "tpu-vm", "ssh", self.name, f"--worker={host}"])


class GroupSlice(Slice):
    def __init__(self, gcloud: Gcloud, options: SliceOptions) -> None:
        super().__init__(gcloud, options)
        self._part, self._region = f"{self.name}-mrsearch", f"--region={options.region}"
        if self.family and self.size not in _TOPOLOGIES.get(self.family, ()):
            raise UserError(
                f"--route=mig has v5p-8 to v5p-512 and v6e-1 to v6e-256, but no {options.tpu}: try --route=queued"
            )
        if options.action in ("create", "supervise") and self.host_count > 1 and not gcloud.dry_run:
            _check_gcloud_for_bulk()

    def create(self) -> None:
        options, compute, group = self.options, self.gcloud.compute, []
        self._delete_parts()  # of an attempt that failed half way, perhaps with other settings
        machine = "ct5p-hightpu-4t" if self.family == "v5p" else f"ct6e-standard-{self.size if self.size <= 8 else 4}t"
        image = options.image or "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"
        flags = [f"--machine-type={machine}", "--maintenance-policy=TERMINATE", "--boot-disk-size=200GB"]
        flags += ["--image-project=ubuntu-os-accelerator-images", f"--image-family={image}"]
        flags += [f"--network={options.network}", f"--tags={SLICE_TAG}", _SCOPES]
        flags += [f"--subnet={options.subnet}", self._region] * bool(options.subnet)
        flags += ["--provisioning-model=SPOT", "--instance-termination-action=STOP"] * options.spot
        compute("instance-templates", "create", self._part, *flags, *options.create_flag)
        if self.host_count > 1:
            flags = [
                self._region,
                "--type=high-throughput",
                f"--accelerator-topology={_TOPOLOGIES[self.family][self.size]}",
            ]
            compute("resource-policies", "create", "workload-policy", self._part, *flags)
            policy = f"projects/{options.project}/regions/{options.region}/resourcePolicies/{self._part}"
            group = ["--target-size-policy-mode=bulk", f"--workload-policy={policy}"]
        group += [f"--size={self.host_count}", f"--template={self._part}", "--default-action-on-vm-failure=do-nothing"]
        compute("instance-groups", "managed", "create", self.name, self._zone, *group)

    def delete(self) -> bool:
        scope = [f"--zones={self.options.zone}"]
        return (
            self.gcloud.delete_if_present(self.name, "instance-groups managed", scope, self._zone)
            | self._delete_parts()
        )

    def _delete_parts(self) -> bool:
        delete, scope = self.gcloud.delete_if_present, [f"--filter=region:{self.options.region}"]
        return delete(self._part, "instance-templates", []) | delete(
            self._part, "resource-policies", scope, self._region
        )

    def _look(self) -> Sight:
        group = ("instance-groups", "managed")
        bulk = "status.bulkInstanceOperation.lastProgressCheck.error.errors[0]"  # of machines that are made all at once
        columns = f"--format=value(name,targetSize,{bulk}.code,{bulk}.message)"
        row = self.gcloud.row_of(self.name, *group, "list", f"--zones={self.options.zone}", columns)
        if not (row or self.gcloud.dry_run):
            return Sight("absent")
        columns = "--format=value(instance.basename(),currentAction,instanceStatus)"
        listed = self.gcloud.compute(*group, "list-instances", self.name, self._zone, columns)
        machines, size = sorted(filter(None, map(str.split, listed.splitlines()))), int(row[1]) if row[1:] else 0

        def count(*statuses: str) -> int:
            return sum(machine[-1] in statuses for machine in machines)

        sight = Sight("pending", f"{count('RUNNING')} of {size} hosts are running", tuple(each[0] for each in machines))
        if any(machine[1:2] == ["DELETING"] for machine in machines):
            return sight._replace(state="deleting")
        if count("STOPPING", "STOPPED", "TERMINATED", "SUSPENDED"):
            return sight._replace(state="broken")
        if 0 < count("RUNNING") == size:
            return sight._replace(state="ready")
        # A group tries for ever, and keeps its old errors. They matter only while a machine is missing.
        if count("RUNNING", "PROVISIONING", "STAGING") < (size or 1) and not self.gcloud.dry_run:
            latest = ("--sort-by=~timestamp", "--limit=1", "--format=value(error.code,error.message)")
            failure = row[2:] or self.gcloud.attempt(*group, "list-errors", self.name, self._zone, *latest).out.split()
            sight = self._failed(sight, failure)
        return sight._replace(state="broken") if sight.hopeless else sight

    def hosts(self, sight: Sight) -> Hosts:
        return Hosts(self.gcloud, sight.hosts, lambda host: ["ssh", sight.hosts[host]])

    def place(self, sight: Sight) -> dict[str, str]:
        coordinator = f"{self.gcloud.internal_address(sight.hosts[0])}:8482"
        return {"MRSEARCH_COORDINATOR": coordinator, "MRSEARCH_HOSTS": str(len(sight.hosts))}


def _check_gcloud_for_bulk() -> None:
    """Older releases lack --target-size-policy-mode, and say so only after the template and the policy are made."""
    said = subprocess.run(["gcloud", "version"], capture_output=True, text=True).stdout
    if (found := re.search(r"^Google Cloud SDK (\d+)\.", said, re.MULTILINE)) and int(found[1]) < _OLDEST_BULK_GCLOUD:
        raise UserError(
            f"--route=mig needs gcloud {_OLDEST_BULK_GCLOUD} or newer for several hosts, "
            f"and this is {found[1]}: update it"
        )
