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
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mrsearch_jax.cloud.checkout import CHECKOUT
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import write_atomically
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
        files = {"key": "node.key", "certificate": "node.pem", "certificate_authorities": ["ca.pem"]}
        for channel in ("http", "transport") if self.secure else ():
            settings |= {
                f"xpack.security.{channel}.ssl.{name}": value for name, value in ({"enabled": True} | files).items()
            }
        return settings

    def wait_for_cluster(self) -> None:
        def whole() -> None:
            health = connection.request("GET", "/_cluster/health")
            if health["number_of_nodes"] < len(self.addresses) or health["status"] == "red":
                raise Transient(
                    f"{health['number_of_nodes']} of {len(self.addresses)} nodes, and it is {health['status']}"
                )

        with self._connection() as connection:
            connection.retry(whole)
        (self.folder / "formed").touch()

    def load(self, corpus: str, encoder: str = "", vectors: str = "") -> None:
        """Builds the index, with a shard for each node, and then writes the file `ready` with a key for clients."""
        if (self.folder / "ready").exists():
            return
        options = SearchOptions(encoder=encoder, shards=len(self.addresses), concurrency=4 * len(self.addresses))
        build_index(corpus, self.spec, options, vectors=vectors)
        reader = {"reader": {"indices": [{"names": [INDEX], "privileges": ["read", "view_index_metadata"]}]}}
        with self._connection() as connection:
            request = {"name": "mrsearch", "role_descriptors": reader}
            key = connection.call("POST", "/_security/api_key", request)["encoded"] if self.secure else "none"
        write_atomically(self.folder / "ready", key + "\n")

    def _connection(self) -> "contextlib.closing[Connection]":
        address = parse_spec(self.spec)
        assert isinstance(address, Address)
        return contextlib.closing(Connection(address, SearchOptions(patience=1800.0)))


def install(folder: Path, downloads: str = _DOWNLOADS) -> Path:
    """Returns the folder of Elastic's own distribution, which it fetches and verifies once."""
    home, name = folder / f"elasticsearch-{VERSION}", f"elasticsearch-{VERSION}-linux-{platform.machine()}.tar.gz"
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
    config = shutil.copytree(home / "config", node.folder / "config", dirs_exist_ok=True)
    (config / "elasticsearch.yml").write_text("".join(f"{k}: {json.dumps(v)}\n" for k, v in node.settings().items()))
    for variable, file in _SECRET_FILES.items():
        (config / file).write_text(os.environ[f"MRSEARCH_ES_{variable}"])
    heap = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**22, 16384)  # a quarter, in MiB
    environment = os.environ | {"ES_PATH_CONF": str(config), "ES_JAVA_OPTS": f"-Xms{heap}m -Xmx{heap}m"}
    keystore = [str(home / "bin/elasticsearch-keystore"), "add", "--stdin", "--force", "bootstrap.password"]
    subprocess.run(keystore, input=os.environ["MRSEARCH_ES_PASSWORD"], text=True, env=environment, check=True)
    return subprocess.Popen([home / "bin/elasticsearch"], env=environment)


def main(corpus: str, port: str, *addresses: str) -> int:
    node = Node(int(os.environ["MRSEARCH_NODE"]), addresses, int(port), Path.home() / ".mrsearch/cluster")
    node.folder.mkdir(0o700, parents=True, exist_ok=True)
    os.environ["MRSEARCH_ES_USER"] = "elastic"
    # Elasticsearch refuses to serve a network without these two.
    subprocess.run(["sudo", "sysctl", "-w", "vm.max_map_count=1048576"], check=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = start(node, install(node.folder))
    node.wait_for_cluster()
    if node.number == 0 and corpus == "wiki-18":
        subprocess.run(["bash", CHECKOUT / "launch/lib/wiki18.sh", node.folder, "vectors"], check=True)
        node.load(str(node.folder / "wiki-18.jsonl.gz"), vectors=str(node.folder / "e5_Flat.index"))
    elif node.number == 0:
        node.load(corpus, PAPER_ENCODER)
    return server.wait()


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except UserError as error:
        sys.exit(f"mrsearch: error: {error}")
