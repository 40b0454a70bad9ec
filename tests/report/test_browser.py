"""The page in headless Chromium. Every test also fails on a request or a console message."""

import random
import re
from pathlib import Path

import pytest
from report.reading import cells, drawn, fits, listed, texts
from report.sample_runs import BOARDS, playing, searching, write_evaluation, write_run

from mrsearch_jax.agents.trajectory import Episode, Trajectory
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.envs.minesweeper import MineSweeper
from mrsearch_jax.report import trajectories
from mrsearch_jax.search import Hit

MARKUP = (
    "</script><script>document.title='ran'</script><!--<script><img src=absent.png onerror=\"document.title='ran'\">"
    "</style><b class=planted>&amp; $script ${1} \\1 (a[* \u2028 \u202e \ud83d \x00 🙂"
)


def test_the_figures_are_those_of_the_files(show, runs):
    page = show(*runs)
    assert cells(page, "#runs") == [
        ["ours", "75.0", "4", "training, 4 steps", "3", "1", "1", "3"],
        ["ours/test", "70.0", "–", "evaluation, 3 questions", "3", "2", "0", "3"],
        ["plain", "–", "–", "training, 1 step", "1", "0", "0", "1"],
    ]
    assert cells(page, "#scores") == [
        ["ours", "12.5", "step 0", "–", "10.0", "12.5"],
        ["ours", "75.0", "step 4", "–", "40.0", "75.0"],
        ["ours/test", "70.0", "mean of 2 data sets", "3", "40.0", "60.0"],
    ]
    # The stored margin of nq is 5. Wilson's, for a half of one question, is 44.5. In squares and halved: 22.4.
    assert texts(page, "#scores td:nth-child(2) small") == ["47.6 to 92.4"]
    assert cells(page, ".different") == [["agent.memory", '"all"', "not recorded"], ["gamma", "1.0", "0.0"]]
    page.select_option("#dataset", label="nq")
    assert cells(page, "#scores") == [["ours/test", "90.0", "nq", "2", "30.0", "70.0"]]
    assert texts(page, "#scores td:nth-child(2) small") == ["85.0 to 95.0"]

    assert texts(page, "#curves .entry") == ["ours 0.8", "plain 0.1 (at step 1)"]
    assert drawn(page, ".series path")[0] == ("MLML", pytest.approx([0, 0.2, 0.4, 0.8]))  # the null leaves a gap

    page.select_option("#smoothing", "5")
    assert texts(page, "#curves .entry")[0] == "ours 0.8 (smoothed 0.35)"
    page.select_option("#smoothing", "1")
    page.select_option("#metric", label="eval/em")
    assert texts(page, "#curves .entry") == ["ours 0.75"]


def test_the_filters_combine(show, runs):
    page = show(*runs)
    assert listed(page) == "cabdefg" and texts(page, "#count") == ["7 trajectories"] and page.is_hidden("#left-out")
    for control, label, expected in [
        ("#outcome", "broken by reflection", "c"),
        ("#outcome", "fixed by reflection", "adf"),
        ("#part", "hops", "f"),
        ("#source", "ours", "a"),  # which has no such data set
        ("#outcome", "all", "cab"),
        ("#part", "step 1", "ab"),
        ("#source", "all", "abg"),
        ("#part", "all", "cabdefg"),
    ]:
        page.select_option(control, label=label)
        assert listed(page) == expected
    for text, expected in [("zEBRA", "c"), ("hilton", "b"), (".*", "")]:
        page.fill("#text", text)
        assert listed(page) == expected


def test_a_search_is_shown_whole_and_tinted_by_advantage(show, tmp_path):
    page = show(write_run(tmp_path / "run", steps={1: [searching("fixed")]}), width=360)
    assert texts(page, ".argument") == ["capital", "Lyon", "capital", "the PARIS"]
    assert texts(page, ".passage") == ["Paris lies on the Seine.", "The Rhône meets the Saône."] * 2
    assert texts(page, ".passage mark") == ["Paris"] * 2
    assert texts(page, ".episode .badge") == ["wrong", "right"]
    assert texts(page, ".turn .facts span")[-3:] == ["reward 1", "advantage +1", "3 tokens"]
    colours = page.evaluate("[...document.querySelectorAll('.model')].map(n => getComputedStyle(n).backgroundColor)")
    down, _, up, _ = ([*map(float, re.findall(r"[\d.]+", colour))] for colour in colours)
    assert down[0] > down[2] and up[2] > up[0] and up[3] > down[3] > 0
    assert fits(page)


