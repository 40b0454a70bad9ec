"""What host and device say to each other, for one data shard. Every field is int32; floats travel as their bits."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Array = Any  # NumPy on the host; on the device, JAX with a leading axis of shards

TILE_TOKENS = 16  # prefill is chunked into tiles, each a run of one slot's tokens
BURST_TOKENS = 32  # the most that a slot decodes between two exchanges
PREFILL_PASSES = 32  # the most prefill passes between two exchanges
LOOKUPS = 32  # the most searches on the devices between two exchanges


class Slots(NamedTuple):
    """The state of each slot, [S]. The device keeps nothing but the cache from one exchange to the next."""

    token: Array  # the next input
    position: Array  # of that token
    remaining: Array  # tokens that the call may still sample; 0 if the slot is idle or has stopped
    stop_bits: Array
    stop_state: Array
    rollout: Array  # these three are the key of the random draws
    call: Array
    offset: Array


class Orders(NamedTuple):
    """What the device must do in the next round."""

    unfinished: Array  # whether this shard has any rollout left
    prefill_passes: Array
    decode_steps: Array  # the most to take
    enough_stopped: Array  # decoding pauses once this many slots have stopped
    slots: Slots
    first_step: Array  # [S] the mixed pass that prefills the last tile which the slot waits for
    page_table: Array  # [S, pages of a full context] each slot's block table
    tile_slot: Array  # [pass, tile]
    tile_tokens: Array  # [pass, tile, TILE_TOKENS]
    tile_positions: Array  # likewise; -1 pads
    lookups: Array = None  # the number of searches; these two exist only with an index on the devices
    queries: Array = None  # [LOOKUPS, width]
    swaps: Array = None  # the number of pairs in `swapped`; these two exist only with recurrent layers
    swapped: Array = None  # [S, 2] each a slot and a parked row, which swap states in this order before any pass


class Report(NamedTuple):
    """What the device has done in the last round."""

    busy: Array  # whether any shard computed since the last exchange
    mixed_passes: Array  # how many of the ordered mixed passes ran
    slots: Slots
    tokens: Array  # [S, BURST_TOKENS], by step since the last exchange
    log_probs: Array
    found: Array = None  # [LOOKUPS, candidates] the best rows for each of the last queries


@dataclass(frozen=True)
class Layout:
    """The sizes that host and device agree on."""

    slots: int
    context_tokens: int
    page_tokens: int
    prefill_tokens: int
    stops: tuple[str, ...]
    mixed: bool = False  # a prefill pass decodes too
    cache_tokens: int = 0  # 0 means a full context for every slot
    parked_states: int = 0  # the recurrent states that are kept beside the slots'; 0 if the model has none
    vector_width: int = 0  # of the index on the devices; 0 means that there is none
    candidates: int = 0  # the rows that a lookup gives

    @property
    def pages_per_slot(self) -> int:
        return -(-self.context_tokens // self.page_tokens)

    @property
    def pages(self) -> int:
        """The size of the pool, which holds at least one full context."""
        wanted = -(-self.cache_tokens // self.page_tokens) or self.slots * self.pages_per_slot
        return max(wanted, self.pages_per_slot)

    @property
    def pool_tokens(self) -> int:
        return self.pages * self.page_tokens

    def holds(self, rollouts: int, tokens: float) -> bool:
        """Returns whether the cache has room for so many rollouts, with so many tokens each."""
        has_states = not self.parked_states or rollouts <= self.slots + self.parked_states
        return has_states and rollouts * tokens <= self.pool_tokens

    @property
    def tiles(self) -> int:
        """The tiles that one pass prefills."""
        return -(-self.prefill_tokens // TILE_TOKENS)

    def blank_orders(self) -> Orders:
        tiles = (PREFILL_PASSES, self.tiles)
        return Orders(
            unfinished=_zeros(),
            prefill_passes=_zeros(),
            decode_steps=_zeros(),
            enough_stopped=_zeros(),
            slots=self._blank_slots(),
            first_step=_zeros(self.slots),
            page_table=_zeros(self.slots, self.pages_per_slot),
            tile_slot=_zeros(*tiles),
            tile_tokens=_zeros(*tiles, TILE_TOKENS),
            tile_positions=_zeros(*tiles, TILE_TOKENS) - 1,
            lookups=_zeros() if self.vector_width else None,
            queries=_zeros(LOOKUPS, self.vector_width) if self.vector_width else None,
            swaps=_zeros() if self.parked_states else None,
            swapped=_zeros(self.slots, 2) if self.parked_states else None,
        )

    def blank_report(self) -> Report:
        tokens, log_probs = _zeros(2, self.slots, BURST_TOKENS)
        found = _zeros(LOOKUPS, self.candidates) if self.vector_width else None
        return Report(_zeros(), _zeros(), self._blank_slots(), tokens, log_probs, found)

    def _blank_slots(self) -> Slots:
        return Slots(*_zeros(len(Slots._fields), self.slots))


def _zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.int32)
