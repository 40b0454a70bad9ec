"""A run records its code and its inputs, and never takes other ones for them in silence."""

import collections
import functools
import importlib
import json
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
from train.test_nothing_stale import QUESTIONS, write_questions
from train.test_python import weights
from whole_runs import CONFIG, train_command

from mrsearch_jax import Trainer, UserError, __version__, load_config, load_policy
from mrsearch_jax.cli import main
from mrsearch_jax.config import pickling
from mrsearch_jax.config.code import software
from mrsearch_jax.experiments import sweep

LATE = "def reward(prediction, golden):\n    from late_scoring import score\n    return score()\n"


@pytest.fixture
def late_helper(tmp_path, monkeypatch):
    """Writes a reward whose helper is imported only when it is called."""

    def write(score, folder=tmp_path):
        folder.mkdir(exist_ok=True)
        (folder / "idea.py").write_text(LATE)
        (folder / "late_scoring.py").write_text(f"def score(): return {score}\n")
        sys.modules.pop("late_scoring", None)
        importlib.invalidate_caches()
        monkeypatch.syspath_prepend(folder)
        return f"{folder}/idea.py:reward"

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    sys.modules.pop("late_scoring", None)


def run_json(folder):
    return json.loads((folder / "run.json").read_text())


def test_an_edited_helper_is_named_and_then_allowed_once(warm_config, late_helper, tmp_path):
    def resume(reward, **changes):
        with Trainer(warm_config({"reward": reward, "ppo.entropy_weight": 0.01, **changes}), run) as trainer:
            return trainer.step()["reward"]

    run, moved = tmp_path / "run", tmp_path / "moved"
    assert resume(late_helper(1)) == 1
    assert resume(late_helper("1  # moved, with a comment", moved)) == 1
    with pytest.raises(UserError, match=r"code differs .*moved/late_scoring\.py\. .*allow_code_change"):
        resume(late_helper(7, moved))
    assert resume(late_helper(7, moved), allow_code_change=True) == resume(late_helper(7, moved)) == 7
    (change,) = run_json(run)["code_changes"]
    assert (change["after_step"], change["accepted"]) == (2, [str(moved / "late_scoring.py")])
    assert "return 7" in (run / "code/late_scoring.py").read_text()
    assert "return 1" in (run / "code-until-3/late_scoring.py").read_text()


def test_a_newer_release_resumes_and_notes_it_but_an_edited_package_does_not(small_runs, tmp_path):
    def resume(version):
        stored = run_json(small_runs / "step_2")
        stored["software"] |= {"source": "another", "mrsearch-jax": version}
        (run / "run.json").write_text(json.dumps(stored))
        Trainer(load_config(CONFIG), run).close()

    run = shutil.copytree(small_runs / "step_2", tmp_path / "run")
    with pytest.raises(UserError, match="the source of mrsearch-jax itself"):
        resume(__version__)
    resume("0.1.5")
    assert run_json(run)["code_changes"][0]["software_before"]["mrsearch-jax"] == "0.1.5"
    assert run_json(run)["software"] == software()


def test_a_colleague_evaluates_from_the_runs_own_copy(warm_config, late_helper, tmp_path, monkeypatch, capsys):
    with Trainer(warm_config({"reward": late_helper(3, tmp_path / "mine")}), tmp_path / "run") as trainer:
        trainer.step()
    late_helper(5, tmp_path / "mine")  # the colleague has other files in that place
    monkeypatch.setenv("MRSEARCH_SIGNING_KEY", "of a colleague")
    command = ["eval", f"--model={tmp_path}/run", f"--out={tmp_path}/out", "--limit=2", "--config.eval_reward=true"]
    assert main(command) == 1 and main([*command, "--trust"]) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["mean"]["reward"] == 3
    assert results["software"]["mrsearch-jax"] == __version__ and results["software"]["jax"]
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out.endswith(f"mrsearch-jax {__version__}\n")


