"""Games through the command line, and what a user is told about a faulty environment."""

import json
import random
from pathlib import Path

import pytest
from shop import write_catalogue
from toys import SMOL
from transformers import AutoTokenizer

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.agents.teachers import demonstrate
from mrsearch_jax.cli import main
from mrsearch_jax.config import load_config
from mrsearch_jax.errors import UserError
from mrsearch_jax.tasks.games import GameTask
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.formats import read_trajectories

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "combination_lock.py"
SMALL = {
    **{"model": "tiny", "steps": 1, "questions_per_step": 2, "group_size": 3, "episodes": 2, "deterministic": True},
    **{"mesh.data": 1, "mesh.model": 1, "engine.slots": 4, "engine.remat": False, "env.harder": ""},
    **{"env.eval_tasks": 0, "agent.max_turns": 2, "agent.turn_tokens": 6, "ppo.mini_batch_calls": 16},
    # The tiny model spells the rules in bytes, which would take most of the time.
    **{"context_tokens": 128, "env.prompt_play": "{observation}", "env.prompt_reflect": "{outcome}{observation}"},
}


def flags(fields):
    return [f"--config.{name}={value}" for name, value in fields.items()]


def train(config, workdir, fields):
    return main(["train", f"--config={config}", f"--workdir={workdir}", *flags(SMALL | fields)])


def metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def logged(workdir, step=1):
    return [trajectory for _, trajectory in read_trajectories(workdir / "trajectories" / f"{step:06}.jsonl")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "begins"), [("sokoban", "0: # #"), ("minesweeper", "Row 1:"), ("webshop", "Instruction:")]
)
def test_each_paper_config_trains(tmp_path, game, begins):
    fields = (
        {"env.catalogue": write_catalogue(tmp_path), "deterministic": False, "context_tokens": 256}
        if game == "webshop"
        else {}
    )
    assert train(game, tmp_path / "run", fields) == 0
    row, trajectories = metrics(tmp_path / "run")[-1], logged(tmp_path / "run")
    assert row["updates"] == 2 and row["grad_norm"] > 0 and row["log_prob_gap_max"] < 1e-3
    assert row["overflow_share"] == row["skipped_updates"] == 0
    # Random weights write no action, which has its price in each game.
    assert row["reward"] == pytest.approx({"sokoban": -0.2, "minesweeper": -2, "webshop": 0}[game])
    assert len(trajectories) == 6 and len({trajectory.question for trajectory in trajectories}) == 2
    for trajectory in trajectories:
        assert trajectory.question.question.startswith(begins)
        assert [turn.action for turn in trajectory.turns()] == ["invalid"] * 2 + ["reflect"] + ["invalid"] * 2


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 60


@pytest.mark.slow
def test_the_example_trains_until_an_exception_in_it_stops_the_run_cleanly(tmp_path, capsys):
    file, workdir = tmp_path / "mine.py", tmp_path / "run"
    file.write_text(f"""{EXAMPLE.read_text()}

class Jamming(Lock):
    def step(self, action):
        if __import__("pathlib").Path({str(workdir / "checkpoints" / "1")!r}).exists():
            return self.jam()
        return super().step(action)

    def jam(self):
        raise RuntimeError("the lock jammed")
""")
    fields = {
        "env.name": f"{file}:Jamming",
        "env.options": "highest=4",
        "env.harder": "highest=9",
        "env.eval_tasks": 12,
    }
    fields |= {"steps": 2, "checkpoint_every": 1, "group_size": 4}
    fields |= {"warm_start.steps": 30, "warm_start.learning_rate": 1e-2, "engine.micro_batch_tokens": 256}
    kept = ("mesh.data", "engine.slots", "questions_per_step", "agent.max_turns")
    arguments = flags({name: SMALL[name] for name in kept} | fields)
    assert main(["train", "--config=minesweeper_desk", f"--workdir={workdir}", *arguments]) == 1

    error = capsys.readouterr().err.partition("mrsearch: error: ")[2]
    assert error.startswith(f"{file}:Jamming, in task ") and error.endswith("RuntimeError: the lock jammed\n")
    assert error.count("File ") == error.count(f'File "{file}"') == 2
    assert Workdir(workdir).latest_step() == 1
    before, trained = metrics(workdir)
    assert before["eval/Jamming/em"] > 0 and "eval/Jamming highest=9/em" in before
    assert trained["success"] > 0 and trained["invalid_share"] < 0.5
    assert any(turn.reward == 10 and turn.advantage > 0 for t in logged(workdir) for turn in t.turns())


