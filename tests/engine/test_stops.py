import random

import pytest

from mrsearch_jax.engine.stops import END, STATE_SHIFT, stop_bits, stop_table

STOPS = ("</search>", "</answer>", "aab")
PIECES = [*"</>abceh\né", "</", "search", "answer", "r>\n", ">.", "h></a", "x</answer>y", "<</", "", "<eos>"]
TABLE = stop_table(PIECES, STOPS, [len(PIECES) - 1])


def first_stop(pieces, chosen):
    state = 0
    for index, piece in enumerate(pieces):
        entry = TABLE[state, PIECES.index(piece)]
        if entry & stop_bits(STOPS, chosen):
            return index
        state = entry >> STATE_SHIFT


def test_agrees_with_searching_the_text():
    rng, stopped = random.Random(0), 0
    phrases = [[piece] for piece in PIECES[:-1]] + [["</", "search"], ["<", "/", "answer"], ["<</", "search", ">."]]
    for _ in range(2000):
        pieces = [piece for phrase in rng.choices(phrases, k=12) for piece in phrase]
        chosen = rng.sample(STOPS, rng.randint(0, 3))
        ends = [i for i in range(len(pieces)) if any(stop in "".join(pieces[: i + 1]) for stop in chosen)]
        assert first_stop(pieces, chosen) == min(ends, default=None)
        stopped += bool(ends)
    assert 400 < stopped < 1600


def test_an_end_token_always_stops():
    assert first_stop(["a", "<eos>", "b"], ()) == 1
    assert stop_bits(STOPS, ()) == END


def test_a_stop_that_tokens_could_split_within_a_character_is_refused():
    with pytest.raises(ValueError, match="ASCII"):
        stop_table(PIECES, ("é",), ())
