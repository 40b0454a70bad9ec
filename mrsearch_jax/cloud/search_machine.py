"""launch/search_machine.sh: machines that serve search to the slices of their network, and to nothing else."""

from __future__ import annotations

import shutil
import sys
import time
from dataclasses import dataclass

from mrsearch_jax.cloud.checkout import CHECKOUT, packed_checkout
from mrsearch_jax.cloud.credentials import Credentials
from mrsearch_jax.cloud.gcloud import SLICE_TAG, Gcloud
from mrsearch_jax.cloud.hosts import Hosts, exported, job_id
from mrsearch_jax.cloud.options import Options, require, run_command, say
from mrsearch_jax.errors import UserError

_USAGE = """\
usage: launch/search_machine.sh COMMAND NAME [OPTION ...]

  create  make the machines, fetch and index the corpus, serve it, and print the search spec; may be repeated
  status  show the state of the machines and the servers
  logs    print a server's output
  stop    stop the servers, but not the machines
  delete  delete the machines, their disks and their firewall rules

  --retriever=KIND       e5, flat as in the paper (the default); bm25, which is cheap; or elasticsearch, a cluster
  --nodes=3              for elasticsearch: the machines, which are named NAME, NAME-1, NAME-2, ...
  --corpus=gs://...      default: wiki-18, from Hugging Face, with its published E5 vectors
  --machine-type=TYPE    default: n2-standard-64 for e5, n2-standard-8 for bm25, n2-highmem-16 for elasticsearch
  --disk=GB              default: 300 for e5, 100 for bm25, 400 for elasticsearch
  --port=8000
  --host=0               for logs"""
# wiki-18's 21,015,324 vectors of 768 numbers take 18 GB as int8 with their graph (768 + 4 + 64 bytes each), which must
# be in memory, and 65 GB as float32, for rescoring. The text and its index take 14 GB. With three nodes and one
# replica, a node holds two thirds of that, beside 17 GB of Java's heap: 82 GB of its 137. Its disk needs twice the
# index for the merge, and on the first node 70 GB of downloads: 200 GB.
_MACHINES = {"e5": ("n2-standard-64", 300), "bm25": ("n2-standard-8", 100), "elasticsearch": ("n2-highmem-16", 400)}
_READY = ".mrsearch/cluster/ready"  # on the first node once the index is whole; it holds the clients' API key


@dataclass
class SearchMachineOptions(Options):
    retriever: str = "e5"
    nodes: int = 3
    corpus: str = "wiki-18"
    machine_type: str = ""
    disk: int = 0
    port: int = 8000
    host: int = 0


