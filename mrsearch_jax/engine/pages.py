"""The host's record of which pages of the KV cache hold which tokens. Prefix caching works by sharing full pages."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class BlockTable:
    """One rollout's pages, and the tokens whose keys and values are in them or are queued for prefill."""

    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    pages: list[int] = field(default_factory=list)


class PagePool:
    """Hands out pages and counts their references. Only full pages are shared, and a shared page is never written."""

    def __init__(self, pages: int, page_tokens: int) -> None:
        self.free = list(reversed(range(pages)))
        self._references = [0] * pages
        self._page_tokens = page_tokens

    def keep_prefix(self, table: BlockTable, tokens: np.ndarray, donors: Iterable[BlockTable]) -> None:
        """Leaves `table` with the longest prefix of `tokens` that it, or one of the donors, has already."""
        size = self._page_tokens
        source = table
        kept = common_length(table.tokens, tokens)
        if kept % size and self._references[table.pages[kept // size]] > 1:
            kept -= kept % size  # the rest of that page would have to be written
        for donor in donors:
            # A quick test first: the last token of the first page that this donor could add.
            last = (kept // size + 1) * size - 1
            if min(len(donor.tokens), len(tokens)) > last and donor.tokens[last] == tokens[last]:
                shared = common_length(donor.tokens, tokens) // size * size
                if shared > kept:
                    source = donor
                    kept = shared
        count = -(-kept // size)
        if source is table:
            self._unreference(table.pages[count:])
        else:
            for page in source.pages[:count]:
                self._references[page] += 1
            self._unreference(table.pages)
        table.tokens = tokens[:kept]
        table.pages = source.pages[:count]

    def grow(self, table: BlockTable, length: int, evictable: Iterable[BlockTable]) -> None:
        """Makes room for `length` tokens. If the pages run out, it evicts other tables in the order given."""
        victims = iter(evictable)
        while (missing := -(-length // self._page_tokens) - len(table.pages)) > 0:
            while not self.free:
                self.release(next(victims))
            taken = self.free[: -missing - 1 : -1]
            del self.free[-missing:]
            table.pages += taken
            for page in taken:
                self._references[page] = 1

    def release(self, table: BlockTable) -> None:
        """Empties a table, and frees the pages that no other table has."""
        self._unreference(table.pages)
        table.tokens = table.tokens[:0]
        table.pages = []

    def _unreference(self, pages: list[int]) -> None:
        for page in pages:
            self._references[page] -= 1
            if not self._references[page]:
                self.free.append(page)


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    """Returns the length of the longest prefix that two sequences share."""
    length = min(len(a), len(b))
    if not length:
        return 0
    different = a[:length] != b[:length]
    first = int(different.argmax())
    return first if different[first] else length


def as_array(tokens: Sequence[int]) -> np.ndarray:
    """Returns the tokens as a read-only array, in half the time that `np.array` takes."""
    return np.frombuffer(struct.Struct(f"{len(tokens)}i").pack(*tokens), np.int32)
