"""The page's figures and controls, in headless Chromium."""

import statistics

import numpy as np
import pytest
from report.reading import cells, drawn, fits, listed, texts
from report.sample_runs import searching, write_evaluation, write_run
from scipy.stats import binomtest

from mrsearch_jax.workdir.formats import questions_digest
from mrsearch_jax.workdir.scores import bootstrap_interval

REWARDS = {0: [0.1, 0.2, 0.6], 1: [0.2, 0.5, 0.7], 2: [0.6, 0.5, 1.1]}  # by seed


def curve(rewards):
    return [{"step": step, "reward": reward} for step, reward in enumerate(rewards, 1)]


def chosen(page):
    return texts(page, "select option:checked")


def wilson(right, count):
    return " to ".join(f"{100 * end:.1f}" for end in binomtest(right, count).proportion_ci(method="wilson"))


def test_back_shows_the_curve_that_is_named(show, runs):
    page = show(*runs)
    page.select_option("#metric", label="eval/em")
    page.click("nav >> text=Settings")
    page.wait_for_url("**#settings&metric=eval%2Fem&**")
    assert page.evaluate("scrollY") > 0
    page.select_option("#metric", label="eval/em_episode_1")
    for move, metric, entry in [
        (page.go_back, "eval/em", "ours 0.75"),
        (page.go_forward, "eval/em_episode_1", "ours 0.4"),
    ]:
        move()
        page.wait_for_selector(f".chart[aria-label^='{metric} by step']")
        assert texts(page, "#metric :checked") == [metric] and texts(page, "#curves .entry") == [entry]


def test_a_reload_and_a_link_keep_the_view(show, runs, tmp_path):
    many = write_run(tmp_path / "a&b=c #", steps={2: [searching("fixed", f"x{n}") for n in range(30)]})
    page = show(*runs, many)
    choices = {"metric": "eval/em", "smoothing": "last 5 points", "dataset": "nq", "source": many.name}
    for control, label in (choices | {"part": "step 2", "outcome": "fixed by reflection"}).items():
        page.select_option(f"#{control}", label=label)
    page.uncheck("#runs label:has-text('plain') input")
    page.fill("#text", "seine")
    page.click("#more")
    for number in (1, 28):
        page.click(f".trajectory:nth-child({number}) > summary")
    page.wait_for_url("**%2F28")
    before, link = (chosen(page), page.inner_text("main")), page.url
    page.reload()
    assert (chosen(page), page.inner_text("main")) == before and page.input_value("#text") == "seine"

    page = show(many, *runs)  # a newer report, in another order
    assert texts(page, ".trajectory[open] .question") == ["Capital x0?"]
    page.goto(link)
    page.wait_for_selector(".trajectory:nth-child(28)[open]")
    assert chosen(page) == before[0] and texts(page, ".trajectory[open] .question") == ["Capital x27?"]
    assert 0 <= page.locator(".trajectory[open]").bounding_box()["y"] + 1 < 800
    assert texts(page, "#runs label:has(:not(:checked)[type])") == ["plain"]


def test_a_link_to_what_the_page_lacks_opens_the_default_view(show, runs):
    page = show(*runs)
    before = chosen(page)
    page.goto(page.url.partition("#")[0] + "#nowhere&metric=%E0%A4&source=9&smoothing=-1&hide=gone&open=gone")
    page.wait_for_url("**#metric=reward&open=")
    assert chosen(page) == before and listed(page) == "cabdefg"
    assert texts(page, "#gone") == ["The link names trajectories that this page lacks: gone"]


def test_smoothing_keeps_the_true_last_values(show, tmp_path):
    late, steady = curve([0, 0, 0, 0, 1]), curve([0.5] * 5)
    page = show(write_run(tmp_path / "late", late, gamma=1), write_run(tmp_path / "steady", steady, gamma=0))
    page.select_option("#smoothing", "5")
    assert texts(page, "#curves .entry") == ["late 1 (smoothed 0.2)", "steady 0.5 (smoothed 0.5)"]
    assert drawn(page, ".unsmoothed path")[0][1] == pytest.approx([0, 0, 0, 0, 1])
    assert drawn(page, ".series > .line")[0][1] == pytest.approx([0, 0, 0, 0, 0.2])


def test_the_settings_are_those_of_the_ticked_runs(show, runs, tmp_path):
    page = show(*runs, write_run(tmp_path / "third", gamma=0.0, seed=0, episodes=3))
    assert [row[0] for row in cells(page, ".different")] == ["agent.memory", "episodes", "gamma"]
    page.click("#settings summary")
    page.uncheck("#runs input >> nth=0")
    assert cells(page, ".different") == [["episodes", "not recorded", "3"]]
    assert ["gamma", "0.0"] in cells(page, "#settings details[open]")


