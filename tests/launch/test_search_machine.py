"""launch/search_machine.sh. The stand-in's machine has the address 127.0.0.1."""

import json
import shlex
import socket
import sys
from contextlib import closing
from pathlib import Path

from mrsearch_jax.search import open_retriever

SCRIPT = "search_machine.sh"


def test_it_serves_a_corpus_to_slices_only(cloud):
    root = shlex.quote(str(Path(__file__).parents[2]))
    cloud.provide("mrsearch", f'PYTHONPATH={root} exec {shlex.quote(sys.executable)} -m mrsearch_jax "$@"')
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


def test_the_paper_s_index_is_fetched_once_and_a_failure_is_shown(cloud):
    cloud.provide("hf", 'echo "$2" >>~/fetched; for f in "${@:3:$#-4}"; do echo "$f" >~/search/"$f"; done')
    cloud.provide("mrsearch", 'echo "$*"; [[ $1 == index ]]')
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for _ in range(2):
            error = cloud.run(SCRIPT, "create", "wiki", f"--port={unused.getsockname()[1]}", code=1).stderr
            cloud.change("instances.wiki", status="TERMINATED")
    home = cloud.home(0)
    assert f"index {home}/search/wiki-18.jsonl.gz --search={home}/search/e5_Flat.index" in error
    assert "ended before it was ready (failed:1)" in error
    assert (home / "search/e5_Flat.index").read_text() == "part_aa\npart_ab\n"
    assert (home / "fetched").read_text().split() == ["PeterJinGo/wiki-18-corpus", "PeterJinGo/wiki-18-e5-index"]
    assert ".[dense] faiss-cpu==" in (home / "uv.log").read_text()

    cloud.change("instances.wiki", tags="web")
    assert "did not make" in cloud.run(SCRIPT, "delete", "wiki", code=1).stderr
