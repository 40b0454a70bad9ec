"""Both HTTP clients against mocks that fail in the ways that real servers do."""

import base64
import json
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict

import pytest
from servers import free_ports

from mrsearch_jax.errors import UserError
from mrsearch_jax.search import SearchError, SearchOptions, build_index, connection
from mrsearch_jax.search.cluster import ClusterIndex
from mrsearch_jax.search.spec import parse_spec
from mrsearch_jax.search.store import Stamp

SHARDS = {"total": 2, "successful": 2, "skipped": 0, "failed": 0}
STAMP = {"_source": {"stamp": json.dumps(asdict(Stamp(complete=True)))}}
REJECTED = {"status": 429, "error": {"type": "es_rejected_execution_exception", "reason": "queue is full"}}


def found(*hits, **changes):
    return {"timed_out": False, "_shards": SHARDS, "hits": {"hits": list(hits)}, **changes}


def queries_in(request):
    return [body["query"]["match"]["contents"]["query"] for body in request.lines[1:-2:2]]


def healthy(request):
    """Speaks both protocols, and finds for each query one passage with that id."""
    if request.path == "/retrieve":
        queries = request.lines[0]["queries"]
        return {"result": [[{"document": {"id": query, "contents": '"T"\nx'}, "score": 1}] for query in queries]}
    if request.method == "GET":
        return STAMP
    hits = [{"_source": {"id": query, "title": "T", "text": "x"}, "sort": [1.0]} for query in queries_in(request)]
    return {"responses": [*map(found, hits), found(STAMP)]}


def ids(results):
    return [hit.id for [hit] in results]


@pytest.fixture(params=["es+http://{}/wiki", "http://{}/retrieve"], ids=["cluster", "remote"])
def spec(request):
    return request.param.format


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("hang", "Timeout"),
        ("drop", "ConnectionError"),
        ((429, REJECTED), "429.*queue is full"),
        ((500, "Internal Server Error"), "500"),
        ((502, "<html>\n<h1>Bad gateway</h1>"), "502.*Bad gateway"),
        ((200, "<html>Please log in</html>"), "not a JSON object"),
        ((200, b'{"result": [['), "Serialization"),
        ((200, b"[" * 100_000), "wrong shape|Serialization"),
        ((200, {}), "wrong shape|not one list"),
        ((200, {"result": [], "responses": [found(STAMP)]}), "wrong shape|not one list"),
    ],
    ids=[
        "hang",
        "drop",
        "429",
        "500",
        "502",
        "html",
        "cut",
        "nested",
        "empty",
        "short",
    ],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_an_error(spec, fault, cause, mock_server, opened):
    server = mock_server(healthy)
    timeout = 0.3 if cause == "Timeout" else 60
    patient, impatient = opened(spec(server.host), timeout=timeout), opened(spec(server.host), patience=0.05)
    faults = [fault, fault]
    server.answer = lambda request: faults.pop() if faults else healthy(request)
    assert ids(patient.search(["a", "b"], 3)) == ["a", "b"] and not faults

    object.__setattr__(impatient._options, "timeout", timeout)  # only now, so that a busy machine can still open it
    server.answer = lambda request: fault
    with pytest.raises(SearchError, match=f"{server.host}.* is unavailable.*({cause})") as error:
        impatient.search(["a", "b"], 3)
    assert "\n" not in str(error.value)


def test_a_refusal_is_not_retried(spec, mock_server, opened):
    server = mock_server(lambda request: (400, {"error": {"type": "parse_exception", "reason": "no"}}))
    with pytest.raises(SearchError, match=r"refused.*400.*parse_exception"):
        opened(spec(server.host))
    assert len(server.requests) == 1


def test_pauses_grow_between_retries(mock_server, opened, monkeypatch):
    retriever = opened(f"http://{(server := mock_server(healthy)).host}/retrieve", patience=1e6)
    faults, pauses = [(429, REJECTED)] * 15, []
    server.answer = lambda request: faults.pop() if faults else healthy(request)
    monkeypatch.setattr(retriever.back_end._connection._closed, "wait", pauses.append)
    retriever.search(["a"], 3)
    assert pauses[:12] == sorted(pauses[:12]) and pauses[0] < 0.01 and 5 <= pauses[-1] <= 10


def test_dead_and_hung_nodes_are_passed_over(spec, mock_server, opened):
    hosts = [f"127.0.0.1:{free_ports(1)[0]}", mock_server(lambda request: "hang").host, mock_server(healthy).host]
    retriever = opened(spec(",".join(hosts)), timeout=0.3)
    assert [ids(retriever.search([query], 3)) for query in "abc"] == [["a"], ["b"], ["c"]]


def test_closing_ends_the_retries(spec, mock_server, opened):
    retriever, asked = opened(spec((server := mock_server(healthy)).host), patience=1e6), threading.Event()
    server.answer = lambda request: asked.set() or (503, {})
    with ThreadPoolExecutor() as pool:
        call = pool.submit(retriever.search, ["a"], 3)
        asked.wait(60)
        retriever.close()
    with pytest.raises(SearchError, match="closed"):
        call.result()


