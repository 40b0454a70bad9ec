"""Extends the automaton of stops.py, so that a tag inside a JSON string neither ends a call nor begins a thought.

JSON begins at {"key": and lasts while every character outside its strings could belong to JSON. The host applies the
same rule, in agents/call_formats.py.
"""

import string

import numpy as np

_SPACE = string.whitespace
_WORD = string.ascii_letters + string.digits + "_"
_BETWEEN_STRINGS = _WORD + _SPACE + "{}[]:,.+-"
_NEW_STATES = 7


def with_json_states(after_byte: np.ndarray, ended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the automaton with further states, in which no stop string ends. The other states keep their numbers.

    `after_byte[state, byte]` is the next state, and `ended[state]` has the bits of the stops that end in that state.
    """
    first = len(after_byte)
    after_brace, before_key, in_key, after_key, in_json, in_string, after_backslash = range(first, first + _NEW_STATES)

    after_byte = after_byte.copy()
    outside_thoughts = after_byte[:, ord("{")] == 0
    after_byte[outside_thoughts, ord("{")] = after_brace
    # Unless a transition below says otherwise, a byte ends the JSON, and is read as in the state 0.
    after_byte = np.concatenate([after_byte, np.tile(after_byte[0], (_NEW_STATES, 1))])
    after_byte[[in_string, after_backslash]] = in_string
    for state, characters, next_state in [
        (after_brace, _SPACE, after_brace),
        (after_brace, '"', before_key),
        (before_key, _WORD, in_key),
        (in_key, _WORD, in_key),
        (in_key, '"', after_key),
        (after_key, _SPACE, after_key),
        (after_key, ":", in_json),
        (in_json, _BETWEEN_STRINGS, in_json),
        (in_json, '"', in_string),
        (in_string, '"', in_json),
        (in_string, "\\", after_backslash),
    ]:
        after_byte[state, list(characters.encode())] = next_state
    return after_byte, np.pad(ended, (0, _NEW_STATES))
