"""The notebooks and a table's script, really run at a reduced size."""

import json
import subprocess
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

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
