"""The retriever that a config names."""

import json
import tempfile
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mrsearch_jax.config.fields import Config, is_own_retriever
from mrsearch_jax.config.resolver import resolve
from mrsearch_jax.data import Passage
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.parts import Part
from mrsearch_jax.search import Hit, Retriever, SearchOptions, ensure_index, open_retriever
from mrsearch_jax.search.base import UnknownId, in_order, search_without

_Key = tuple[str, SearchOptions]
# Trainers that search one place share its retriever, which may hold a hundred gigabytes.
_open: dict[_Key, Retriever] = {}
_users: Counter[_Key] = Counter()
_lock = threading.RLock()


@contextmanager
def open_search(
    config: Config, home: Path, corpus: str | Iterable[Passage], options: ConfigDict | None = None
) -> Iterator[Retriever]:
    """Indexes `corpus` first if need be. Without `config.search`, the index lives in `home`."""
    if is_own_retriever(config.search):
        yield _OwnRetriever(
            resolve("search", config.search, {}, config.code_timeout), config.options if options is None else options
        )
        return
    spec = config.search or str(home / "index")
    key = (spec, config.search_options)
    if spec.startswith(("http://", "https://")):
        pass  # a /retrieve server has an index of its own
    elif not isinstance(corpus, str):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "generated.jsonl")
            file.write_text("".join(json.dumps(vars(passage)) + "\n" for passage in corpus))
            ensure_index(str(file), spec, config.search_options)
    elif corpus:
        ensure_index(corpus, spec, config.search_options)
    elif not config.search and not Path(spec).exists():
        raise UserError("there is nothing to search: set --config.data.corpus=FILE, or --config.search to an index")
    with _lock:
        _open[key] = retriever = _open.get(key) or open_retriever(spec, config.search_options)
        _users[key] += 1
    try:
        yield retriever
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                _open.pop(key).close()


class _OwnRetriever:
    """Any object with `search(queries, top_k)`, or a class or function that makes one. Its owner closes it."""

    def __init__(self, part: Part, options: ConfigDict) -> None:
        is_maker = isinstance(part.value, type) or (callable(part.value) and not hasattr(part.value, "search"))
        self._part, self._inner = part, part.trace(options=options) if is_maker else part.value
        part.require(hasattr(self._inner, "search"), "a retriever must have search(queries, top_k)", self._inner)
        self.kind, self.contents = str(getattr(self._inner, "kind", "unknown")), ""

    def search(self, queries: Sequence[str], top_k: int, exclude: Sequence[Collection[str]] = ()) -> list[list[Hit]]:
        return search_without(self._search, queries, top_k, exclude)

    def fetch(self, ids: Sequence[str]) -> list[Hit]:
        if not hasattr(self._inner, "fetch"):
            raise UnknownId(f"{self._part.label} has no fetch(ids), so it cannot look passages up")
        found = self._part.run(self._inner.fetch, list(ids))
        self._part.require(isinstance(found, list | tuple), "fetch must return a list of passages", found)
        return in_order(ids, map(self._hit, found), self._part.label)

    def _search(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        results = self._part.run(self._inner.search, list(queries), top_k)
        whole = isinstance(results, list | tuple) and len(results) == len(queries)
        rule = f"search must return a list of passages for each of its {len(queries)} queries"
        self._part.require(whole and all(isinstance(hits, list | tuple) for hits in results), rule, results)
        return [[self._hit(hit) for hit in hits[:top_k]] for hits in results]

    def _hit(self, hit: Any) -> Hit:
        fields = (
            {"text": hit} if isinstance(hit, str) else hit if isinstance(hit, Mapping) else getattr(hit, "__dict__", {})
        )
        text = fields.get("text")
        self._part.require(isinstance(text, str), "a passage must be text, a Hit, or a dict with a 'text'", hit)
        return Hit(str(fields.get("id", text)), str(fields.get("title", "")), str(text), float(fields.get("score", 0)))

    def close(self) -> None:
        pass
