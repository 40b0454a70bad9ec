"""Which commands a table or sweep runs, and what it prints. `mrsearch` itself is a stand-in here."""

import csv
import io
import json
import shlex
import subprocess
from pathlib import Path

import pytest

from mrsearch_jax.cli import main
from mrsearch_jax.config import load_config
from mrsearch_jax.config.fields import check_trainable
from mrsearch_jax.experiments import Result, Run, runner, sweep

LAUNCH = Path(__file__).parents[2] / "launch"


def parsed(arguments):
    options = dict(word[2:].split("=", 1) for word in arguments[1:] if not word.startswith("--config."))
    return options, load_config(options["config"], [word for word in arguments if word.startswith("--config.")])


class Mrsearch:
    """Scores a run by its gamma and seed."""

    def __init__(self):
        self.calls, self.fail_at = [], None

    def __call__(self, command, **_):
        self.calls.append(command[3])
        if len(self.calls) == self.fail_at:
            return subprocess.CompletedProcess(command, 1, stderr=b"step 1\nmrsearch: error: no route")
        options, config = parsed(command[3:])
        names = ["world"] if config.model.startswith(("tiny", "/")) else config.data.eval.split(",")
        score = {"em": 0.1 + 0.5 * config.gamma + 0.02 * config.seed}
        datasets = {name.removeprefix("tfds:mrsearch_").removesuffix(":test"): score for name in names}
        file = Path(options["workdir"], "curve.png") if command[3] == "train" else Path(options["out"], "results.json")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"format": 1, "datasets": datasets, "settings": {"retrieval": "bm25"}}))
        return subprocess.CompletedProcess(command, 0)


@pytest.fixture
def mrsearch(monkeypatch):
    monkeypatch.setattr(runner.subprocess, "run", stand_in := Mrsearch())
    return stand_in


@pytest.mark.parametrize(
    ("script", "trained", "scored"), [("table1", 6, 8), ("table2", 5, 5), ("table3", 10, 10), ("lamer_table", 15, 21)]
)
def test_a_dry_run_at_paper_scale_prints_complete_commands(script, trained, scored):
    search = "http://127.0.0.1:8000/retrieve"
    flags = ["--scale=paper", "--folder=gs://bucket/my runs", f"--search={search}", "--dry-run"]
    printed = subprocess.check_output([LAUNCH / f"{script}.sh", *flags], text=True)
    commands = [shlex.split(line)[1:] for line in printed.splitlines()]
    assert [sum(command[0] == name for command in commands) for name in ("train", "eval")] == [trained, scored]
    places = set()
    for options, config in map(parsed, commands):
        check_trainable(config)
        assert config.search == search
        assert options.get("model", config.model) in {config.model, *places}
        places.add(options.get("workdir") or options["out"])
    assert len(places) == len(commands)
    assert all(place.startswith("gs://bucket/my runs/") for place in places)


def test_a_broken_table_resumes_and_shares_its_runs_with_a_sweep(mrsearch, tmp_path, capsys):
    command, mrsearch.fail_at = ["table", "table2", f"--folder={tmp_path}", "--seeds=0,1"], 8
    assert main(command) == 1
    assert capsys.readouterr().err.endswith("ended with status 1. no route\n")
    assert len(mrsearch.calls) == 8
    assert main(command) == 0
    assert len(mrsearch.calls) == 1 + 2 * (2 + 5 + 5)  # for each seed: two warm starts, five runs, five evaluations
    printed = capsys.readouterr().out
    assert "| MR-Search, gamma = 0 | 11.0 ± 1.4 | 43.8 |" in printed
    assert "| ReSearch (quoted) |  | 38.1 |" in printed
    assert r"MR-Search & 61.0 $\pm$ 1.4 & 46.0 \\" in (tmp_path / "table2-desk.tex").read_text()
    rows = list(csv.reader(io.StringIO((tmp_path / "table2-desk.csv").read_text())))
    assert ["desk", "MR-Search, PPO", "ours", "world", "61.00", "1.41", "2"] in rows

    mrsearch.calls.clear()
    results = sweep("desk", {"gamma": [0, 0.5, 1]}, tmp_path, seeds=[1], changes={"engine.slots": 4})
    assert [result.score() for result in results] == pytest.approx([0.12, 0.37, 0.62])
    assert mrsearch.calls == ["train", "eval"]


def test_a_result_leaves_out_half_a_last_line_of_metrics(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "rew')
    assert Result(Run("desk"), str(tmp_path), "").metrics == [{"step": 1}]


def test_at_paper_scale_ours_stands_above_the_published_row(mrsearch, tmp_path, capsys):
    command = ["table", "table3", "--scale=paper", f"--folder={tmp_path}", "--rows=exploration"]
    assert main(command) == 1
    assert "--search" in capsys.readouterr().err
    assert main([*command, f"--search={tmp_path}/index"]) == 0
    assert (
        "| Qwen2.5-7B | Exploration | ours" + " | 60.0" * 9 + " |\n"
        "| Qwen2.5-7B | Exploration | published | 48.3 | 65.1 | 46.4 | 44.7 | 39.4 | 21.8 | 44.0 | 44.2 | 43.2 |\n"
    ) in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--seeds=0,0", "--seeds=a", "--rows=ppo", "--jobs=0", "--config.gama=1"])
def test_a_mistake_runs_nothing(mrsearch, tmp_path, capsys, flag):
    assert main(["table", "table1", f"--folder={tmp_path}", flag]) == 1
    assert (mrsearch.calls, len(capsys.readouterr().err.splitlines())) == ([], 1)
