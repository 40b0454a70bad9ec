"""launch/search_machine.sh. The stand-in's machine has the address 127.0.0.1."""

import json
import shlex
import socket
import ssl
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from mrsearch_jax.search import SearchOptions, open_retriever
from mrsearch_jax.search.connection import Connection
from mrsearch_jax.search.spec import parse_spec

SCRIPT = "search_machine.sh"


def test_it_serves_a_corpus_to_slices_only(cloud):
    root = shlex.quote(str(Path(__file__).parents[2]))
    cloud.provide("mrsearch", f'PYTHONPATH={root} exec {shlex.quote(sys.executable)} -P -m mrsearch_jax "$@"')
    passages = [{"id": "h", "text": "Tolkien wrote the hobbit"}, {"id": "d", "text": "Herbert wrote dune"}]
    (cloud.checkout / "corpus.jsonl").write_text("\n".join(map(json.dumps, passages)))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["wiki", "--retriever=bm25", "--corpus=corpus.jsonl", f"--port={port}", "--poll=1"]

    spec = cloud.run(SCRIPT, "create", *flags).stdout.strip()
    with closing(open_retriever(spec)) as retriever:
        assert [hit.id for hit in retriever.search(["hobbit"], 1)[0]] == ["h"]

    [machine], [deny, allow] = cloud.calls("instances create"), cloud.calls("firewall-rules create")
    assert (deny["action"], deny["source-ranges"], deny["target-tags"]) == ("DENY", "0.0.0.0/0", machine["tags"])
    assert int(allow["priority"]) < int(deny["priority"]) < 1000 and "source-ranges" not in allow
    assert f"--tags={allow['source-tags']} " in cloud.tpu("create", "pod", "--tpu=v5p-8", "--dry-run").stdout

    assert cloud.run(SCRIPT, "create", *flags).stdout.strip() == spec and len(cloud.calls("instances create")) == 1
    assert "other options" in cloud.run(SCRIPT, "create", *flags, "--retriever=e5", code=1).stderr
    assert f"serving {spec}" in cloud.run(SCRIPT, "status", *flags).stdout
    assert "stopped" in cloud.run(SCRIPT, "stop", *flags).stdout
    cloud.run(SCRIPT, "delete", "wiki", "--zone=us-west1-b", code=1)
    assert len(cloud.resources()) == 3  # a mistaken zone leaves the machine its firewall
    cloud.run(SCRIPT, "delete", "wiki")
    assert cloud.resources() == []


def test_the_paper_s_index_is_fetched_and_a_failure_is_shown(cloud):
    cloud.provide("python", 'echo "$*" >~/fetched')
    cloud.provide("mrsearch", 'echo "$*"; [[ $1 == index ]]')
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for _ in range(2):
            error = cloud.run(SCRIPT, "create", "wiki", f"--port={unused.getsockname()[1]}", code=1).stderr
            cloud.change("instances.wiki", status="TERMINATED")
    home = cloud.home(0)
    assert f"index {home}/search/wiki-18.jsonl.gz --search={home}/search/e5_Flat.index" in error
    assert "ended before it was ready (failed:1)" in error
    assert (home / "fetched").read_text() == f"-m mrsearch_jax.cloud.wiki18 {home}/search vectors\n"
    assert ".[dense] faiss-cpu==" in (home / "uv.log").read_text()

    cloud.change("instances.wiki", tags="web")
    assert "did not make" in cloud.run(SCRIPT, "delete", "wiki", code=1).stderr


NODE = """
echo "$*" >~/job; printenv MRSEARCH_NODE >~/node
printenv MRSEARCH_ES_CERTIFICATE >~/node.pem; printenv MRSEARCH_ES_PRIVATE_KEY >~/node.key
if [[ -e ~/../broken && $MRSEARCH_NODE == 2 ]]; then echo "out of memory"; exit 1; fi
exec sleep 600
"""


def test_a_cluster_is_made_and_mended_and_its_secrets_stay_off_command_lines(cloud, monkeypatch):
    cloud.provide("python", NODE)
    (cloud.folder / "broken").touch()
    with ThreadingHTTPServer(("127.0.0.1", 0), Health) as server:  # in the place of the first node
        flags = ["wiki", "--retriever=elasticsearch", "--nodes=3", f"--port={server.server_port}"]
        assert "host 2: out of memory" in cloud.run(SCRIPT, "create", *flags, code=1).stderr
        (cloud.folder / "broken").unlink()
        (cloud.home(0) / ".mrsearch/cluster").mkdir()
        (cloud.home(0) / ".mrsearch/cluster/ready").write_text("S2V5\n")
        result, node = cloud.run(SCRIPT, "create", *flags), f"127.0.0.1:{server.server_port}"
        assert result.stdout == f"es+https://{node},{node},{node}/wiki\n" and "S2V5" not in result.stderr
        homes = [cloud.home(0, serial) for serial in (1, 2, 3)]
        assert [(home / "node").read_text() for home in homes] == ["0\n", "1\n", "2\n"]
        assert [(home / ".mrsearch/job.log").read_text().count("started:") for home in homes] == [1, 1, 2]
        assert len(cloud.calls("instances create")) == 3 and "PRIVATE" not in (cloud.folder / "calls").read_text()

        # A client with the printed file's variables accepts the certificate that the nodes got.
        file = Path(result.stderr.rpartition("source ")[2].strip())
        exported = dict(word.split("=", 1) for word in shlex.split(file.read_text()) if word != "export")
        assert file.parent.stat().st_mode & 0o077 == 0
        for name, value in exported.items():
            monkeypatch.setenv(name, value)
        (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(homes[0] / "node.pem", homes[0] / "node.key")
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with closing(Connection(parse_spec(result.stdout.strip()), SearchOptions(patience=5.0))) as connection:
            assert connection.call("GET", "/") == {"authorization": "ApiKey S2V5"}
        server.shutdown()
    cloud.run(SCRIPT, "delete", "wiki")
    assert cloud.resources() == [] and not file.exists()


class Health(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"authorization": self.headers["authorization"]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
