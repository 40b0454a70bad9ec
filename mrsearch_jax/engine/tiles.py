"""The queue of chunked prefill. Its order matters, because a sequence's later tokens attend to its earlier ones."""

from collections import deque

import numpy as np

from mrsearch_jax.engine.messages import TILE_TOKENS, Orders


class TileQueue:
    """The tiles that wait to be prefilled. A tile is a run of up to `TILE_TOKENS` tokens of one slot."""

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
