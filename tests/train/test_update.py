"""`trainer.update(groups)`, and what a step's batch holds."""

import copy
import pickle
from fractions import Fraction

import numpy as np
import pytest
from train.test_python import QUESTIONS, weights, without_time
from whole_runs import json_lines

from mrsearch_jax import Trainer, UserError, declare
from mrsearch_jax.agents.trajectory import Episode, Trajectory
from mrsearch_jax.data import Question
from mrsearch_jax.data.mixture import Mixture
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.workdir.diagnostics import training_scores

SAMPLING = ("decode_steps", "prefill_passes", "prefilled_tokens", "reused_tokens")


@pytest.fixture(scope="module")
def base(warm_config):
    with Trainer(warm_config()) as trainer:
        yield trainer


@pytest.fixture(scope="module")
def groups(base):
    return base.rollout()


def calls_of(groups):
    return [call for group in groups for trajectory in group for call in trajectory.turns()]


def after(base, groups):
    fork = base.fork()
    fork.update(groups)
    return weights(fork)


def least_tried(questions, count, history, rng):
    return np.argsort(history.rollouts + rng.random(len(questions)))[:count]


@pytest.mark.parametrize("changes", [{}, {"data.curriculum": least_tried}])
def test_an_update_on_a_rollout_is_the_step(base, changes):
    stepped, updated = base.fork(changes), base.fork(changes)
    expected, row = without_time(stepped.step()), without_time(updated.update(updated.rollout()))
    assert row["grad_norm"] == expected["grad_norm"] > 0
    assert row == pytest.approx(expected | dict.fromkeys(SAMPLING, 0), abs=1e-5)
    assert without_time(updated.step()) == without_time(stepped.step())


def test_copies_train_alike_and_nothing_that_was_given_changes(base, groups):
    before = pickle.dumps(groups)
    np.testing.assert_array_equal(after(base, groups), after(base, pickle.loads(before)))
    assert pickle.dumps(groups) == before


def test_edited_rewards_are_credited_again(base, groups):
    by_call, by_episode, by_advantage = (copy.deepcopy(groups) for _ in range(3))
    for call in calls_of(by_call):
        call.reward *= -1
    for episode in (episode for group in by_episode for trajectory in group for episode in trajectory.episodes):
        episode.reward *= -1
    for call in calls_of(by_advantage):
        call.advantage *= -1
    negated = base.fork({"reward": lambda prediction, _: -(sum(map(ord, prediction)) % 4 / 3), "silence_may_pay": True})
    negated.step()
    assert abs(weights(negated) - after(base, groups)).max() > 1e-4
    for edited in (by_call, by_episode, by_advantage):
        np.testing.assert_allclose(after(base, edited), weights(negated), atol=1e-6)


def test_filtered_groups_keep_their_advantages_and_fill_no_empty_update(base, groups):
    best = max(groups[0], key=lambda trajectory: next(trajectory.turns()).advantage)
    row = base.fork().update([[], [best]])
    calls = calls_of([[best]])
    advantage = np.average([call.advantage for call in calls], weights=[call.tokens for call in calls])
    assert row["updates"] == 1 and advantage > 0
    assert row["loss"] == pytest.approx(-advantage - 0.01 * row["entropy"], abs=0.01)


def test_old_rollouts_are_clipped_against_the_policy_that_sampled_them(base):
    trainer = base.fork({"ppo.old_log_probs": "trainer", "ppo.mini_batches": 1, "ppo.clip_low": 0.01})
    groups = trainer.rollout()
    assert trainer.update(groups)["clip_share"] == 0
    again = trainer.update(groups)
    assert again["clip_share"] > 0 and again["log_prob_gap"] > 1e-3


def test_more_groups_than_a_step_has_make_one_batch(base, groups):
    twice = base.fork().update(groups + groups)
    assert twice["grad_norm"] == pytest.approx(base.fork().update(groups)["grad_norm"], rel=1e-4)


