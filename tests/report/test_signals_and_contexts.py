"""Shading by a signal, rebuilt contexts, failed tools and questions without a gold answer, on the page."""

import dataclasses
import json

import pytest
from report.reading import cells, fits, texts
from report.sample_runs import playing, searching, write_run

from mrsearch_jax import UserError
from mrsearch_jax.engine.requests import ToolReply
from mrsearch_jax.report import write_report


def tints(page, selector):
    """The sign and the strength of each element's tint."""
    script = """s => [...document.querySelectorAll(s)].map(node =>
        (node.classList.contains('down') ? -1 : 1) * node.style.getPropertyValue('--strength'))"""
    return page.evaluate(script, selector)


def with_signals():
    trajectory = searching("fixed")
    first, second, *_ = trajectory.turns()
    first.token_texts = ("<search>", "", "東", "<b>", "</search>")
    first.signals = {"doubt": (-4.0, 1.0, 0.0, 0.0, 0.25)}
    second.signals = {"doubt": 1.0, "other": 9.0}
    return trajectory


def test_tokens_are_shaded_by_the_chosen_signal_and_the_url_keeps_the_choice(show, tmp_path):
    page = show(write_run(tmp_path / "run", steps={1: [with_signals()]}), width=360)
    assert tints(page, ".model") == [-0.5, -0.5, 1, 1] and not texts(page, ".token")
    assert texts(page, ".signal")[0] == "doubt -0.55 on average"
    page.select_option("#shade", label="signal doubt")
    page.reload()
    assert texts(page, ".token") == ["<search>", "東", "<b>", "</search>"] and fits(page)
    assert tints(page, ".token") == [-1, 0.5, 0, 0.25] and tints(page, ".model") == [0, 0.5, 0, 0]
    assert page.get_attribute(".token >> nth=1", "title") == "1, 0" and texts(page, "#shaded") == ["doubt"]


def test_a_stored_signal_of_the_wrong_length_is_refused_by_its_line(tmp_path):
    trajectory = with_signals()
    next(trajectory.turns()).token_texts = ("a",)
    with pytest.raises(UserError, match=r"line 1: .*5 numbers for 1 token_texts"):
        write_report([write_run(tmp_path / "run", steps={1: [trajectory]})], tmp_path / "report.html")


@pytest.mark.parametrize("make", [lambda: searching("fixed"), playing])
def test_a_rebuilt_context_unfolds_to_what_the_model_saw(show, tmp_path, make):
    trajectory = make()
    _, second, third, *_ = trajectory.turns()
    second.rebuilt_context = ("rules 🙂\n<b>board</b>\nold",)
    third.rebuilt_context = ((0, 2), "new\n", (0, 1))
    page = show(write_run(tmp_path / "run", steps={1: [trajectory]}), width=360)
    for number in (1, 0):
        page.click(f".context summary >> nth={number}")
    page.wait_for_function("() => document.querySelectorAll('.context pre').length == 2")
    assert texts(page, ".context pre") == ["rules 🙂\n<b>board</b>\nold", "rules 🙂\n<b>board</b>\nnew\n\nrules 🙂"]
    assert fits(page)


def test_pieces_that_multiply_are_cut_off(show, tmp_path):
    trajectory = searching("fixed")
    for number, call in enumerate(trajectory.turns()):
        call.rebuilt_context = ((0, 10**9),) * 1000 if number else ("a " * 5000,)
    page = show(write_run(tmp_path / "run", steps={1: [trajectory]}))
    page.click(".context summary >> nth=3")
    assert page.text_content(".context pre").endswith("too long to show.)")


def test_without_gold_answers_nothing_is_called_wrong_and_rewards_are_no_percentages(show, tmp_path):
    trajectory = searching("wrong")
    trajectory.question = dataclasses.replace(trajectory.question, golden_answers=())
    search = next(trajectory.turns())
    search.hits, search.observation = [], "Error: OSError"
    search.replies = [ToolReply("search", search.argument, characters=14, error="OSError")]
    scores = [("reward", "open/reward", "reward_episode_2"), ("reward_episode_1",)]
    rows = [
        {"step": step} | {f"eval/{name}": step - n for n, names in enumerate(scores) for name in names}
        for step in (0, 1, 2)
    ]
    run = write_run(tmp_path / "run", rows, {1: [trajectory]}, {"held_out": {"open": "8, digest"}})
    assert "em" not in json.loads((run / "trajectories/000001.jsonl").read_text())
    page = show(run)
    assert texts(page, ".badge") == ["no gold", "no answer", "answered"] and not texts(page, ".golden")
    assert texts(page, "#scores-title, #metric :checked") == ["eval/reward", "Held-out rewards"]
    assert cells(page, "#scores")[1] == ["run", "2.000", "step 2", "8", "1.000", "2.000"]
    assert texts(page, "#runs small") == ["reward 2.000"] and cells(page, "#runs")[0][5:7] == ["–", "–"]
    assert texts(page, ".failed + .page") == ["Error: OSError"]
