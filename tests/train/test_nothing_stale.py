"""A compiled step, a run or a score is reused only if it is known to be the same."""

import argparse
import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import pytest

from mrsearch_jax import Trainer, UserError, declare, load_policy
from mrsearch_jax.agents.mr_search import mr_search
from mrsearch_jax.cli import main
from mrsearch_jax.experiments import compare
from mrsearch_jax.tasks import relations

QUESTIONS = relations.generate()[2][:8]
ARGS = argparse.Namespace(scale=1.0)


def write_questions(file, questions, answer=None):
    rows = [{"question": each.question, "answer": answer or each.golden_answers[0]} for each in questions]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def advantages(trainer):
    return {call.advantage for group in trainer.rollout() for each in group for call in each.turns()}


def test_a_traced_part_sees_the_values_of_now(warm_config, monkeypatch, tmp_path):
    def estimator(records, config):
        return jnp.full(records.tokens.shape, ARGS.scale * float((tmp_path / "factor").read_text()))

    (tmp_path / "factor").write_text("1")
    with Trainer(warm_config({"credit.estimator": estimator})) as trainer:
        assert advantages(trainer) == {1}
        assert trainer.fork({"gamma": 0.5})._compiled_step.program is trainer._compiled_step.program
        monkeypatch.setattr(ARGS, "scale", 100.0)
        assert advantages(trainer.fork()) == {100}
        (tmp_path / "factor").write_text("2")  # which no pickle of it holds
        assert trainer.fork()._compiled_step.program.digest() != trainer._compiled_step.program.digest()
        monkeypatch.setattr(ARGS, "scale", 1.0)
        assert trainer.fork()._compiled_step.program is not trainer._compiled_step.program


def priced(prediction, golden_answers, weights):
    return weights["call"]


def test_a_resume_refuses_other_values_in_a_part(warm_config, tmp_path):
    def config(price):
        return warm_config({"reward": functools.partial(priced, weights={"call": price})})

    Trainer(config(1), tmp_path).close()
    Trainer(config(1), tmp_path).close()
    with pytest.raises(UserError, match=r"config\.reward, or a value that it holds"):
        Trainer(config(2), tmp_path)


@pytest.mark.parametrize("reads_steps", [True, False])
def test_a_run_grows_longer_only_if_its_schedule_does_not_read_the_steps(warm_config, tmp_path, reads_steps):
    def schedule(steps_done, config):
        return 1 - steps_done / (config.steps if reads_steps else config.gamma)

    Trainer(warm_config({"optimizer.schedule": schedule, "steps": 2}), tmp_path).close()
    longer = warm_config({"optimizer.schedule": schedule, "steps": 4})
    if reads_steps:
        with pytest.raises(UserError, match=r"reads config\.steps"):
            Trainer(longer, tmp_path)
    else:
        Trainer(longer, tmp_path).close()
    assert json.loads((tmp_path / "run.json").read_text())["config"]["steps"] == (2 if reads_steps else 4)


def test_a_fork_reads_its_questions_again_and_keeps_other_scores_apart(warm_config, tmp_path):
    train, test = (write_questions(tmp_path / name, QUESTIONS[:4]) for name in ("train.jsonl", "test.jsonl"))
    with Trainer(warm_config({"data.train": train, "data.eval": test})) as trainer:
        trainer.evaluate()
        write_questions(tmp_path / "train.jsonl", QUESTIONS[4:])
        fork = trainer.fork({"data.train": train})
        assert {group[0].question.question for group in fork.rollout()} == {each.question for each in QUESTIONS[4:]}
        assert "eval/em" in fork.metrics[0]
        (row,) = trainer.fork({"data.eval": train}).metrics
        assert "eval/em" not in row and row["eval-until-0/em"] == trainer.metrics[0]["eval/em"]


def test_a_fork_applies_a_change_of_the_engine_or_the_mesh(warm_config):
    with Trainer(warm_config()) as trainer:
        changes = {"engine.split_rows": True, "mesh.model": 2}
        policy = trainer.fork(changes)._compiled_step.models["policy"]
        assert policy.backend.split_rows
        assert len(policy.layers.query[...].sharding.device_set) == 2
        before = trainer._compiled_step.models["policy"].layers.query[...]
        assert policy.layers.query[...].tolist() == before.tolist()


def test_threads_that_step_one_trainer_take_turns(warm_config):
    with Trainer(warm_config()) as trainer, ThreadPoolExecutor(2) as pool:
        assert sorted(row["step"] for row in pool.map(lambda _: trainer.step(), range(2))) == [1, 2]


