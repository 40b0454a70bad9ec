"""The code that sets a cluster's node up. No Elasticsearch server can be had here, so OpenSearch takes its settings."""

import functools
import hashlib
import json
import platform
import subprocess
import tarfile
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from servers import Cluster, free_ports, running_cluster

from mrsearch_jax import Trainer, UserError, load_config
from mrsearch_jax.cloud import prepare, search_node
from mrsearch_jax.cloud.jobs import with_preparation
from mrsearch_jax.cloud.search_node import Node
from mrsearch_jax.config.fields import freeze
from mrsearch_jax.search import connection, open_retriever
from mrsearch_jax.tasks import relations


class Launched(Cluster):
    """Each node has a loopback address of its own, as it would have a machine."""

    def __init__(self, folder, nodes):
        super().__init__(folder, nodes)
        addresses, port = [f"127.0.0.{1 + number}" for number in range(nodes)], 2 * (free_ports(1)[0] // 2)
        self.nodes = [Node(number, addresses, port, folder / str(number), secure=False) for number in range(nodes)]
        self.ports = [port] * nodes
        for node in self.nodes:
            node.folder.mkdir()

    def settings(self, number):
        own = {name: value for name, value in self.nodes[number].settings().items() if not name.startswith("path.")}
        return {"discovery.type": "zen"} | {k: ",".join(v) if isinstance(v, list) else v for k, v in own.items()}

    def restart(self):
        for number in range(len(self.nodes)):
            self._start(number)
        self.nodes[0].wait_for_cluster()


@pytest.mark.long
def test_a_run_trains_through_three_nodes_while_one_is_killed(unavailable, warm_config, tmp_path):
    passages = relations.generate()[0]
    (corpus := tmp_path / "corpus.jsonl").write_text("".join(json.dumps(vars(each)) + "\n" for each in passages))
    with running_cluster(unavailable, nodes=3, kind=Launched) as cluster:
        (first := cluster.nodes[0]).load(str(corpus))
        assert (first.folder / "ready").exists() and "cluster.initial_master_nodes" not in first.settings()
        health = cluster.request("GET", "/_cluster/health/wiki?wait_for_status=green&timeout=50s")
        assert (health["active_primary_shards"], health["active_shards"]) == (3, 6)
        with closing(open_retriever(first.spec)) as retriever:
            assert [hit.text for hit in retriever.fetch([passages[7].id, passages[2].id])] == [
                passages[7].text,
                passages[2].text,
            ]
            with pytest.raises(UserError, match="no passage with the id 'absent'"):
                retriever.fetch(["absent"])

        changes = {"search": first.spec, "data.corpus": "", "search_options.patience": 120.0}
        with Trainer(warm_config(changes)) as trainer:
            whole = trainer.fork().train(2)[-1]
            trainer.step()
            cluster.kill(0)
            row = trainer.step()
    assert row["searches"] > 0 and row["no_hits_share"] == whole["no_hits_share"]
    assert (row["reward"], row["grad_norm"]) == (whole["reward"], whole["grad_norm"])


def test_a_node_has_tls_on_both_channels_and_only_a_verified_download(tmp_path):
    settings = Node(1, ["10.0.0.1", "10.0.0.2"], 8000, tmp_path).settings()
    assert settings["xpack.security.http.ssl.enabled"] is settings["xpack.security.transport.ssl.enabled"] is True
    assert (settings["network.host"], settings["discovery.seed_hosts"]) == (
        "10.0.0.2",
        ["10.0.0.1:8001", "10.0.0.2:8001"],
    )

    name = f"elasticsearch-{search_node.VERSION}"
    (site := tmp_path / "site").mkdir()
    with tarfile.open(file := site / f"{name}-linux-{platform.machine()}.tar.gz", "w:gz") as archive:
        archive.add(__file__, f"{name}/bin/elasticsearch")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        install = functools.partial(search_node.install, tmp_path, f"http://127.0.0.1:{server.server_port}")
        (site / f"{file.name}.sha512").write_text(f"0  {file.name}")
        with pytest.raises(UserError, match="published checksum"):
            install()
        (site / f"{file.name}.sha512").write_text(f"{hashlib.sha512(file.read_bytes()).hexdigest()}  {file.name}")
        assert (install() / "bin/elasticsearch").is_file()
        server.shutdown()


class Restarted(BaseHTTPRequestHandler):
    """Refuses everybody for a while, as Elasticsearch does until it has recovered its security index."""

    def do_GET(self):
        self.server.saw_ready.append(self.server.ready.exists())
        is_up = len(self.server.saw_ready) > self.server.refusals
        refusal = {"error": {"type": "security_exception", "reason": "unable to authenticate user [elastic]"}}
        body = json.dumps({"number_of_nodes": 1, "status": "green"} if is_up else refusal).encode()
        self.send_response(200 if is_up else 401)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def restarted(tmp_path, monkeypatch):
    """A node that was ready before, and the stand-in for its server's port."""
    monkeypatch.delenv("MRSEARCH_ES_API_KEY", raising=False)
    for name in ("USER", "PASSWORD", "CA", "CERTIFICATE", "PRIVATE_KEY"):
        monkeypatch.setenv(f"MRSEARCH_ES_{name}", name.lower())
    monkeypatch.setattr(connection, "FIRST_PAUSE_SECONDS", 0.005)
    monkeypatch.setattr(connection, "SIGN_IN_SECONDS", 0)
    (tmp_path / "ready").write_text("S2V5\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), Restarted) as port:
        port.ready, port.saw_ready, port.refusals = tmp_path / "ready", [], 3
        threading.Thread(target=port.serve_forever, args=(0.01,), daemon=True).start()
        yield Node(0, ["127.0.0.1"], port.server_port, tmp_path, secure=False), port
        port.shutdown()


def started(node, script):
    """Starts a distribution whose server is this shell script."""
    home = node.folder / "distribution"
    (home / "config").mkdir(parents=True)
    (home / "bin").mkdir()
    for name, text in {"elasticsearch": script, "elasticsearch-keystore": "cat >/dev/null"}.items():
        (home / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (home / "bin" / name).chmod(0o755)
    return search_node.start(node, home)


def test_a_restarted_node_outlasts_its_401s_and_is_ready_only_after_them(restarted):
    node, port = restarted
    server = started(node, f"for _ in $(seq 600); do [ -e '{port.ready}' ] && break; sleep 0.1; done; sleep 1; exit 7")
    assert search_node.serve(node, server, lambda: node.load("not read again")) == 7
    assert port.saw_ready == [False] * 4 and port.ready.read_text() == "S2V5\n"


def test_a_server_that_dies_while_the_cluster_forms_is_reported_at_once(restarted):
    node, port = restarted
    port.refusals = float("inf")
    loaded = threading.Event()
    with pytest.raises(UserError, match=r"ended with status 78 before the cluster was ready.*logs"):
        search_node.serve(node, started(node, "exit 78"), loaded.set)
    port.refusals = 0  # so that the abandoned thread ends
    assert loaded.wait(60)


def test_so_is_one_that_dies_while_the_corpus_loads(restarted):
    node, _ = restarted
    server = started(node, "exec sleep 60")
    never = threading.Event()
    with pytest.raises(UserError, match="ended with status -9"):
        search_node.serve(node, server, lambda: server.kill() or never.wait(60))
    never.set()


@pytest.mark.parametrize(
    ("changes", "extras"),
    [
        ({"search": "http://127.0.0.1:9/retrieve"}, []),
        ({"search_options.on_devices": True, "wandb_project": "mine"}, ["dense", "wandb"]),
        ({"search_options.encoder": "intfloat/e5-base-v2"}, ["dense"]),
        ({"search": "absent/e5_Flat.index"}, ["dense"]),
        ({"env.name": "alfworld", "env.catalogue": "games"}, ["alfworld"]),
    ],
)
def test_a_slice_gets_the_extras_that_its_config_needs(changes, extras):
    assert prepare.extras_for(freeze(load_config("paper_7b", changes))) == extras


def test_alfworlds_table_has_its_games_fetched_once_and_only_whole(tmp_path, monkeypatch):
    assert "--config=alfworld" in with_preparation(["launch/lamer_table.sh", "--alfworld"], check=False)
    games, downloads = tmp_path / "games", []

    def download(command, check):
        downloads.append(folder := Path(command[1].removeprefix("--data-dir=")))
        (folder / "json_2.1.1").mkdir(parents=True, exist_ok=True)
        if len(downloads) == 1:
            raise subprocess.CalledProcessError(1, command)

    monkeypatch.setattr(prepare.subprocess, "run", download)
    flags = ["--config=alfworld", f"--config.env.catalogue={games}"]
    with pytest.raises(subprocess.CalledProcessError):
        prepare.main(flags)
    assert not games.exists()
    prepare.main(flags)
    prepare.main(flags)
    assert len(downloads) == 2 and (games / "json_2.1.1").is_dir()