def test_no_run_leaves_a_chart_without_a_word(show, runs, tmp_path):
    scores = {"step": 2, "eval/em": 0.5, "eval/em_episode_1": 0.5, "eval/nq/em": 0.25}
    one = write_run(tmp_path / "one", [scores | {"eval/em": 0.25, "eval/em_episode_1": 0.25}], gamma=0.1)
    two = write_run(tmp_path / "two", [scores | {"eval/hops/em": 0.75}], gamma=0.2)
    page = show(*runs, one, two)
    assert texts(page, ".absent > span") == ["Without this metric: one, two", "Not evaluated: plain"]
    page.select_option("#dataset", label="nq")
    assert [(row[0], row[1]) for row in cells(page, "#scores")] == [
        ("ours/test", "90.0"),
        ("one", "25.0"),
        ("two", "25.0"),
    ]
    assert texts(page, "#accuracy .entry") == ["ours/test 70%", "one, step 2 25% (at episode 1)"]
    assert texts(page, "#accuracy .absent > span") == [
        "Not evaluated on this: ours, plain",
        "With a final score only, in the table: two",
    ]


def test_a_finger_reads_values_in_a_narrow_window(show, tmp_path):
    tiny = [{"step": step, "reward": -value * 1.25e-7} for step, value in enumerate([1, 2, 3])]
    page = show(write_run(tmp_path / ("long-name-" * 8), tiny), width=320)
    chart = page.locator("#curves .chart")
    box = chart.bounding_box()
    chart.tap(position={"x": 0.6 * box["width"], "y": 100})
    page.set_viewport_size({"width": 320, "height": 740})  # the toolbar comes back
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert texts(page, "#curves .legend > .hint, #curves .entry b") == ["step 1", "-2.5e-7"]
    labels = [label.bounding_box() for label in page.locator("#curves text, #curves .entry b").all()]
    assert all(box["x"] <= label["x"] <= box["x"] + box["width"] - label["width"] + 0.5 for label in labels)
    assert all(12 <= label["height"] < 24 for label in labels) and fits(page)


def test_seeds_have_a_mean_and_a_band(show, tmp_path):
    folders = [write_run(tmp_path / "other", curve([0.0, 0.1]), gamma=0, seed=0, model="/s/warm-starts/w0")]
    for seed, rewards in REWARDS.items():
        model = f"/s/warm-starts/w{seed}"
        rows = curve(rewards + [9.0] * (seed == 0))  # a step that the others have not reached
        folders.append(write_run(tmp_path / f"run{seed}", rows, gamma=1, seed=seed, model=model))
        scores = {"nq": {"em": rewards[1], "em_by_episode": rewards[:2]}}
        write_evaluation(folders[-1] / "eval", {"nq": [searching("right")]}, scores, seed=seed, weights=seed)
    page = show(*folders)
    means, spreads = (
        np.array([*map(f, zip(*REWARDS.values(), strict=True))]) for f in (statistics.fmean, statistics.stdev)
    )
    assert drawn(page, ".series > .line")[1][1] == pytest.approx(means)
    assert drawn(page, ".band") == [("MLLLLL", pytest.approx([*(means + spreads), *(means - spreads)[::-1]]))]
    assert texts(page, "#curves .entry") == ["other 0.1 (at step 2)", "gamma=1, 3 seeds 0.8 ± 0.2646"]
    assert cells(page, "#scores")[0] == ["gamma=1/eval, 3 seeds", "40.0 ± 17.3", "nq", "", "30.0 ± 26.5", "40.0 ± 17.3"]
    assert page.locator("#accuracy .band").count() == 1

    page.uncheck("#runs label:has-text('run2') input >> nth=0")
    assert texts(page, "#curves .entry")[1] == "gamma=1, 2 seeds 0.65 ± 0.07071"
    page.select_option("#seeds", "each")
    assert texts(page, "#curves .entry bdi") == ["other", "run0", "run1"] and page.locator(".band").count() == 0


def test_scores_have_intervals(show, tmp_path):
    row = {"step": 1, "eval/em": 1.0, "eval/em_episode_1": 0.25, "eval/nq/em": 1.0, "eval/signal/em": 0.0}
    rights = {"nq": [1] * 120 + [0] * 280, "hops": [1] * 100 + [0] * 100}
    scores = {
        name: {"count": len(own), "em": np.mean(own), "em_interval": bootstrap_interval(own), "em_by_episode": [0.0]}
        for name, own in rights.items()
    }
    evaluation = write_evaluation(tmp_path / "eval", {"nq": [], "hops": []}, scores)
    held_out = {"nq": questions_digest([searching("right").question] * 20)}
    page = show(write_run(tmp_path / "run", [row], recorded={"held_out": held_out}), evaluation)
    trained, mean = texts(page, "#scores td:nth-child(2) small")
    assert trained == wilson(20, 20) and texts(page, "#scores small")[1] == wilson(5, 20)
    assert [float(end) / 100 for end in mean.split(" to ")] == pytest.approx(
        bootstrap_interval(*rights.values()), abs=0.005
    )
    assert texts(page, "#runs small") == [trained, mean]


def test_a_line_explains_each_known_metric(show, tmp_path):
    expected = {
        "calls/calculate": "Calls of calculate per rollout.",
        "reward_episode_12": "The mean reward of episode 12.",
        "eval/nq/em": "Exact match of the final answers on the data set nq.",
        "eval/searches": "Searches per rollout. On held-out questions.",
        "signal/{0}<b>": "The mean of the signal {0}<b>, over the calls that carry it.",
        "rewards": "",
    }
    page = show(write_run(tmp_path / "run", [{"step": 1} | dict.fromkeys(expected, 1)]))
    for metric, line in expected.items():
        page.select_option("#metric", label=metric)
        assert texts(page, "#meaning") == [line]
