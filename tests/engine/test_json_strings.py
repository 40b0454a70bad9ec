"""With native calls, the device must stop where the host finds the end of an action, however the text is split."""

import itertools
import random

from mrsearch_jax.agents.call_formats import without_reasoning, without_tags_in_json
from mrsearch_jax.engine.stops import STATE_SHIFT, reasoning_state, stop_table

STOPS = ("</answer>",)
PIECES = ["</answer>", "<think>", "<think>a</think>", '{"a": ', '{"name":"', '"', '"', "\\", "é", *" {}:,<x\n"]
TOKENS = sorted({*PIECES, *"".join(PIECES), *map("".join, itertools.product(PIECES, repeat=2))})
TABLE = stop_table(TOKENS, STOPS, (), quotes_json=True)


def device_stop(tokens, state=0):
    """Returns how many characters the model writes."""
    for count, token in enumerate(tokens, 1):
        state, bits = divmod(int(TABLE[state, TOKENS.index(token)]), 1 << STATE_SHIFT)
        if bits:
            return len("".join(tokens[:count]))
    return None


def test_a_tag_in_a_string_stops_nothing_and_one_after_the_json_does():
    call = '{"name":"x\\"</answer><think>"}'
    assert device_stop([*call]) is None and device_stop([*call, "</answer>", "x"]) == len(call + "</answer>")
    assert device_stop([*'{"a": "</think></answer>'], reasoning_state(STOPS)) == 24  # a thought holds no JSON


def test_the_device_stops_where_the_host_does():
    rng, quoted = random.Random(0), 0
    for _ in range(3000):
        pieces = [*rng.choices(PIECES, k=7), "</answer>"]
        text = "".join(pieces)
        if "</think>" in without_tags_in_json(text).partition("<think>")[0]:
            continue  # the host takes this for the end of a thought that a template has opened
        start = without_reasoning(without_tags_in_json(text)).find("</answer>")
        end = start + len("</answer>") if start >= 0 else None
        assert device_stop([*text]) == end, text
        pairs = list(map("".join, zip(pieces[::2], pieces[1::2], strict=True)))
        assert device_stop(pairs) == (end and next(n for n in itertools.accumulate(map(len, pairs)) if n >= end)), text
        quoted += start != without_reasoning(text).find("</answer>")
    assert quoted > 100