def test_a_step_hashes_nothing(warm_config, tmp_path, monkeypatch):
    with Trainer(warm_config({"checkpoint_every": 1}), tmp_path) as trainer, monkeypatch.context() as patch:
        patch.setattr(pickling, "digest", None)
        assert trainer.step()["step"] == 1 and trainer.evaluate()


class Novelty:
    def __init__(self):
        self.seen = collections.Counter()
        self.fails = False

    def __call__(self, question, trajectory):
        self.seen[len(question.question) % 2, "calls"] += 1
        assert not (self.fails and self.seen.total() > 50)
        return 0.0

    def state_dict(self):
        return {"seen": self.seen, "table": np.eye(2, dtype=np.int8)}

    def load_state_dict(self, state):
        assert state["table"].dtype == np.int8 and state["table"].tolist() == [[1, 0], [0, 1]]
        self.seen = collections.Counter(state["seen"])


def test_a_part_that_learns_is_saved_forked_and_rolled_back_with_the_state(warm_config, tmp_path):
    with Trainer(warm_config({"reward": (first := Novelty())}), tmp_path) as trainer:
        trainer.step()
        counted = first.seen.copy()
        fork = trainer.fork()
        fork.step()
        assert (first.seen, fork.config.reward.seen.total()) == (counted, 80)
        first.fails = True
        with pytest.raises(UserError):
            trainer.step()
        first.fails = False
        assert first.seen == counted and counted.total() == 40
    for part in (first, Novelty()):  # in this process, and as in a new one
        Trainer(warm_config({"reward": part}), tmp_path).close()
        assert part.seen == counted


def test_each_run_of_a_sweep_has_fresh_parts_and_an_edit_trains_anew(small_runs, late_helper, tmp_path):
    def rewards(grid):
        changes = {"model": str(small_runs / "warm"), "warm_start.steps": 0, "steps": 1}
        changes |= {"data.eval": write_questions(tmp_path / "q.jsonl", QUESTIONS[:1])}
        results = sweep(CONFIG, grid, tmp_path / "sweep", seeds=[0], changes=changes)
        return [result.metrics[-1]["reward"] for result in results], results

    (tmp_path / "counting.py").write_text(
        "import threading\nCALLS, LOCK = [], threading.Lock()\n"
        "def reward(prediction, golden):\n    with LOCK:\n        CALLS.append(1)\n        return len(CALLS)\n"
    )
    found, results = rewards(
        {"gamma": [0.5, 1.0], "reward": [f"{tmp_path}/counting.py:reward"], "silence_may_pay": [1]}
    )
    assert found == [20.5, 20.5]  # the mean of 1 to 40
    assert json.loads((tmp_path / results[0].workdir / "run.json").read_text())["config"]["reward"].endswith(
        ".py:reward"
    )
    assert rewards({"reward": [late_helper(1)]})[0] == [1]
    assert rewards({"reward": [late_helper(5)]})[0] == [5]


def lazy_teacher(play, tags, rng, answer):
    return f"<answer> {answer}{play.options.suffix}</answer>"


def test_a_sweep_repeats_its_warm_start_only_for_an_option_that_it_reads(small_runs, tmp_path):
    changes = {"model": str(small_runs / "warm"), "warm_start.steps": 1, "steps": 0}
    changes |= {"data.eval": write_questions(tmp_path / "q.jsonl", QUESTIONS[:1])}
    changes |= {"warm_start.teacher": functools.partial(lazy_teacher, answer="Lonok")}
    for prices in ([0.1, 0.2], [0.3]):
        sweep(CONFIG, {"options.suffix": ["", "s"], "options.price": prices}, tmp_path, seeds=[0], changes=changes)
    starts = [run_json(folder)["config"]["options"]["suffix"] for folder in (tmp_path / "warm-starts").iterdir()]
    assert sorted(starts) == ["", "s"]


