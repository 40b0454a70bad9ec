"""A FAISS index and the passages that go with it. Both stay on disk; vector k belongs to passage k."""

import functools
import json
import math
import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

import numpy as np

from mrsearch_jax.data.types import Passage
from mrsearch_jax.search.base import Hit, SearchError, in_order
from mrsearch_jax.search.encoder import Encoder
from mrsearch_jax.search.folder import Folder
from mrsearch_jax.search.given_vectors import faiss, read_vectors
from mrsearch_jax.search.ranking import SPARE, best, contenders
from mrsearch_jax.search.store import Stamp, Writer, serialise

VECTORS = "vectors.faiss"
PASSAGES = "passages.jsonl"
OFFSETS = "offsets.int64"  # where each passage's line begins, and where the last one ends
# FAISS writes an index only from memory. A flat one is this header and then its vectors, so it can be appended to:
# tag, width, vectors, two unused numbers, is trained, metric, floats.
FLAT_HEADER = struct.Struct("<4siqqq?iQ")


class _Writer:
    """Appends passages and their vectors to an index's files."""

    def __init__(self, folder: Folder, stamp: Stamp, files: dict[str, BinaryIO]) -> None:
        self.folder = folder
        self.files = files
        self.width = len(stamp.probe)
        # Cut off whatever was written after the last commit.
        files[OFFSETS].seek(8 * stamp.count)
        sizes = {
            PASSAGES: int.from_bytes(files[OFFSETS].read(8), "little"),
            OFFSETS: 8 * (stamp.count + 1),
            VECTORS: FLAT_HEADER.size + 4 * self.width * stamp.count,
        }
        for name, file in files.items():
            if stamp.count and file.seek(0, os.SEEK_END) < sizes[name]:
                raise SearchError(f"{folder.data / name} is cut short: rebuild with `mrsearch index --overwrite`")
            file.truncate(sizes[name])
            file.seek(sizes[name])

    def add(self, first_row: int, passages: list[Passage], vectors: Any) -> None:
        if VECTORS in self.files:
            self.files[VECTORS].write(vectors.astype("<f4").tobytes())
        lines = [serialise(passage) for passage in passages]
        ends = self.files[PASSAGES].tell() + np.cumsum([len(line) for line in lines])
        self.files[PASSAGES].writelines(lines)
        self.files[OFFSETS].write(ends.astype("<i8").tobytes())

    def commit(self, stamp: Stamp) -> None:
        if VECTORS in self.files:
            file = self.files[VECTORS]
            floats = stamp.count * self.width
            file.seek(0)
            file.write(FLAT_HEADER.pack(b"IxFI", self.width, stamp.count, 1 << 20, 1 << 20, True, 0, floats))
            file.seek(0, os.SEEK_END)
        for file in self.files.values():
            file.flush()
            os.fsync(file.fileno())
        self.folder.write_stamp(stamp)


@contextmanager
def dense_writer(folder: Folder, stamp: Stamp) -> Iterator[Writer]:
    """Yields a writer that goes on after the passages that `stamp` counts."""
    names = (PASSAGES, OFFSETS) if folder.given_vectors else (PASSAGES, OFFSETS, VECTORS)
    with ExitStack() as stack:
        paths = {name: folder.data / name for name in names}
        files: dict[str, BinaryIO] = {
            name: stack.enter_context(path.open("r+b") if stamp.count else path.open("w+b"))
            for name, path in paths.items()
        }
        yield _Writer(folder, stamp, files)


