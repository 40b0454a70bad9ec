"""Environments in worker processes, and the example that adapts other people's."""

import json
import os
import random
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from endpoint import endpoint

from mrsearch_jax.cli import main
from mrsearch_jax.config import load_config
from mrsearch_jax.data import Question
from mrsearch_jax.errors import UserError
from mrsearch_jax.tasks import make_task

EXAMPLE = Path(__file__).parents[2] / "examples" / "gymnasium_games.py"
DICE = """
    import os, random, sys, time
    from pathlib import Path
    import numpy as np
    from mrsearch_jax.envs import Step

    class Dice:
        needs_processes, rules = True, "Roll."

        def __init__(self, fuse=""):
            self.resets, self.fuse = 0, fuse
            random.random()  # which a reused instance does not draw again

        def reset(self, task):
            self.resets += 1
            self.choices = ["roll", "who"]
            return "Ready."

        def step(self, action):
            if self.fuse and Path(self.fuse).exists():
                action = "crash"
            faults = {"crash": lambda: os._exit(9), "exit": sys.exit, "hang": lambda: time.sleep(99)}
            faults.get(action, lambda: 1 / (action != "raise"))()
            if action == "who":
                return Step(f"{os.getpid()} {self.resets}")
            return Step(f"{random.randrange(1000)} {np.random.randint(1000)}")

        def teach(self, endings, rng):
            return str(rng.random())
"""


@pytest.fixture
def dice(tmp_path):
    (file := tmp_path / "dice.py").write_text(textwrap.dedent(DICE))
    return f"{file}:Dice"


@contextmanager
def games(name, **fields):
    config = load_config("minesweeper", {"env.name": name, "env.options": "", "env.harder": "", **fields})
    with (task := make_task(config)).opened(Path()):
        yield lambda number: task.new_game(Question(str(number), "", ()))


def test_each_instance_has_the_global_generators_to_itself(dice):
    import numpy as np

    def alone(task):
        ours, numpys = random.Random(task), np.random.RandomState(task)
        return [f"{ours.randrange(1000)} {numpys.randint(1000)}" for _ in range(5)]

    def play(game):
        game.restart()
        return [game.step("roll").observation for _ in range(5)]

    with games(dice, **{"env.processes": 2}) as new_game, ThreadPoolExecutor(6) as threads:
        players = [new_game(task) for task in range(6)]
        for _ in range(2):
            assert list(threads.map(play, players)) == [alone(task) for task in range(6)]
        assert players[0].choices == "roll, who"
        rng, same = random.Random(1), random.Random(1)
        assert [players[0].teach([], rng) for _ in range(2)] == [str(same.random()) for _ in range(2)]
        processes = {int(game.step("who").observation.split()[0]) for game in players}
    assert len(processes - {os.getpid()}) == 2
    for process in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


def test_an_instance_is_reused_once_its_rollout_has_ended(dice):
    with games(dice, **{"env.processes": 1}) as new_game:  # opening resets one instance
        resets = []
        for task in range(3):
            with closing(new_game(task)) as game:
                game.restart()
                resets.append(game.step("who").observation.split()[1])
        assert resets == ["2", "3", "4"]
        with pytest.raises(UserError, match="after its rollout had ended"):
            game.step("roll")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("crash", "in task 7, ended its worker process"),
        ("exit", r"(?s)in task 7, raised an exception.*SystemExit"),
        ("hang", "in task 7, passed the time limit of config.code_timeout, 3 s"),
        ("raise", r"(?s)in task 7, raised an exception.*line 23, in step.*ZeroDivisionError"),
    ],
)
def test_a_fault_names_its_task_even_to_the_other_games_of_its_worker(dice, action, message):
    with games(dice, **{"env.processes": 1, "code_timeout": 3.0}) as new_game:
        faulty, other = new_game(7), new_game(8)
        faulty.restart()
        other.restart()
        with pytest.raises(UserError, match=message):
            faulty.step(action)
        if action in ("raise", "exit"):
            assert other.step("roll").valid
        else:
            with pytest.raises(UserError, match=message):
                other.step("roll")


