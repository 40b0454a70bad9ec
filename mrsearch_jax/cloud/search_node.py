"""One node of a search cluster: installs Elasticsearch, joins the others, and on the first node loads the corpus.

    MRSEARCH_NODE=NUMBER python -m mrsearch_jax.cloud.search_node CORPUS PORT ADDRESS...

Run again, it goes on from where it was. cloud/credentials.py makes the secrets that it takes from the environment.
"""

import contextlib
import hashlib
import json
import os
import platform
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mrsearch_jax.cloud import wiki18
from mrsearch_jax.cloud.host_commands import run_on_host
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import write_atomically
from mrsearch_jax.runtime.threads import in_background
from mrsearch_jax.search import SearchOptions, build_index
from mrsearch_jax.search.building import PAPER_ENCODER
from mrsearch_jax.search.connection import Connection, Transient
from mrsearch_jax.search.spec import Address, parse_spec

VERSION = "9.1.5"
INDEX = "wiki"
_DOWNLOADS = "https://artifacts.elastic.co/downloads/elasticsearch"
_SECRET_FILES = {"CA": "ca.pem", "CERTIFICATE": "node.pem", "PRIVATE_KEY": "node.key"}


@dataclass(frozen=True)
class Node:
    """One machine of the cluster, and the steps that set it up."""

    number: int
    addresses: Sequence[str]  # of all the nodes
    port: int  # for clients; the nodes talk to each other on the next one
    folder: Path  # for its settings, data and logs
    secure: bool = True  # TLS and authentication, as Elasticsearch configures them

    @property
    def spec(self) -> str:
        nodes = ",".join(f"{address}:{self.port}" for address in self.addresses)
        return f"es+http{'s' * self.secure}://{nodes}/{INDEX}"

    def settings(self) -> dict[str, Any]:
        """Returns the contents of elasticsearch.yml."""
        settings: dict[str, Any] = {
            "cluster.name": "mrsearch",
            "node.name": f"node-{self.number}",
            "network.host": self.addresses[self.number],
            "http.port": self.port,
            "transport.port": self.port + 1,
            "discovery.seed_hosts": [f"{address}:{self.port + 1}" for address in self.addresses],
            "path.data": str(self.folder / "data"),
            "path.logs": str(self.folder / "logs"),
        }
        if not (self.folder / "formed").exists():  # later it could only form a second cluster
            settings["cluster.initial_master_nodes"] = [f"node-{number}" for number in range(len(self.addresses))]
        if self.secure:
            tls = {"enabled": True, "key": "node.key", "certificate": "node.pem", "certificate_authorities": ["ca.pem"]}
            for channel in ("http", "transport"):
                settings |= {f"xpack.security.{channel}.ssl.{name}": value for name, value in tls.items()}
        return settings

    def wait_for_cluster(self) -> None:
        """Returns once every node has joined, and every shard can be searched."""

        def check_health() -> None:
            health = connection.request("GET", "/_cluster/health")
            joined = health["number_of_nodes"]
            if joined < len(self.addresses) or health["status"] == "red":
                raise Transient(f"{joined} of {len(self.addresses)} nodes, and it is {health['status']}")

        with self._connection() as connection:
            connection.retry(check_health)
        (self.folder / "formed").touch()

    def load(self, corpus: str, encoder: str = "", vectors: str = "") -> None:
        """Builds the index, with a shard for each node, and a key for clients. The file `ready` then holds that key."""
        key_file = self.folder / "key"
        if not key_file.exists():
            options = SearchOptions(encoder=encoder, shards=len(self.addresses), concurrency=4 * len(self.addresses))
            build_index(corpus, self.spec, options, vectors=vectors)
            write_atomically(key_file, f"{self._new_key() if self.secure else 'none'}\n")
        key_file.replace(self.folder / "ready")

    def mark_unready(self) -> None:
        """Puts the file `ready` aside until `load`, so that nobody is sent to a cluster that is still starting."""
        with contextlib.suppress(FileNotFoundError):
            (self.folder / "ready").replace(self.folder / "key")

    def _new_key(self) -> str:
        """Returns a new API key, which can only read the index."""
        reader = {"indices": [{"names": [INDEX], "privileges": ["read", "view_index_metadata"]}]}
        request = {"name": "mrsearch", "role_descriptors": {"reader": reader}}
        with self._connection() as connection:
            return connection.call("POST", "/_security/api_key", request)["encoded"]

    def _connection(self) -> "contextlib.closing[Connection]":
        address = parse_spec(self.spec)
        assert isinstance(address, Address)
        # This node has set the password. After a restart, the cluster may refuse it until the other nodes are up.
        return contextlib.closing(Connection(address, SearchOptions(patience=1800.0), credentials_are_right=True))


