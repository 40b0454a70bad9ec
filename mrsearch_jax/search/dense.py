"""A FAISS index and the passages that go with it. Both stay on disk; vector k belongs to passage k."""

import json
import math
import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mrsearch_jax.data.types import Passage
from mrsearch_jax.errors import UserError
from mrsearch_jax.search.base import Hit, SearchError
from mrsearch_jax.search.encoder import Encoder, import_dense
from mrsearch_jax.search.folder import Folder
from mrsearch_jax.search.ranking import SPARE, best, contenders
from mrsearch_jax.search.store import Stamp, Writer, sample_stride, serialise

faiss = import_dense("faiss")

VECTORS, PASSAGES, OFFSETS = "vectors.faiss", "passages.jsonl", "offsets.int64"
# FAISS writes an index only from memory. A flat one is this header and then its vectors, so it can be appended to:
# tag, width, vectors, two unused numbers, is trained, metric, floats.
FLAT_HEADER = struct.Struct("<4siqqq?iQ")
SAME_PASSAGE = 0.95  # the least cosine between a given vector and ours; others may quote titles differently
_CAUSES = "it was built from another corpus, in another order, with ids of its own, or with another encoder"
_LEAST_PROBES = 32  # FAISS saves 1 unless told otherwise, which finds few of the nearest passages
_WINDOW = 32  # of sampled passages; an approximate index must find a quarter of the latest, and half of all


def read_vectors(path: Path, nprobe: int = 0) -> Any:
    """Returns the index with its vectors numbered by position, whatever ids it has given them."""
    try:
        with path.open("rb") as file:
            is_flat = file.read(4) in (b"IxFI", b"IxF2")
        index = faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC if is_flat else 0)
    except (RuntimeError, MemoryError):
        raise SearchError(f"{path} is not a whole FAISS index") from None
    if isinstance(index, faiss.IndexIDMap):
        owner, index = index, faiss.downcast_index(index.index)
        index.referenced_objects = [owner]  # which frees it
    if lists := faiss.try_extract_index_ivf(index):
        lists.nprobe = nprobe or max(lists.nprobe, _LEAST_PROBES)
    elif isinstance(index, faiss.IndexHNSW):
        index.hnsw.efSearch = nprobe or max(index.hnsw.efSearch, _LEAST_PROBES)
    return index


