"""Stop strings as a table over tokens, so that the device sees a stop however it is split among tokens."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from mrsearch_jax.engine.json_strings import with_json_states

END = 1  # the bit of end tokens; stop string i has bit 2 << i
STATE_SHIFT = 16

_SWITCHES = {False: "<think>", True: "</think>"}  # the tag that changes whether the model is within a thought


def stop_table(
    token_texts: Sequence[str], stops: Sequence[str], end_tokens: Iterable[int], quotes_json: bool = False
) -> np.ndarray:
    """Returns the transition table of an automaton that finds the stop strings.

    `table[state, token]` is `next_state << STATE_SHIFT | bits of the stops that end inside the token`.

    A state is the longest end of the text so far that begins some stop string; state 0 is the empty one. Between
    <think> and </think> a stop string is only quoted, so there are other states there, which look for </think> alone.
    With `quotes_json`, it is only quoted inside a JSON string too.
    """
    if len(stops) >= STATE_SHIFT or not all(stop and stop.isascii() for stop in stops):
        raise ValueError(f"there can be at most {STATE_SHIFT - 1} stop strings, of ASCII characters: {stops}")
    after_byte, ended = _byte_automaton(stops)
    if quotes_json:
        after_byte, ended = with_json_states(after_byte, ended)

    # Run every token through it from every state, one byte at a time.
    encoded = [text.encode() for text in token_texts]
    lengths = np.array([len(text) for text in encoded])
    starts = np.cumsum(lengths) - lengths
    characters = np.frombuffer(b"".join(encoded), np.uint8)
    states = np.repeat(np.arange(len(ended), dtype=np.int32)[:, None], len(encoded), axis=1)
    bits = np.zeros_like(states)
    for offset in range(lengths.max()):
        tokens = np.flatnonzero(lengths > offset)
        states[:, tokens] = after_byte[states[:, tokens], characters[starts[tokens] + offset]]
        bits[:, tokens] |= ended[states[:, tokens]]
    bits[:, list(end_tokens)] |= END
    return states << STATE_SHIFT | bits


def _byte_automaton(stops: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the next state for each state and byte, and the bits of the stops that end in each state."""
    sought = _sought(stops)
    states = _states(stops)
    after_byte = np.zeros((len(states), 256), np.int32)
    ended = np.zeros(len(states), np.int32)
    for number, (in_thought, prefix) in enumerate(states):
        after_byte[number] = states.index((in_thought, ""))
        for char in set("".join(sought[in_thought])):
            matches = [text for mode, text in states if mode == in_thought and (prefix + char).endswith(text)]
            longest = max(matches, key=len)
            switches = len(sought) > 1 and longest == _SWITCHES[in_thought]
            after_byte[number, ord(char)] = states.index((not in_thought, "") if switches else (in_thought, longest))
        if not in_thought:
            ended[number] = stop_bits(stops, filter(prefix.endswith, stops)) & ~END
    return after_byte, ended


def _sought(stops: Sequence[str]) -> dict[bool, list[str]]:
    """Returns the texts to look for outside a thought and, unless </think> is itself a stop, within one."""
    if not stops or _SWITCHES[True] in stops:
        return {False: [*stops, ""]}
    return {False: [*stops, _SWITCHES[False]], True: [_SWITCHES[True]]}


def _states(stops: Sequence[str]) -> list[tuple[bool, str]]:
    """Returns each state, as whether it lies within a thought, and the start of a sought text."""
    sought = _sought(stops)
    return sorted({(mode, text[:end]) for mode in sought for text in sought[mode] for end in range(len(text) + 1)})


@functools.cache
def reasoning_state(stops: tuple[str, ...]) -> int:
    """Returns the state in which a call starts if its context has opened a <think>."""
    return _states(stops).index((True, "")) if True in _sought(stops) else 0


def stop_bits(stops: Sequence[str], chosen: Iterable[str]) -> int:
    """Returns the mask of a call that ends at the `chosen` stop strings, and at end tokens."""
    return END | sum(2 << stops.index(stop) for stop in set(chosen))
