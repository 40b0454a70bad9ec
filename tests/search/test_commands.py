"""The three commands, and the /retrieve protocol from both ends."""

import http.client
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from servers import SCRIPT, free_ports

from mrsearch_jax.cli import main
from mrsearch_jax.runtime.serving import json_reply
from mrsearch_jax.search import Hit, SearchError, build_index
from mrsearch_jax.search.server import RetrieveServer

ROWS = [("z", 'The "Zebra"', "Stripes.\nMore stripes."), ("c", "Two\nlines", "A cat with stripes."), ("d", "", "Dog")]


@pytest.fixture
def index(write_corpus, tmp_path):
    build_index(write_corpus(ROWS), str(tmp_path / "index"))
    return str(tmp_path / "index")


@pytest.fixture
def questions(tmp_path):
    rows = [{"question": question, "golden_answers": ["x"]} for question in ("stripes", "giraffe", "stripes")]
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(tmp_path / "questions.jsonl")


@pytest.fixture
def server(index, opened):
    with RetrieveServer(opened(index), "127.0.0.1", 0, top_k=1) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def post(server, body, path="/retrieve", headers=()):
    with closing(http.client.HTTPConnection(*server.server_address)) as connection:
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), dict(headers))
        reply = connection.getresponse()
        return reply.status, json.load(reply)


def printed(capsys, *arguments):
    assert main(arguments) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_index_then_search(write_corpus, tmp_path, questions, capsys):
    search = f"--search={tmp_path / 'new'}"
    assert printed(capsys, "index", write_corpus(ROWS), search)[0]["passages"] == 3
    [row] = printed(capsys, "search", search, "dogs")
    score = row["passages"][0]["score"]
    assert row == {"query": "dogs", "passages": [{"id": "d", "title": "", "text": "Dog", "score": score}]}
    rows = printed(capsys, "search", search, "--top-k=1", f"--questions={questions}")
    assert [(row["query"], len(row["passages"])) for row in rows] == [("stripes", 1), ("giraffe", 0), ("stripes", 1)]
    assert main(["index", write_corpus(ROWS[:1]), search]) == 1
    assert printed(capsys, "index", write_corpus(ROWS[:1]), search, "--overwrite")[0]["passages"] == 1


def test_a_piped_corpus_is_refused_and_costs_no_index(index, capsys):
    reading, writing = os.pipe()
    os.write(writing, b'{"text": "giraffe"}\n')
    os.close(writing)
    assert main(["index", f"/dev/fd/{reading}", f"--search={index}", "--overwrite"]) == 1
    os.close(reading)
    assert "is a pipe" in capsys.readouterr().err
    assert printed(capsys, "search", f"--search={index}", "dog")[0]["passages"]


def test_a_config_without_a_retriever_asks_for_one(questions, capsys):
    assert main(["search", "--config=demo", f"--questions={questions}"]) == 1
    assert "give --search=SPEC" in capsys.readouterr().err


