"""Vectors that were made elsewhere, in a FAISS file: reading them, and checking them against their corpus."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mrsearch_jax.data.types import Passage
from mrsearch_jax.errors import UserError
from mrsearch_jax.search.base import SearchError
from mrsearch_jax.search.encoder import Encoder, import_dense

faiss = import_dense("faiss")

SAME_PASSAGE = 0.95  # the least cosine between a given vector and ours; others may quote titles differently
_LEAST_PROBES = 32  # FAISS saves 1 unless told otherwise, which finds few of the nearest passages
_SAMPLE = 32  # passages of the first chunk are encoded again, and one of each later chunk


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


class GivenVectors:
    def __init__(self, file: Path, encoder: Encoder, copied: bool) -> None:
        """If they are to be `copied` into another index, the file must hold them whole."""
        self._name, self._encoder, self._index, self._copied = file, encoder, read_vectors(file), copied
        self._is_exact = isinstance(self._index, faiss.IndexFlat)
        self._found: list[bool] = []  # of each sampled passage, whether its vector is in its place
        self._missed = ""  # what to say of the last one that was not
        if self._index.d != (width := len(encoder.probe)):
            raise UserError(f"{file} has vectors of {self._index.d} numbers, and {encoder.name} of {width}")
        if copied and not self._is_exact:
            raise UserError(f"--vectors needs a flat FAISS index, and {file} is an approximate one")

    def take(self, first_row: int, passages: Sequence[Passage]) -> np.ndarray | None:
        """Checks a sample of these passages. Returns their unit vectors, if those are to be copied."""
        if first_row + len(passages) > self._index.ntotal:
            raise UserError(f"{self._name} has {self._index.ntotal:,} vectors, and the corpus has more passages")
        places = range(0, len(passages), len(passages) if first_row else max(len(passages) // _SAMPLE, 1))
        for place, vector in zip(places, self._encoder.passages([passages[each] for each in places]), strict=True):
            self._check(first_row + place, vector, passages[place])
        if not self._copied:
            return None
        vectors = self._index.reconstruct_n(first_row, len(passages))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _check(self, row: int, ours: np.ndarray, passage: Passage) -> None:
        """An approximate index may miss a passage, but not three quarters of the latest that were tried."""
        if self._is_exact:
            given = self._index.reconstruct(row)
            self._found.append(given @ ours >= SAME_PASSAGE * np.linalg.norm(given) > 0)
        else:
            self._found.append(row in self._index.search(ours[None], min(self._index.ntotal // 20 + 1, 10))[1])
        if not self._found[-1]:
            self._missed = (
                f"vector {row} of {self._name} does not encode passage {passage.id!r}: "
                "it was built from another corpus, in another order, with ids of its own, or with another encoder"
            )
            if self._is_exact or self._found[-_SAMPLE:].count(False) > 0.75 * _SAMPLE:
                raise UserError(self._missed)

    def check_end(self, passages: int) -> None:
        if passages != self._index.ntotal:
            raise UserError(f"{self._name} has {self._index.ntotal:,} vectors for {passages:,} passages")
        if self._found.count(False) > len(self._found) / 2:
            raise UserError(self._missed)
