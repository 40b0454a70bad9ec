"""Stop strings as a table over tokens, so that the device sees a stop however it is split among tokens."""

from collections.abc import Iterable, Sequence

import numpy as np

from mrsearch_jax.engine.json_strings import with_json_states

END = 1  # the bit of end tokens; stop string i has bit 2 << i
STATE_SHIFT = 16

# Where the text is. Only in the open does a stop string end a call.
_OPEN = 0
_IN_THOUGHT = 1
_IN_PARAMETER = 2


def stop_table(
    token_texts: Sequence[str], stops: Sequence[str], end_tokens: Iterable[int], quoting: str = ""
) -> np.ndarray:
    """Returns the transition table of an automaton that finds the stop strings.

    `table[state, token]` is `next_state << STATE_SHIFT | bits of the stops that end inside the token`.

    A state is the longest end of the text so far that begins some stop string; state 0 is the empty one. Between
    <think> and </think> a stop string is only quoted, so there are other states there, which look for </think> alone.
    If `quoting` is "json" or "parameters", it is only quoted inside a JSON string or a <parameter=...> too.
    """
    if len(stops) >= STATE_SHIFT or not all(stop and stop.isascii() for stop in stops):
        raise ValueError(f"there can be at most {STATE_SHIFT - 1} stop strings, of ASCII characters: {stops}")
    after_byte, ended = _byte_automaton(stops, _switches(stops, quoting))
    if quoting == "json":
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


def _switches(stops: Sequence[str], quoting: str = "") -> dict[int, dict[str, int]]:
    """Returns, for each place that the text can be in, the tags that leave it and where they lead."""
    switches: dict[int, dict[str, int]] = {_OPEN: {}}
    if stops and "</think>" not in stops:
        switches[_OPEN]["<think>"] = _IN_THOUGHT
        switches[_IN_THOUGHT] = {"</think>": _OPEN}
    if quoting == "parameters":
        switches[_OPEN]["<parameter="] = _IN_PARAMETER
        switches[_IN_PARAMETER] = {"</parameter>": _OPEN}
    return switches


def _byte_automaton(stops: Sequence[str], switches: dict[int, dict[str, int]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the next state for each state and byte, and the bits of the stops that end in each state."""
    sought = {place: [*tags, *(stops if place == _OPEN else ())] for place, tags in switches.items()}
    # A state is a place, and the start of a text that is sought there. Those with no text come first.
    begun = {(place, text[: end + 1]) for place in sought for text in sought[place] for end in range(len(text))}
    states = [(place, "") for place in sought] + sorted(begun)
    after_byte = np.zeros((len(states), 256), np.int32)
    ended = np.zeros(len(states), np.int32)
    for number, (place, prefix) in enumerate(states):
        after_byte[number] = states.index((place, ""))
        for char in set("".join(sought[place])):
            longest = max(
                (text for where, text in states if where == place and (prefix + char).endswith(text)), key=len
            )
            after = (switches[place][longest], "") if longest in switches[place] else (place, longest)
            after_byte[number, ord(char)] = states.index(after)
        if place == _OPEN:
            ended[number] = stop_bits(stops, filter(prefix.endswith, stops)) & ~END
    return after_byte, ended


def reasoning_state(stops: Sequence[str]) -> int:
    """Returns the state in which a call starts if its context has opened a <think>."""
    return _IN_THOUGHT if _IN_THOUGHT in _switches(stops) else _OPEN


def stop_bits(stops: Sequence[str], chosen: Iterable[str]) -> int:
    """Returns the mask of a call that ends at the `chosen` stop strings, and at end tokens."""
    return END | sum(2 << stops.index(stop) for stop in set(chosen))
