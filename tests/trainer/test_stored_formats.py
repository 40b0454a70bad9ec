"""What a release stored must open in every later one. Never regenerate the files in tests/stored: add new ones."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import optax
import pytest
from toys import make_config_for, make_trainer

from mrsearch_jax.cli import main
from mrsearch_jax.search import open_retriever
from mrsearch_jax.workdir.folder import Workdir

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Stopped after step 1."""
    monkeypatch.chdir(shutil.copytree(STORED / "format-1", tmp_path / "copy"))
    return Path("run")


def test_a_format_1_checkpoint_opens_whole(run):
    trainer, _ = make_trainer(make_config_for(run))
    weights, optimizer = Workdir(run).restore(1, trainer.abstract_state)["policy"]
    parts = [weights, *(optax.tree.get(optimizer, name) for name in ("mu", "nu", "count"))]
    sums = [optax.tree.norm(part, ord=1) for part in parts]
    np.testing.assert_allclose(sums, [466.693, 0.5716604, 8.202105e-05, 2.0], rtol=1e-5)  # as read by Orbax alone


def test_a_format_1_run_and_its_index_resume(run):
    before = (run / "metrics.jsonl").read_text()
    assert main(["train", "--config=config.py", f"--workdir={run}", "--config.steps=2"]) == 0
    assert json.loads((run / "metrics.jsonl").read_text().removeprefix(before))["step"] == 2
    with closing(open_retriever("run/index")) as retriever:
        assert [hit.text for hit in retriever.search(["rival"], 3)[0]] == ["The rival of Dirak is Lonok."]


def test_a_later_format_is_refused(run, capsys):
    (run / "run.json").write_text(json.dumps({"format": 2}))
    assert main(["export", str(run), "out"]) == 1
    assert "has format 2" in capsys.readouterr().err
