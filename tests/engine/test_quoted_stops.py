"""With native calls, the device must stop where the host finds the end of an action, however the text is split."""

import itertools
import random

import pytest

from mrsearch_jax.agents.call_formats import without_reasoning, without_tags_in_arguments
from mrsearch_jax.engine.stops import STATE_SHIFT, reasoning_state, stop_table

STOPS = ("</answer>",)
TAGS = ["</answer>", "<think>", "<think>a</think>"]
PIECES = {
    "json": [*TAGS, '{"a": ', '{"name":"', '"', '"', "\\", "é", *" {}:,<x\n"],
    "parameters": [*TAGS, "<parameter=", "<parameter=a>", "</parameter>", "</parameter>", "parameter=", "é", *"</>x\n"],
}
ALL = [piece for pieces in PIECES.values() for piece in pieces]
TOKENS = sorted({*ALL, *"".join(ALL), *map("".join, itertools.product(ALL, repeat=2))})
TABLES = {quoting: stop_table(TOKENS, STOPS, (), quoting) for quoting in PIECES}


def device_stop(tokens, quoting, state=0):
    """Returns how many characters the model writes."""
    for count, token in enumerate(tokens, 1):
        state, bits = divmod(int(TABLES[quoting][state, TOKENS.index(token)]), 1 << STATE_SHIFT)
        if bits:
            return len("".join(tokens[:count]))
    return None


@pytest.mark.parametrize(
    ("quoting", "call"),
    [("json", '{"name":"x\\"</answer><think>"}'), ("parameters", "<parameter=a></answer><think></parameter>")],
)
def test_a_tag_in_an_argument_stops_nothing_and_one_after_the_call_does(quoting, call):
    assert device_stop([*call], quoting) is None
    assert device_stop([*call, "</answer>", "x"], quoting) == len(call + "</answer>")
    in_thought = call.partition("</answer>")[0] + "</think></answer>"  # a thought holds no argument
    assert device_stop([*in_thought], quoting, reasoning_state(STOPS)) == len(in_thought)


@pytest.mark.parametrize("quoting", PIECES)
def test_the_device_stops_where_the_host_does(quoting):
    rng, quoted = random.Random(0), 0
    for _ in range(3000):
        pieces = [*rng.choices(PIECES[quoting], k=7), "</answer>"]
        text = "".join(pieces)
        unquoted = without_tags_in_arguments(text, quoting)
        if "</think>" in unquoted.partition("<think>")[0]:
            continue  # the host takes this for the end of a thought that a template has opened
        start = without_reasoning(unquoted).find("</answer>")
        end = start + len("</answer>") if start >= 0 else None
        assert device_stop([*text], quoting) == end, text
        pairs = list(map("".join, zip(pieces[::2], pieces[1::2], strict=True)))
        ends_of_pairs = itertools.accumulate(map(len, pairs))
        assert device_stop(pairs, quoting) == (end and next(n for n in ends_of_pairs if n >= end)), text
        quoted += start != without_reasoning(text).find("</answer>")
    assert quoted > 100
