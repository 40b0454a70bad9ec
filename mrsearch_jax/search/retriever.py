"""Opens a back end, behind what all of them need: tidy queries, merged duplicates, a cache and concurrent batches."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path

from mrsearch_jax.errors import UserError
from mrsearch_jax.search.base import MAX_TOP_K, BackEnd, Hit, SearchError, search_without, tidy
from mrsearch_jax.search.folder import Folder
from mrsearch_jax.search.options import DEFAULT_OPTIONS, SearchOptions
from mrsearch_jax.search.spec import parse_spec
from mrsearch_jax.search.store import require_complete

_Key = tuple[str, int]  # query, top k
_Results = dict[str, list[Hit]]


def open_retriever(spec: str, options: SearchOptions = DEFAULT_OPTIONS) -> "CachedRetriever":
    """Connects to `spec` and checks that it can be searched. The caller closes the retriever."""
    return CachedRetriever(_open_back_end(spec, options), options)


def _open_back_end(spec: str, options: SearchOptions) -> BackEnd:
    place = parse_spec(spec)
    if options.fuse and (isinstance(place, Path) or not place.is_cluster):
        raise UserError(f"search_options.fuse needs an Elasticsearch index with vectors, and {spec} is none")
    if not isinstance(place, Path):
        from mrsearch_jax.search.cluster import ClusterRetriever
        from mrsearch_jax.search.remote import RemoteRetriever

        return ClusterRetriever(place, options) if place.is_cluster else RemoteRetriever(place, options)

    from mrsearch_jax.search.embedded import EmbeddedRetriever
    from mrsearch_jax.search.encoder import encoder_of

    folder = Folder(place)
    stamp = require_complete(folder.read_stamp(), folder.name)
    if encoder := encoder_of(stamp, options, folder.name):
        from mrsearch_jax.search.dense import DenseRetriever

        return DenseRetriever(folder, stamp, encoder, options.nprobe)
    return EmbeddedRetriever(folder, stamp)


class CachedRetriever:
    def __init__(self, back_end: BackEnd, options: SearchOptions) -> None:
        self.kind, self.contents = back_end.kind, back_end.contents
        self.back_end, self._options = back_end, options
        self._pool = ThreadPoolExecutor(options.concurrency, thread_name_prefix="search")
        self._lock = threading.Lock()
        self._cache: OrderedDict[_Key, list[Hit]] = OrderedDict()  # least recently used first
        self._in_flight: dict[_Key, Future[_Results]] = {}
        self._open: dict[tuple[int, Exception | None], tuple[list[str], Future[_Results]]] = {}  # not yet sent
        self._failure: Exception | None = None  # the latest

    def search(self, queries: Sequence[str], top_k: int, exclude: Sequence[Collection[str]] = ()) -> list[list[Hit]]:
        return search_without(self._search, queries, top_k, exclude)

    def _search(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        if not 1 <= top_k <= MAX_TOP_K:
            raise UserError(f"the number of passages per query must be from 1 to {MAX_TOP_K}, not {top_k}")
        queries = [tidy(query) for query in queries]
        results: _Results = {"": []}
        with self._lock:
            wanted = []
            for query in dict.fromkeys(filter(None, queries)):
                if (query, top_k) in self._cache:
                    self._cache.move_to_end((query, top_k))
                    results[query] = self._cache[query, top_k]
                else:
                    wanted.append(query)
            for query in wanted:
                if (query, top_k) not in self._in_flight:
                    self._in_flight[query, top_k] = self._enqueue(query, top_k)
            futures = dict.fromkeys(self._in_flight[query, top_k] for query in wanted)
        try:
            for future in futures:
                results.update(future.result())
        except CancelledError:
            raise SearchError("the retriever was closed during a search") from None
        return [list(results[query]) for query in queries]

    def fetch(self, ids: Sequence[str]) -> list[Hit]:
        return self.back_end.fetch(list(ids)) if ids else []

    def _enqueue(self, query: str, top_k: int) -> Future[_Results]:
        """A batch takes more queries for as long as it waits for a free connection."""
        kind = (top_k, self._failure)
        if kind not in self._open or len(self._open[kind][0]) == self._options.batch_size:
            batch: list[str] = []
            self._open[kind] = batch, self._pool.submit(self._fetch, batch, *kind)
        batch, future = self._open[kind]
        batch.append(query)
        return future

    def _fetch(self, batch: list[str], top_k: int, failure_when_queued: Exception | None) -> _Results:
        results: _Results = {}
        with self._lock:
            self._open = {kind: each for kind, each in self._open.items() if each[0] is not batch}
        try:
            # Batches that queued behind an outage share its fate; else each would wait out the patience anew.
            if self._failure and self._failure is not failure_when_queued:
                raise self._failure
            results = dict(zip(batch, self.back_end.search(batch, top_k), strict=True))
            return results
        except SearchError as error:
            self._failure = error
            raise
        finally:
            with self._lock:
                for query in batch:
                    del self._in_flight[query, top_k]
                self._cache.update({(query, top_k): hits for query, hits in results.items()})
                while len(self._cache) > self._options.cache_size:
                    self._cache.popitem(last=False)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self.back_end.close()
