"""A key that a config takes from the environment reaches the user's code, and no file or tracker."""

import uuid
from unittest.mock import Mock

import pytest

from mrsearch_jax.cli import main
from mrsearch_jax.workdir import journal

IDEA = """
import os
from mrsearch_jax import JsonTool, load_config

def reward(trajectory, options):
    assert options.serper == os.environ["SERPER_API_KEY"]
    return 1.0

def get_config():
    config = load_config("demo", {"steps": 1, "episodes": 1, "questions_per_step": 2, "group_size": 2, "mesh.data": 1})
    config.update(reward=reward, eval_reward=True, wandb_project="project")
    config.warm_start.steps = 0
    config.data.eval_limit = 1
    config.agent.tools = ["search", JsonTool("days", "Counts days.", lambda: "30", {"type": "object"})]
    config.options.serper = os.environ["SERPER_API_KEY"]
    return config
"""


@pytest.mark.slow
def test_a_run_stores_no_key_and_resumes_with_a_new_one(tmp_path, monkeypatch, capsys):
    (tmp_path / "idea.py").write_text(IDEA)
    run, tracker = tmp_path / "run", Mock()
    key = uuid.uuid4().hex  # the run keeps a copy of this file
    monkeypatch.setattr(journal, "Tracker", tracker)
    monkeypatch.setenv("SERPER_API_KEY", f"{key}-1")
    assert main(["train", f"--config={tmp_path}/idea.py", f"--workdir={run}"]) == 0

    monkeypatch.delenv("SERPER_API_KEY")
    assert main(["export", str(run), str(run / "exported")]) == 0
    assert '"name": "days"' in (run / "exported/README.md").read_text()
    assert main(["train", f"--workdir={run}", "--config.steps=2"]) == 1
    assert "environment variable SERPER_API_KEY" in capsys.readouterr().err

    monkeypatch.setenv("SERPER_API_KEY", f"{key}-2")
    assert main(["train", f"--workdir={run}", "--config.steps=2"]) == 0
    assert main(["eval", f"--model={run}", f"--out={run}/eval", "--limit=1"]) == 0
    assert [file for file in run.rglob("*") if file.is_file() and key.encode() in file.read_bytes()] == []
    assert tracker.call_args.args[0]["options"] == {"serper": "<hidden>"}
