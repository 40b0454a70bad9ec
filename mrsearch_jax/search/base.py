"""The protocol that every search back end implements."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from mrsearch_jax.errors import UserError

MAX_QUERY_CHARACTERS = 1000  # so never more terms than Lucene's limit of 1,024 clauses
MAX_TOP_K = 1000


@dataclass(frozen=True)
class Hit:
    id: str
    title: str
    text: str
    score: float


class SearchError(UserError):
    """The retriever could not answer. An outage is never reported as an empty result."""


class UnknownId(UserError):
    """The index has no passage with an id that was asked for, or cannot look passages up."""


class BackEnd(Protocol):
    @property
    def kind(self) -> str:
        """How passages are ranked: "bm25", "dense-exact", "dense-approximate" or "unknown"."""

    @property
    def contents(self) -> str:
        """A digest of what the index holds, which stays the same when the index moves. It is empty if unknown."""

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        """The best passages for each query, best first. Safe to call from several threads."""

    def fetch(self, ids: Sequence[str]) -> list[Hit]:
        """The passages with these ids, in that order, each with the score 0. Raises `UnknownId`."""

    def close(self) -> None: ...


class Retriever(BackEnd, Protocol):
    def search(self, queries: Sequence[str], top_k: int, exclude: Sequence[Collection[str]] = ()) -> list[list[Hit]]:
        """`exclude` has, for each query, the ids of passages to leave out. The next best take their places."""


def in_order(ids: Sequence[str], found: Iterable[Hit], index: str) -> list[Hit]:
    """Returns what `fetch` must, from the passages that a back end has `found`."""
    by_id = {hit.id: replace(hit, score=0.0) for hit in found}
    if missing := [name for name in ids if name not in by_id]:
        raise UnknownId(f"{index} has no passage with the id {missing[0]!r:.200}")
    return [by_id[name] for name in ids]


def tidy(query: str) -> str:
    """Single-spaced, short enough for any back end, and encodable even if it holds half a surrogate pair."""
    words = query.split(maxsplit=MAX_QUERY_CHARACTERS)[:MAX_QUERY_CHARACTERS]
    return " ".join(words)[:MAX_QUERY_CHARACTERS].encode(errors="replace").decode()


def search_without(
    search: Callable[[Sequence[str], int], list[list[Hit]]],
    queries: Sequence[str],
    top_k: int,
    exclude: Sequence[Collection[str]],
) -> list[list[Hit]]:
    """Leaves ids out of any `search`, by asking it for as many more passages as could be left out."""
    if not any(exclude):
        return search(queries, top_k)
    if len(exclude) != len(queries) or any(isinstance(ids, str) for ids in exclude):
        raise UserError(f"exclude must hold a collection of ids for each of the {len(queries)} queries")
    results = search(queries, max(top_k, min(top_k + max(map(len, exclude)), MAX_TOP_K)))
    return [[hit for hit in hits if hit.id not in ids][:top_k] for hits, ids in zip(results, exclude, strict=True)]