class DenseRetriever:
    """Searches with FAISS. With an exact index, the devices can take over the scan: see `best_of`."""

    def __init__(self, folder: Folder, stamp: Stamp, encoder: Encoder, nprobe: int = 0) -> None:
        self._name = folder.name
        self._encoder = encoder
        self._scanning = threading.Lock()  # one scan already uses every core
        self._index = read_vectors(folder.given_vectors or folder.data / VECTORS, nprobe)
        self._is_exact = isinstance(self._index, faiss.IndexFlat)
        self.kind = "dense-exact" if self._is_exact else "dense-approximate"
        self.contents = stamp.contents
        self.shape = (stamp.count, len(stamp.probe))
        try:
            self._offsets = np.memmap(folder.data / OFFSETS, "<i8", "r", shape=stamp.count + 1)
            self._text = np.memmap(folder.data / PASSAGES, np.uint8, "r", shape=int(self._offsets[-1]))
            is_intact = (self._index.ntotal, self._index.d) == self.shape
        except ValueError:  # a file is cut short
            is_intact = False
        if not is_intact:
            raise SearchError(f"the index at {folder.name} has changed: rebuild it with `mrsearch index --overwrite`")

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        return self._scan(self.encode(queries), top_k)

    def _scan(self, queries: np.ndarray, top_k: int) -> list[list[Hit]]:
        """Returns the best hits of each encoded query. It asks FAISS for more rows until it sees where the ties end."""
        results: dict[int, list[Hit]] = {}
        limit = top_k + SPARE
        while unsettled := [place for place in range(len(queries)) if place not in results]:
            with self._scanning:
                all_scores, all_rows = self._index.search(queries[unsettled], limit)
            if self._index.metric_type == faiss.METRIC_L2:
                all_scores = 1 - all_scores / 2  # the cosine, for unit vectors
            for place, scores, rows in zip(unsettled, all_scores, all_rows, strict=True):
                count = contenders(scores[rows >= 0].tolist(), top_k)  # FAISS pads a short answer with row -1
                if count < limit:
                    results[place] = self._best_hits(rows[:count], scores[:count], queries[place], top_k)
            limit *= 8
        return [results[place] for place in range(len(queries))]

    def fetch(self, ids: Sequence[str]) -> list[Hit]:
        hashes, rows = self._rows_by_id
        spans = (hashes.searchsorted([hash(name), hash(name) + 1]) for name in ids)
        return in_order(ids, (self._passage(row) for start, end in spans for row in rows[start:end]), self._name)

    @functools.cached_property
    def _rows_by_id(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the hashes of all ids, sorted, and the row of each. The first fetch reads every passage for this."""
        hashes = np.fromiter((hash(self._passage(row).id) for row in range(self.shape[0])), np.int64)
        rows = hashes.argsort()
        return hashes[rows], rows

    def encode(self, queries: Sequence[str]) -> np.ndarray:
        return self._encoder.queries(queries)

    def vectors(self, start: int, stop: int) -> np.ndarray:
        return self._index.reconstruct_n(start, stop - start)

    def best_of(self, found: Sequence[int], query: np.ndarray, top_k: int) -> list[Hit]:
        """Returns the hits that `search` would, from what the devices have `found` (see `engine.lookup.best_rows`).

        That is some candidate rows, and then a ceiling on the scores of all other rows. If the top k do not clear the
        ceiling, as among many near-duplicates, a better row may be missing. FAISS then scans the whole index.
        """
        if not found:  # the query is blank, so the devices were not asked
            return []
        rows = np.array(found[:-1], np.int64)
        ceiling = float(np.int32(found[-1]).view(np.float32))
        scores = (self._index.reconstruct_batch(rows) * query).sum(axis=1)
        order = np.argsort(-scores)
        order = order[: contenders(scores[order].tolist(), top_k)]
        hits = self._best_hits(rows[order], scores[order], query, top_k)
        if len(hits) == top_k and hits[-1].score > ceiling:
            return hits
        return self._scan(query[None], top_k)[0]

    def _best_hits(self, rows: np.ndarray, scores: np.ndarray, query: np.ndarray, top_k: int) -> list[Hit]:
        """Returns the best of these rows. An exact index replaces `scores` with ones that no batch size can change."""
        if self._is_exact:
            products = self._index.reconstruct_batch(rows).astype(np.float64) * query
            scores = np.array([math.fsum(terms) for terms in products.tolist()])
        return best(map(self._passage, rows.tolist(), scores.tolist()), top_k)

    def _passage(self, row: int, score: float = 0) -> Hit:
        id_, title, text = json.loads(self._text[self._offsets[row] : self._offsets[row + 1]].tobytes())
        return Hit(id_, title, text, score)

    def close(self) -> None:
        pass
