"""The manual's commands and Python blocks. Those marked `bash` and `python` are run, each page's in their order.

A small model stands in for the shipped ones. Blocks marked `sh` and `py` need a cloud, a server, a download or too many
steps, and are only parsed.
"""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from test_links import PAGES, ROOT

from mrsearch_jax import Trainer, load_config
from mrsearch_jax.cli import main, make_parser
from mrsearch_jax.config import loading
from mrsearch_jax.tasks import relations

# The field that a block's function or tool is meant for.
PARTS = {"reward": "reward", "agent": "agent.name", "curriculum": "data.curriculum", "estimator": "credit.estimator"}
PARTS["group_reward"] = "group_reward"
# The small model spells real words, so its turns must be longer.
OWN_DATA = {"data.train": "", "data.eval": "", "data.corpus": "", "agent.turn_tokens": 32}
TOOLS = ("note", "shout")
SMALL_GAME = {"steps": 1, "warm_start.steps": 0, "questions_per_step": 1, "group_size": 2, "env.eval_tasks": 2}
# Bash expands a block's loops and braces, and these print each command in place of running it.
PRINT_COMMANDS = """
PATH=; exec 3>&1
python() { printf '%q ' "$@" >&3; echo >&3; }
mrsearch() { python mrsearch "$@"; }
head() { :; }
"""


def blocks(page, *languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(block):
    """The words after each `mrsearch`, up to a pipe, a comment or the line's end."""
    lines = re.findall(r"(?:^|\s)mrsearch ([^|&\n]*)", block.replace("\\\n", ""))
    return [shlex.split(re.sub(r"\s#.*", "", line)) for line in lines]


def run_bash(block, monkeypatch):
    """Runs `mrsearch` and Python scripts in this process, which has the stand-ins. Any other program is an error."""
    printed = subprocess.check_output(["bash", "-e"], input=PRINT_COMMANDS + block, text=True)
    assert printed
    for program, *words in map(shlex.split, printed.splitlines()):
        if program == "mrsearch":
            assert main(words) == 0, words
        else:
            monkeypatch.setattr(sys, "argv", [program, *words])
            runpy.run_path(str(ROOT / program), run_name="__main__")


def pages_with(*languages):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, *languages)], ids=lambda p: p.name)


@pages_with("sh", "py")
def test_what_cannot_run_here_has_valid_syntax_flags_and_configs(page):
    for language, block in blocks(page, "sh", "py"):
        if language == "py":
            compile(block, page.name, "exec")
            continue
        subprocess.run(["bash", "-n"], input=block, text=True, check=True)
        assert all((ROOT / file).is_file() for file in re.findall(r"(?:launch|benchmarks|examples)/[\w.]+", block))
        for words in commands(block.replace("$BIG", "http://127.0.0.1:9/v1#NAME")):
            fields = [word for word in words if word.startswith("--config.")]
            config = getattr(make_parser().parse_args([w for w in words if w not in fields]), "config", None)
            load_config("demo" if config in (None, "my_config.py") else config, fields)


@pytest.fixture(scope="module")
def stand_ins(warm_config):
    """The shipped configs that train on a CPU become the small run's, and each game's becomes one short step."""
    small = warm_config({"steps": 1, "reward": "em"}).to_dict()
    configs = {name: (small, {}) for name in ("demo", "fork")}
    configs |= dict.fromkeys(("smol", "smol_rl"), (small, OWN_DATA))
    configs["minesweeper_desk"] = load_config("minesweeper_desk").to_dict(), SMALL_GAME | {"mesh.data": 1}
    configs["guess"] = load_config("guess").to_dict(), SMALL_GAME | {"mesh.data": 1, "eval_every": 1}

    def run_file(path, real=loading.run_file):
        if path.parent == ROOT / "configs" and path.stem in configs:
            return SimpleNamespace(get_config=lambda: loading.make_config(*configs[path.stem]))
        return real(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "run_file", run_file)
        yield


@pytest.fixture(scope="module")
def clone(stand_ins, tmp_path_factory):
    """What the pages take for granted: the examples, the user's files, and the runs of `demo` and `smol`."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "examples", folder / "examples")
    passages, train, test = relations.generate()[:3]
    files = {"corpus": passages, "train": train[:40], "test": test[:4], "nq": test[4:8], "hotpotqa": test[8:12]}
    files |= {"2wiki_train": train[40:60], "2wiki_test": test[12:16]}
    for name, records in files.items():
        rows = (vars(record) | {"metadata": {"type": n % 2}} for n, record in enumerate(records))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["train", "--config=demo", "--workdir=runs/demo"]) == 0
        assert main(commands(blocks(ROOT / "docs/training.md", "bash")[0][1])[0]) == 0
    return folder


def take_a_step_with_its_parts(names):
    changes = {field: names[name] for name, field in PARTS.items() if name in names}
    if tools := [names[name] for name in TOOLS if name in names]:
        changes["agent.tools"] = ["search", *tools]
    if changes or "get_config" in names:
        config = names["get_config"]() if "get_config" in names else load_config("demo", changes)
        config.data.update(train="world:train", corpus="world:corpus")
        with Trainer(config) as trainer:
            row = trainer.step()
        assert np.isfinite(row["grad_norm"]) and row["tokens"] > 0


@pytest.mark.slow
@pages_with("bash", "python")
def test_the_rest_runs(page, clone, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(clone, tmp_path / "clone"))
    for language, block in blocks(page, "bash", "python"):
        if language == "bash":
            run_bash(block.replace("checkpoints/20", "checkpoints/0").replace("1 2 3 4 5 6", "1 2"), monkeypatch)
        else:
            Path("block.py").write_text(block := block.replace("seeds=(0, 1, 2), jobs=2", "seeds=(0,)"))
            exec(compile(block, str(Path("block.py").absolute()), "exec"), names := {"__name__": "block"})
            take_a_step_with_its_parts(names)
