"""A client of Search-R1's /retrieve protocol."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

from mrsearch_jax.data.wiki18 import contents, unquoted
from mrsearch_jax.search.base import Hit
from mrsearch_jax.search.connection import Connection, Transient
from mrsearch_jax.search.options import KINDS, SearchOptions
from mrsearch_jax.search.ranking import best
from mrsearch_jax.search.spec import Address


def _hit(item: dict[str, Any]) -> Hit:
    document, score = item["document"], float(item["score"])
    if not math.isfinite(score):
        raise Transient(f"a passage has the score {score}")
    title, newline, text = document["contents"].partition("\n")
    title, text = (unquoted(title), text) if newline else ("", title)
    if document["contents"] == contents(str(document.get("title")), str(document.get("text"))):  # a title of two lines
        title, text = document["title"], document["text"]
    # Search-R1's BM25 server sends no ids.
    id_ = document["id"] if "id" in document else hashlib.sha256(ascii(document["contents"]).encode()).hexdigest()[:16]
    return Hit(str(id_), title, text, score)


class RemoteRetriever:
    def __init__(self, address: Address, options: SearchOptions) -> None:
        self._path, self._connection = address.path, Connection(address, options)
        # Finds a wrong address before a model is loaded. Only our own server says how it ranks.
        kind, _ = self._connection.retry(lambda: self._retrieve(["test"], 1))
        self.kind: str = kind if kind in KINDS and kind != "unknown" else options.remote_kind

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        return self._connection.retry(lambda: self._retrieve(queries, top_k))[1]

    def _retrieve(self, queries: Sequence[str], top_k: int) -> tuple[Any, list[list[Hit]]]:
        # Search-R1's server fails unless scores are asked for.
        request = {"queries": list(queries), "topk": top_k, "return_scores": True}
        reply = self._connection.request("POST", self._path, request)
        result = reply.get("result")
        if not (isinstance(result, list) and [type(items) for items in result] == [list] * len(queries)):
            raise Transient(f"not one list of passages per query: {self._connection.quote(reply)}")
        return reply.get("kind"), [best(map(_hit, items), top_k) for items in result]

    def close(self) -> None:
        self._connection.close()