@pytest.mark.parametrize(
    "item",
    [
        REJECTED,
        found(timed_out=True),
        found(_shards={**SHARDS, "successful": 1, "failed": 1}),
        found(_shards={**SHARDS, "successful": 1}),  # an unassigned shard is not counted as failed
    ],
)
def test_only_the_failed_item_of_a_batch_is_sent_again(item, mock_server, opened):
    def fail_b(request):
        reply = healthy(request)
        if request.method == "POST" and "b" in queries_in(request) and failures:
            reply["responses"][queries_in(request).index("b")] = failures.pop()
        return reply

    failures, server = [item], mock_server(fail_b)
    assert ids(opened(f"es+http://{server.host}/wiki").search(list("abc"), 3)) == list("abc")
    assert [queries_in(request) for request in server.requests[1:]] == [list("abc"), ["b"]]
    failures = [item]
    with pytest.raises(SearchError, match="unavailable"):
        opened(f"es+http://{server.host}/wiki", patience=0).search(list("abc"), 3)


@pytest.mark.parametrize("status", [429, 400])
def test_a_failed_bulk_item_is_sent_again_or_reported(status, mock_server, write_corpus):
    bulks = []

    def answer(request):
        if "_bulk" not in request.path:
            mapping = {"wiki": {"mappings": {"_meta": {"mrsearch_format": 1}}}}
            return {**mapping, "_shards": SHARDS, "count": 3}
        bulks.append([document["id"] for document in request.lines[1::2]])
        statuses = [201, status, 409] if len(bulks) == 1 else [201]
        return {"items": [{"create": {"status": code, "error": "why"}} for code in statuses]}

    server = mock_server(answer)
    arguments = (write_corpus(list("abc")), f"es+http://{server.host}/wiki", SearchOptions())
    if status == 429:
        assert build_index(*arguments) == 3
        assert bulks == [["0", "1", "2"], ["1"]]
    else:
        with pytest.raises(SearchError, match=r"passage '1'.*why"):
            build_index(*arguments)
    stamps = [request for request in server.requests if request.method == "PUT" and "stamp" in request.path]
    assert len(stamps) == (status == 429)