def test_an_edited_teacher_or_file_of_traces_is_another_run(warm_config, tmp_path):
    def start(name, text):
        (tmp_path / name.partition(":")[0]).write_text(text)
        changes = {"warm_start.steps": 1, "warm_start.teacher": f"{tmp_path}/{name}"}
        Trainer(warm_config(changes), tmp_path / f"run-{name[0]}").close()

    teacher = "def teach(play, tags, rng): return '<answer> Lonok</answer>'"
    start("own.py:teach", teacher)
    with pytest.raises(UserError, match=r"code differs .*own\.py"):
        start("own.py:teach", teacher.replace("Lonok", "Firak"))
    messages = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "<answer> Lonok</answer>"}]
    start("traces.jsonl", traces := json.dumps({"messages": messages}))
    with pytest.raises(UserError, match="holds another run: the warm start's traces"):
        start("traces.jsonl", traces.replace("Lonok", "Firaks"))


def test_a_reference_model_that_has_trained_on_is_refused(warm_config, small_runs, tmp_path):
    teacher = shutil.copytree(small_runs / "step_2", tmp_path / "teacher")
    config = warm_config({"reference_model": str(teacher), "ppo.kl_weight": 0.1})
    for _ in range(2):
        Trainer(config, tmp_path / "run").close()
    shutil.copytree(small_runs / "finished/checkpoints/5", teacher / "checkpoints/5")
    with pytest.raises(UserError, match="holds another run: the weights of reference_model"):
        Trainer(config, tmp_path / "run")


def test_a_finished_run_refuses_another_corpus(small_runs, tmp_path, capsys):
    run = shutil.copytree(small_runs / "finished", tmp_path / "run")
    (tmp_path / "junk.jsonl").write_text('{"id": "1", "title": "x", "text": "nothing"}\n')
    assert main(train_command(run, f"--config.data.corpus={tmp_path}/junk.jsonl")) == 1
    assert "held-out EM" not in capsys.readouterr().out


def test_held_out_questions_among_the_training_questions_are_counted(warm_config, tmp_path):
    train, test = (
        write_questions(tmp_path / "a.jsonl", QUESTIONS[:5]),
        write_questions(tmp_path / "b.jsonl", QUESTIONS[2:]),
    )
    with pytest.warns(RuntimeWarning, match="3 of the 6 held-out questions of b are also training questions"):
        Trainer(warm_config({"data.train": train, "data.eval": test})).close()


def test_a_config_in_place_of_a_runs_own_names_the_settings_that_it_drops(warm_config, tmp_path, capsys):
    Trainer(warm_config({"agent.top_k": 1, "agent.memory": "last"}), tmp_path).close()
    load_policy(tmp_path, {"agent.memory": "none"}, config=CONFIG).close()
    assert "changes agent.top_k (1 in the run, 2 here). To keep" in capsys.readouterr().err


def test_an_interrupted_warm_start_goes_on_where_it_was(warm_config, tmp_path):
    def teacher(play, tags, rng):
        taught.append(play.question.id)
        if len(taught) == stop_at[0]:
            raise KeyboardInterrupt
        return f"<answer> {play.question.golden_answers[0]}</answer>"

    def start(stop, folder):
        taught.clear()
        stop_at[:] = [stop]
        return Trainer(warm_config({"warm_start.steps": 6, "warm_start.teacher": teacher}), folder)

    taught, stop_at = [], [0]
    with mock.patch.object(pickling, "digest", lambda *_, **__: pickling.Digest("same", ())):
        expected, all_lessons = weights(start(0, None)), list(taught)
        with pytest.raises(KeyboardInterrupt):
            start(4 * 8 + 1, tmp_path)  # in the fifth batch
        with start(0, tmp_path) as resumed:
            np.testing.assert_array_equal(weights(resumed), expected)
    assert taught == all_lessons[4 * 8 :] and not (tmp_path / "warm-start").exists()