@declare(scores=["reference"])
def scoring_agent(play):
    yield from mr_search(play)


def test_a_late_fork_keeps_the_policy_that_it_began_with_as_its_reference(warm_config, tmp_path):
    with Trainer(warm_config({"keep_checkpoints": 1, "checkpoint_every": 1})) as trainer:
        trainer.step()
        began = trainer._compiled_step.models["policy"].layers.query[...].tolist()
        with trainer.fork(workdir=tmp_path / "plain") as fork:
            fork.step(), fork.step()
        trainer.fork({"agent.name": scoring_agent}, tmp_path / "scoring").close()
    for name in ("plain", "scoring"):
        with load_policy(tmp_path / name, {"agent.name": scoring_agent}) as policy:
            assert policy._eval_model._models["reference"].layers.query[...].tolist() == began


@pytest.fixture
def run(warm_config, tmp_path):
    """A run with files of its own, which has taken a step."""
    passages = [json.dumps(vars(passage)) + "\n" for passage in relations.generate()[0]]
    (tmp_path / "corpus.jsonl").write_text("".join(passages))
    files = {"data.eval": write_questions(tmp_path / "test.jsonl", QUESTIONS[:1], "nobody")}
    with Trainer(warm_config(files | {"data.corpus": str(tmp_path / "corpus.jsonl")}), tmp_path / "run") as trainer:
        trainer.step()
    return tmp_path / "run"


def test_compare_scores_again_after_the_test_file_is_corrected(run):
    assert compare(run, run)["mean"]["first"] == 0
    written = (scores := run / "eval-step-1/results.json").stat().st_mtime_ns
    assert compare(run, run)["mean"]["first"] == 0 and scores.stat().st_mtime_ns == written
    answer = json.loads((run / "eval-step-1/trajectories.jsonl").read_text())["answer"]
    write_questions(run.with_name("test.jsonl"), QUESTIONS[:1], answer)
    assert compare(run, run)["mean"]["first"] == 1


def test_compare_takes_a_workdir_for_its_last_step_and_names_how_it_was_trained(run, warm_config):
    assert main(["eval", f"--model={run}/checkpoints/0", f"--out={run}"]) == 0
    changes = {
        "credit.estimator": "grpo",
        "episodes": 1,
        "eval_episodes": 2,
        "data.eval": str(run.with_name("test.jsonl")),
    }
    Trainer(warm_config(changes), other := run.with_name("other")).close()
    assert {"credit.estimator", "episodes", "checkpoint"} <= set(compare(run, other)["different_settings"])
    assert json.loads((run / "eval-step-1/results.json").read_text())["settings"]["checkpoint"] == 1


def test_eval_searches_the_corpus_as_it_is_now(run, tmp_path):
    def seen(out):
        flags = [f"--config.data.corpus={tmp_path / 'corpus.jsonl'}", "--config.data.eval=world:test", "--limit=8"]
        assert main(["eval", f"--model={run}", f"--out={tmp_path / out}", *flags]) == 0
        return (tmp_path / out / "trajectories.jsonl").read_text(), (tmp_path / out / "index").exists()

    text, indexed = seen("before")
    assert " of " in text and not indexed
    (tmp_path / "corpus.jsonl").write_text((tmp_path / "corpus.jsonl").read_text().replace(" of ", " off "))
    text, indexed = seen("after")
    assert " off " in text and " of " not in text and indexed


def test_a_resume_that_omits_keep_best_keeps_the_best(warm_config, tmp_path, monkeypatch):
    scores = iter([0.1, 0.9, 0.2, 0.2, 0.2])
    monkeypatch.setattr("mrsearch_jax.train.trainer.held_out_metrics", lambda *_: ({"eval/em": next(scores)}, []))
    fields = {"eval_every": 1, "checkpoint_every": 1, "keep_checkpoints": 1}
    for more in ({"keep_best": "eval/em", "steps": 2}, {"steps": 3}, {"keep_best": "-eval/em", "steps": 4}):
        with Trainer(warm_config(fields | more), tmp_path) as trainer:
            trainer.train()
        assert (tmp_path / "checkpoints/1").exists()


def test_a_refused_continuation_leaves_no_copy(small_runs, tmp_path, capsys):
    source = shutil.copytree(small_runs / "step_2", tmp_path / "source")
    assert main(["train", f"--continue-from={source}", f"--workdir={tmp_path / 'new'}", "--config.gamma=0.1"]) == 1
    said = capsys.readouterr().err
    assert f"{source} holds another run: gamma" in said and "new workdir" not in said
    assert not (tmp_path / "new").exists()
