"""A run is reused exactly when nothing that can change its result has changed."""

import os
import shutil
from pathlib import Path

import pytest

from mrsearch_jax.experiments import Run, run_all, sweep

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


def test_a_stored_sweep_of_format_1_opens_until_its_data_is_edited(mrsearch, tmp_path, monkeypatch):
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

    os.utime("questions.jsonl", (0, (stored / "run.json").stat().st_mtime + 5))
    assert Path(run()[0].workdir).name != stored.name
