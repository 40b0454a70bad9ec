"""Serves any retriever by Search-R1's /retrieve protocol."""

from collections.abc import Callable
from typing import Any

from mrsearch_jax.data.wiki18 import contents
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.serving import Handler, Server, parse_json
from mrsearch_jax.search.base import Hit, Retriever, SearchError

MAX_BODY_BYTES = 16 << 20
MAX_PASSAGES = 100_000  # queries times topk


class RetrieveServer(Server):
    def __init__(self, retriever: Retriever, host: str, port: int, top_k: int, turn: int = 256) -> None:
        """A request takes its `turn` of queries, and then waits behind the others."""
        self.retriever, self.top_k, self.turn = retriever, top_k, turn
        super().__init__(host, port, "/retrieve", _Handler)

    def answer(self, body: bytes, is_abandoned: Callable[[], bool]) -> dict[str, Any]:
        request = parse_json(body)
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
        return {"result": result, "kind": self.retriever.kind, "index": self.retriever.contents}


def _document(hit: Hit) -> dict[str, Any]:
    return {"id": hit.id, "title": hit.title, "text": hit.text, "contents": contents(hit.title, hit.text)}


def _scored(hit: Hit) -> dict[str, Any]:
    return {"document": _document(hit), "score": hit.score}


class _Handler(Handler):
    server: RetrieveServer

    def do_POST(self) -> None:
        if (body := self.read_body(MAX_BODY_BYTES)) is None:
            return
        if self.path != "/retrieve":
            return self.refuse(404, "the only endpoint is POST /retrieve")
        try:
            self.reply(200, self.server.answer(body, self.has_hung_up))
        except UserError as error:
            self.refuse(503 if isinstance(error, SearchError) else 400, str(error))

    def do_GET(self) -> None:
        self.refuse(405, "the only endpoint is POST /retrieve")
