"""The page in headless Chromium. Every test also fails on a request or a console message."""

import random
import re
import shutil
from pathlib import Path

import pytest
from report.sample_runs import BOARDS, playing, searching, write_evaluation, write_run

from mrsearch_jax.agents.trajectory import Episode, Trajectory
from mrsearch_jax.data import Question
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.envs.minesweeper import MineSweeper
from mrsearch_jax.report import trajectories, write_report
from mrsearch_jax.search import Hit

QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")
MARKUP = (
    "</script><script>document.title='ran'</script><!--<script><img src=absent.png onerror=\"document.title='ran'\">"
    "</style><b class=planted>&amp; $script ${1} \\1 (a[* \u2028 \u202e \ud83d \x00 🙂"
)


@pytest.fixture(scope="module")
def tab(unavailable):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET)]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser.new_page(offline=True)
        browser.close()


@pytest.fixture
def show(tab, tmp_path):
    out, events = tmp_path / "report.html", []

    def record(event):
        events.append(getattr(event, "url", None) or str(event))

    def show(*folders, width=1200):
        write_report(folders, out)
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto(out.as_uri())
        return tab

    for name in ("request", "console", "pageerror"):
        tab.on(name, record)
    yield show
    for name in ("request", "console", "pageerror"):
        tab.remove_listener(name, record)
    assert events == [out.as_uri()]


@pytest.fixture
def runs(tmp_path):
    def evaluated(first, second):
        return {"eval/em": second, "eval/em_episode_1": first, "eval/em_episode_2": second}

    rows = [{"step": step, "reward": reward} for step, reward in enumerate([0.0, 0.2, None, 0.4, 0.8])]
    rows[0] |= evaluated(0.1, 0.125)
    rows[4] |= evaluated(0.4, 0.75)
    steps = {1: [searching("fixed", "a"), searching("wrong", "b")], 4: [searching("broken", "c", "A Zebra.")]}
    ours = write_run(tmp_path / "ours", rows, steps, gamma=1.0, seed=0, agent={"memory": "all"})
    datasets = {"nq": [searching("fixed", "d"), searching("right", "e")], "hops": [searching("fixed", "f")]}
    scores = {"nq": {"em": 0.9, "em_by_episode": [0.3, 0.7], "em_interval": [0.85, 0.95]}}
    write_evaluation(ours / "test", datasets, scores)
    steps = {1: [searching("right", "g")]}
    return ours, write_run(tmp_path / "plain", [{"step": 1, "reward": 0.1}], steps, gamma=0.0, seed=0)


def texts(page, selector):
    return page.evaluate("s => [...document.querySelectorAll(s)].map(node => node.textContent)", selector)


def cells(page, table):
    script = "s => [...document.querySelectorAll(s)].map(row => [...row.cells].map(cell => cell.textContent))"
    return page.evaluate(script, f"{table} tbody tr")


def listed(page):
    return "".join(question.split()[1][0] for question in texts(page, ".question"))


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_figures_are_those_of_the_files(show, runs):
    page = show(*runs)
    assert cells(page, "#runs") == [
        ["ours", "training, 4 steps", "75.0", "3", "1", "1", "3"],
        ["ours/test", "evaluation, 3 questions", "70.0", "3", "2", "0", "3"],
        ["plain", "training, 1 step", "–", "1", "0", "0", "1"],
    ]
    assert cells(page, "#scores") == [
        ["ours", "step 0", "–", "10.0", "12.5", "12.5", "–"],
        ["ours", "step 4", "–", "40.0", "75.0", "75.0", "–"],
        ["ours/test", "mean of 2 data sets", "3", "40.0", "60.0", "70.0", "–"],
    ]
    assert cells(page, ".different") == [["agent.memory", '"all"', "not recorded"], ["gamma", "1.0", "0.0"]]
    page.select_option("#dataset", label="nq")
    assert cells(page, "#scores") == [["ours/test", "nq", "2", "30.0", "70.0", "90.0", "85.0 to 95.0"]]

    # Read the drawing back through its own axes.
    assert texts(page, "#curves .entry") == ["ours 0.8", "plain 0.1"]
    attributes = "s => [...document.querySelectorAll(s)].map(n => n.getAttribute('y1') ?? n.getAttribute('d'))"
    bottom, *_, top = map(float, page.evaluate(attributes, "#curves .grid"))
    low, *_, high = map(float, texts(page, "#curves text[text-anchor=end]"))
    path = re.findall(r"([ML])\S+ ([\d.]+)", page.evaluate(attributes, "#curves .series path")[0])
    drawn = [low + (high - low) * (float(y) - bottom) / (top - bottom) for _, y in path]
    assert drawn == pytest.approx([0, 0.2, 0.4, 0.8])
    assert [command for command, _ in path] == list("MLML")  # the null leaves a gap

    page.select_option("#smoothing", "5")
    assert texts(page, "#curves .entry")[0] == "ours 0.35"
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
