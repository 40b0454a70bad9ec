"""What a release stored must open in every later one. Never regenerate the files in tests/stored: add new ones."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import optax
import pytest
from toys import make_config_for, make_trainer, torch_model
from whole_runs import checkpoint, damage

from mrsearch_jax import load_policy
from mrsearch_jax.cli import main
from mrsearch_jax.runtime.signing import is_signed
from mrsearch_jax.search import open_retriever
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.formats import read_trajectories
from mrsearch_jax.workdir.outcomes import read_outcomes

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Stopped after step 1."""
    monkeypatch.chdir(shutil.copytree(STORED / "format-1", tmp_path / "copy"))
    return Path("run")


@pytest.fixture
def lora_run(tmp_path, monkeypatch):
    """Of format 2, stopped after step 1. It began with the policy of format 1's, in a folder that has gone."""
    monkeypatch.chdir(shutil.copytree(STORED / "format-2", tmp_path / "copy"))
    return Path("run").absolute()


def test_a_format_1_checkpoint_opens_whole(run):
    trainer, _ = make_trainer(make_config_for(run))
    weights, optimizer = Workdir(run).restore(1, trainer.abstract_state)["policy"]
    parts = [weights, *(optax.tree.get(optimizer, name) for name in ("mu", "nu", "count"))]
    sums = [optax.tree.norm(part, ord=1) for part in parts]
    np.testing.assert_allclose(sums, [466.693, 0.5716604, 8.202105e-05, 2.0], rtol=1e-5)  # as read by Orbax alone


@pytest.mark.parametrize("config", [["--config=config.py"], []], ids=["its file", "as stored"])
def test_a_format_1_run_and_its_index_resume(run, config):
    before = (run / "metrics.jsonl").read_text()
    assert main(["train", *config, f"--workdir={run}", "--config.steps=2"]) == 0
    assert json.loads((run / "metrics.jsonl").read_text().removeprefix(before))["step"] == 2
    with closing(open_retriever("run/index")) as retriever:
        assert [hit.text for hit in retriever.search(["rival"], 3)[0]] == ["The rival of Dirak is Lonok."]
    assert json.loads((run / "run.json").read_text())["format"] == 5
    damage(run / "checkpoints/2")
    assert Workdir(run).checkpoints.resume() == 1


def test_a_format_2_checkpoint_opens_whole(lora_run):
    trainer, _ = make_trainer(make_config_for(lora_run, lora={"rank": 2, "alpha": 4.0}))
    weights, optimizer = Workdir(lora_run).restore(1, trainer.abstract_state)["policy"]
    parts = [weights, weights.adapters, *(optax.tree.get(optimizer, name) for name in ("mu", "nu", "count"))]
    sums = [optax.tree.norm(part, ord=1) for part in parts]
    expected = [466.693 + 44.4098, 44.4098, 0.10387495, 5.160737e-05, 2.0]  # as read by Orbax alone
    np.testing.assert_allclose(sums, expected, rtol=1e-5)
    assert Workdir.find_checkpoint(f"{lora_run}/checkpoints/best")[1] == 0


def test_a_format_2_run_resumes_and_its_adapters_alone_give_a_policy(lora_run):
    before = (lora_run / "metrics.jsonl").read_text()
    flags = ["--config.steps=2", "--config.allow_code_change=true"]
    assert main(["train", "--config=config.py", f"--workdir={lora_run}", *flags]) == 0
    assert json.loads((lora_run / "metrics.jsonl").read_text().removeprefix(before))["step"] == 2
    first, last = checkpoint(lora_run, 0), checkpoint(lora_run, 2)
    assert last["policy.optimizer.count"] == 4
    assert all(name.startswith(("policy.weights.adapters.", "policy.optimizer.")) for name in last)

    left, right = (last[f"policy.weights.adapters.{side}.query"] for side in ("left", "right"))
    assert np.abs(left @ right).max() > 0.01
    expected = first["policy.weights.layers.query"] + 4.0 / 2 * left @ right
    with load_policy(lora_run) as policy:
        np.testing.assert_allclose(policy._eval_model._models["policy"].layers.query[...], expected, atol=1e-6)
    assert main(["export", str(lora_run), "out"]) == 0
    exported = torch_model("out").model.layers[0].self_attn.q_proj.weight.detach()
    np.testing.assert_allclose(exported.T, expected[0], atol=1e-6)