def test_boards_line_up_and_long_pages_fold(show, tmp_path):
    shop = "Back to Search [SEP] " + "B07 [SEP] a blue mug [SEP] " * 100
    page = show(
        write_run(tmp_path / "run", steps={1: [playing(), playing("Buy a mug.", shop, "Thank you.")]}), width=360
    )
    assert texts(page, ".board") == [BOARDS[0], BOARDS[2], BOARDS[0], BOARDS[1]]
    assert texts(page, ".board mark") == [*"_P", *"_P√"]
    widths = "[...document.querySelectorAll('.board > span')].map(row => row.getClientRects()[0].width)"
    assert max(found := page.evaluate(widths)) - min(found) < 1
    assert texts(page, "blockquote") == ["Push right."] and texts(page, ".episode .badge") == ["not won", "won"]
    page.click(".trajectory:nth-child(2) > summary")
    assert page.is_hidden(".folded pre")
    page.press(".folded summary", "Enter")
    assert page.is_visible(".folded pre") and texts(page, ".folded pre") == [shop] and fits(page)


def test_a_real_board_with_long_row_labels_lines_up_beside_long_reasoning(show, tmp_path):
    game = MineSweeper(size=18, mines=60)
    start = game.reset(0)
    trajectory = playing(start, game.step(game.teach([], random.Random(0))).observation, start)
    trajectory.episodes[0].turns[0].text = "Let me think. " * 100
    page = show(write_run(tmp_path / "run", steps={1: [trajectory]}))
    assert [row.strip() for row in texts(page, ".board")[0].splitlines()] == start.splitlines()
    assert len({row.index(":") for board in texts(page, ".board") for row in board.splitlines()}) == 1
    board, text = (page.locator(f".turn:has(.model) .{kind}").first.bounding_box() for kind in ("board", "model"))
    assert text["x"] > board["x"] + board["width"] and text["y"] == board["y"]


def test_stored_text_stays_text(show, tmp_path):
    turns = [
        Call(MARKUP, "reflect", MARKUP, 1),
        Call(MARKUP, "search", MARKUP, 1, [Hit(MARKUP, MARKUP, MARKUP, 0.0)], advantage=float("nan")),
        Call(MARKUP, MARKUP, MARKUP, 1, observation=MARKUP),
    ]
    search = Trajectory(Question(MARKUP, MARKUP, (MARKUP,)), [Episode(turns, MARKUP), Episode()], overflowed=True)
    game = Trajectory(Question(MARKUP, f"{MARKUP}\n{MARKUP}", ()), [Episode(turns, success=False)])
    name = "<img src=absent.png> \"&' \udcff"
    rows = [{"step": 1, MARKUP: 1, "__proto__": 2}]
    run = write_run(tmp_path / name, rows, {1: [search, game]}, **{MARKUP: MARKUP})
    page = show(run, write_evaluation(tmp_path / "eval", {MARKUP: [search], "__proto__": []}))
    page.click(".trajectory:nth-child(2) > summary")

    def holds(selector, text):
        """Compared as UTF-16 code units, which carry a lone surrogate to the browser unharmed."""
        script = """([selector, units]) => [...document.querySelectorAll(selector)]
            .some(node => node.textContent.includes(String.fromCharCode(...units)))"""
        return page.evaluate(script, [selector, [*memoryview(text.encode("utf-16", "surrogatepass")).cast("H")][1:]])

    places = ".question .golden .answer .argument .model .passage .action .page .place blockquote .settings"
    assert [s for s in [*places.split(), "#metric", "#part", "#dataset"] if not holds(s, MARKUP)] == []
    assert all(holds(selector, name) for selector in ("#runs", "#source", ".legend", ".place"))
    assert page.title() == "mrsearch report"
    assert page.locator("img, .planted, main script, main style").count() == 0
    assert page.evaluate("document.scripts.length") == 3
    policy = page.get_attribute("meta[http-equiv=Content-Security-Policy]", "content")
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy


