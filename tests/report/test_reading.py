"""Means over seeds, links, small screens and the text filter."""

import pytest
from report.reading import cells, drawn, texts
from report.sample_runs import searching, write_evaluation, write_run


def curve(values, name="reward"):
    return [{"step": step, name: value} for step, value in enumerate(values)]


def test_a_mean_is_named_after_all_its_seeds_and_says_which_cut_it(show, tmp_path):
    values = [[0.1, 0.2, 0.3], [0.1, 0.2], [0.1, None, 0.3]]
    page = show(*(write_run(tmp_path / f"s{seed}", curve(each), seed=seed) for seed, each in enumerate(values)))
    assert texts(page, "#curves .entry bdi") == ["s0 + s1 + s2, 3 seeds"]
    assert texts(page, "#curves-absent") == ["The mean leaves out the steps at which these have no value: s1, s2"]


@pytest.mark.parametrize("inside", [True, False])
def test_evaluations_under_one_seed_of_runs_with_two_are_averaged(show, tmp_path, inside):
    folders = []
    for seed, em in enumerate((0.2, 0.4)):
        run = write_run(tmp_path / f"s{seed}", curve([0.1]), seed=seed)
        settings = {"seed": 0, "weights": seed, "model": str(run), **({} if inside else {"training": {"seed": seed}})}
        out = write_evaluation(
            run / "test" if inside else tmp_path / f"e{seed}", {"nq": []}, {"nq": {"em": em}}, **settings
        )
        folders.append(run if inside else out)
    assert cells(show(*folders), "#scores")[0][1] == "30.0 ± 14.1"


def test_a_link_shows_the_same_curve_and_trajectory_in_a_newer_report(show, tmp_path):
    old = {1: [searching("fixed", f"x{n}") for n in range(120)]}
    page = show(write_run(tmp_path / "old/run", curve([0.1, 0.2, 0.3]), old))
    first = page.url
    for _ in range(4):
        page.click("#more")
    page.click(".trajectory:nth-child(111) > summary")
    page.wait_for_url("**%2F111")
    far = page.url

    rows = [row | {"eval/em": 0.5} for row in curve([0.1] * 5)]
    page = show(write_run(tmp_path / "new/run", rows, old | {2: [searching("broken", "newest")]}))
    assert texts(page, "#metric :checked, .trajectory[open] .question") == ["eval/em", "Capital newest?"]
    page.goto(first)
    page.wait_for_selector(".trajectory:nth-child(2)[open]")
    assert texts(page, "#metric :checked, .trajectory[open] .question") == ["reward", "Capital x0?"]
    page.goto(far)
    assert -1 <= page.wait_for_selector(".trajectory:nth-child(112)[open]").bounding_box()["y"] < 400


def test_a_chart_with_the_focus_shows_its_values(show, runs):
    page = show(*runs, width=360)
    page.set_viewport_size({"width": 360, "height": 500})
    page.focus("#smoothing")
    page.evaluate("document.querySelector('#curves .chart').scrollIntoView({block: 'end'})")
    page.keyboard.press("Tab")
    legend, chart = (page.locator(f"#curves .{name}").bounding_box() for name in ("legend", "chart"))
    assert chart["y"] >= 0 and legend["y"] + legend["height"] <= 501


def test_on_a_phone_a_table_scrolls_under_its_row_names(show, runs):
    page = show(*runs, width=360)
    name, last = page.locator("#runs tbody th").first, page.locator("#runs tbody td:last-child").first
    before = name.bounding_box()
    assert page.evaluate("document.querySelector('#runs .frame').scrollLeft = 9999") and before == name.bounding_box()
    assert before["x"] + before["width"] < last.bounding_box()["x"] < 360


PASSAGE = "It’s said that Paris lies on the Seine."


