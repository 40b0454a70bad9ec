"""Forks from a stored checkpoint, and the checkpoint that a futile run keeps for one."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from train.test_python import weights, without_time
from whole_runs import checkpoint, metrics

from mrsearch_jax import Trainer, UserError
from mrsearch_jax.cli import main
from mrsearch_jax.workdir.folder import Workdir


def test_a_fork_without_changes_repeats_its_run_and_the_same_command_resumes_it(small_runs, tmp_path):
    parent = shutil.copytree(small_runs / "finished", tmp_path / "parent")
    command = ["train", f"--fork-from={parent}/checkpoints/4", f"--workdir={tmp_path}/new"]
    assert main(command) == 0
    assert metrics(tmp_path / "new") == metrics(parent)
    np.testing.assert_equal(checkpoint(tmp_path / "new", 5), checkpoint(parent, 5))
    assert json.loads((tmp_path / "new/run.json").read_text())["parent"] == {"workdir": str(parent), "step": 4}
    shutil.rmtree(parent / "checkpoints/4")
    assert main([*command, "--config.steps=6"]) == 0 and metrics(tmp_path / "new")[-1]["step"] == 6


def test_a_stored_fork_takes_changes_as_a_live_one_does(warm_config, tmp_path):
    changes = {"optimizer.learning_rate": 1e-5, "gamma": 0.5}
    with Trainer(warm_config({"checkpoint_every": 1}), tmp_path / "run") as trainer:
        trainer.step()
        live = trainer.fork(changes)
        trainer.step()
    stored = Trainer.fork_from(tmp_path / "run/checkpoints/1", changes)
    assert without_time(row := stored.step()) == without_time(live.step()) and row["learning_rate"] < 2e-5
    np.testing.assert_array_equal(weights(stored), weights(live))
    with pytest.raises(UserError, match=r"cannot change config\.dtype"):
        Trainer.fork_from(tmp_path / "run", {"dtype": "bfloat16"})
    with pytest.raises(UserError, match="holds a run already"):
        Trainer.fork_from(tmp_path / "run/checkpoints/1", {}, tmp_path / "run")


def test_a_futile_run_keeps_the_checkpoint_from_before_and_says_how_to_rewind(warm_config, tmp_path):
    scale = [1]

    def reward(prediction, golden_answers):
        return scale[0] * (len(set(prediction)) % 2)

    changes = {"reward": reward, "checkpoint_every": 1, "keep_checkpoints": 1, "max_futile_steps": 3, "data.eval": ""}
    with Trainer(warm_config(changes | {"steps": 9}), tmp_path / "my run") as trainer:
        trainer.train(until=2)
        scale[0] = 1e37
        with pytest.warns(RuntimeWarning), pytest.raises(UserError, match="the last 3 steps") as stop:
            trainer.train()
    assert Workdir(tmp_path / "my run").checkpoints.steps() == [0, 2, 5]
    command = shlex.split(re.search("mrsearch train .*", str(stop.value))[0])
    assert command[2] == f"--fork-from={tmp_path}/my run/checkpoints/2"


def test_a_fork_whose_base_is_no_longer_the_models_saves_checkpoints_that_load(warm_config, tmp_path):
    lora = {"lora.rank": 4, "lora.store_base": False, "optimizer.learning_rate": 1e-3}
    with Trainer(warm_config(lora), tmp_path / "parent") as parent:
        parent.step()
        parent.fork({"lora.alpha": 16.0}, tmp_path / "live").close()
    Trainer.fork_from(tmp_path / "parent", {"lora.alpha": 16.0}, tmp_path / "stored").close()
    Trainer.fork_from(tmp_path / "parent", {"gamma": 0.5}, tmp_path / "same").close()
    trained = checkpoint(tmp_path / "parent", 1)
    left, right = (trained[f"policy.weights.adapters.{side}.up"] for side in ("left", "right"))
    merged = parent_base(warm_config) + 32 / 4 * left @ right
    for name in ("live", "stored"):
        with Trainer(warm_config(lora | {"lora.alpha": 16.0}), tmp_path / name) as resumed:
            np.testing.assert_allclose(resumed._compiled_step.models["policy"].layers.up[...], merged, atol=1e-6)
    assert "policy.weights.layers.up" not in checkpoint(tmp_path / "same", 1)


def parent_base(warm_config):
    return checkpoint(Path(warm_config().model), 0)["policy.weights.layers.up"]


def test_an_optimiser_whose_state_has_another_form_starts_afresh_on_the_stored_weights(warm_config, tmp_path):
    def config(optimizer):
        return warm_config({"optimizer.name": lambda rate: optimizer(rate), "allow_code_change": True})

    with Trainer(config(optax.lion), tmp_path) as trainer:
        before = weights(trainer)
    with pytest.warns(RuntimeWarning, match="starts afresh"), Trainer(config(optax.novograd), tmp_path) as trainer:
        np.testing.assert_array_equal(weights(trainer), before)
