"""A run is reused exactly when nothing that can change its result has changed."""

import argparse
import functools
import json
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import optax
import pytest

from mrsearch_jax import UserError, load_config
from mrsearch_jax.config.code import software
from mrsearch_jax.experiments import Run, jobs, plot_sweep, run_all, scores_frame, sweep, sweep_table
from mrsearch_jax.runtime.threads import in_background
from mrsearch_jax.search.server import RetrieveServer

STORED = Path(__file__).parents[1] / "stored"
REWARD = "def reward(prediction, golden_answers):\n    return {}\n"


def workdirs(folder, grid, **changes):
    return [result.workdir for result in sweep("desk", grid, folder, seeds=[0], changes=changes)]


@pytest.mark.parametrize(
    "grid",
    [
        {"search": ["http://127.0.0.1:1/retrieve", "http://127.0.0.1:2/retrieve"]},
        {"search_options.encoder": ["intfloat/e5-small-v2", "intfloat/e5-base-v2"]},
        {"options.anything": [1, 2]},
    ],
)
def test_two_retrievers_or_encoders_are_two_runs(mrsearch, tmp_path, grid):
    assert len(set(workdirs(tmp_path, grid))) == 2


def test_what_cannot_change_a_result_makes_no_new_run(mrsearch, tmp_path):
    servers = {"search": ["http://127.0.0.1:1/retrieve", "http://127.0.0.1:2/retrieve"], "engine.slots": [4, 8]}
    assert len(set(workdirs(tmp_path, servers | {"gamma": [1, "1.0"]}, search_name="wiki"))) == 1
    assert [job.command for job in mrsearch.calls] == ["train", "train", "eval"]


def test_edited_code_or_data_is_a_new_run_and_moved_files_are_not(mrsearch, tmp_path):
    def run(home):
        files = {"reward": f"{home}/reward.py:reward", "data.train": f"{home}/train.jsonl"}
        return workdirs(tmp_path / "runs", {}, **files)[0]

    (home := tmp_path / "files").mkdir()
    (home / "reward.py").write_text(REWARD.format(0))
    (home / "train.jsonl").write_text('{"question": "a", "answer": "b"}\n')
    seen = [run(home)]
    (home / "reward.py").write_text(REWARD.format(7))
    seen.append(run(home))
    (home / "train.jsonl").write_text('{"question": "a", "answer": "c"}\n')
    seen.append(run(home))
    assert len(set(seen)) == 3
    assert len(list((tmp_path / "runs/warm-starts").iterdir())) == 2  # it calls no reward

    (home / "reward.py").write_text("# A comment.\n" + REWARD.format(7))
    mrsearch.calls.clear()
    assert (run(home.rename(tmp_path / "moved")), mrsearch.calls) == (seen[-1], [])


@pytest.mark.parametrize(("schedule", "continued"), [("constant", True), ("cosine", False)])
def test_more_steps_continue_where_the_schedule_allows(mrsearch, tmp_path, schedule, continued):
    short, long = (workdirs(tmp_path, {"steps": [steps]}, **{"optimizer.schedule": schedule})[0] for steps in (2, 5))
    assert [job.source for job in mrsearch.calls if job.folder == long] == [short * continued]


def test_another_evaluation_shares_the_run_but_not_the_scores(mrsearch, tmp_path):
    results = run_all(
        [Run("desk", {}, changes) for changes in ({}, {"eval_episodes": 6}, {"engine.slots": 4})], tmp_path
    )
    assert len({result.workdir for result in results}) == 1
    assert results[0].evaluation == results[2].evaluation != results[1].evaluation