def test_data_sets_of_held_out_tasks():
    task = GameTask(load_config("minesweeper", flags({"env.harder": "mines=4; size=8,mines=9", "env.eval_tasks": 5})))
    held_out = task.held_out(3)
    assert list(held_out) == ["minesweeper", "minesweeper mines=4", "minesweeper size=8,mines=9"]
    assert [len(questions) for questions in (*held_out.values(), task.held_out(0)["minesweeper"])] == [3, 3, 3, 5]
    assert [task.new_game(questions[0]).restart().count("Row") for questions in held_out.values()] == [6, 6, 8]
    assert set(held_out["minesweeper"]).isdisjoint(task.training_questions())
    assert GameTask(load_config("minesweeper", flags({"env.eval_tasks": 0}))).held_out(0) == {}


def test_sparse_rewards_and_numpy_values(tmp_path):
    game = own_game(tmp_path, "Step('x', np.float32(3), success=np.bool_(action == 'win'))", {"env.sparse_rewards": 1})
    game.restart()
    assert json.dumps([(s.reward, s.done, s.success) for s in map(game.step, ["no", "win"])]) == (
        "[[0.0, false, false], [10.0, true, true]]"
    )


def own_game(folder, step="Step('x')", fields=None, reset="'start'"):
    (folder / "own.py").write_text(
        "import random, numpy as np\nfrom mrsearch_jax.envs import Step\nclass Own:\n rules = ''\n"
        f" def reset(self, task): return {reset}\n def step(self, action): return {step}\n"
    )
    task = GameTask(
        load_config(
            "minesweeper",
            flags({"env.name": f"{folder}/own.py:Own", "env.options": "", "env.harder": ""} | (fields or {})),
        )
    )
    return task.new_game(task.held_out(1)["Own"][0])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"step": "('x', 1, True, {})"}, "step must return a mrsearch_jax.envs.Step, not"),
        ({"step": "Step(np.zeros(2))"}, "observation must be text"),
        ({"step": "Step('x', float('nan'))"}, "reward must be a number"),
        ({"step": "Step('x', 1e39)"}, "reward must be a number"),
        ({"step": "Step('x', done='no')"}, "done must be True or False, not 'no'"),
        ({"step": "Step('x', anchor=[1])"}, "anchor must be text"),
        ({"reset": "None"}, "reset must return the first observation"),
        ({"reset": "str(random.random())"}, "did not restart exactly"),
        ({"reset": "1 / 0"}, '(?s)own.py", line 5, in reset.*ZeroDivisionError'),
        ({}, "has no method teach"),
    ],
)
def test_a_breach_of_the_protocol_is_named(tmp_path, fault, message):
    game = own_game(tmp_path, **fault)
    with pytest.raises(UserError, match=message):
        game.restart(), game.restart(), game.step("go"), game.teach([], None)


@pytest.mark.parametrize(
    ("config", "fields", "message"),
    [
        (
            "minesweeper",
            {"env.name": "chess"},
            "config.env.name must be sokoban, minesweeper, guess, webshop, alfworld, or",
        ),
        ("minesweeper", {"env.name": "absent.py:Game"}, "there is no file absent.py"),
        ("minesweeper", {"env.name": "argparse:Namespace"}, "is not an environment: it has no method reset"),
        ("minesweeper", {"env.memory": "all"}, "config.env.memory must be one of"),
        ("minesweeper", {"env.options": "size 6"}, "config.env.options must be distinct NAME=VALUE pairs"),
        (
            "minesweeper",
            {"env.harder": "bombs=3"},
            "config.env.harder does not suit minesweeper: .*'bombs'.* size, mines",
        ),
        ("minesweeper", {"env.prompt_play": "Go on."}, "config.env.prompt_play must contain"),
        ("sokoban", {"env.harder": "boxes=50"}, "option boxes must be a whole number from 1 to 4, not 50"),
        ("webshop", {}, "--config.env.catalogue=FILE"),
        ("webshop", {"env.catalogue": "absent.json"}, "absent.json: no such file"),
    ],
)
def test_a_mistaken_config_is_refused_before_any_model_is_loaded(tmp_path, config, fields, message):
    with pytest.raises(UserError, match=message), GameTask(load_config(config, flags(fields))).opened(tmp_path):
        pass


@pytest.mark.parametrize("game", ["sokoban", "minesweeper", "webshop"])
def test_the_paper_prompts_give_the_rules_and_the_start_and_fit(tmp_path, game):
    config = load_config(f"{game}:both", flags({"env.catalogue": write_catalogue(tmp_path)}))
    task, chat = GameTask(config), Chat(AutoTokenizer.from_pretrained(SMOL))
    with task.opened(tmp_path):
        for question in task.training_questions()[:3]:
            start = (fresh := task.new_game(question)).restart()
            for call in demonstrate(task.rollout_spec(chat, "warm start"), task.teacher, question, random.Random(0)):
                prompt = chat.decode(call.request.context)
                assert fresh.rules in prompt and start in prompt and "{" not in prompt
                assert call.request.max_tokens == 1024 and not call.invalid
