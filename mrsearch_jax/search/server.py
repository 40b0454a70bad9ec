"""Serves any retriever by Search-R1's /retrieve protocol."""

import json
import select
import socket
import socketserver
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from mrsearch_jax.data.wiki18 import contents
from mrsearch_jax.errors import UserError
from mrsearch_jax.search.base import Hit, Retriever, SearchError

MAX_BODY_BYTES = 16 << 20
MAX_PASSAGES = 100_000  # queries times topk


class RetrieveServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 256  # every host of a pod connects at the same moment

    def __init__(self, retriever: Retriever, host: str, port: int, top_k: int, turn: int = 256) -> None:
        """A request takes its `turn` of queries, and then waits behind the others."""
        self.retriever, self.top_k, self.turn = retriever, top_k, turn
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise UserError(f"cannot listen on {host}:{port}: {error}") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}/retrieve"

    def answer(self, body: bytes, is_abandoned: Callable[[], bool]) -> dict[str, Any]:
        try:
            request = json.loads(body)
        except (ValueError, RecursionError):
            raise UserError("the body is not JSON, or is nested too deeply") from None
        queries = request.get("queries") if isinstance(request, dict) else None
        if not (isinstance(queries, list) and all(isinstance(query, str) for query in queries)):
            raise UserError('"queries" must be a list of strings')
        if type(top_k := request.get("topk") or self.top_k) is not int:
            raise UserError('"topk" must be an integer')
        if len(queries) * top_k > MAX_PASSAGES:
            raise UserError(f"one request may ask for at most {MAX_PASSAGES:,} passages")
        item = _scored if request.get("return_scores") else _document
        result = []
        for start in range(0, len(queries) or 1, self.turn):
            if start and is_abandoned():
                raise ConnectionAbortedError
            found = self.retriever.search(queries[start : start + self.turn], top_k)
            result += [[item(hit) for hit in hits] for hits in found]
        return {"result": result, "kind": self.retriever.kind}


def _document(hit: Hit) -> dict[str, Any]:
    return {"id": hit.id, "title": hit.title, "text": hit.text, "contents": contents(hit.title, hit.text)}


def _scored(hit: Hit) -> dict[str, Any]:
    return {"document": _document(hit), "score": hit.score}


class _Handler(BaseHTTPRequestHandler):
    server: RetrieveServer
    protocol_version = "HTTP/1.1"  # keeps connections open
    disable_nagle_algorithm = True
    timeout = 600  # frees the thread of a client that has vanished

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client gave up
            super().handle()

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            return self._reply(411, {"error": "the request needs a Content-Length"})
        if len(length) > 18 or int(length) > MAX_BODY_BYTES:
            return self._reply(413, {"error": f"the body may have at most {MAX_BODY_BYTES:,} bytes"})
        body = self.rfile.read(int(length))
        if self.path != "/retrieve":
            return self._reply(404, {"error": "the only endpoint is POST /retrieve"})
        try:
            self._reply(200, self.server.answer(body, self._has_hung_up))
        except UserError as error:
            self._reply(503 if isinstance(error, SearchError) else 400, {"error": str(error)})

    def _has_hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        return bool(poll.poll(0)) and not self.connection.recv(1, socket.MSG_PEEK)

    def do_GET(self) -> None:
        self._reply(405, {"error": "the only endpoint is POST /retrieve"})

    def _reply(self, status: int, reply: dict[str, Any]) -> None:
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if status != 200:  # the body may be unread
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
