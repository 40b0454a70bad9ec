"""Whole runs, through the command line."""

import json
import os
import resource
import shutil
import signal
import socket
import struct
import subprocess
import sys

import numpy as np
import pytest
from servers import running_cluster
from toys import torch_model
from transformers import AutoTokenizer
from whole_runs import (
    CONFIG,
    before_each_step,
    checkpoint,
    damage,
    flipped_bit,
    metrics,
    train_command,
    truncated,
    zeroed_block,
)

from mrsearch_jax import Trainer, load_policy
from mrsearch_jax.cli import main
from mrsearch_jax.config import load_config
from mrsearch_jax.config.fields import freeze
from mrsearch_jax.config.saving import as_json, with_absolute_paths
from mrsearch_jax.data.mixture import Mixture
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.threads import stop_requested
from mrsearch_jax.step.handle import _ShardCalls
from mrsearch_jax.tasks import relations as world
from mrsearch_jax.train import opening
from mrsearch_jax.workdir import curve
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.identity import Identity


def assert_same_run(ours, theirs):
    assert metrics(ours) == metrics(theirs)
    np.testing.assert_equal(*({k: np.array(v) for k, v in checkpoint(run, 5).items()} for run in (ours, theirs)))


def kept(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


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
    assert kept(finished) == ["0", "4", "5"]
    assert len((finished / "trajectories/000003.jsonl").read_text().splitlines()) == 8
    assert b"eval/em" in next((finished / "tensorboard").iterdir()).read_bytes()
    assert (finished / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_killed_run_resumes_exactly(finished, warm, capsys):
    command = [sys.executable, "-m", "mrsearch_jax", *train_command(warm, "--config.steps=1000")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step 3:") for line in process.stderr)
        process.kill()
    assert Workdir(warm).latest_step() in (2, 4)
    with (warm / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    for name in ("5.partial", "5.orbax-checkpoint-tmp"):  # as a kill in the middle of a save leaves it, in each format
        (warm / "checkpoints" / name / "default").mkdir(parents=True)
    assert main(train_command(warm)) == 0
    assert "metrics.jsonl was cut short in its last row. Its step runs again" in capsys.readouterr().err
    assert_same_run(warm, finished)
    assert kept(warm) == ["0", "4", "5"]


@pytest.mark.parametrize("how", [flipped_bit, zeroed_block, truncated])
def test_a_run_with_a_damaged_checkpoint_says_so_and_ends_as_if_it_had_none(how, finished, tmp_path, capsys):
    """tests/workdir/test_checkpoints.py damages every file in turn."""
    run = shutil.copytree(finished, tmp_path / "run")
    damage(run / "checkpoints/5", how)
    assert main(train_command(run)) == 0
    said = capsys.readouterr().err
    assert said.count(f"{run}/checkpoints/5 is damaged") == 1
    assert "Resuming after step 4." in said
    assert_same_run(run, finished)
    assert kept(run) == ["0", "4", "5", "5.damaged"]


def test_no_command_uses_a_damaged_checkpoint_or_quietly_takes_another(finished, tmp_path, capsys):
    run, out = shutil.copytree(finished, tmp_path / "run"), tmp_path / "out"
    damage(run / "checkpoints/5")
    for command in (
        ["export", run, out],
        ["eval", f"--model={run}", f"--out={out}"],
        ["ask", f"--model={run}", "Who?"],
    ):
        assert main(list(map(str, command))) == 1
        error = capsys.readouterr().err.splitlines()[-1]
        assert "checkpoints/5 is damaged" in error
        assert f"newest whole one, {run}/checkpoints/4" in error
    with pytest.raises(UserError, match="is damaged"):
        load_policy(run / "checkpoints/5")
    assert kept(run) == ["0", "4", "5"]


def test_a_run_whose_only_checkpoint_is_damaged_begins_again(small_runs, warm, capsys):
    start = (f"--config.model={small_runs}/warm", "--config.warm_start.steps=0", "--config.steps=0")
    command = train_command(run := warm.with_name("new"), *start)
    assert main(command) == 0
    damage(run / "checkpoints/0")
    assert main(command) == 0
    assert "checkpoints/0 is damaged" in capsys.readouterr().err
    assert metrics(run) == metrics(warm)
    np.testing.assert_equal(checkpoint(run, 0), checkpoint(warm, 0))


def test_a_finished_runs_last_row_is_not_lost_in_silence(finished, tmp_path, capsys):
    run = shutil.copytree(finished, tmp_path / "run")
    os.truncate(run / "metrics.jsonl", (run / "metrics.jsonl").stat().st_size - 40)
    assert main(train_command(run)) == 0
    assert "cut short in its last row. The rows after step 4, up to step 5, are lost" in capsys.readouterr().err
    assert metrics(run)[:5] == metrics(finished)[:5]


def test_a_full_disk_gives_one_message_and_loses_nothing_that_was_saved(finished, small_runs, tmp_path, capfd, caplog):
    """A limit on the size of files fails a write as a full disk does, also in libraries that are not Python."""
    run, limits = shutil.copytree(small_runs / "step_2", tmp_path / "run"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        assert main(train_command(run)) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    *_, progress, stop, error = capfd.readouterr().err.splitlines()
    assert progress.startswith("step 4:")
    assert stop == "Stopped. The same command resumes after step 2."
    assert error.startswith(f"mrsearch: error: cannot write {run}/checkpoints/4: File too large.")
    assert [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")] == []
    assert Workdir(run).checkpoints.steps() == [0, 2]
    assert main(train_command(run)) == 0
    assert kept(run) == ["0", "4", "5"]
    assert_same_run(run, finished)


@pytest.mark.parametrize(("metric", "best"), [("eval/em", 3), ("-eval/em", 1)])
def test_the_best_checkpoint_is_kept_and_has_a_name(metric, best, finished, warm, monkeypatch):
    scores = iter([0.9, 0.1, 0.5, 0.95, 0.95, 0.1])
    monkeypatch.setattr("mrsearch_jax.train.trainer.held_out_metrics", lambda *_: ({"eval/em": next(scores)}, []))
    (warm / "metrics.jsonl").write_text("")
    fields = {"keep_best": metric, "keep_checkpoints": 1, "eval_every": 1}
    for until in (3, 5):  # it outlasts a resumption
        with Trainer(load_config(CONFIG, fields), warm) as training:
            training.train(until)
    assert kept(warm) == ["0", str(best), "5"]
    assert checkpoint(warm, best)["policy.optimizer.count"] == 2 * best
    assert Workdir.find_checkpoint(f"{warm}/checkpoints/best")[1] == best
    with pytest.raises(UserError, match="keeps no best checkpoint"):
        load_policy(finished / "checkpoints/best")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (["keep_best=reward"], "must name a score of the evaluation"),
        (["keep_best=eval/em", "data.eval="], "needs an evaluation"),
        (["keep_best=eval/emm"], "the evaluation reports eval/"),
        (["wandb_project=x"], "pip install 'mrsearch-jax[wandb]'"),
    ],
)
def test_what_cannot_be_kept_or_logged_is_refused_before_any_step(fields, cause, warm, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    (warm / "metrics.jsonl").write_text("")  # as before the first evaluation
    assert main(train_command(warm, *(f"--config.{field}" for field in fields))) == 1
    assert cause in capsys.readouterr().err
    assert all(row["step"] == 0 for row in metrics(warm))


def wandb_records(file):
    """A LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, record = file.read_bytes(), 7, b""
    while place < len(data):
        length, kind = struct.unpack_from("<HB", data, place + 4)
        record, place = record + data[place + 7 : place + 7 + length], place + 7 + length
        place += left if (left := -place % 2**15) < 7 else 0
        if kind in (1, 4):  # a whole record, or the end of one
            yield Record.FromString(record)
            record = b""


def test_weights_and_biases_gets_the_metrics_offline_and_contacts_nothing(finished, warm, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as outside:
        address = f"http://127.0.0.1:{outside.getsockname()[1]}"
        variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "NO_PROXY": "", "no_proxy": ""}
        variables |= dict.fromkeys(("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"), address)
        variables |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), address)
        variables |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        import wandb

        try:
            for steps in (2, 5):
                assert main(train_command(warm, "--config.wandb_project=mine", f"--config.steps={steps}")) == 0
        finally:
            wandb.teardown()
        outside.setblocking(False)
        with pytest.raises(BlockingIOError):
            outside.accept()
    first, second = (list(wandb_records(file)) for file in sorted(warm.glob("wandb/offline-run-*/*.wandb")))
    runs = {(record.run.project, record.run.run_id) for record in first + second if record.HasField("run")}
    assert [project for project, _ in runs] == ["mine"]
    rows = {}
    for record in (record for record in second if record.HasField("history")):
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        rows.setdefault(row["step"], {}).update({k: v for k, v in row.items() if k[0] != "_" and k != "seconds"})
    assert list(rows.values()) == metrics(warm) == metrics(finished)


def test_sigterm_lets_updates_finish_and_the_missed_evaluation_is_made_up(finished, warm, monkeypatch):
    def signalling(rows, *arguments, real=_ShardCalls._check_signals):
        if len(metrics(warm)) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            assert stop_requested.wait(60)
        return real(rows, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(_ShardCalls, "_check_signals", signalling)
        assert main(train_command(warm, "--config.checkpoint_every=100")) == 130
    assert Workdir(warm).latest_step() == 2
    assert "eval/em" not in metrics(warm)[2]
    assert main(train_command(warm)) == 0
    assert_same_run(warm, finished)


@pytest.mark.slow
def test_training_resumes_after_an_outage(warm, tmp_path, unavailable, monkeypatch, capsys):
    steady, broken = warm, shutil.copytree(warm, tmp_path / "broken")
    with running_cluster(unavailable, nodes=1) as cluster:
        flags = (f"--config.search={cluster.spec('world')}", "--config.search_options.patience=60")
        assert main(train_command(steady, *flags)) == 0

        with monkeypatch.context() as patch:
            before_each_step(patch, lambda step: step == 4 and cluster.kill(0))
            capsys.readouterr()
            assert main(train_command(broken, flags[0], "--config.search_options.patience=2")) == 1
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
    monkeypatch.setattr(opening, "Model", None)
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

    stored = {"format": 1, "config": as_json(config("old")), "inputs": {}}

    def check(config):
        Identity(freeze(config), {}).check(stored, "run")

    check(config("copy", "game.py:Game", "env.eval_tasks=3", "env.harder=a=4", "eval_episodes=5"))
    for changed in (("game.py:Other",), ("game.py:Game", "env.train_tasks=3")):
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
    drawn = {step: Mixture([range(count)]).batch(batch, 0, step) for step in reversed(range(1, 4 * count + 1))}
    epochs = np.concatenate([drawn[step] for step in sorted(drawn)]).reshape(-1, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert len(np.unique(epochs, axis=0)) > 1
