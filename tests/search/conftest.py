import json
import random
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import mrsearch_jax.data
from mrsearch_jax.search import SearchOptions, build_index, building, connection, open_retriever


@pytest.fixture(autouse=True)
def quick_and_without_credentials(monkeypatch, request):
    monkeypatch.setattr(connection, "FIRST_PAUSE_SECONDS", 0.005)
    if "live" not in request.node.name:
        for name in ("API_KEY", "USER", "PASSWORD"):
            monkeypatch.delenv(f"MRSEARCH_ES_{name}", raising=False)


@pytest.fixture
def write_corpus(tmp_path):
    """Takes texts, whose ids are then their positions, or (id, title, text) triples."""

    def write(rows, name="corpus.jsonl"):
        triples = [(str(i), "", row) if isinstance(row, str) else row for i, row in enumerate(rows)]
        lines = [json.dumps({"id": id_, "title": title, "text": text}) + "\n" for id_, title, text in triples]
        (tmp_path / name).write_text("".join(lines))
        return str(tmp_path / name)

    return write


@pytest.fixture
def random_texts():
    """From few words, so that many scores tie or nearly tie."""

    def generate(count, words, seed=0):
        generator = random.Random(seed)
        return [" ".join(f"w{generator.randrange(40)}" for _ in range(words)) for _ in range(count)]

    return generate


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda spec, **options: stack.enter_context(closing(open_retriever(str(spec), SearchOptions(**options))))


@pytest.fixture
def commit_every(monkeypatch):
    def set_interval(passages):
        monkeypatch.setattr(building, "CHUNK_PASSAGES", passages)
        monkeypatch.setattr(building, "COMMIT_SECONDS", 0)

    return set_interval


@pytest.fixture
def interrupted_after(monkeypatch):
    """Expects the block to be stopped by a Ctrl-C that comes once so many passages have been indexed."""

    @contextmanager
    def interrupt(count):
        read_corpus = mrsearch_jax.data.read_corpus

        def read_some(source):
            for position, passage in enumerate(read_corpus(source)):
                if position == count:
                    raise KeyboardInterrupt
                yield passage

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(mrsearch_jax.data, "read_corpus", read_some)
            patch.setattr(building, "_check_ids", lambda corpus: None)
            yield

    return interrupt


class MockHandler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        lines = [json.loads(line) for line in body.splitlines()]
        request = SimpleNamespace(method=self.command, path=self.path, headers=self.headers, lines=lines)
        self.server.requests.append(request)
        reply = self.server.answer(request)
        if reply == "hang":
            self.server.finished.wait()
        if reply in ("hang", "drop"):
            return
        status, body = reply if isinstance(reply, tuple) else (200, reply)
        content_type = "text/html" if isinstance(body, str) else "application/json"
        body = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *args):
        pass


@pytest.fixture
def mock_server():
    """Starts a server whose `answer(request)` gives a body, (status, body), "hang" or "drop"."""
    with ExitStack() as stack:

        def start(answer, tls=None):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), MockHandler))
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.answer, server.requests, server.finished = answer, [], threading.Event()
            server.host = f"127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            stack.callback(server.finished.set)
            return server

        yield start


@pytest.fixture
def check_languages(write_corpus, opened):
    """Indexes passages at a spec, and asserts that each is the first hit of its queries."""
    queries = {
        "奥拉造纸厂由林安娜于1871年创办。": ["奥拉造纸厂是谁创办的", "1871"],
        "布林桥是一座用花岗岩建成的三孔桥。": ["花岗岩", "桥"],
        "東京タワーは港区にある電波塔です。": ["タワーはどこ", "電波塔"],
        "กรุงเทพมหานครเป็นเมืองหลวงของประเทศไทย": ["เมืองหลวงคืออะไร"],
        "แม่น้ำโขงไหลผ่านหกประเทศ": ["แม่น้ำ"],
        "서울은 한국의 수도이다": ["서울"],
        "Zoë Maréchal's lock": ["Zoe Marechal", "MARÉCHAL", "Mare\u0301chal"],
        "Łódzewo and İzmir": ["Lodzewo", "izmir"],
        "Sao Paulo": ["São"],
    }

    def check(spec):
        build_index(write_corpus(list(queries)), spec)
        wanted = {query: [text] for text, asked in queries.items() for query in asked}
        found = opened(spec).search(list(wanted), 1)
        assert {query: [hit.text for hit in hits] for query, hits in zip(wanted, found, strict=True)} == wanted

    return check


@pytest.fixture
def awkward_queries():
    """Each must find a passage about a zebra, whatever else is in it."""
    return [
        'zebra "unbalanced',
        "-zebra",
        "NOT zebra AND (",
        "title: zebra^ OR *:* ~ /[/ \\",
        '"}}}\n{"query": {"match_all": {}}} zebra',
        "zebra \x00 \ud83d 斑马 🦓",
        "zebra " + " ".join(f"word{i}" for i in range(2000)),
        "zebra " + "".join(chr(0x4E00 + i) for i in range(3000)),
        "zebra " + "กข" * 1000,
        "zebra " + "x" * 1_000_000,
    ]
