"""BM25 on disk, with no server, by tantivy."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import tantivy
from tantivy import Filter, Occur, Query

from mrsearch_jax.data.types import Passage
from mrsearch_jax.search.base import Hit, SearchError
from mrsearch_jax.search.folder import NEXT_STAMP, Folder
from mrsearch_jax.search.ranking import SPARE, best, contenders
from mrsearch_jax.search.store import Stamp, Writer, parse_stamp, serialise

WRITER_HEAP_BYTES, WRITER_THREADS = 64_000_000, 2


def _analyzer() -> tantivy.TextAnalyzer:
    """Close to Elasticsearch's `english` analyzer."""
    builder = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
    for step in (Filter.remove_long(255), Filter.lowercase(), Filter.stopword("english"), Filter.stemmer("english")):
        builder = builder.filter(step)
    return builder.build()


def _damaged(folder: Folder, cause: object) -> SearchError:
    return SearchError(f"the index at {folder.name} is damaged ({cause}): rebuild it with `mrsearch index --overwrite`")


def _open(folder: Folder, count: int) -> tantivy.Index:
    try:
        index = tantivy.Index.open(str(folder.data))
        index.config_reader(reload_policy="manual")
    except ValueError as error:
        raise _damaged(folder, error) from None
    if index.searcher().num_docs != count:
        raise _damaged(folder, f"it holds {index.searcher().num_docs} passages, not {count}")
    return index


def recover_stamp(folder: Folder) -> None:
    """A commit cannot be undone, so a build that died just after one must adopt the stamp that went with it."""
    with suppress(SearchError):  # it died before the commit, or this is not a tantivy index
        stamp = parse_stamp((folder.root / NEXT_STAMP).read_bytes(), folder.name)
        _open(folder, stamp.count)
        folder.write_stamp(stamp)


class _Writer:
    def __init__(self, folder: Folder, index: tantivy.Index) -> None:
        index.register_tokenizer("passage", _analyzer())
        self.folder, self.writer = folder, index.writer(WRITER_HEAP_BYTES, WRITER_THREADS)

    def add(self, first_row: int, passages: list[Passage], vectors: Any) -> None:
        for passage in passages:
            document = tantivy.Document()
            document.add_text("contents", f"{passage.title}\n{passage.text}")
            document.add_bytes("passage", serialise(passage))
            self.writer.add_document(document)

    def commit(self, stamp: Stamp) -> None:
        with self.folder.stamping(stamp):
            self.writer.commit()


@contextmanager
def embedded_writer(folder: Folder, stamp: Stamp) -> Iterator[Writer]:
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("contents", tokenizer_name="passage", index_option="freq")
    schema.add_bytes_field("passage", stored=True, indexed=False)
    try:
        index = _open(folder, stamp.count) if stamp.count else tantivy.Index(schema.build(), str(folder.data))
        writer = _Writer(folder, index)
        try:
            yield writer
        finally:
            writer.writer.wait_merging_threads()  # also frees tantivy's lock
    except ValueError as error:  # how tantivy reports a full disk and the like
        raise SearchError(f"cannot write the index at {folder.name}: {error}") from None


class EmbeddedRetriever:
    kind = "bm25"

    def __init__(self, folder: Folder, stamp: Stamp) -> None:
        index = _open(folder, stamp.count)
        self._folder, self._schema, self._searcher = folder, index.schema, index.searcher()

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        analyzer = _analyzer()  # it has state, so threads cannot share one
        try:
            return [self._search(analyzer.analyze(query), top_k) for query in queries]
        except ValueError as error:
            raise _damaged(self._folder, error) from None

    def _search(self, terms: list[str], top_k: int) -> list[Hit]:
        # Built from terms, never parsed, so no character is an operator.
        query = Query.boolean_query(
            [(Occur.Should, Query.term_query(self._schema, "contents", term, "freq")) for term in terms]
        )
        limit = top_k + SPARE
        while True:
            found = self._searcher.search(query, limit, count=False).hits
            if (count := contenders([score for score, _ in found], top_k)) < limit:
                break
            limit *= 8
        hits = []
        for score, address in found[:count]:
            if len(terms) > 2:  # shorter sums have only one order
                parts = json.loads(query.explain(self._searcher, address).to_json())["details"]
                score = math.fsum(part["value"] for part in parts)
            id_, title, text = json.loads(self._searcher.doc(address)["passage"][0])
            hits.append(Hit(id_, title, text, score))
        return best(hits, top_k)

    def close(self) -> None:
        pass