def test_the_filter_finds_curly_apostrophes_and_marks_across_a_gold_answer(show, tmp_path):
    page = show(write_run(tmp_path / "run", steps={1: [searching("fixed", passage=PASSAGE)]}))
    page.fill("#text", "it's said that paris lies")
    assert "".join(texts(page, ".episode:nth-of-type(1) .passage .found")) == "It’s said that Paris lies"


def test_a_mean_is_named_after_the_ticked_seeds_alone(show, tmp_path):
    page = show(*(write_run(tmp_path / f"s{seed}", curve([0.1, 0.2]), seed=seed) for seed in range(3)))
    page.uncheck("#runs input >> nth=0")
    assert texts(page, "#curves .entry bdi") == ["s1 + s2, 2 seeds"]


def test_equal_seeds_have_no_spread(show, tmp_path):
    row = {"step": 1, "eval/em": 0.1, "eval/em_episode_1": 0.1}  # in floats, (0.1 + 0.1 + 0.1) / 3 is not 0.1
    page = show(*(write_run(tmp_path / f"s{seed}", [row], seed=seed) for seed in range(3)))
    assert texts(page, ".entry b") == ["0.1 ± 0", "10% ± 0%"]


@pytest.mark.parametrize(
    ("seeds", "band"),
    [
        ([[0, 1], [0, 1], [0.9, 0.1]], [0.3 + 0.27**0.5, 1, 0.7 - 0.27**0.5, 0]),
        ([[0, 0], [0, 0], [9, 9]], [3 + 27**0.5] * 2 + [0] * 2),
        ([[-1, -1], [1, 1]], [2**0.5] * 2 + [-(2**0.5)] * 2),
    ],
    ids=["a share", "a count", "any number"],
)
def test_a_band_stays_where_the_values_can_be(show, tmp_path, seeds, band):
    page = show(*(write_run(tmp_path / f"s{seed}", curve(values), seed=seed) for seed, values in enumerate(seeds)))
    assert drawn(page, ".band")[0][1] == pytest.approx(band)
    axis = [float(label) for label in texts(page, "#curves text[text-anchor=end]")]
    assert (min(axis) >= 0, max(axis) <= 1) == (min(band) >= 0, max(band) <= 1)


def test_the_runs_table_says_at_which_step_a_score_was_measured(show, tmp_path):
    rows = curve([0.1] * 8)
    rows[5] |= {"eval/em": 0.5, "eval/em_episode_1": 0.5}
    run = write_run(tmp_path / "run", rows)
    write_evaluation(run / "early", {"nq": []}, {"nq": {"em": 0.25}}, checkpoint=2)
    assert [row[:3] for row in cells(show(run), "#runs")] == [["run", "50.0", "5"], ["run/early", "25.0", "2"]]


@pytest.mark.parametrize(
    ("settings", "scores", "is_shown"),
    [
        ({"reward": "f1", "training": {"reward": "f1"}}, {}, True),
        ({"reward": "idea.py:brevity"}, {"reward": 0.5}, True),
        ({"reward": "idea.py:brevity"}, {}, False),
        ({"reward": "judge"}, {}, False),
        ({"reward": "em", "training": {"reward": "idea.py:brevity"}}, {}, False),
    ],
)
def test_exact_match_is_not_passed_off_as_a_runs_own_reward(show, tmp_path, settings, scores, is_shown):
    page = show(write_evaluation(tmp_path / "eval", {"nq": [searching("fixed")]}, {"nq": scores}, **settings))
    assert texts(page, "h3 .facts") == ["reward 0", "reward 1"] * is_shown
    assert ("reward 1" in texts(page, ".turn .facts span")) == is_shown != ("eval_reward" in page.inner_text(".body"))


def test_on_a_phone_every_score_is_in_view(show, runs):
    page = show(*runs, width=360)
    for table in ("#runs", "#scores"):
        frame = page.locator(f"{table} .frame").bounding_box()
        score = page.locator(f"{table} td:text('75.0')").first.bounding_box()
        assert score["x"] + score["width"] <= frame["x"] + frame["width"]