def test_reports_the_search_time_of_a_step(index, questions, capsys):
    sizes = {"questions_per_step": 700, "group_size": 5, "episodes": 3, "agent.max_turns": 2}
    flags = [f"--config.{name}={value}" for name, value in sizes.items()]
    [report] = printed(capsys, "search", f"--search={index}", f"--questions={questions}", "--config=demo", *flags)
    assert (report["kind"], report["queries"], report["queries_per_step"]) == ("bm25", 2, 21_000)
    assert report["search_seconds_per_step"] == pytest.approx(21_000 / report["queries_per_second"], rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search --search={index}", "either one QUERY"),
        ("search cat", "give --search"),
        ("search cat --search={index} --top-k=0", "from 1 to 1000"),
        ("search cat --search={index} --topk=2", "unrecognized arguments: --topk=2"),
        ("search cat --search={index} --config=demo", "needs --questions"),
        ("search cat --search={index}-absent", "there is no index"),
        ("search cat --search=es+http://127.0.0.1:{port}/wiki --patience=0", "is unavailable"),
        ("index {index}.jsonl --search={index}-new", "index.jsonl"),
        ("index {index}.jsonl --search=http://127.0.0.1:{port}/retrieve", "has its own index"),
        ("serve --search={index} --port=70000", "cannot listen"),
        ("serve --search={index} --top-k=0", "from 1 to 1000"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, index, capsys):
    capsys.readouterr()
    assert main([word.format(index=index, port=free_ports(1)[0]) for word in arguments.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_serve_listens_on_loopback_and_gives_what_its_index_does(index, opened, awkward_queries):
    command = [sys.executable, "-m", "mrsearch_jax", "serve", f"--search={index}", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            queries = ["stripes", "dog", "giraffe", *awkward_queries]
            assert opened(url).search(queries, 3) == opened(index).search(queries, 3)
            assert opened(url, remote_kind="dense-exact").kind == "bm25"
        finally:
            process.send_signal(signal.SIGTERM)


def test_server_follows_the_protocol(server):
    document = {"id": "d", "title": "", "text": "Dog", "contents": '""\nDog'}
    about = {"kind": "bm25", "index": server.retriever.contents}
    assert post(server, {"queries": ["dog", ""]}) == (200, {"result": [[document], []], **about})
    assert post(server, {"queries": []})[1]["result"] == []
    [[item]] = post(server, {"queries": ["dog"], "return_scores": True})[1]["result"]
    assert item["document"] == document and item["score"] > 0
    for top_k, count in ((None, 1), (0, 1), (5, 2)):
        assert len(post(server, {"queries": ["stripes"], "topk": top_k})[1]["result"][0]) == count


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"\xff{", "not JSON"),
        (b"[" * 100_000, "nested"),
        (["a"], "list of strings"),
        ({"queries": "a"}, "list of strings"),
        ({"queries": [1]}, "list of strings"),
        ({"queries": ["a"], "topk": "3"}, "integer"),
        ({"queries": ["a"], "topk": -1}, "from 1 to 1000"),
        ({"queries": ["a"] * 101, "topk": 1000}, "at most 100,000"),
    ],
    ids=range(8),
)
def test_server_explains_a_bad_request(server, body, message):
    status, reply = post(server, body)
    assert status == 400 and message in reply["error"]


def test_server_refuses_a_huge_body_unread_and_reports_an_outage(server, monkeypatch):
    assert post(server, b"", headers={"Content-Length": str(10**12)})[0] == 413
    assert post(server, {"queries": []}, path="/other")[0] == 404

    def fail(queries, top_k):
        raise SearchError("down")

    monkeypatch.setattr(server.retriever, "search", fail)
    assert post(server, {"queries": ["a"]}) == (503, {"error": "down"})


def test_client_reads_the_replies_of_search_r1(mock_server, opened):
    items = [
        {"document": {"id": 7, "contents": '"A ""B"""\nline\nline'}, "score": 0.5},
        {"document": {"title": "T", "text": "x", "contents": "T\nx"}, "score": 0.25},  # its BM25 server has no ids
        {"document": {"id": "10", "contents": "no title"}, "score": 0.5},
    ]
    server = mock_server(lambda request: {"result": [items]})
    retriever = opened(f"http://{server.host}/retrieve")
    [hits] = retriever.search(["a"], 3)
    assert hits == [
        Hit("7", 'A "B"', "line\nline", 0.5),
        Hit(hits[1].id, "T", "x", 0.25),
        Hit("10", "", "no title", 0.5),
    ]
    assert server.requests[-1].lines == [{"queries": ["a"], "topk": 3, "return_scores": True}]
    assert retriever.kind == "unknown"
    assert opened(f"http://{server.host}/retrieve", remote_kind="dense-exact").kind == "dense-exact"


@pytest.mark.parametrize(
    "item",
    [
        lambda k: {"document": {"contents": f'"T"\n{k}'}, "score": 1 / (k + 1)},
        lambda k: {"document": {"contents": f'"T"\n{k}'}, "score": k},
        lambda k: {"document": {"id": -k, "contents": f'"T"\n{k}'}, "score": None},
        lambda k: {"document": f'"T"\n{k}'},
        lambda k: {"title": "T", "text": str(k)},
    ],
    ids=["similarity", "distance", "null score", "no score", "bare"],
)
def test_client_keeps_the_servers_order(item, mock_server, opened):
    server = mock_server(lambda request: {"result": [[item(k) for k in range(4)]]})
    [hits] = opened(f"http://{server.host}/retrieve", patience=0).search(["a"], 3)
    assert [(hit.title, hit.text) for hit in hits] == [("T", "0"), ("T", "1"), ("T", "2")]


def test_passages_of_an_unknown_shape_are_no_outage(mock_server, opened):
    server = mock_server(lambda request: {"result": [[{"snippet": "x"}]]})
    with pytest.raises(SearchError, match=r'"contents" or "text".*snippet'):
        opened(f"http://{server.host}/retrieve", patience=1)
    assert len(server.requests) == 1


def test_a_huge_request_takes_turns_and_ends_when_its_client_leaves(server, monkeypatch):
    back_end, asked, begun, ended = server.retriever.back_end, [], threading.Event(), threading.Event()
    search, hung_up = back_end.search, threading.Event()

    def slow_search(queries, top_k):
        asked.extend(queries)
        begun.set()
        hung_up.wait(60)
        return search(queries, top_k)

    monkeypatch.setattr(back_end, "search", slow_search)
    monkeypatch.setattr("mrsearch_jax.search.server.json_reply", lambda reply: (ended.set(), json_reply(reply))[1])
    with closing(http.client.HTTPConnection(*server.server_address)) as connection:
        connection.request("POST", "/retrieve", json.dumps({"queries": [f"q{k}" for k in range(30_000)]}))
        assert begun.wait(60)
    hung_up.set()
    assert ended.wait(60) and len(asked) in (256, 512)  # the hang-up may be heard of one turn late
    queries = [*(f"r{k}" for k in range(600)), "dog"]
    assert [len(hits) for hits in post(server, {"queries": queries})[1]["result"]] == [0] * 600 + [1]


@pytest.mark.parametrize("argument", ["--port=0", "--port=1; id", "--heap=lots", "--what"])
def test_server_script_refuses_a_bad_argument(argument):
    result = subprocess.run([SCRIPT, argument], capture_output=True, text=True)
    assert result.returncode == 1 and argument.split("=")[0] in result.stderr.splitlines()[0]


def test_importing_search_loads_nothing_heavy():
    program = "import sys, mrsearch_jax.cli.search; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"jax", "torch", "transformers", "faiss", "tantivy", "elasticsearch"} & set(loaded)
