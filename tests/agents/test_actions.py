"""The host's parser and the device's stop table must agree on where reasoning ends, however a text is split."""

import itertools
import random

import pytest

from mrsearch_jax.agents.call_formats import parse_action, until_stop
from mrsearch_jax.engine.stops import STATE_SHIFT, stop_table
from mrsearch_jax.rewards import plain_answer

STOPS = ("</search>", "</answer>")


def test_the_device_stops_where_the_host_does():
    rng = random.Random(0)
    for _ in range(100):
        pieces = rng.choices(["<think>a</answer></think>", "<think>", "<answer>", *STOPS, "x", "<", "</"], k=6)
        text = "".join(pieces)
        cuts = sorted({0, len(text), *rng.sample(range(len(text)), 4)})
        tokens = [text[start:end] for start, end in itertools.pairwise(cuts)]
        table, state, ends = stop_table(tokens, STOPS, ()), 0, []
        for token in range(len(tokens)):
            state, bits = divmod(int(table[state, token]), 1 << STATE_SHIFT)
            ends += [cuts[token + 1]] * bool(bits)
        assert [*ends, len(text)][0] == next(cut for cut in cuts if cut >= len(until_stop(text, STOPS))), text


@pytest.mark.parametrize(
    ("text", "action"),
    [
        ("<think>use <answer> and </answer></think><search>q</search>", ("search", "q")),
        ("use <answer> and </answer></think><answer>a</answer>", ("answer", "a")),
        ("<think>use <answer> and </answer>", ("invalid", "")),
        ("<think><answer></think>a</answer>", ("invalid", "")),
    ],
)
def test_a_tag_in_the_reasoning_is_no_action(text, action):
    assert parse_action(text, ("search", "answer")) == action


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        (r"first \boxed{1}, then $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
        (r"\boxed{\text{New\ York}}", "New York"),
        (r"\boxed{open", r"\boxed{open"),
        ("白鹭河。", "白鹭河"),
        ("。", "。"),
        ("「白鷺川」", "白鷺川"),
        ("「白鷺川。」", "白鷺川"),
        ("“《红楼梦》”。", "红楼梦"),
        ("« Tarn ».", "Tarn"),
        ("「白」と「黒」", "「白」と「黒」"),
        ("「」", "「」"),
        ("St. Louis, Mo.", "St. Louis, Mo."),
    ],
)
def test_an_answer_loses_only_its_wrapping(written, plain):
    assert plain_answer(written) == plain


@pytest.mark.parametrize(("written", "gold"), [("《红楼梦》。", "《红楼梦》"), ("「白鹭河。」", "白鹭河。")])
def test_an_answer_keeps_the_wrapping_that_its_gold_answer_has(written, gold):
    assert plain_answer(written, [gold]) == plain_answer(gold, [gold]) == gold
