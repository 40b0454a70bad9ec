"""The notebooks and a table's script, really run at a reduced size."""

import json
import re
import subprocess
from pathlib import Path

import nbformat
import pandas
import pytest
from nbclient import NotebookClient
from safetensors.numpy import load_file
from whole_runs import checkpoint

from mrsearch_jax import UserError, load_policy
from mrsearch_jax.cli import main
from mrsearch_jax.tasks import relations as world

ROOT = Path(__file__).parents[2]
CHANGES = {
    **{"steps": 2, "questions_per_step": 2, "mesh.data": 1, "engine.slots": 32, "data.eval_limit": 8},
    **{"warm_start.steps": 60, "warm_start.batch_size": 4, "warm_start.learning_rate": 1e-2},
}
REDUCED = {
    "tour": "CHANGES['group_size'] = 3",
    "ablations": """
GAMMAS, PHASE_GAMMAS, PHASE_RUMOURS, EPISODES, TEST_EPISODES = [0.5], [0.0, 1.0], [0.1, 0.5], [2], 2
GROUP_SIZES, ROLLOUTS, PROBED_ROLLOUTS = [5], 10, 20""",
    "test_time_scaling": "EPISODES, TEST_EPISODES, VOTERS = 1, 3, (2,)",
}


@pytest.fixture(scope="module")
def changes(tmp_path_factory):
    path = tmp_path_factory.mktemp("questions") / "few.jsonl"
    path.write_text("".join(json.dumps(vars(question)) + "\n" for question in world.generate()[2][:8]))
    reward = path.with_name("reward.py")  # so short a warm start is never right, and would leave nothing to learn from
    reward.write_text("def spelling(prediction, _):\n    return 1 + sum(map(ord, prediction)) % 3\n")
    return CHANGES | {"data.eval": str(path), "reward": f"{reward}:spelling"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("runs"))


def pictures(notebook):
    """The sweep's live curves are cleared when it ends."""
    return sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.slow
def test_the_notebooks_draw_the_plots_that_they_were_committed_with(folder, changes):
    """One after another in one kernel, which saves its imports and compilations. Each starts without variables."""
    cells, committed = [], 0
    for name, reduced in REDUCED.items():
        notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
        assert pictures(notebook) > 0
        (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
        parameters.source += f"\nFOLDER, CHANGES, SEEDS, JOBS = {folder!r}, {changes!r}, (0,), 1\n{reduced}"
        cells += [nbformat.v4.new_code_cell("%reset -f"), *notebook.cells]
        committed += pictures(notebook)
    for number, cell in enumerate(cells):
        cell.id = str(number)
    assert pictures(NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=900).execute()) == committed


@pytest.mark.slow
def test_a_table_trains_what_it_lacks_and_prints_what_was_scored(folder, changes):
    flags = [f"--config.{name}={value}" for name, value in changes.items()]
    command = [ROOT / "launch/table2.sh", f"--folder={folder}", "--seeds=0", "--rows=ppo", *flags]
    printed = subprocess.check_output(command, text=True, timeout=900)
    (run,) = Path(folder).glob("*estimator=gae*")
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["critic_grad_norm"] > 0
    em = json.loads((run / "eval/results.json").read_text())["datasets"]["few"]["em"]
    assert f"| MR-Search, PPO | {100 * em:.1f} | 42.0 |" in printed


@pytest.mark.long
def test_the_free_tpu_notebook_stops_at_its_time_limit_and_resumes(real_data, changes, small_runs, tmp_path):
    """With the Kaggle config on the tiny model, and real HotpotQA questions in the hub's layout."""
    rows = pandas.read_json(real_data / "formats/hotpotqa_official.json").rename(columns={"_id": "id"})
    rows["context"] = [
        dict(zip(("title", "sentences"), zip(*pairs, strict=True), strict=True)) for pairs in rows.context
    ]
    rows[["id", "question", "answer", "type", "context"]].to_parquet(file := str(tmp_path / "hotpot.parquet"))
    small = {name: changes[name] for name in ("steps", "questions_per_step", "mesh.data", "reward")}
    small |= {"model": str(small_runs / "warm"), "episodes": 2, "context_tokens": 512, "prompts.question": "{question}"}
    small |= {"agent.turn_tokens": 8, "agent.observation_tokens": 96, "agent.top_k": 1, "ppo.entropy_weight": 0.01}
    small |= {"lora.rank": 2, "prompts.invalid": "!", "prompts.reflection": "?", "engine.kernels": False}
    cells = []
    for session in range(2):
        notebook = nbformat.read(ROOT / "notebooks/free_tpu.ipynb", as_version=4)
        notebook.cells[1].source += f"\nFOLDER, CHANGES, FILES = {str(tmp_path)!r}, {small!r}, [{file!r}] * 2"
        notebook.cells[1].source += "\nTEST_QUESTIONS = 4"
        (training,) = (cell for cell in notebook.cells if "with Trainer(" in cell.source)
        if not session:  # its time runs out during the first step
            training.source = training.source.replace("last = time.time() - began", "last = deadline")
        cells += [nbformat.v4.new_code_cell("%reset -f"), *notebook.cells]
    for number, cell in enumerate(cells):
        cell.id = str(number)
    done = NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=900).execute()
    outputs = [output for cell in done.cells for output in cell.get("outputs", [])]
    # In a notebook, the trainer's notes are displayed, and not printed.
    printed = "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
    expected = ["a step is projected at", "1.0 has taken 1 of its 2", "0.0 waits for the next", "Resuming after step 1"]
    assert re.search(".*".join([*expected, "1.0 has taken 2 of", "0.0 has taken 2 of"]), printed, re.DOTALL)
    assert pictures(done) == 2

    # Its checkpoints hold no frozen weights, and yet an export is whole.
    run = tmp_path / "kaggle-gamma=1.0"
    assert {name.split(".")[2] for name in checkpoint(run, 2) if name.startswith("policy.weights")} == {"adapters"}
    for name, source in (("after", run), ("before", small_runs / "warm")):
        assert main(["export", str(source), str(tmp_path / name)]) == 0
    after, before = (load_file(tmp_path / name / "model.safetensors") for name in ("after", "before"))
    assert {name.split(".")[-2][-4:] for name in after if (after[name] != before[name]).any()} == {"proj"}
    stored = json.loads((run / "run.json").read_text())
    stored["config"]["model"] = str(small_runs / "finished")
    (run / "run.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="no longer holds the weights"):
        load_policy(run, trust=True)