@pytest.mark.parametrize(
    ("variables", "header"),
    [
        ({"API_KEY": "c2VjcmV0\n"}, "ApiKey c2VjcmV0"),
        ({"USER": "me", "PASSWORD": "sec:rét"}, "Basic " + base64.b64encode("me:sec:rét".encode()).decode()),
    ],
)
def test_credentials_go_to_the_cluster_and_nowhere_else(variables, header, mock_server, opened, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    monkeypatch.setattr(connection, "SIGN_IN_SECONDS", 0.05)
    monkeypatch.setattr(connection, "WARN_SECONDS", 0)
    for name, value in variables.items():
        monkeypatch.setenv(f"MRSEARCH_ES_{name}", value)
    server = mock_server(healthy)
    opened(f"http://{server.host}/retrieve")
    opened(f"es+http://{server.host}/wiki").search(["a"], 3)
    assert [request.headers["Authorization"] for request in server.requests] == [None, header, header]
    server.answer = lambda request: (401, f"bad {request.headers['Authorization']}")
    with pytest.raises(SearchError, match=r"refused.*MRSEARCH_ES_API_KEY.*401") as error:
        opened(f"es+http://{server.host}/wiki")
    assert header.split()[1] not in str(error.value) + caplog.text


def restarted(refusals):
    """Answers as Elasticsearch does until it has recovered its security index: with 401, whoever asks."""
    reason = "unable to authenticate with provided credentials and anonymous access is not allowed for this request"
    replies = [(401, {"error": {"type": "security_exception", "reason": reason}, "status": 401})] * refusals
    return lambda request: replies.pop() if replies else healthy(request)


def test_the_right_key_outlasts_a_restart(mock_server, opened, monkeypatch):
    monkeypatch.setenv("MRSEARCH_ES_API_KEY", "c2VjcmV0")
    server = mock_server(restarted(refusals=3))
    retriever = opened(f"es+http://{server.host}/wiki")
    monkeypatch.setattr(connection, "SIGN_IN_SECONDS", 0)  # a key that has worked gets the whole patience
    server.answer = restarted(refusals=3)
    assert ids(retriever.search(["a"], 3)) == ["a"]


def test_a_restarted_node_is_passed_over_at_once(mock_server, opened, monkeypatch):
    monkeypatch.setenv("MRSEARCH_ES_API_KEY", "c2VjcmV0")
    hosts = [mock_server(restarted(refusals=100)).host, mock_server(healthy).host]
    retriever = opened(f"es+http://{','.join(hosts)}/wiki", patience=0)
    assert [ids(retriever.search([query], 3)) for query in "abc"] == [["a"], ["b"], ["c"]]


def test_missing_credentials_are_not_retried(mock_server, opened):
    server = mock_server(restarted(refusals=100))
    with pytest.raises(SearchError, match=r"refused.*MRSEARCH_ES_API_KEY"):
        opened(f"es+http://{server.host}/wiki")
    assert len(server.requests) == 1


@pytest.mark.parametrize(("name", "value"), [("API_KEY", "hunter2\nX: y"), ("PASSWORD", "hunter2")])
def test_malformed_credentials_are_not_echoed(name, value, mock_server, opened, monkeypatch):
    monkeypatch.setenv(f"MRSEARCH_ES_{name}", value)
    with pytest.raises(UserError, match=name) as error:
        opened(f"es+http://{mock_server(healthy).host}/wiki")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("form", ["es+https://{}/wiki", "https://{}/retrieve"])
def test_tls_is_verified_against_the_ca_file(form, mock_server, opened, tmp_path, monkeypatch):
    def serve_as(address):
        certificate, key = tmp_path / f"{address}.pem", tmp_path / "key.pem"
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
        command += ["-addext", f"subjectAltName=IP:{address}", "-keyout", key, "-out", certificate]
        subprocess.run(command, check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        return form.format(mock_server(healthy, context).host), str(certificate)

    (spec, certificate), (impostor, its_certificate) = serve_as("127.0.0.1"), serve_as("127.0.0.2")
    assert ids(opened(spec, ca_file=certificate).search(["a"], 3)) == ["a"]
    monkeypatch.setenv("HOME", str(tmp_path))
    assert ids(opened(spec, ca_file="~/127.0.0.1.pem").search(["a"], 3)) == ["a"]
    for target, ca_file in ((spec, ""), (spec, its_certificate), (impostor, its_certificate)):
        with pytest.raises(SearchError, match=r"TLS with .* failed"):
            opened(target, ca_file=ca_file, patience=5)
    with pytest.raises(UserError, match=r"CA file .*absent"):
        opened(spec, ca_file=str(tmp_path / "absent"))


@pytest.fixture
def tls_server(mock_server, tmp_path):
    """A server for 127.0.0.1 and its authority, which has no key usage, like those of older Elasticsearch."""
    (tmp_path / "empty.cnf").write_text("[req]\ndistinguished_name=name\n[name]\n")
    for name, arguments in {
        "ca": ["-addext", "basicConstraints=critical,CA:TRUE"],
        "node": ["-addext", "subjectAltName=IP:127.0.0.1", "-CA", "ca.pem", "-CAkey", "ca.key"],
    }.items():
        command = ["openssl", "req", "-x509", "-config", "empty.cnf", "-newkey", "rsa:2048", "-nodes"]
        command += ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem", *arguments]
        subprocess.run(command, check=True, capture_output=True, cwd=tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "node.pem", tmp_path / "node.key")
    return mock_server(healthy, context), str(tmp_path / "ca.pem")


def test_an_authority_without_key_usage_is_accepted_by_a_strict_python(tls_server, opened, monkeypatch):
    (server, ca_file), create = tls_server, ssl.create_default_context

    def as_in_python_3_13(*args, **kwargs):
        context = create(*args, **kwargs)
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    assert ids(opened(f"es+https://{server.host}/wiki", ca_file=ca_file).search(["a"], 3)) == ["a"]
    with pytest.raises(SearchError, match=r"TLS with .* failed.*mismatch"):
        opened(f"es+https://localhost:{server.server_port}/wiki", ca_file=ca_file)


def test_a_port_that_hangs_up_during_the_handshake_is_an_outage(opened):
    with socket.create_server(("127.0.0.1", 0)) as proxy, ThreadPoolExecutor() as pool:

        def hang_up():
            with proxy.accept()[0] as client:
                client.recv(65536)

        pool.submit(hang_up)
        with pytest.raises(SearchError, match="unavailable"):
            opened(f"https://127.0.0.1:{proxy.getsockname()[1]}/retrieve", patience=0)


def test_plain_http_to_a_tls_port_is_told_at_once(spec, tls_server, opened):
    with pytest.raises(SearchError, match=r"expects TLS: write (es\+)?https://"):
        opened(spec(tls_server[0].host), patience=5)


@pytest.mark.parametrize("vectors_kept", [1, 0])
def test_serverless_gets_no_setting_that_it_refuses_and_lost_vectors_are_noticed(vectors_kept, mock_server):
    def answer(request):
        body = json.dumps(request.lines)
        if "number_of_shards" in body or "auto_expand_replicas" in body:
            reason = "Settings [index.number_of_shards] are not available when running in serverless mode"
            return 400, {"error": {"type": "illegal_argument_exception", "reason": reason}}
        if "excludes" in body:
            return 400, {"error": {"type": "mapper_parsing_exception", "reason": "[excludes] is not allowed in source"}}
        mappings = {"_meta": {"mrsearch_format": 2}, "properties": {"vector": {}}}
        return {"wiki": {"mappings": mappings}, "_shards": SHARDS, "count": vectors_kept if "vector" in body else 1}

    server, stamp = mock_server(answer), Stamp(complete=True, count=1, encoder="e5", probe=(1.0,))
    index = ClusterIndex(parse_spec(f"es+http://{server.host}/wiki"), SearchOptions())
    with nullcontext() if vectors_kept else pytest.raises(UserError, match="lost 1 vectors"), index.writer(stamp) as w:
        w.commit(stamp)
    assert ("stamp" in server.requests[-1].path) == vectors_kept
