"""A signal with a number for each token reaches the loss at that token, however the rows are laid out."""

import jax.numpy as jnp
import numpy as np
import pytest

from mrsearch_jax import Trainer, UserError, attempt, declare


@declare(branches=2)
def agent(play):
    def episode(context):
        added = yield from attempt(play, context)
        for call in play.trajectory.episodes[-1].turns:
            call.signals["id"] = np.array(call.ids)
            if call.action == "answer":
                call.signals["answer"] = 0.5
        return added

    context = play.opening()
    context += (yield from episode(context)) + play.chat.follow_up("?")
    yield from play.branch(2, lambda: episode(context))


@declare(token_signals=["id", "answer", "absent"])
def loss(batch, log_probs, config):
    wrong = batch.signals["id"] != batch.targets
    return -log_probs, {
        "wrong": wrong,
        "id": batch.signals["id"],
        "answer": batch.signals["answer"] + batch.signals["absent"],
    }


def estimator(records, config):
    return records.signals["id"] + 0 * records.branch


def test_a_tokens_id_comes_back_as_its_target_under_packing_branches_and_two_shards(warm_config):
    parts = {"agent.name": agent, "ppo.loss": loss, "credit.estimator": estimator}
    with Trainer(warm_config(parts | {"mesh.data": 2, "ppo.mini_batches": 1})) as trainer:
        groups, row = trainer.rollout(), trainer.step()
    calls = [call for group in groups for trajectory in group for call in trajectory.distinct_calls()]
    assert row["trained_rows"] < len(calls) / 4 and row["paths"] == 2
    assert row["loss/wrong"] == 0
    assert row["loss/id"] == pytest.approx(np.mean([token for call in calls for token in call.ids]))
    assert row["loss/answer"] == pytest.approx(np.mean([0.5 * (c.action == "answer") for c in calls for _ in c.ids]))
    assert calls[0].advantage == pytest.approx(np.mean(calls[0].ids))  # an estimator sees the mean


def test_a_signal_that_the_loss_has_not_declared_is_named(warm_config):
    trainer = Trainer(warm_config({"ppo.loss": lambda batch, log_probs, config: jnp.abs(batch.signals["doubt"])}))
    with pytest.raises(UserError, match=r"@declare\(token_signals=\['doubt'\]\)"):
        trainer.step()


def test_without_a_mismatch_the_importance_weights_change_nothing(warm_config):
    with Trainer(warm_config()) as plain:
        row, expected = plain.fork({"ppo.importance_cap": 2.0}).step(), plain.step()
    assert row["importance_clip_share"] == 0 and "importance_clip_share" not in expected
    assert row["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
