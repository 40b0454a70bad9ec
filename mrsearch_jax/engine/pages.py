"""The host's account of which cache pages hold which tokens."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Lease:
    """One rollout's pages, and the tokens whose keys and values are in them or are queued to be."""

    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    pages: list[int] = field(default_factory=list)


class PagePool:
    """Full pages are shared between leases and never written again while they are."""

    def __init__(self, pages: int, page_tokens: int) -> None:
        self.free = list(reversed(range(pages)))
        self._users = [0] * pages
        self._page_tokens = page_tokens

    def keep_prefix(self, lease: Lease, tokens: np.ndarray, donors: Iterable[Lease]) -> None:
        """Leaves `lease` with the longest prefix of `tokens` that it, or one of the donors, has already."""
        size = self._page_tokens
        source, kept = lease, common_length(lease.tokens, tokens)
        if kept % size and self._users[lease.pages[kept // size]] > 1:
            kept -= kept % size
        for donor in donors:
            last = (kept // size + 1) * size - 1  # of the first page that a donor could add
            if min(len(donor.tokens), len(tokens)) > last and donor.tokens[last] == tokens[last]:
                shared = common_length(donor.tokens, tokens) // size * size
                if shared > kept:
                    source, kept = donor, shared
        count = -(-kept // size)
        if source is lease:
            self._drop(lease.pages[count:])
        else:
            for page in source.pages[:count]:
                self._users[page] += 1
            self._drop(lease.pages)
        lease.tokens, lease.pages = tokens[:kept], source.pages[:count]

    def grow(self, lease: Lease, length: int, evictable: Iterable[Lease]) -> None:
        """Makes room for `length` tokens, emptying other leases in the order given if pages run out."""
        victims, users = iter(evictable), self._users
        while (missing := -(-length // self._page_tokens) - len(lease.pages)) > 0:
            while not self.free:
                self.release(next(victims))
            taken = self.free[: -missing - 1 : -1]
            del self.free[-missing:]
            lease.pages += taken
            for page in taken:
                users[page] = 1

    def release(self, lease: Lease) -> None:
        self._drop(lease.pages)
        lease.tokens, lease.pages = lease.tokens[:0], []

    def _drop(self, pages: list[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                self.free.append(page)


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    different = a[:length] != b[:length]
    return first if length and different[first := int(different.argmax())] else length


def as_array(tokens: Sequence[int]) -> np.ndarray:
    """Read-only, and twice as quick as `np.array`."""
    return np.frombuffer(struct.Struct(f"{len(tokens)}i").pack(*tokens), np.int32)