def test_an_edited_token_signal_is_checked_logged_and_stored(base, groups, tmp_path):
    edited = copy.deepcopy(groups)
    for call in calls_of(edited):
        call.signals["id"] = np.array(call.ids)
    with base.fork(workdir=tmp_path) as fork:
        assert fork.update(edited)["signal/id"] == pytest.approx(np.mean([np.mean(c.ids) for c in calls_of(edited)]))
        stored = json_lines(tmp_path / "trajectories/000001.jsonl")[0]["episodes"][0]["turns"][0]
        assert stored["signals"]["id"] == list(calls_of(edited)[0].ids)
        assert "".join(stored["token_texts"]).startswith(stored["text"])
        next(edited[1][2].turns()).signals["id"] = [1.0] * 99
        with pytest.raises(UserError, match=r"in trajectory 2 of group 1, the signal 'id' must have .* and has 99"):
            fork.update(edited)


def test_what_cannot_be_trained_on_is_refused_by_its_place(base, groups):
    stored = [[Trajectory.from_json(each.to_json()) for each in groups[0]]]
    partial, endless = copy.deepcopy([groups[0][:2]]), copy.deepcopy(groups)
    partial[0][1].episodes[0].reward += 1
    endless[1][2].episodes[0].turns[0].reward = float("nan")
    mistakes = {
        "no trajectory": [],
        "a list of groups": groups[0],
        "trajectory 0 of group 0 is not from trainer.rollout": stored,
        "trajectory 1 of group 0 needs new credit": partial,
        "reward in trajectory 2 of group 1 must be a finite number": endless,
        "group 0 has 10 trajectories": [groups[0] + groups[1]],
    }
    for message, given in mistakes.items():
        with pytest.raises(UserError, match=message):
            base.update(given)
    assert base.steps_done == 0


def test_a_users_loss_keeps_its_other_terms_where_the_advantage_is_zero(base):
    @declare(entropy=True)
    def loss(batch, log_probs, config):
        return -batch.advantages * log_probs - 0.01 * batch.entropy

    equal = {"reward": lambda prediction, _: 1.0, "ppo.mini_batches": 1}
    own = base.fork(equal | {"ppo.loss": loss, "ppo.entropy_weight": 0.0}).step()
    assert own["zero_advantage_share"] == 1
    assert own["loss"] == pytest.approx(-0.01 * own["entropy"], rel=1e-3) and own["grad_norm"] > 0


def test_resampling_keeps_to_the_curriculum_and_tells_it(base):
    heard = []

    def one_hop(questions, count, history, rng):
        heard.append(history.rollouts.sum())
        return rng.choice([n for n, each in enumerate(questions[:500]) if each.question.count("'s") == 1], count)

    trainer = base.fork({"data.curriculum": one_hop, "resample": 2, "reward": lambda prediction, _: 1.0})
    assert {group[0].question.question.count("'s") for group in trainer.rollout()} == {1}
    assert trainer.step()["resampled_groups"] == 8
    trainer.rollout()
    assert heard[-1] == (4 + 8) * 5


@pytest.mark.parametrize("weights", [(1, 1), (1, 3)])
def test_each_weighted_source_has_its_share_of_every_mini_batch(weights):
    mixture = Mixture([[Question(name, "q", ("a",))] * 50 for name in "AB"], list(map(Fraction, weights)))
    is_a = np.array([[mixture[place].id == "A" for place in mixture.batch(8, 0, step)] for step in range(1, 301)])
    share = weights[0] / sum(weights)
    assert (is_a.mean(axis=1) == share).all()
    assert [is_a[:, 0::2].mean(), is_a[:, 1::2].mean()] == pytest.approx([share, share], abs=0.04)


def test_a_rollout_counts_once_in_the_metrics_however_many_paths_it_has():
    def path(shared, reward):
        own = Call(reward=reward, signals={"doubt": reward})
        return Trajectory(QUESTIONS[0], [Episode([shared]), Episode([own], reward=reward)])

    shared = Call(signals={"doubt": 0.0})
    branched = path(shared, 1.0)
    branched.branches = [path(shared, 1.0), path(shared, 1.0)]
    scores = training_scores([[branched, path(shared, 0.0)]], 2, ())
    assert (scores["reward_episode_2"], scores["signal/doubt"], scores["paths"]) == pytest.approx((0.5, 0.25, 2))
