"""ALFWorld on its real games."""

import importlib.util
import json
import random
import shutil
import tarfile
from pathlib import Path

import pytest
from train.test_games import SMALL, flags, logged, metrics
from whole_runs import checkpoint

from mrsearch_jax.cli import main
from mrsearch_jax.config import load_config
from mrsearch_jax.envs.alfworld import KINDS, find_games
from mrsearch_jax.errors import UserError
from mrsearch_jax.tasks import make_task


@pytest.fixture(scope="module")
def catalogue(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alfworld")
    with tarfile.open(real_data / "alfworld" / "games.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALFWORLD_DATA", str(folder))  # or importing the package makes a folder in the home
        yield folder


@pytest.fixture
def as_if_installed(monkeypatch):
    """Only the slow tests have the package, and listing games does not need it."""
    find_spec = importlib.util.find_spec
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *rest: name == "alfworld" or find_spec(name, *rest))


def task_for(catalogue, **fields):
    return make_task(
        load_config("alfworld", {"env.catalogue": str(catalogue), "env.options": "train=valid_train"} | fields)
    )


def test_the_splits_have_their_official_sizes_and_two_kinds_are_never_trained_on(catalogue, as_if_installed):
    assert sum(map(len, find_games(catalogue / "json_2.1.1" / "valid_seen").values())) == 140
    task = task_for(catalogue)
    sizes = {kind: len(questions) for kind, questions in task.held_out(0).items()}
    assert sizes == {"Pick": 24, "Look": 18, "Clean": 31, "Heat": 23, "Cool": 21, "Pick2": 17}
    trained = {question.question.split("-")[0] for question in task.training_questions()}
    assert trained == {KINDS[kind] for kind in ("Pick", "Look", "Clean", "Heat")}


def test_one_message_says_what_is_missing(tmp_path, monkeypatch, as_if_installed):
    with pytest.raises(UserError, match=r"^to play ALFWorld, fetch its games with `alfworld-download`.*valid_train"):
        task_for(tmp_path).training_questions()
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install -e '.\[alfworld\]'`, then fetch"):
        task_for(tmp_path).training_questions()


@pytest.mark.slow
def test_the_planner_wins_in_either_wording_and_a_wrong_command_changes_nothing(catalogue):
    task = task_for(catalogue, **{"env.processes": 1})
    with task.opened(Path()):
        game = task.new_game(task.held_out(1)["Pick"][0])
        for reword in (str, lambda action: action.replace("put ", "Move ").replace(" in/on ", " to ")):
            assert "Your task is to:" in game.restart() and "go to" in game.choices
            assert game.step("fly away").observation == "Nothing happens."
            rewards = []
            while not any(rewards) and len(rewards) < 8:
                rewards.append((step := game.step(reword(game.teach([], random.Random(0))))).reward)
            assert step.success and sum(rewards) == 10


@pytest.mark.slow
def test_a_small_model_trains_on_real_games_and_resumes_exactly(catalogue, tmp_path):
    fields = SMALL | {"env.catalogue": catalogue, "env.options": "train=valid_train", "env.train_tasks": 4}
    fields |= {"questions_per_step": 1, "group_size": 2, "context_tokens": 1024, "agent.turn_tokens": 24}
    fields |= {"agent.max_turns": 1, "env.prompt_play": "{observation}", "env.prompt_reflect": "{observation}"}
    fields |= {"steps": 2, "checkpoint_every": 1}

    def train(name):
        return main(["train", "--config=alfworld", f"--workdir={tmp_path / name}", *flags(fields)])

    assert train("whole") == 0
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/checkpoints/2")
    assert train("resumed") == 0
    assert metrics(tmp_path / "whole")[-1]["grad_norm"] > 0
    assert "Your task is to:" in logged(tmp_path / "whole")[0].question.question
    whole, resumed = (checkpoint(tmp_path / name, 2) for name in ("whole", "resumed"))
    assert all((whole[name] == resumed[name]).all() for name in whole)
    assert json.loads((tmp_path / "whole" / "run.json").read_text())["config"]["env"]["name"] == "alfworld"