class _Writer:
    def __init__(self, folder: Folder, stamp: Stamp, files: dict[str, BinaryIO]) -> None:
        self.folder, self.files, self.width = folder, files, len(stamp.probe)
        self.given = read_vectors(folder.given_vectors) if folder.given_vectors else None
        if self.given and self.given.d != self.width:
            raise UserError(f"{folder.name} has vectors of {self.given.d} numbers, and {stamp.encoder} of {self.width}")
        self.found: list[bool] = []  # of each sampled passage, whether an approximate index finds it
        self.missed = ""  # the last that it did not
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
        if not self.given:
            self.files[VECTORS].write(vectors.astype("<f4").tobytes())
        elif first_row + len(passages) > self.given.ntotal:
            raise UserError(f"{self.folder.name} has {self.given.ntotal:,} vectors, and the corpus has more passages")
        else:
            rows = range(first_row, first_row + len(passages), sample_stride(first_row, len(passages)))
            for row, vector in zip(rows, vectors, strict=True):
                self._check(row, vector, passages[row - first_row])
        lines = [serialise(passage) for passage in passages]
        ends = self.files[PASSAGES].tell() + np.cumsum([len(line) for line in lines])
        self.files[PASSAGES].writelines(lines)
        self.files[OFFSETS].write(ends.astype("<i8").tobytes())

    def _check(self, row: int, vector: np.ndarray, passage: Passage) -> None:
        """Compares a ready-made vector with our own encoding of the passage in its place."""
        assert self.given
        if is_exact := isinstance(self.given, faiss.IndexFlat):
            given = self.given.reconstruct(row)
            self.found.append(given @ vector >= SAME_PASSAGE * np.linalg.norm(given) > 0)
        else:
            self.found.append(row in self.given.search(vector[None], min(self.given.ntotal // 20 + 1, 10))[1])
        if not self.found[-1]:
            self.missed = f"vector {row} of {self.folder.name} does not encode passage {passage.id!r}: {_CAUSES}"
            if is_exact or self.found[-_WINDOW:].count(False) > 0.75 * _WINDOW:
                raise UserError(self.missed)

    def commit(self, stamp: Stamp) -> None:
        if not self.given:
            file, floats = self.files[VECTORS], stamp.count * self.width
            file.seek(0)
            file.write(FLAT_HEADER.pack(b"IxFI", self.width, stamp.count, 1 << 20, 1 << 20, True, 0, floats))
            file.seek(0, os.SEEK_END)
        elif stamp.complete and stamp.count != self.given.ntotal:
            raise UserError(f"{self.folder.name} has {self.given.ntotal:,} vectors for {stamp.count:,} passages")
        elif stamp.complete and self.found.count(False) > len(self.found) / 2:
            raise UserError(self.missed)
        for file in self.files.values():
            file.flush()
            os.fsync(file.fileno())
        self.folder.write_stamp(stamp)


@contextmanager
def dense_writer(folder: Folder, stamp: Stamp) -> Iterator[Writer]:
    names = (PASSAGES, OFFSETS) if folder.given_vectors else (PASSAGES, OFFSETS, VECTORS)
    with ExitStack() as stack:
        paths = {name: folder.data / name for name in names}
        files: dict[str, BinaryIO] = {
            name: stack.enter_context(path.open("r+b") if stamp.count else path.open("w+b"))
            for name, path in paths.items()
        }
        yield _Writer(folder, stamp, files)


class DenseRetriever:
    def __init__(self, folder: Folder, stamp: Stamp, encoder: Encoder, nprobe: int = 0) -> None:
        self._encoder, self._lock = encoder, threading.Lock()
        self._index = read_vectors(folder.given_vectors or folder.data / VECTORS, nprobe)
        self._exact = isinstance(self._index, faiss.IndexFlat)
        self.kind = "dense-exact" if self._exact else "dense-approximate"
        self.contents = stamp.contents
        try:
            self._offsets = np.memmap(folder.data / OFFSETS, "<i8", "r", shape=stamp.count + 1)
            self._text = np.memmap(folder.data / PASSAGES, np.uint8, "r", shape=int(self._offsets[-1]))
            intact = (self._index.ntotal, self._index.d) == (stamp.count, len(stamp.probe))
        except ValueError:  # a file is cut short
            intact = False
        if not intact:
            raise SearchError(f"the index at {folder.name} has changed: rebuild it with `mrsearch index --overwrite`")

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        vectors = self._encoder.queries(queries)
        results: dict[int, list[Hit]] = {}
        limit = top_k + SPARE
        while unsettled := [place for place in range(len(queries)) if place not in results]:
            with self._lock:  # one scan already uses every core
                scores, rows = self._index.search(vectors[unsettled], limit)
            if self._index.metric_type == faiss.METRIC_L2:
                scores = 1 - scores / 2  # the cosine, for unit vectors
            for place, row_scores, found in zip(unsettled, scores, rows, strict=True):
                # FAISS pads a short answer with row -1.
                if (count := contenders(row_scores[found >= 0].tolist(), top_k)) < limit:
                    hits = (self._hit(int(found[i]), float(row_scores[i]), vectors[place]) for i in range(count))
                    results[place] = best(hits, top_k)
            limit *= 8
        return [results[place] for place in range(len(queries))]

    def _hit(self, row: int, score: float, query: np.ndarray) -> Hit:
        if self._exact:
            score = math.fsum((self._index.reconstruct(row).astype(np.float64) * query).tolist())
        id_, title, text = json.loads(self._text[self._offsets[row] : self._offsets[row + 1]].tobytes())
        return Hit(id_, title, text, score)

    def close(self) -> None:
        pass
