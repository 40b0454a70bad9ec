"""The host's record of the cache: which pages and recurrent states hold which tokens, and which still await prefill."""

import struct
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from mrsearch_jax.engine.messages import TILE_TOKENS, Orders


@dataclass(eq=False)
class BlockTable:
    """One rollout's pages, and the tokens whose keys and values are in them or are queued for prefill."""

    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    pages: list[int] = field(default_factory=list)


class PagePool:
    """Hands out pages and counts their references. Prefix caching shares full pages, which are never written again."""

    def __init__(self, pages: int, page_tokens: int) -> None:
        self.free = list(reversed(range(pages)))
        self._references = [0] * pages
        self._page_tokens = page_tokens

    def has_room(self, pages: int) -> bool:
        """Returns whether an empty table could have so many pages without evicting another."""
        return pages <= len(self.free)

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


class RecurrentPool(PagePool):
    """The pool of a model with recurrent layers, in which a table that has pages also has a state.

    A state cannot be cut back to a prefix. So a table is either extended or emptied, and shares nothing. A state stays
    in its slot after a call, and is parked only once another rollout needs that slot.
    """

    def __init__(self, pages: int, page_tokens: int, slots: int, parked: int) -> None:
        super().__init__(pages, page_tokens)
        self._slots = slots
        self._owners: list[BlockTable | None] = [None] * (slots + parked)  # of the slots' states, then of the parked
        self._swaps: list[tuple[int, int]] = []  # that the device has not made yet

    def has_room(self, pages: int) -> bool:
        return super().has_room(pages) and None in self._owners

    def keep_prefix(self, table: BlockTable, tokens: np.ndarray, donors: Iterable[BlockTable]) -> None:
        if common_length(table.tokens, tokens) < len(table.tokens):
            self.release(table)
        super().keep_prefix(table, tokens, donors=())

    def release(self, table: BlockTable) -> None:
        super().release(table)
        if table in self._owners:
            self._owners[self._owners.index(table)] = None

    def seat(self, table: BlockTable, free_slot: int, evictable: Iterable[BlockTable]) -> int:
        """Returns the slot that has the table's state: the one where it lay, or else `free_slot`, after a swap.

        If the table has no state and none is free, it evicts other tables in the order given.
        """
        owners = self._owners
        victims = iter(evictable)
        if table not in owners:
            while None not in owners:
                self.release(next(victims))
            owners[owners.index(None)] = table  # it need not be cleared, because position 0 reads no state
        place = owners.index(table)
        if place < self._slots:
            return place
        owners[place] = owners[free_slot]
        owners[free_slot] = table
        self._swaps.append((free_slot, place - self._slots))
        return free_slot

    def with_swaps(self, orders: Orders) -> Orders:
        """Returns blank orders with the swaps since the last ones. No slot has had more than one."""
        count = len(self._swaps)
        orders.swapped[:count] = np.reshape(self._swaps, (count, 2))
        self._swaps.clear()
        return orders._replace(swaps=count)


class TileQueue:
    """The queue of chunked prefill. A tile is a run of up to `TILE_TOKENS` tokens of one slot.

    The order matters, because a sequence's later tokens read its earlier ones.
    """

    def __init__(self) -> None:
        self._runs = deque[np.ndarray]()  # each [tile, 3, TILE_TOKENS]: the slot, the tokens and their positions
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, slot: int, tokens: np.ndarray, start: int) -> None:
        """Queues a slot's `tokens` from position `start` on."""
        new = len(tokens) - start
        count = -(-new // TILE_TOKENS)
        columns = np.zeros((3, count * TILE_TOKENS), np.int32)
        columns[0] = slot
        columns[1, :new] = tokens[start:]
        columns[2, :new] = np.arange(start, len(tokens))
        columns[2, new:] = -1
        self._runs.append(columns.reshape(3, count, TILE_TOKENS).swapaxes(0, 1))
        self._length += count

    def write(self, orders: Orders) -> int:
        """Puts the first tiles into blank orders, as many as fit, and returns their number. They stay in the queue."""
        slots = orders.tile_slot.reshape(-1)
        tokens = orders.tile_tokens.reshape(-1, TILE_TOKENS)
        positions = orders.tile_positions.reshape(-1, TILE_TOKENS)
        written = 0
        for run in self._runs:
            if written == len(slots):
                break
            run = run[: len(slots) - written]
            places = slice(written, written + len(run))
            slots[places] = run[:, 0, 0]
            tokens[places] = run[:, 1]
            positions[places] = run[:, 2]
            written += len(run)
        return written

    def drop(self, count: int) -> None:
        """Removes the first `count` tiles, or all if there are fewer."""
        self._length = max(self._length - count, 0)
        while self._runs and len(self._runs[0]) <= count:
            count -= len(self._runs.popleft())
        if self._runs:
            self._runs[0] = self._runs[0][count:]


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
