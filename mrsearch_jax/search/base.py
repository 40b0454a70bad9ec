"""The protocol that every search back end implements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from mrsearch_jax.errors import UserError


@dataclass(frozen=True)
class Hit:
    id: str
    title: str
    text: str
    score: float


class SearchError(UserError):
    """The retriever could not answer. An outage is never reported as an empty result."""


class Retriever(Protocol):
    @property
    def kind(self) -> str:
        """How passages are ranked: "bm25", "dense-exact", "dense-approximate" or "unknown"."""

    @property
    def contents(self) -> str:
        """A digest of what the index holds, which stays the same when the index moves. It is empty if unknown."""

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        """The best passages for each query, best first. Safe to call from several threads."""

    def close(self) -> None: ...