def test_a_stored_sweep_of_format_1_is_migrated_and_opens_until_its_data_is_edited(mrsearch, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format-1", tmp_path / "copy"))
    (stored,) = shutil.copytree(STORED / "sweep-1", Path("sweep")).iterdir()
    for file in stored.rglob("*"):
        file.touch()  # as when it was made, after its inputs

    def run():
        return sweep("config.py", {"gamma": [0.5]}, "sweep", seeds=[0], changes={"model": "run", "keep_checkpoints": 1})

    (result,) = run()
    assert (Path(result.workdir).name, mrsearch.calls) == (stored.name, [])
    assert ([row["step"] for row in result.metrics], result.score("count")) == ([0, 1], 2)
    assert len(result.rollouts(1)) == 1

    monkeypatch.setattr(
        "mrsearch_jax.experiments.migration._is_run_of", None
    )  # it has run once, and is not needed again
    assert Path(run()[0].workdir).name == stored.name
    Path("questions.jsonl").write_text(Path("questions.jsonl").read_text() * 2)
    assert Path(run()[0].workdir).name != stored.name


ARGS = argparse.Namespace(price=1)


def priced(prediction, golden_answers, weights=None):
    return ARGS.price


@pytest.mark.parametrize(
    "grid",
    [
        {"reward": [functools.partial(priced, weights={"call": price}) for price in (1, 2)]},
        {"reward": [functools.update_wrapper(functools.partial(priced, weights=w), priced) for w in (1, 2)]},
        {"reward": [lambda *_: 1, lambda *_: 2]},
        {"optimizer.schedule": [optax.piecewise_constant_schedule(3e-4, {1: scale}) for scale in (0.1, 0.5)]},
    ],
)
def test_parts_that_differ_in_a_value_are_two_runs(mrsearch, tmp_path, grid):
    assert len(set(workdirs(tmp_path, grid))) == 2


def test_a_global_that_changes_between_sweeps_makes_a_new_run(mrsearch, tmp_path, monkeypatch):
    before = workdirs(tmp_path, {}, reward=priced)
    assert workdirs(tmp_path, {}, reward=priced) == before
    monkeypatch.setattr(ARGS, "price", 2)
    assert workdirs(tmp_path, {}, reward=priced) != before


def test_a_part_that_cannot_be_pickled_is_a_new_run_and_says_so(mrsearch, tmp_path, capsys):
    with socket.socket() as connection:
        reward = functools.partial(priced, weights=connection)
        assert workdirs(tmp_path, {}, reward=reward) != workdirs(tmp_path, {}, reward=reward)
    assert "config.reward holds what cannot be pickled (socket)" in capsys.readouterr().err


def test_a_schedule_that_may_read_the_steps_continues_no_shorter_run(mrsearch, tmp_path):
    workdirs(tmp_path, {"steps": [2, 4]}, **{"optimizer.schedule": lambda done, config: 1 - done / config.steps})
    assert [job.source for job in mrsearch.calls if job.command == "train"] == ["", "", ""]


def test_an_edit_during_a_sweep_is_not_stored_under_the_old_name(mrsearch, tmp_path, monkeypatch):
    def editing(job, verbose):
        mrsearch(job, verbose)
        file.write_text(REWARD.format(7))

    (file := tmp_path / "reward.py").write_text(REWARD.format(0))
    monkeypatch.setattr(jobs, "_here", editing)
    with pytest.raises(UserError, match="has changed during the sweep"):
        workdirs(tmp_path / "runs", {}, reward=f"{file}:reward")


def test_after_an_edit_of_the_package_a_sweep_trains_anew_and_says_so(mrsearch, tmp_path, monkeypatch, capsys):
    before = workdirs(tmp_path, {})
    monkeypatch.setitem(software(), "source", "with the loss negated")
    mrsearch.calls.clear()
    after = workdirs(tmp_path, {})
    assert after != before and [job.command for job in mrsearch.calls] == ["train", "train", "eval"]
    assert "trained anew, because this has changed: the source of mrsearch-jax" in capsys.readouterr().err
    monkeypatch.undo()
    assert workdirs(tmp_path, {}) == before


def test_an_allowed_edit_reuses_each_arms_own_run_once_and_for_all(mrsearch, tmp_path, monkeypatch):
    grid = {"reward": [functools.partial(priced, weights=weights) for weights in (1, 2)]}
    before = workdirs(tmp_path, grid)
    monkeypatch.setattr(ARGS, "price", 2)
    assert workdirs(tmp_path, {"reward": grid["reward"][::-1]}, allow_code_change=True) == before[::-1]
    mrsearch.calls.clear()
    assert (workdirs(tmp_path, grid), mrsearch.calls) == (before, [])


def test_a_finished_run_needs_no_picture_and_a_picture_finishes_no_run(mrsearch, tmp_path):
    (workdir,) = map(Path, workdirs(tmp_path, {}))
    mrsearch.calls.clear()
    assert not (workdir / "curve.png").exists() and workdirs(tmp_path, {}) and not mrsearch.calls
    (workdir / "curve.png").touch()
    (workdir / "run.json").write_text(json.dumps(json.loads((workdir / "run.json").read_text()) | {"finished": None}))
    assert workdirs(tmp_path, {}) and [job.folder for job in mrsearch.calls] == [str(workdir)]


def test_a_seed_in_the_grid_or_the_changes_is_the_runs_seed(mrsearch, tmp_path):
    assert [result.run.changes["seed"] for result in sweep("desk", {"seed": [10, 11]}, tmp_path)] == [10, 11]
    assert [result.run.changes["seed"] for result in sweep("desk", {}, tmp_path, changes={"seed": 7})] == [7]
    with pytest.raises(UserError, match="named twice"):
        sweep("desk", {"seed": [10]}, tmp_path, seeds=[0])


def test_an_earlier_sweep_of_a_users_code_is_reused_once_that_is_allowed(mrsearch, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format-4", tmp_path / "copy"))
    run = shutil.copytree("run", Path("sweep/config-0123456789-1").absolute())
    (run / "run.json").touch()
    record = {"format": 2, "runs": {"0123456789-1": run.name}, "servers": {}, "contents": {}, "from_format_1": []}
    Path("sweep/sweep.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="once with allow_code_change=true"):
        sweep("config.py", {}, "sweep", seeds=[0])
    for changes in ({"allow_code_change": True}, {}):
        assert sweep("config.py", {}, "sweep", seeds=[0], changes=changes)[0].workdir == str(run)


OPTIONS = {"none": None, "endless": float("inf"), "text": "1", "table": {"a": [1, "2"]}}


def test_options_keep_their_types_on_a_command_line():
    job = jobs.Job("train", Run("desk", {f"options.{name}": value for name, value in OPTIONS.items()}), {}, "run")
    assert load_config("desk", job.arguments[3:]).options.to_dict() == OPTIONS


def test_options_keep_their_types_in_other_processes(tmp_path):
    def world(options):
        raise UserError(json.dumps(options.to_dict()))

    with pytest.raises(UserError, match=r"\{.*\}") as raised:
        changes = {"world": world, **{f"options.{name}": value for name, value in OPTIONS.items()}}
        sweep("desk", {}, tmp_path, seeds=[0], changes=changes, jobs=2)
    assert json.loads(str(raised.value).rpartition("status 1. ")[2]) == OPTIONS


@contextmanager
def server_of(contents, port=0):
    retriever = SimpleNamespace(kind="bm25", contents=contents, search=lambda queries, _: [[] for _ in queries])
    with RetrieveServer(retriever, "127.0.0.1", port, 1) as server:
        in_background(server.serve_forever)
        yield server


def test_a_server_counts_by_what_it_holds_wherever_it_is(mrsearch, tmp_path):
    with server_of("wiki") as first, server_of("wiki") as moved:
        (before,) = {*workdirs(tmp_path, {"search": [first.url, moved.url]})}
    assert workdirs(tmp_path, {}, search=moved.url) == [before]  # it is down, and the runs are finished
    with server_of("news", first.server_address[1]) as other:
        assert other.url == first.url and workdirs(tmp_path, {}, search=other.url) != [before]


def test_arms_of_one_config_have_their_own_bars(mrsearch, tmp_path):
    def labels(runs, *field):
        return [label.get_text() for label in plot_sweep(run_all(runs, tmp_path), *field).axes[1].get_xticklabels()]

    arms = [(gamma, seed) for gamma in (0, 1) for seed in (0, 1)]
    runs = [Run("desk", {"gamma": gamma, "seed": seed}) for gamma, seed in arms]
    assert labels(runs) == ["desk, gamma=0", "desk, gamma=1"] and labels(runs, "gamma") == ["0", "1"]
    assert labels([Run("desk", {"gamma": gamma, "seed": seed}, label="AB"[gamma]) for gamma, seed in arms]) == [
        "A",
        "B",
    ]


def test_scores_frame_takes_a_sweeps_workdir(mrsearch, tmp_path):
    assert scores_frame(workdirs(tmp_path, {"gamma": [0.0, 1.0]})).em.tolist() == pytest.approx([0.1, 0.6])


def test_a_stored_sweep_of_format_2_is_reused_wherever_it_lies(mrsearch, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "sweep-2", tmp_path / "copy"))
    shutil.copytree(STORED / "format-1/run", "start")
    (result,) = sweep("config.py", {"gamma": [0.5]}, "sweep", seeds=[0])
    assert ([row["step"] for row in result.metrics], result.score("count"), mrsearch.calls) == ([0, 1], 2, [])


def test_a_stored_sweep_of_format_3_is_reused(mrsearch, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "sweep-3", tmp_path / "copy"))
    shutil.copytree(STORED / "format-4/start", "start")
    # Its parts' bytecode is that of one version of Python, and this package has been edited since.
    (result,) = sweep("config.py", {"gamma": [0.5]}, "sweep", seeds=[0], changes={"allow_code_change": True})
    assert ([row["step"] for row in result.metrics], result.score("count")) == ([0, 1], 4)
    assert [(job.command, job.folder) for job in mrsearch.calls] == [("train", result.workdir)]  # to note the change


def test_two_factors_give_a_figure_and_a_table_with_intervals(mrsearch, tmp_path):
    results = sweep("desk", {"gamma": [0.0, 1.0], "agent.memory": ["all", "last"]}, tmp_path, seeds=[0, 1, 2])
    figure = plot_sweep(results, "gamma", "agent.memory")
    assert [label.get_text() for label in figure.axes[1].get_xticklabels()] == ["0.0", "1.0"]
    assert [bar.get_height() for bar in figure.axes[1].patches] == pytest.approx([12, 12, 62, 62])
    table = sweep_table(results, "gamma", "agent.memory")
    # 60, 62 and 64 have a standard error of 2 / sqrt(3), and Student's t for two degrees of freedom is 4.303.
    assert "| 1.0 | 62.0 (57.0 to 67.0) | 62.0 (57.0 to 67.0) |" in table.markdown
    assert r"0.0 & 12.0 (7.0 to 17.0) & 12.0 (7.0 to 17.0) \\" in table.latex
    for result in results:
        rows = [{"step": step, "entropy": result.run.changes["gamma"] / step} for step in (1, 2)]
        Path(result.workdir, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        vars(result).pop("metrics")
    assert plot_sweep(results, "gamma", "agent.memory", "entropy").axes[0].lines[-1].get_ydata().tolist() == [1, 0.5]
    with pytest.raises(UserError, match=r"no metric 'entropi'\. It has entropy"):
        sweep_table(results, "gamma", metric="entropi")
