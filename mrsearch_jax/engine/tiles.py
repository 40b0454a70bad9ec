"""The tokens that wait to be prefilled, in the order in which they must be."""

from collections import deque

import numpy as np

from mrsearch_jax.engine.messages import TILE_TOKENS, Orders


class TileQueue:
    def __init__(self) -> None:
        self._parts = deque[np.ndarray]()  # [tile, 3, TILE_TOKENS]: its slot, tokens and positions
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, slot: int, tokens: np.ndarray, start: int) -> None:
        """The `tokens` from `start` on."""
        new = len(tokens) - start
        count = -(-new // TILE_TOKENS)
        columns = np.zeros((3, count * TILE_TOKENS), np.int32)
        columns[0], columns[1, :new] = slot, tokens[start:]
        columns[2, :new], columns[2, new:] = np.arange(start, len(tokens)), -1
        self._parts.append(columns.reshape(3, count, TILE_TOKENS).swapaxes(0, 1))
        self._length += count

    def write(self, orders: Orders) -> int:
        """Puts the first tiles into blank orders, as many as fit, and returns their number. They stay in the queue."""
        slots, done = orders.tile_slot.reshape(-1), 0
        tokens, positions = (x.reshape(-1, TILE_TOKENS) for x in (orders.tile_tokens, orders.tile_positions))
        for part in self._parts:
            if done == len(slots):
                break
            part = part[: len(slots) - done]
            places, done = slice(done, done + len(part)), done + len(part)
            slots[places], tokens[places], positions[places] = part[:, 0, 0], part[:, 1], part[:, 2]
        return done

    def drop(self, count: int) -> None:
        self._length = max(self._length - count, 0)
        while self._parts and len(self._parts[0]) <= count:
            count -= len(self._parts.popleft())
        if self._parts:
            self._parts[0] = self._parts[0][count:]
