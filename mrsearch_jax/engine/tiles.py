"""The tokens that wait to be prefilled, in the order in which they must be."""

import numpy as np

from mrsearch_jax.engine.messages import TILE_TOKENS, Orders


class TileQueue:
    def __init__(self) -> None:
        self._parts = [np.zeros((0, 3, TILE_TOKENS), np.int32)]  # for each tile: its slot, tokens and positions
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
        first = self._joined()[: orders.tile_slot.size]
        orders.tile_slot.reshape(-1)[: len(first)] = first[:, 0, 0]
        orders.tile_tokens.reshape(-1, TILE_TOKENS)[: len(first)] = first[:, 1]
        orders.tile_positions.reshape(-1, TILE_TOKENS)[: len(first)] = first[:, 2]
        return len(first)

    def drop(self, count: int) -> None:
        self._parts = [self._joined()[count:]]
        self._length = len(self._parts[0])

    def _joined(self) -> np.ndarray:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0]