def install(folder: Path, downloads: str = _DOWNLOADS) -> Path:
    """Returns the folder of Elastic's own distribution, which it fetches and verifies once."""
    home = folder / f"elasticsearch-{VERSION}"
    name = f"elasticsearch-{VERSION}-linux-{platform.machine()}.tar.gz"
    if not home.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            archive, _ = urllib.request.urlretrieve(f"{downloads}/{name}", Path(scratch, name))
            with urllib.request.urlopen(f"{downloads}/{name}.sha512") as published, Path(archive).open("rb") as file:
                if hashlib.file_digest(file, "sha512").hexdigest() != published.read().decode().split()[0]:
                    raise UserError(f"{name} does not match its published checksum")
            with tarfile.open(archive) as packed:
                packed.extractall(scratch, filter="tar")
            Path(scratch, home.name).rename(home)
    return home


def start(node: Node, home: Path) -> subprocess.Popen:
    """Configures Elasticsearch and starts it. The heap is small, because kNN needs the memory as page cache."""
    node.mark_unready()
    config = shutil.copytree(home / "config", node.folder / "config", dirs_exist_ok=True)
    lines = [f"{name}: {json.dumps(value)}\n" for name, value in node.settings().items()]
    (config / "elasticsearch.yml").write_text("".join(lines))
    for variable, file in _SECRET_FILES.items():
        (config / file).write_text(os.environ[f"MRSEARCH_ES_{variable}"])
    memory_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
    heap_mib = min(memory_mib // 4, 16384)
    environment = os.environ | {"ES_PATH_CONF": str(config), "ES_JAVA_OPTS": f"-Xms{heap_mib}m -Xmx{heap_mib}m"}
    keystore = [str(home / "bin/elasticsearch-keystore"), "add", "--stdin", "--force", "bootstrap.password"]
    subprocess.run(keystore, input=os.environ["MRSEARCH_ES_PASSWORD"], text=True, env=environment, check=True)
    return subprocess.Popen([home / "bin/elasticsearch"], env=environment)


def serve(node: Node, server: subprocess.Popen, load: Callable[[], None]) -> int:
    """Waits for the cluster, calls `load`, and returns the server's exit status when it ends.

    If the server dies before then, this fails at once, where the waiting and loading would go on retrying it.
    """

    def set_up() -> None:
        node.wait_for_cluster()
        load()

    setting_up: futures.Future = in_background(set_up)
    serving: futures.Future = in_background(server.wait)
    futures.wait([setting_up, serving], return_when=futures.FIRST_COMPLETED)
    if not setting_up.done():
        raise UserError(
            f"Elasticsearch ended with status {serving.result()} before the cluster was ready: "
            f"see the lines above, and {node.folder / 'logs'}"
        )
    setting_up.result()
    return serving.result()


def _load_corpus(node: Node, corpus: str) -> None:
    if node.number != 0:
        return
    if corpus == "wiki-18":
        wiki18.fetch(node.folder, vectors=True)
        node.load(str(node.folder / wiki18.CORPUS), vectors=str(node.folder / wiki18.VECTORS))
    else:
        node.load(corpus, PAPER_ENCODER)


def main(corpus: str, port: str, *addresses: str) -> int:
    node = Node(int(os.environ["MRSEARCH_NODE"]), addresses, int(port), Path.home() / ".mrsearch/cluster")
    node.folder.mkdir(0o700, parents=True, exist_ok=True)
    os.environ["MRSEARCH_ES_USER"] = "elastic"
    # Elasticsearch refuses to serve a network without these two limits raised.
    subprocess.run(["sudo", "sysctl", "-w", "vm.max_map_count=1048576"], check=True)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    server = start(node, install(node.folder))
    return serve(node, server, lambda: _load_corpus(node, corpus))


if __name__ == "__main__":
    run_on_host(lambda: main(*sys.argv[1:]))
