"""Whole runs, through the command line."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from servers import running_cluster
from toys import torch_model
from trainer.whole_runs import CONFIG, before_each_step, checkpoint, metrics, train_command
from transformers import AutoTokenizer

from mrsearch_jax.cli import main
from mrsearch_jax.config import load_config
from mrsearch_jax.config.saving import as_json, with_absolute_paths
from mrsearch_jax.errors import UserError
from mrsearch_jax.tasks import relations as world
from mrsearch_jax.threads import stop_requested
from mrsearch_jax.trainer import batches, trainer
from mrsearch_jax.trainer.rows import Rows
from mrsearch_jax.workdir import curve
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.identity import Identity


def assert_same_run(ours, theirs):
    assert metrics(ours) == metrics(theirs)
    np.testing.assert_equal(*({k: np.array(v) for k, v in checkpoint(run, 5).items()} for run in (ours, theirs)))


@pytest.fixture
def finished(small_runs):
    return small_runs / "finished"


@pytest.fixture
def warm(small_runs, tmp_path):
    return shutil.copytree(small_runs / "warm", tmp_path / "run")


def test_a_run_logs_what_it_promises(finished):
    rows = metrics(finished)
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4, 5]
    assert [row["step"] for row in rows if "eval/em" in row] == [0, 2, 4, 5]
    promised = {"reward", "reward_episode_2", "loss", "searches", "invalid_share", "overflow_share", "entropy"}
    for row in rows[1:]:
        assert promised | {"clip_share", "zero_advantage_share", "log_prob"} <= set(row)
        assert row["grad_norm"] > 0
        assert row["searches"] > 0.5
        assert row["log_prob_gap_max"] < 1e-3
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["0", "4", "5"]
    assert len((finished / "trajectories/000003.jsonl").read_text().splitlines()) == 8
    assert b"eval/em" in next((finished / "tensorboard").iterdir()).read_bytes()
    assert (finished / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_killed_run_resumes_exactly(finished, warm):
    command = [sys.executable, "-m", "mrsearch_jax", *train_command(warm, "--config.steps=1000")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step 3:") for line in process.stderr)
        process.kill()
    assert Workdir(warm).latest_step() in (2, 4)
    with (warm / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    (warm / "checkpoints/5.orbax-checkpoint-tmp").mkdir()  # as a kill in the middle of a save leaves it
    assert main(train_command(warm)) == 0
    assert_same_run(warm, finished)


def test_sigterm_lets_updates_finish_and_the_missed_evaluation_is_made_up(finished, warm, monkeypatch):
    def signalling(rows, *arguments, real=Rows._check_signals):
        if len(metrics(warm)) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            assert stop_requested.wait(60)
        return real(rows, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Rows, "_check_signals", signalling)
        assert main(train_command(warm, "--config.checkpoint_every=100")) == 130
    assert Workdir(warm).latest_step() == 2
    assert "eval/em" not in metrics(warm)[2]
    assert main(train_command(warm)) == 0
    assert_same_run(warm, finished)


@pytest.mark.slow
def test_training_outlives_a_node_and_resumes_after_an_outage(warm, tmp_path, unavailable, monkeypatch, capsys):
    steady, broken = warm, shutil.copytree(warm, tmp_path / "broken")
    with running_cluster(unavailable, nodes=2) as cluster:
        flags = (f"--config.search={cluster.spec('world')}", "--config.search_options.patience=60")
        assert main(train_command(steady, *flags)) == 0
        cluster.restart()  # waits for the replica

        with monkeypatch.context() as patch:
            before_each_step(patch, lambda step: (step == 2 and cluster.kill(1)) or (step == 4 and cluster.kill(0)))
            capsys.readouterr()
            assert main(train_command(broken, flags[0], "--config.search_options.patience=8")) == 1
        error = capsys.readouterr().err
        assert error.count("mrsearch: error:") == 1
        assert str(cluster.ports[0]) in error.splitlines()[-1]
        assert metrics(broken) == metrics(steady)[:4]
        assert Workdir(broken).latest_step() == 3

        cluster.restart()
        assert main(train_command(broken, *flags)) == 0
    assert_same_run(broken, steady)


def test_evaluation_scores_every_question_and_an_export_scores_the_same(finished, tmp_path):
    questions = tmp_path / "odd.jsonl"
    questions.write_text("".join(json.dumps(vars(question)) + "\n" for question in world.generate()[2][:125]))
    assert main(["export", str(finished), str(tmp_path / "hf")]) == 0
    assert len(AutoTokenizer.from_pretrained(tmp_path / "hf").encode("Who is Barak's mentor")) == 4
    exported = torch_model(tmp_path / "hf").model.embed_tokens.weight.detach()
    np.testing.assert_array_equal(exported, checkpoint(finished, 5)["policy.weights.head.unembedding"])

    results = []
    for model, layout in ((finished, "--config.engine.slots=256"), (tmp_path / "hf", "--config.mesh.data=3")):
        flags = (f"--config.data.eval={questions}", layout)
        assert main(["eval", f"--config={CONFIG}", f"--model={model}", f"--out={tmp_path / 'out'}", *flags]) == 0
        lines = (tmp_path / "out/trajectories.jsonl").read_text().splitlines()
        results.append((json.loads((tmp_path / "out/results.json").read_text()), list(map(json.loads, lines))))
    (report, trajectories), (other_report, other_trajectories) = results
    assert (report["datasets"], trajectories) == (other_report["datasets"], other_trajectories)
    scores = report["datasets"]["odd"]
    assert scores["count"] == len(trajectories) == 125
    assert scores["em"] == np.mean([t["answer"] in t["question"]["golden_answers"] for t in trajectories])
    assert len(scores["em_by_episode"]) == 2
    assert (report["settings"]["retrieval"], report["settings"]["decoding"]["temperature"]) == ("bm25", 0)


def test_ask_shows_each_step(finished, capsys):
    assert (
        main(["ask", f"--model={finished}/checkpoints/0", "--config.prompts.invalid=not so", "Who is Barak's mentor?"])
        == 0
    )
    shown = capsys.readouterr().out
    places = [shown.index(part) for part in ("Episode 1", "<search>", " of ", "Episode 2", "Answer: ")]
    assert places == sorted(places)


def test_a_finished_run_returns_without_a_model_or_a_retriever(finished, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("index", "model", "curve.png"))
    monkeypatch.setattr(trainer, "Setup", None)
    assert main(train_command(run)) == 0
    assert "held-out EM" in capsys.readouterr().out
    assert (run / "curve.png").exists()
    assert not (run / "index").exists()
    assert metrics(run) == metrics(finished)
    assert main(train_command(run, "--config.gamma=0.5")) == 1


def test_a_run_resumes_with_other_evaluations_and_with_moved_files(tmp_path):
    def config(folder, name="game.py:Game", *fields):
        fields = (f"reward={tmp_path}/{folder}/mine.py:score", f"env.name={tmp_path}/{folder}/{name}", *fields)
        return load_config(CONFIG, [f"--config.{field}" for field in fields])

    for folder, text in {"old": "# one", "copy": "# one", "edited": "# two"}.items():
        (tmp_path / folder).mkdir()
        for name in ("mine.py", "game.py"):
            (tmp_path / folder / name).write_text(text)
    stored = {"config": as_json(config("old")), "inputs": {}}  # from before runs recorded their code

    def check(config):
        Identity(as_json(config), {}).check(stored, "run")

    check(config("copy", "game.py:Game", "env.eval_tasks=3", "env.harder=a=4", "eval_episodes=5"))
    with pytest.raises(UserError, match=r"env\.name .*; reward "):
        check(config("edited"))
    shutil.rmtree(tmp_path / "old")
    check(config("edited"))
    for changed in (("game.py:Other",), ("mine.py:Game",), ("game.py:Game", "env.train_tasks=3")):
        with pytest.raises(UserError, match=r"holds another run: env\.[^;]*$"):
            check(config("copy", *changed))


def test_a_saved_config_names_the_same_files_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"data.train": "~$book.csv", "search_options.ca_file": "ca.pem", "search_options.encoder": "e5"}
    for name in names.values():
        (tmp_path / name).touch()
    saved = with_absolute_paths(load_config(CONFIG, [f"--config.{k}={name}" for k, name in names.items()]))
    assert [saved[field] for field in names] == [str(tmp_path / name) for name in names.values()]


def test_the_curve_has_room_for_a_games_rewards(tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    rows = [{"step": 0, "eval/em_episode_1": 0.25, "eval/em_episode_2": 0.5}]
    rows += [{"step": step, "success": 0.5, "reward_episode_1": r} for step, r in enumerate([-1.5, None, 9.0], 1)]
    curve.plot_curve(rows, tmp_path / "curve.png")
    (low, high), (_, top) = (axes.get_ylim() for axes in figures[0].axes)
    assert low < -1.5 < 9 < high
    assert 1 < top < 1.1
    assert "won" in figures[0].axes[1].get_title()


def test_nothing_is_overwritten(finished, warm, tmp_path, capsys):
    finished = shutil.copytree(finished, tmp_path / "finished")
    before = metrics(finished)
    assert main(train_command(finished, "--config.gamma=0.5", "--config.agent.top_k=1", "--config.steps=9")) == 1
    assert "agent.top_k (2 there, 1 now); gamma (1.0 there, 0.5 now)." in capsys.readouterr().err
    assert main(train_command(finished, "--config.data.train=world:test")) == 1
    assert "training questions" in capsys.readouterr().err
    shutil.rmtree(warm / "checkpoints")
    assert main(train_command(warm)) == 1
    assert metrics(warm) == before[:1]
    with Workdir(finished).claim():
        assert main(train_command(finished)) == 1
    assert "another process" in capsys.readouterr().err
    assert main(["export", str(finished), str(finished)]) == 1
    assert metrics(finished) == before
    (tmp_path / "metrics.jsonl").write_text("mine")
    assert main(train_command(tmp_path)) == 1
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


@pytest.mark.parametrize(("count", "batch"), [(8, 4), (7, 3), (2, 5)])
def test_batches_are_whole_shuffled_epochs_wherever_a_run_resumes(count, batch):
    drawn = {step: batches.batch_indices(count, batch, 0, step) for step in reversed(range(1, 4 * count + 1))}
    epochs = np.concatenate([drawn[step] for step in sorted(drawn)]).reshape(-1, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert len(np.unique(epochs, axis=0)) > 1