def test_a_format_3_run_opens_whole_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "sweep-2", tmp_path / "copy"))
    (run,) = Path("sweep").absolute().glob("config-*")
    stored = json.loads((run / "run.json").read_text())
    assert stored["format"] == 3 and is_signed(stored["config"], stored["signature"])
    trainer, _ = make_trainer(make_config_for(run, lora={"rank": 2, "alpha": 4.0}))
    weights, _ = Workdir(run).restore(1, trainer.abstract_state)["policy"]
    np.testing.assert_array_equal(weights.layers.query[...], checkpoint(run, 0)["policy.weights.layers.query"])
    left = checkpoint(run, 1)["policy.weights.adapters.left.query"]
    np.testing.assert_array_equal(weights.adapters.left["query"][...], left)
    assert main(["train", f"--workdir={run}", "--config.steps=2"]) == 0
    assert checkpoint(run, 2)["policy.optimizer.count"] == 4


def test_a_format_4_run_opens_whole_and_resumes(tmp_path, monkeypatch):
    """It has a curriculum, branches, metadata and adapters without their base, and stopped after step 1."""
    monkeypatch.chdir(shutil.copytree(STORED / "format-4", tmp_path / "copy"))
    run = Path("run").absolute()
    (_, trajectory), *_ = read_trajectories(run / "trajectories/000001.jsonl")
    assert len(trajectory.paths()) == 2 and trajectory.question.metadata.keys() == {"level"}
    command = ["train", "--config=config.py", "--workdir=run", "--config.steps=2"]
    assert main(command) == 1  # that release did not record the user's files
    assert main([*command, "--config.allow_code_change=true"]) == 0
    assert main(command) == 0
    chosen = [{outcome.position for outcome in step} for step in read_outcomes(run, 2)]
    assert chosen == [{0, 1}, {2, 3}]  # the curriculum takes those that have been tried least

    last = checkpoint(run, 2)
    left, right = (last[f"policy.weights.adapters.{side}.query"][0] for side in ("left", "right"))
    assert np.abs(left @ right).max() > 0.01 and last["policy.optimizer.count"] == 4
    assert main(["export", str(run), "out"]) == 0
    start, exported = (torch_model(name).model.layers[0].self_attn.q_proj.weight.detach() for name in ("start", "out"))
    np.testing.assert_allclose((exported - start).T, 4.0 / 2 * left @ right, atol=1e-6)


def test_a_format_5_run_opens_whole_and_resumes_from_its_own_code(tmp_path, monkeypatch, caplog):
    """It has a reward that counts the episodes, and a loss that reads a signal of each token."""
    monkeypatch.chdir(shutil.copytree(STORED / "sweep-3", tmp_path / "copy"))
    shutil.copytree(STORED / "format-4/start", "start")
    Path("config.py").unlink()
    (run,) = Path("sweep").absolute().glob("config-*")
    (_, trajectory), *_ = read_trajectories(run / "trajectories/000001.jsonl")
    assert [len(call.signals["id"]) for call in trajectory.turns()] == [call.tokens for call in trajectory.turns()]

    moved = ["model=start", "data.train=questions.jsonl", "data.eval=questions.jsonl", "data.corpus=corpus.jsonl"]
    flags = [f"--config.{field}" for field in (*moved, "steps=2", "allow_code_change=true")]
    assert main(["train", f"--workdir={run}", "--trust", *flags]) == 0
    assert "WARNING" not in caplog.text  # Orbax's
    assert checkpoint(run, 2)["policy.optimizer.count"] == 4
    (state,) = json.loads(Workdir(run).checkpoints.parts(2))[0].values()
    assert state == {"dict": [["episodes", {"list": sorted("0123" * 4)}]]}  # half of them are from before


def test_without_a_config_there_must_be_a_run(tmp_path, capsys):
    assert main(["train", f"--workdir={tmp_path / 'run'}"]) == 1
    assert "holds no run to resume: name a config with --config" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_later_format_is_refused(run, capsys):
    (run / "run.json").write_text(json.dumps({"format": 6}))
    assert main(["export", str(run), "out"]) == 1
    assert "has format 6" in capsys.readouterr().err
