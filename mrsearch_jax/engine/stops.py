"""Stop strings as a table over tokens, so that the device sees a stop however it is split among tokens."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from mrsearch_jax.engine.json_strings import with_json_states

END = 1  # the bit of end tokens; stop string i has bit 2 << i
STATE_SHIFT = 16


def stop_table(
    token_texts: Sequence[str], stops: Sequence[str], end_tokens: Iterable[int], quotes_json: bool = False
) -> np.ndarray:
    """`table[state, token]` is `next_state << STATE_SHIFT | bits of the stops that end inside the token`.

    A state is the longest end of the text so far that begins some stop string; state 0 is the empty one. Between
    <think> and </think> a stop string is only quoted, so there are other states there, which look for </think> alone.
    With `quotes_json`, it is only quoted inside a JSON string too.
    """
    if len(stops) >= STATE_SHIFT or not all(stop and stop.isascii() for stop in stops):
        raise ValueError(f"there can be at most {STATE_SHIFT - 1} stop strings, of ASCII characters: {stops}")
    switches, sought, found = _states(stops)
    after_byte = np.zeros((len(found), 256), np.int32)
    for state, (mode, prefix) in enumerate(found):
        after_byte[state] = found.index((mode, ""))
        for char in set("".join(sought[mode])):
            longest = max((text for other, text in found if other == mode and (prefix + char).endswith(text)), key=len)
            after_byte[state, ord(char)] = found.index(
                (not mode, "") if longest == switches.get(mode) else (mode, longest)
            )
    ended = np.array(
        [stop_bits(stops, filter(text.endswith, () if mode else stops)) & ~END for mode, text in found], np.int32
    )
    if quotes_json:
        after_byte, ended = with_json_states(after_byte, ended)

    encoded = [text.encode() for text in token_texts]
    lengths = np.array([len(text) for text in encoded])
    starts, characters = np.cumsum(lengths) - lengths, np.frombuffer(b"".join(encoded), np.uint8)
    states = np.repeat(np.arange(len(ended), dtype=np.int32)[:, None], len(encoded), axis=1)
    bits = np.zeros_like(states)
    for offset in range(lengths.max()):
        tokens = np.flatnonzero(lengths > offset)
        states[:, tokens] = after_byte[states[:, tokens], characters[starts[tokens] + offset]]
        bits[:, tokens] |= ended[states[:, tokens]]
    bits[:, list(end_tokens)] |= END
    return states << STATE_SHIFT | bits


def _states(stops: Sequence[str]) -> tuple[dict[bool, str], dict[bool, list[str]], list[tuple[bool, str]]]:
    """By whether the model is reasoning, the tag that changes that and the texts that are sought; and the states."""
    switches = {False: "<think>", True: "</think>"} if stops and "</think>" not in stops else {}
    sought = {False: [*stops, switches.get(False, "")], True: [switches[True]] if switches else []}
    found = sorted({(mode, text[:end]) for mode in sought for text in sought[mode] for end in range(len(text) + 1)})
    return switches, sought, found


@functools.cache
def reasoning_state(stops: tuple[str, ...]) -> int:
    """Returns the state in which a call starts if its context has opened a <think>."""
    switches, _, found = _states(stops)
    return found.index((True, "")) if switches else 0


def stop_bits(stops: Sequence[str], chosen: Iterable[str]) -> int:
    return END | sum(2 << stops.index(stop) for stop in set(chosen))
