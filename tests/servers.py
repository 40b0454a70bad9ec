"""Real OpenSearch nodes on free loopback ports, which a test can kill and restart.

with running_cluster(unavailable, nodes=2) as cluster:
    build_index(corpus, cluster.spec("wiki"))
    cluster.kill(0)
    cluster.restart()
"""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "launch" / "search_server.sh"
START_SECONDS = 300
QUICK_START = "-XX:TieredStopAtLevel=1 -XX:-AlwaysPreTouch"  # trades peak speed for start-up time


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Cluster:
    """Every node may be master, as in a user's two-node cluster; so killing one may leave it without a master."""

    def __init__(self, folder, nodes):
        ports = free_ports(2 * nodes)
        self.folder, self.ports, self.transport_ports = folder, ports[:nodes], ports[nodes:]
        self.processes = {}

    def spec(self, index):
        return f"es+http://{','.join(f'127.0.0.1:{port}' for port in self.ports)}/{index}"

    def request(self, method, path, body=None):
        """Asks the first live node."""
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.ports[min(self.processes)]}{path}",
            data=None if body is None else json.dumps(body).encode(),
            headers={"Content-Type": "application/json"},
            method=method,
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return json.load(reply)

    def kill(self, *nodes):
        """Kills these nodes, or all of them, with no warning."""
        for node in nodes or list(self.processes):
            process = self.processes.pop(node)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def restart(self):
        """Starts every node that is down, on its old port and data, and waits until every replica is in place."""
        for node in range(len(self.ports)):
            if node not in self.processes:
                self._start(node)
        deadline = time.monotonic() + START_SECONDS
        while not self._is_green():
            for node, process in self.processes.items():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"node {node} did not start:\n{self._log(node).read_text()[-3000:]}")
            time.sleep(0.2)

    def _log(self, node):
        return self.folder / f"{node}.log"

    def settings(self, node):
        return {
            "node.name": f"node{node}",
            "transport.port": self.transport_ports[node],
            "discovery.type": "zen",
            "discovery.seed_hosts": ",".join(f"127.0.0.1:{port}" for port in self.transport_ports),
            "cluster.initial_cluster_manager_nodes": "node0",
        }

    def _start(self, node):
        command = [SCRIPT, f"--port={self.ports[node]}", f"--data={self.folder / str(node)}", "--heap=512m"]
        with self._log(node).open("w") as log:
            self.processes[node] = subprocess.Popen(
                command + [f"-E{name}={value}" for name, value in self.settings(node).items()],
                env={**os.environ, "OPENSEARCH_JAVA_OPTS": QUICK_START},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _is_green(self):
        wanted = f"wait_for_status=green&wait_for_nodes={len(self.ports)}&wait_for_events=languid"
        try:
            self.request("GET", f"/_cluster/health?{wanted}&timeout=1s&cluster_manager_timeout=1s")
            for port in self.ports:  # a node joins before it listens
                socket.create_connection(("127.0.0.1", port)).close()
        except OSError:
            return False
        return True


@contextmanager
def running_cluster(unavailable, nodes=1, kind=Cluster):
    """`unavailable` is the fixture of that name."""
    install = subprocess.run([SCRIPT, "--install-only"], capture_output=True, text=True)
    if install.returncode:
        unavailable(f"OpenSearch cannot be installed: {install.stderr[-500:]}")
    # Not pytest's folder, which the server's user cannot enter when the tests run as root.
    with tempfile.TemporaryDirectory(prefix="mrsearch-cluster-") as folder:
        Path(folder).chmod(0o755)
        cluster = kind(Path(folder), nodes)
        try:
            cluster.restart()
            yield cluster
        finally:
            cluster.kill()