def test_it_works_by_keyboard(show, runs):
    page = show(*runs)

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    page.focus("#runs input")
    press("Tab", "Tab", "Space", "Tab", "Tab", "Tab", "Home", "ArrowRight")  # unticks "plain"; on to the chart
    assert texts(page, "#curves .legend > span") == ["step 1", "ours 0.2"]
    page.focus("#outcome")
    press("ArrowDown", "Tab", "Tab", "Enter", "Tab", "Enter")  # fixed ones; closes the first and opens the second
    assert texts(page, ".trajectory[open] .question") == ["Capital d?"]
    assert texts(page, ".trajectory[open] .answer") == ["Lyon", "the PARIS"]


def test_it_says_what_it_left_out(show, tmp_path, monkeypatch):
    monkeypatch.setattr(trajectories, "MAX_TRAJECTORIES", 30)
    page = show(write_evaluation(tmp_path / "eval", {"nq": [searching("wrong")] * 99 + [searching("broken")]}))
    assert "30 of the 100 stored" in page.inner_text("#left-out")
    assert texts(page, "#count") == ["30 trajectories; 70 more left out"]
    assert len(listed(page)) == 25
    page.press("#more", "Enter")
    assert len(listed(page)) == 30 and page.is_hidden("#more")
    page.select_option("#outcome", "broken")
    assert texts(page, "#count") == ["1 trajectory"]


def test_a_stored_run_and_an_empty_one_open(show, tmp_path):
    page = show(Path(__file__).parents[1] / "stored" / "format-1" / "run", write_run(tmp_path / "new"), width=360)
    assert texts(page, ".question") == ["Who mentors Barak?"] and texts(page, ".action") == ["invalid"] * 2
    assert texts(page, "#curves .entry") == ["run 0"] and page.is_hidden("#tints") and fits(page)


def test_any_agent_s_calls_and_signals_are_shown(show, tmp_path):
    hits = [Hit("1", "Sums", "It makes 42", 1.0), Hit("2", "Other", "Whole.", 0.5)]
    turns = [
        Call("<calculate>6*7</calculate>", "calculate", "6*7", 4, observation="= 42", signals={"gain": 0.25}),
        Call("<look>sums</look>", "look", "sums", 4, hits, "Two pages.", cut_hits=1, cut=True),
        Call("<remark>Good.</remark>", "reflect", "Good.", 3, signals={"<b>": float("nan"), "cost": -1}),
    ]
    search = Trajectory(Question("q", "Six sevens?", ("42",)), [Episode(turns, "42")])
    game = Trajectory(Question("g", BOARDS[0], ()), [Episode(turns, success=False)])
    page = show(write_run(tmp_path / "run", steps={1: [search, game]}), width=360)
    assert texts(page, ".action") == ["calculate", "look", "reflection"]
    assert texts(page, ".page mark, .passage mark") == ["42", "42"]
    assert [fact for fact in texts(page, ".facts > span") if "cut" in fact] == ["4 tokens, cut at the limit"]
    page.click(".trajectory:nth-child(2) > summary")
    assert texts(page, ".page") == ["= 42", "Two pages."] * 2
    assert texts(page, ".passage") == ["It makes 42", "Whole."] * 2
    assert texts(page, ".passages summary") == ["2 passages, 1 shortened"] * 2
    assert texts(page, ".signal") == ["gain 0.25", "<b> –", "cost -1"] * 2 and fits(page)


def test_a_search_shows_where_the_text_stands(show, tmp_path):
    asked = searching("wrong", "b")
    asked.episodes[1].turns[0].observation = "Nothing. " * 100 + "A striped\nZEBRA (1) grazes."
    page = show(write_run(tmp_path / "run", steps={1: [searching("fixed", "a"), asked, asked]}), width=360)
    page.fill("#text", "striped zebra (1")
    assert listed(page) == "bb"
    assert page.is_visible(".folded mark.found") and texts(page, ".body mark.found") == ["striped\nZEBRA (1"]
    assert "Nothing. A striped ZEBRA (1) grazes." in page.inner_text(".trajectory:not([open]) .excerpt") and fits(page)
