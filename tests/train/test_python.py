"""`Trainer` and `load_policy`, as a notebook uses them."""

import contextlib
import itertools
import os
import shutil
import signal
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from whole_runs import CONFIG, json_lines, metrics

from mrsearch_jax import Trainer, UserError, load_config, load_policy
from mrsearch_jax.rl import turn_advantages
from mrsearch_jax.runtime.threads import stop_requested
from mrsearch_jax.step.handle import _ShardCalls
from mrsearch_jax.tasks import relations

QUESTIONS = relations.generate()[2][:6]
ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def compilations():
    """Of any size, as JAX itself reports them."""
    events = []

    def listen(name, *_, **__):
        events.extend([name] * name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def weights(trainer):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(trainer._compiled_step.state["policy"].weights)])


def without_time(row):
    return {name: value for name, value in row.items() if name != "seconds" and not name.startswith("eval/")}


@pytest.fixture
def trainer(warm_config):
    with Trainer(warm_config()) as trainer:
        yield trainer


def test_it_repeats_the_commands_run_in_silence_and_stores_nothing(
    warm_config, small_runs, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with Trainer(warm_config()) as trainer:
        trainer.train()
        assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert [{k: v for k, v in row.items() if k != "seconds"} for row in trainer.metrics] == metrics(
        small_runs / "finished"
    )
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="closed"):
        trainer.step()


def test_a_rollout_has_rewards_and_advantages_and_changes_nothing(trainer, small_runs):
    before, groups = weights(trainer), trainer.rollout(QUESTIONS)  # a batch and a half
    assert [[t.question for t in group] for group in groups] == [[question] * 5 for question in QUESTIONS]
    expected = turn_advantages([[[e.reward for e in t.episodes] for t in group] for group in groups], 1.0)
    assert abs(expected).max() > 0.1
    for (q, g, n), advantage in np.ndenumerate(expected):
        assert [call.advantage for call in groups[q][g].episodes[n].turns] == pytest.approx(
            [advantage] * len(groups[q][g].episodes[n].turns), abs=1e-6
        )
    np.testing.assert_array_equal(weights(trainer), before)
    rewards = [episode.reward for group in trainer.rollout() for t in group for episode in t.episodes]
    assert without_time(row := trainer.step()) == without_time(metrics(small_runs / "finished")[1])
    assert row["reward"] == pytest.approx(np.mean(rewards))


def test_a_question_that_is_asked_in_several_batches_is_drawn_anew_in_each(trainer):
    groups = trainer.rollout(QUESTIONS[:1] * 12)
    assert len({tuple(call.ids for t in group for call in t.turns()) for group in groups}) == 12


def test_forks_with_other_numbers_compile_nothing_and_leave_their_parent_alone(trainer, small_runs):
    trainer.step(), trainer.evaluate()
    before = weights(trainer)
    changes = [
        *({"gamma": 0.5}, {"optimizer.learning_rate": 1e-3}, {"ppo": {"clip_low": 0.001, "clip_high": 0.001}}),
        *({"sampling.temperature": 0.7}, {"seed": 7}, {"prompts.reflection": "{answer}?"}),
        {"reward": lambda prediction, _: len(set(prediction)), "options.unused": 2.5},
    ]
    results = []
    with compilations() as compiled:
        for change in [{}, *changes]:
            with trainer.fork(change) as fork:
                assert fork.step()["step"] == 2 and fork.evaluate()["eval/em"] >= 0
                results.append(weights(fork))
    assert not compiled
    assert all(abs(a - b).max() > 1e-6 for a, b in itertools.combinations(results, 2))  # each has had its effect
    np.testing.assert_array_equal(weights(trainer), before)
    assert without_time(trainer.step()) == without_time(metrics(small_runs / "finished")[2])
    np.testing.assert_array_equal(weights(trainer), results[0])


def test_another_group_size_compiles_once_in_a_process(trainer, warm_config):
    with compilations() as compiled:
        trainer.fork({"group_size": 2}).step()
    assert len(compiled) == 1
    with Trainer(warm_config({"group_size": 2, "gamma": 0.3})) as other, compilations() as compiled:
        other.step()
    assert not compiled


def test_a_fork_outlives_its_parent_and_can_have_a_workdir(warm_config, tmp_path):
    with Trainer(warm_config()) as parent:
        parent.step()
        fork, stored = parent.fork(), parent.fork({"gamma": 0.5}, tmp_path / "run")
        with pytest.raises(UserError, match=r"cannot change config\.dtype"):
            parent.fork({"dtype": "bfloat16"})
    assert fork.step()["searches"] > 0
    with stored:
        expected = stored.fork().step()
    with Trainer(stored.config, tmp_path / "run") as resumed:
        assert without_time(resumed.step()) == without_time(expected)
    assert [row["step"] for row in json_lines(tmp_path / "run/metrics.jsonl")] == [1, 2]


@pytest.mark.parametrize(("during", "steps_done"), [("sampling", 0), ("updates", 1)])
def test_an_interrupt_leaves_it_at_its_last_whole_step(warm_config, small_runs, monkeypatch, during, steps_done):
    sent = threading.Lock()

    def interrupt(now):
        if now == during and sent.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
            assert stop_requested.wait(60)

    def reward(prediction, golden):
        interrupt("sampling")
        return sum(map(ord, prediction)) % 4 / 3

    monkeypatch.setattr(_ShardCalls, "_check_signals", lambda *_: interrupt("updates"))
    with Trainer(warm_config({"reward": reward})) as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.step()
        assert trainer.steps_done == len(trainer.metrics) == steps_done
        assert without_time(trainer.step()) == without_time(metrics(small_runs / "finished")[steps_done + 1])


def test_a_policy_answers_singly_and_in_a_batch_as_an_evaluation_did(small_runs, trainer):
    trainer.evaluate()
    with load_policy(small_runs / "finished/checkpoints/0") as policy:
        batch = policy.ask(question.question for question in QUESTIONS)
        with compilations() as compiled:
            single = [policy.ask(question.question) for question in QUESTIONS[:2]]
        with pytest.raises(UserError, match="empty"):
            policy.ask(" ")
        assert policy.ask([]) == []
    assert not compiled and single == batch[:2]
    assert [[call.text for call in t.turns()] for t in batch] == [
        [call.text for call in t.turns()] for t in trainer.evaluated[:6]
    ]


def test_scores_on_other_questions_never_share_a_curve(small_runs, tmp_path):
    run = shutil.copytree(small_runs / "step_2", tmp_path / "run")
    with pytest.warns(RuntimeWarning, match="eval-until-2"):
        trainer = Trainer(load_config(CONFIG, {"data.eval": "world:train", "steps": 3}), run)
    with trainer:
        trainer.train()
    steps = {name: [row["step"] for row in metrics(run) if name in row] for name in ("eval-until-2/em", "eval/em")}
    assert steps == {"eval-until-2/em": [0, 2], "eval/em": [2, 3]}
