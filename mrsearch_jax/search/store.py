"""What every index records about itself, and what the builder needs from a place that holds one."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from mrsearch_jax.data.types import Passage
from mrsearch_jax.search.base import SearchError

FORMAT = 2  # raise when the layout of any index, or the analysis of its text, changes; keep reading the older ones


@dataclass(frozen=True)
class Stamp:
    format: int = FORMAT
    complete: bool = False
    count: int = 0  # passages that are safely stored, from the start of the corpus
    digest: str = hashlib.sha256().hexdigest()  # of those passages
    encoder: str = ""  # empty for BM25
    probe: Sequence[float] = ()  # the encoder's vector for a fixed text, which identifies it wherever it is kept

    @property
    def contents(self) -> str:
        """A digest of the passages and of how they are ranked. It is the same wherever the index was built."""
        ranking = [round(100 * value) for value in self.probe[:64]] or self.format
        return hashlib.sha256(f"{self.digest} {ranking}".encode()).hexdigest()[:16]


def parse_stamp(text: str | bytes, name: str) -> Stamp:
    try:
        fields = json.loads(text)
        if fields["format"] not in range(1, FORMAT + 1):
            raise SearchError(
                f"the index at {name} has format {fields['format']}, and this version of mrsearch reads formats 1 "
                f"to {FORMAT}: use the version that built it, or rebuild it with `mrsearch index --overwrite`"
            )
        return Stamp(**fields)
    except (ValueError, KeyError, TypeError):
        raise SearchError(f"the index at {name} is damaged: rebuild it with `mrsearch index --overwrite`") from None


def require_complete(stamp: Stamp | None, name: str) -> Stamp:
    if stamp is None:
        raise SearchError(f"there is no index at {name}: build one with `mrsearch index CORPUS --search={name}`")
    if not stamp.complete:
        raise SearchError(f"the index at {name} is half built: run `mrsearch index` again to finish it")
    return stamp


def serialise(passage: Passage) -> bytes:
    """One line of JSON."""
    return json.dumps([passage.id, passage.title, passage.text]).encode() + b"\n"


class Writer(Protocol):
    def add(self, first_row: int, passages: list[Passage], vectors: Any) -> None: ...

    def commit(self, stamp: Stamp) -> None:
        """Makes all that was added durable, and then records `stamp`."""


class Store(Protocol):
    name: str

    def read_stamp(self) -> Stamp | None:
        """None if the place is free. Raises if it holds something other than an index of ours."""

    def building(self) -> AbstractContextManager[object]:
        """Held from the first look at the stamp until the build ends."""

    def delete(self) -> None: ...

    def writer(self, stamp: Stamp) -> AbstractContextManager[Writer]:
        """Continues after the passages that `stamp` counts."""
