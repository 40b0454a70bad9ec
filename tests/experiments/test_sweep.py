"""A real sweep, and its results as frames and comparisons."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from whole_runs import CONFIG, metrics

from mrsearch_jax.cli import main
from mrsearch_jax.experiments import metrics_frame, questions_frame, scores_frame, sweep
from mrsearch_jax.experiments.comparison import t_interval
from mrsearch_jax.experiments.live import training_curves
from mrsearch_jax.rewards import f1
from mrsearch_jax.tasks import relations


@pytest.fixture(scope="module")
def run(small_runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    (few := folder / "few.jsonl").write_text("".join(json.dumps(vars(q)) + "\n" for q in relations.generate()[2][:10]))
    start = {"model": str(small_runs / "warm"), "warm_start.steps": 0, "data.eval": str(few), "steps": 2}
    return lambda grid, seeds, jobs=1: sweep(CONFIG, grid, folder, seeds=seeds, changes=start, jobs=jobs)


@pytest.fixture(scope="module")
def results(run):
    return run({"gamma": [0.0, 1.0]}, (0, 1))


def trained(workdir):
    return [{k: v for k, v in row.items() if not k.startswith("eval")} for row in metrics(Path(workdir))[1:]]


def test_a_continued_run_equals_the_commands_and_the_shorter_one_stays(run, results, small_runs):
    (longer,) = run({"steps": [5]}, [0])
    assert trained(longer.workdir) == trained(small_runs / "finished")
    assert longer.metrics[2]["seconds"] == results[2].metrics[2]["seconds"]  # it was not run again
    assert trained(results[2].workdir) == trained(longer.workdir)[:2] != trained(results[0].workdir)


@pytest.mark.slow
def test_workers_give_what_this_process_does(run, results):
    first, second = run({"logged_trajectories": [1], "ppo.clip_high": [0.2000001]}, (0, 1), jobs=2)
    for ours, theirs in zip(results[2:], (first, second), strict=True):
        assert ours.workdir != theirs.workdir
        assert [row["reward"] for row in ours.metrics[1:]] == [row["reward"] for row in theirs.metrics[1:]]


def test_frames_hold_what_the_files_do(results):
    scores, rows, questions = scores_frame(results), metrics_frame(results), questions_frame(results)
    assert scores[["gamma", "seed"]].values.tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert scores.em_episode_2.tolist() == [result.score("em_by_episode")[1] for result in results]
    assert rows.query("gamma == 1 and seed == 1 and step > 0").reward.tolist() == [
        row["reward"] for row in results[3].metrics[1:]
    ]
    assert len(questions) == 40
    assert questions.groupby(["gamma", "seed"]).searches.mean().tolist() == pytest.approx(scores.searches.tolist())
    lines = [json.loads(line) for line in Path(results[0].evaluation, "trajectories.jsonl").read_text().splitlines()]
    expected = [f1(line["answer"], line["question"]["golden_answers"]) for line in lines]
    assert [line["f1"] for line in lines] == questions_frame(results[0].evaluation).f1.tolist() == expected
    assert len(training_curves([result.workdir for result in results]).axes[0].lines) == 4


def test_compare_takes_workdirs_and_pairs_their_seeds(results, capsys):
    a0, a1, b0, b1 = (result.workdir for result in results)
    assert main(["compare", a0, a1, "--against", b1, b0, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["seeds"], found["paired_seeds"], found["f1"]["mean"]["count"]) == ([2, 2], True, 10)
    assert found["mean"]["second"] == pytest.approx(np.mean([result.score() for result in results[2:]]))
    assert Path(a0, "eval-step-2/results.json").exists()
    assert main(["compare", a0, a0, "--against", b0, b1]) == 1
    assert "named twice" in capsys.readouterr().err


def test_intervals_over_seeds_are_students_and_welchs():
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=5), rng.normal(size=5), 3 * rng.normal(size=8)
    np.testing.assert_allclose(t_interval(a - b), stats.ttest_rel(a, b).confidence_interval())
    np.testing.assert_allclose(t_interval(a, -c), stats.ttest_ind(a, c, equal_var=False).confidence_interval())