class SearchMachines:
    def __init__(self, options: SearchMachineOptions) -> None:
        self._options, self._gcloud, self._name = options, Gcloud(options), options.name
        self._tag, self._zone = f"{options.name}-mrsearch", f"--zone={options.zone}"
        self._nothing = f"there is no machine {options.name} in {options.zone} of {options.project}"
        self._credentials = Credentials(options.project, options.name)
        self._is_cluster = options.retriever == "elasticsearch"
        listed = self._gcloud.compute(
            "instances", "list", f"--zones={options.zone}", "--format=value(name,status,tags.items)"
        )
        rows = [[*line.split(), "", ""][:3] for line in listed.splitlines()]
        self._statuses = {name: status for name, status, tags in rows if self._tag in tags.split(";")}
        count = max(len(self._statuses), 1)
        if options.action == "create" or options.dry_run:
            count = options.nodes if self._is_cluster else 1
        names = [self._name, *(f"{self._name}-{node}" for node in range(1, count))]
        if foreign := [name for name, *_ in rows if name in names and name not in self._statuses]:
            raise UserError(f"{foreign[0]} is a machine that this script did not make")
        self._hosts = Hosts(self._gcloud, names, lambda host: ["ssh", names[host]])

    def create(self) -> None:
        options, hosts = self._options, self._hosts
        if set(self._statuses) - set(hosts.names):
            raise UserError(f"{self._name} has {len(self._statuses)} machines already: delete it to make a smaller one")
        if not options.dry_run:
            packed_checkout()
        # Our own server has no authentication, and traffic to the external address is delivered to the internal one.
        # So these come first, and outrank the usual priority of 1000. They cover any --port.
        self._add_rule("deny", "--action=DENY", "--priority=101", "--source-ranges=0.0.0.0/0")
        self._add_rule("allow", "--action=ALLOW", "--priority=100", f"--source-tags={SLICE_TAG}")
        if self._is_cluster:
            self._add_rule("peers", "--action=ALLOW", "--priority=100", f"--source-tags={self._tag}")
        for name in hosts.names:
            self._switch_on(name)
        addresses = list(map(self._gcloud.internal_address, hosts.names))
        self._serve(addresses)
        if options.dry_run:
            return self._gcloud.comment(f"prints {self._spec(addresses)}")
        say("waiting for the download and the index; see logs --follow")
        self._wait_until_ready(addresses)
        if self._is_cluster:
            file = self._credentials.save_for_clients(self._api_key())
            say(f"before you launch a job, export the cluster's key and certificate authority: source {file}")
        print(self._spec(addresses))

    def _add_rule(self, suffix: str, *flags: str) -> None:
        rule, network = f"{self._tag}-{suffix}", self._options.network
        if not (row := self._gcloud.row_of(rule, "firewall-rules", "list", "--format=value(name,network.basename())")):
            place = (
                f"--network={network}",
                "--direction=INGRESS",
                f"--target-tags={self._tag}",
                "--rules=tcp:1024-65535",
            )
            self._gcloud.compute("firewall-rules", "create", rule, *place, *flags)
        elif row[-1] != network:
            raise UserError(
                f"the firewall rule {rule} is for another network than {network}: "
                f"give that --network, or delete {self._name}"
            )

    def _switch_on(self, name: str) -> None:
        options, (machine_type, disk) = self._options, _MACHINES[self._options.retriever]
        if name not in self._statuses:
            flags = [f"--machine-type={options.machine_type or machine_type}", "--image-project=ubuntu-os-cloud"]
            flags += [
                "--image-family=ubuntu-2204-lts",
                f"--boot-disk-size={options.disk or disk}GB",
                "--boot-disk-type=pd-ssd",
            ]
            flags += [
                f"--network={options.network}",
                f"--tags={self._tag}",
                *[f"--subnet={options.subnet}"] * bool(options.subnet),
            ]
            self._gcloud.compute("instances", "create", name, self._zone, *flags, *options.create_flag)
        elif self._statuses[name] == "TERMINATED":
            self._gcloud.compute("instances", "start", name, self._zone)

    def _serve(self, addresses: list[str]) -> None:
        """Starts the server on each machine that does not run it."""
        options, hosts, variables = self._options, self._hosts, exported("HF_TOKEN")
        job = ["bash", "launch/lib/retriever.sh", options.retriever, options.corpus, addresses[0], str(options.port)]
        if self._is_cluster:
            job = ["python", "-m", "mrsearch_jax.cloud.search_node", options.corpus, str(options.port), *addresses]
            variables |= {} if options.dry_run else self._credentials.for_nodes(addresses)
        for host, name in enumerate(hosts.names):
            if not hosts.reach(host).ok:
                raise UserError(f"cannot reach {name}")
        states = hosts.states()
        if any(state.word == "running" and state.job_id != job_id(job) for state in states):
            raise UserError(f"{self._name} is serving with other options: stop it first")
        if idle := [node for node in range(len(addresses)) if not states or states[node].word != "running"]:
            rest = Hosts(self._gcloud, [hosts.names[n] for n in idle], lambda host: ["ssh", hosts.names[idle[host]]])
            if not rest.install("none" if options.retriever == "bm25" else "dense"):
                raise UserError("the installation failed")
            if not rest.start(job, lambda host: variables | {"MRSEARCH_NODE": str(idle[host])}):
                raise UserError("could not start the server")

    def _wait_until_ready(self, addresses: list[str]) -> None:
        deadline, missed = time.monotonic() + self._options.wait, 0
        while not (self._is_listening(addresses[0]) and (not self._is_cluster or self._api_key())):
            states = self._hosts.states()
            missed = missed + 1 if states.any("unreachable") else 0
            if missed >= 10 and not self._hosts.all_succeeded():
                raise UserError(f"cannot reach {self._name}; create waits for it again")
            for host, state in enumerate(states):
                if state.word not in ("running", "unreachable"):
                    self._hosts.show_log(host)
                    raise UserError(
                        f"the server ended before it was ready ({state.word}); {self._name} is kept, and billed, "
                        "until you delete it"
                    )
            if time.monotonic() >= deadline:
                raise UserError(
                    f"the server is not ready after {self._options.wait} seconds; create waits for it again"
                )
            time.sleep(self._options.poll)

    def _is_listening(self, address: str) -> bool:
        return self._hosts.tell(0, "listening", address, str(self._options.port)).out.splitlines()[-1:] == ["yes"]

    def _api_key(self) -> str:
        reply = self._hosts.ssh(0, f"cat {_READY}")
        return reply.out.split()[-1] if reply.ok and reply.out.strip() else ""

    def _spec(self, addresses: list[str]) -> str:
        nodes = ",".join(f"{address}:{self._options.port}" for address in addresses)
        return f"es+https://{nodes}/wiki" if self._is_cluster else f"http://{nodes}/retrieve"

    def _running(self) -> Hosts:
        for name in [] if self._options.dry_run else self._hosts.names:
            if name not in self._statuses:
                raise UserError(self._nothing)
            if self._statuses[name] != "RUNNING":
                raise UserError(f"{name} is {self._statuses[name]}; create starts it")
        return self._hosts

    def status(self) -> None:
        hosts = self._running()
        print(hosts.describe(hosts.states()), end="")
        if not hosts.all_succeeded():
            sys.exit(1)
        addresses = list(map(self._gcloud.internal_address, hosts.names))
        self._is_cluster |= len(addresses) > 1 or self._credentials.folder.exists()
        if self._is_listening(addresses[0]) and (not self._is_cluster or self._api_key()):
            print(f"serving {self._spec(addresses)}")
        elif not self._options.dry_run:
            print(f"not serving on port {self._options.port}")

    def logs(self) -> None:
        if self._options.host >= len(self._hosts.names):
            raise UserError(f"--host must be under {len(self._hosts.names)}, the number of machines")
        self._running().logs_command(self._options.host)

    def stop(self) -> None:
        self._running().stop_command()

    def delete(self) -> None:
        delete, scope = self._gcloud.delete_if_present, [f"--zones={self._options.zone}"]
        deleted = [delete(name, "instances", scope, self._zone) for name in self._statuses or self._hosts.names]
        # Rules belong to the project, not the zone. Without them, a machine of this name elsewhere would lie open.
        if not self._gcloud.row_of(self._name, "instances", "list", "--format=value(name,zone.basename())"):
            deleted += [delete(f"{self._tag}-{suffix}", "firewall-rules", []) for suffix in ("peers", "allow", "deny")]
            if not self._options.dry_run:
                shutil.rmtree(self._credentials.folder, ignore_errors=True)
        if not any(deleted):
            raise UserError(f"{self._nothing}; nothing was deleted")


def main(words: list[str]) -> None:
    (options := SearchMachineOptions()).parse(words, ("create", "status", "logs", "stop", "delete"), _USAGE)
    require("--retriever", options.retriever, "|".join(_MACHINES), "elasticsearch, e5 or bm25")
    require("--nodes", str(options.nodes), "[1-9][0-9]?", "from 1 to 99")
    require("--disk", str(options.disk), "0|[1-9][0-9]{1,4}", "a number of gigabytes, from 10")
    if not 1024 <= options.port <= 65535:
        raise UserError(f"--port must be from 1024 to 65535, not '{options.port}'")
    corpus = options.corpus
    if not (corpus == "wiki-18" or corpus.startswith("gs://") or (corpus[:1] != "/" and (CHECKOUT / corpus).exists())):
        raise UserError(f"--corpus must be wiki-18, a gs:// path, or a path within the checkout, not '{corpus}'")
    if options.job:
        raise UserError("this script takes no job")
    getattr(SearchMachines(options), options.action)()


if __name__ == "__main__":
    run_command(main)
