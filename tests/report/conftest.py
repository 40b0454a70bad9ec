import shutil

import pytest
from data.conftest import bucket  # noqa: F401 (a fixture)
from report.sample_runs import searching, write_evaluation, write_run

from mrsearch_jax.report import write_report

QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@pytest.fixture(scope="module")
def tab(unavailable):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET)]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser.new_page(offline=True, has_touch=True)
        browser.close()


@pytest.fixture
def show(tab, tmp_path):
    """Opens a report. The test then also fails on a console message, or a request for anything else."""
    out, events, loads = tmp_path / "report.html", [], []

    def record(event):
        events.append(getattr(event, "url", None) or str(event))

    def count_load(_):
        loads.append(out.as_uri())

    def show(*folders, width=1200):
        write_report(folders, out)
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto(out.as_uri())
        return tab

    listeners = {"request": record, "console": record, "pageerror": record, "load": count_load}
    for name, listener in listeners.items():
        tab.on(name, listener)
    yield show
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert events == loads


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