@pytest.mark.slow
def test_the_steps_before_a_crash_are_saved(dice, tmp_path, capsys, monkeypatch):
    from train.test_games import SMALL, flags
    from whole_runs import before_each_step

    fuse, run = tmp_path / "fuse", tmp_path / "run"
    fields = SMALL | {"env.name": dice, "env.options": f"fuse={fuse}", "steps": 3}
    before_each_step(monkeypatch, lambda step: step == 2 and fuse.touch())
    assert main(["train", "--config=minesweeper", f"--workdir={run}", *flags(fields)]) == 1
    assert capsys.readouterr().err.count("ended its worker process") == 1
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    assert last in (1, 2) and (run / "checkpoints" / str(last)).is_dir()


def test_the_example_plays_textarena_with_one_secret_for_each_task():
    def bisect(game):
        assert "between 1 and 20" in game.restart()
        low, high = 1, 20
        while not (step := game.step(f"[{(guess := (low + high) // 2)}]")).done:
            low, high = (guess + 1, high) if "higher" in step.observation else (low, guess - 1)
        assert step.success and step.reward == 1
        return guess

    with games(f"{EXAMPLE}:TextArenaGame") as new_game, ThreadPoolExecutor(8) as threads:
        players = [new_game(task) for task in range(8)]
        for _ in range(2):
            assert list(threads.map(bisect, players)) == [random.Random(task).randint(1, 20) for task in range(8)]
        players[0].restart()
        lost = [players[0].step("no number") for _ in range(2)][-1]
        assert lost.done and not lost.success


MILL = """
    import asyncio, multiprocessing, subprocess, sys, time
    from mrsearch_jax.envs import Step

    def square(number):
        return number * number

    class Mill:
        rules = "Wait."

        def __init__(self, diary):
            self.diary = diary
            self.write("made")

        def write(self, word):
            with open(self.diary, "a") as file:
                print(word, file=file)

        async def reset(self, task):
            return await asyncio.sleep(0, "Ready.")

        def step(self, action):
            if action == "pool":
                with multiprocessing.Pool(1) as pool:  # leaving it sends SIGTERM
                    return Step(str(pool.map(square, [2, 3])))
            if action == "stop":
                child = multiprocessing.Process(target=time.sleep, args=(99,))
                child.start()
                child.terminate()
                child.join()
                program = subprocess.Popen(["sleep", "99"])
                program.terminate()
                return Step(f"{child.exitcode} {program.wait()}")
            if action == "abandon":
                return Step(str(subprocess.Popen(["sleep", "99"]).pid))
            return Step(str(1 / (action != "raise")))

        def close(self):
            self.write("closed")
"""


@pytest.fixture
def mill(tmp_path):
    (tmp_path / "mill.py").write_text(textwrap.dedent(MILL))
    return {"env.name": f"{tmp_path}/mill.py:Mill", "env.options": f"diary={tmp_path}/diary", "env.harder": ""}


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize(("action", "status"), [("wait", 0), ("raise", 1)])
def test_every_instance_is_closed_once(mill, tmp_path, processes, action, status):
    fields = mill | {"env.processes": processes, "env.eval_tasks": 3, "eval_episodes": 1, "agent.max_turns": 1}
    flags = [f"--config.{name}={value}" for name, value in (fields | {"hosted.concurrency": 1}).items()]
    with endpoint(lambda _: f"<action>{action}</action>") as server:
        assert main(["eval", "--config=minesweeper", f"--model={server.model}", *flags]) == status
    # One is made to check the class. On threads, each is closed as its rollout ends; a process reuses the first.
    made = 1 if processes else 2 if status else 4
    assert (tmp_path / "diary").read_text().split() == ["made", "closed"] * made


def test_an_environment_in_a_worker_starts_and_stops_processes_and_leaves_none(mill):
    def is_running(pid):
        status = Path(f"/proc/{pid}/stat")
        return status.exists() and ") Z " not in status.read_text()

    with games(mill["env.name"], **mill, **{"env.processes": 1, "code_timeout": 30.0}) as new_game:
        game = new_game(0)
        game.restart()
        assert [game.step(action).observation for action in ("pool", "stop")] == ["[4, 9]", "-15 -15"]
        abandoned = game.step("abandon").observation
    deadline = time.monotonic() + 30
    while is_running(abandoned):
        assert time.monotonic() < deadline
        time.sleep(0.01)
