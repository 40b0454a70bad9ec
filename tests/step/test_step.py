"""The compiled step against a naive one in PyTorch: no cache, no packing, one call at a time."""

import copy
import itertools
import math

import jax
import numpy as np
import pytest
import torch
from slow_gigpo import slow_gigpo
from toys import make_config_for, make_trainer, save_random_model, torch_model, toy_groups

from mrsearch_jax.engine.requests import Generate
from mrsearch_jax.pretrained.hugging_face import write_model
from mrsearch_jax.search import SearchError

# Mini-batch 1 of 3 is question 1 alone, whose rollouts all agree. Question 2's agree in their last episode.
REWARDS = np.random.default_rng(0).random((4, 3, 3)).round(1)
REWARDS[1], REWARDS[2, :, 2] = REWARDS[1, 0], 1
BASE = {
    "questions_per_step": 4,
    "group_size": 3,
    "gamma": 0.7,
    "ppo": {"mini_batches": 3},
    "optimizer": {"learning_rate": 3e-3, "max_grad_norm": 0.5},
    "engine": {"slots": 5, "prefill_tokens": 48},
}


def naive_advantages(rollouts, config):
    """For each rollout, those of its calls."""
    for group, rewards in enumerate(REWARDS):
        members = [rollout.calls for rollout in rollouts if rollout.group == group]
        if config.credit.estimator == "gigpo":
            blank = {"reflection": False, "invalid": False}
            calls = [[blank | vars(call) | {"episode": call.request.episode} for call in each] for each in members]
            yield from slow_gigpo(calls, config.gamma, config.credit)
            continue
        for own, calls in enumerate(members):
            relative = rewards[own] - np.delete(rewards, own, axis=0).mean(axis=0)
            starts = [call.request.episode for call in calls]
            yield [sum(config.gamma ** (k - start) * relative[k] for k in range(start, 3)) for start in starts]


def naive_mini_batches(rollouts, ppo):
    """Each is a list of (rollout, call)."""
    pairs = [(rollout, call) for rollout in rollouts for call in rollout.calls]
    if ppo.mini_batch_calls:
        count = math.ceil(len(pairs) / ppo.mini_batch_calls)
        return [pairs[first::count] for first in range(count)]
    return [[pair for pair in pairs if pair[0].group % ppo.mini_batches == m] for m in range(ppo.mini_batches)]


def naive_step(model, reference, optimizer, rollouts, config, known):
    def score(model, call):
        logits = model(torch.tensor([call.request.context + call.ids])).logits[0, -len(call.ids) - 1 : -1]
        log_probs = (logits[:, :known] / config.sampling.temperature).log_softmax(-1)
        return log_probs[range(len(call.ids)), call.ids], -(log_probs.exp() * log_probs).sum(-1)

    calls = [call for rollout in rollouts for call in rollout.calls]
    advantages = [a for own in naive_advantages(rollouts, config) for a in own]
    np.testing.assert_allclose([call.advantage for call in calls], advantages, atol=1e-5)
    advantage = dict(zip(map(id, calls), advantages, strict=True))
    with torch.no_grad():
        old = {id(call): score(model, call) for rollout in rollouts for call in rollout.calls}
    ppo, losses, norms = config.ppo, [], []
    for mini_batch in naive_mini_batches(rollouts, ppo):
        by_rollout = []
        for _, pairs in itertools.groupby(mini_batch, lambda pair: pair[0].index):
            terms = []
            for _, call in pairs:
                log_prob, entropy = score(model, call)
                ratio, a = (log_prob - old[id(call)][0]).exp(), advantage[id(call)]
                loss = torch.maximum(-a * ratio, -a * ratio.clamp(0.8, 1.2))
                loss = loss.clamp(max=-3 * a) if a < 0 else loss
                d = score(reference, call)[0].detach() - log_prob
                terms.append(loss + ppo.kl_weight * (d.exp() - d - 1).clamp(max=10) - ppo.entropy_weight * entropy)
            by_rollout.append(torch.cat(terms))
        loss = (torch.cat(by_rollout) if ppo.average == "token" else torch.stack([t.mean() for t in by_rollout])).mean()
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.max_grad_norm).item())
        losses.append(loss.item())
        optimizer.step()
    log_probs, entropies = (torch.cat(column).numpy() for column in zip(*old.values(), strict=True))
    expected = {"loss": np.mean(losses), "grad_norm": np.mean(norms), "entropy": entropies.mean()}
    return log_probs, expected | {"updates": len(losses)}


def assert_same_change(actual, expected, start):
    """Adam magnifies rounding where a gradient is nearly 0, so whole changes are compared, not single numbers."""
    for ours, theirs, before in zip(actual, expected, start, strict=True):
        assert np.linalg.norm(ours - theirs) < 5e-3 * np.linalg.norm(theirs - before)


def torch_weights(model):
    return [weight.detach().numpy().copy() for weight in model.parameters()]


def weights_of(trainer):
    return [np.array(leaf) for leaf in jax.tree.leaves(trainer.state["policy"].weights)]


def samples(rollouts):
    return [[call.ids for call in rollout.calls] for rollout in rollouts]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def compiled_once(folder):
    return make_trainer(make_config_for(folder, **BASE))


@pytest.fixture
def plain(compiled_once):
    trainer, model = compiled_once
    trainer.start_from(model.load())
    return trainer


def check_against_naive(trainer, model, config, out, rebuild):
    theirs = torch_model(config.model)
    start, reference = torch_weights(theirs), copy.deepcopy(theirs)
    optimizer = torch.optim.AdamW(theirs.parameters(), config.optimizer.learning_rate, weight_decay=0.01)
    known = model.card.architecture.known_tokens
    for step in (1, 2):
        rollouts, metrics = trainer(step, toy_groups(REWARDS, rebuild=rebuild))
        log_probs, expected = naive_step(theirs, reference, optimizer, rollouts, config, known)
        sampled = [value for rollout in rollouts for call in rollout.calls for value in call.log_probs]
        np.testing.assert_allclose(sampled, log_probs, atol=1e-4 if step == 1 else 2e-3)
        assert 0 < metrics["log_prob_gap_max"] < 1e-4  # the ratio is 1 before the first update
        assert metrics["clip_share"] > 0
        assert metrics["zero_advantage_share"] == 0.25 or config.credit.estimator == "gigpo"  # it compares calls
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    write_model(out, model.card, trainer.state["policy"].weights)
    assert_same_change(torch_weights(torch_model(out)), torch_weights(theirs), start)


@pytest.mark.parametrize("rebuild", [False, True])
def test_default_recipe_equals_the_naive_step(plain, compiled_once, folder, tmp_path, rebuild):
    check_against_naive(plain, compiled_once[1], make_config_for(folder, **BASE), tmp_path, rebuild)


def test_every_option_at_once_equals_the_naive_step(tmp_path):
    folder = save_random_model(tmp_path / "in", tie_word_embeddings=False)
    options = {
        "sampling": {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
        "ppo": {"mini_batches": 3, "kl_weight": 0.3, "entropy_weight": 0.05, "average": "rollout"},
        "engine": {"slots": 3, "remat": False},
        "deterministic": False,
    }
    config = make_config_for(folder, **BASE | options)
    check_against_naive(*make_trainer(config), config, tmp_path / "out", rebuild=True)


def test_gigpo_in_mini_batches_of_calls_equals_the_naive_step(folder, tmp_path):
    options = {"credit": {"estimator": "gigpo", "step_gamma": 0.8, "step_weight": 0.5}, "ppo": {"mini_batch_calls": 18}}
    config = make_config_for(folder, **BASE | options)
    check_against_naive(*make_trainer(config), config, tmp_path, rebuild=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"engine": {"slots": 1, "micro_batch_tokens": 1152, "page_tokens": 4, "drop_zero_advantage": False}},
        {"mesh": {"data": 2, "model": 2}, "deterministic": False},
        {
            "mesh": {"data": 2, "model": 2},
            "engine": BASE["engine"]
            | {"split_rows": True, "mixed_passes": True, "cache_tokens": 400, "micro_batch_tokens": 256},
        },
    ],
    ids=["slots and micro-batches", "2x2 mesh", "split rows and mixed passes"],
)
def test_how_the_work_is_laid_out_changes_nothing(plain, folder, changes):
    other, _ = make_trainer(make_config_for(folder, **BASE | changes))
    start = weights_of(plain)
    (ours, our_metrics), (theirs, their_metrics) = (trainer(1, toy_groups(REWARDS)) for trainer in (plain, other))
    assert samples(ours) == samples(theirs)
    for name in ("loss", "grad_norm", "entropy", "clip_share", "zero_advantage_share"):
        assert our_metrics[name] == pytest.approx(their_metrics[name], rel=1e-4, abs=1e-6)
    assert_same_change(weights_of(other), weights_of(plain), start)

    # Each question is its own group, even where two have the same prompt and lie on different shards.
    _, metrics = other(2, toy_groups(np.broadcast_to(np.array([1.0, 1, 0, 0])[:, None, None], REWARDS.shape)))
    assert (metrics["zero_advantage_share"], metrics["grad_norm"]) == (1, 0)


def test_draws_differ_between_rollouts_and_steps(plain, compiled_once):
    first = samples(plain(1, toy_groups(REWARDS))[0])
    plain.start_from(compiled_once[1].load())
    second = samples(plain(2, toy_groups(REWARDS))[0])
    assert len({tuple(calls) for calls in first + second}) == 24
    assert sum(ours[0][0] == theirs[0][0] for ours, theirs in zip(first, second, strict=True)) < 6


def test_rows_without_advantage_are_not_computed(plain):
    _, metrics = plain(1, toy_groups(np.zeros(REWARDS.shape)))
    assert (metrics["zero_advantage_share"], metrics["trained_rows"]) == (1, 0)


def test_a_failing_tool_leaves_the_state_untouched(plain):
    calls = []

    def flaky(arguments):
        calls.append(arguments)
        if len(calls) == 5:
            raise SearchError("the server is down")
        return arguments

    before = jax.device_get(jax.tree.map(np.array, plain.state))
    with pytest.raises(SearchError, match="the server is down"):
        plain(1, toy_groups(REWARDS, tool=flaky))
    assert plain.steps_done == 0
    jax.tree.map(np.testing.assert_array_equal, plain.state, before)
    assert plain(1, toy_groups(REWARDS))[1]["grad_norm"] > 0


def test_spare_rows_get_no_probability_and_small_updates_reach_bfloat16_weights(tmp_path):
    folder = save_random_model(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=False)
    loud = torch_model(folder)
    loud.lm_head.weight.data[300:] *= 100
    assert loud(torch.arange(50)[None]).logits.argmax(-1).min() >= 300
    loud.bfloat16().save_pretrained(folder)
    options = {"dtype": "bfloat16", "ppo": {"mini_batches": 1}, "optimizer": {"learning_rate": 1e-6}}
    trainer, model = make_trainer(make_config_for(folder, **BASE | options))
    before = np.array(trainer.state["policy"].weights.layers.up[...])
    rollouts, metrics = trainer(1, toy_groups(REWARDS))
    assert max(max(call.ids) for r in rollouts for call in r.calls) < model.card.architecture.known_tokens
    assert metrics["log_prob_gap"] < 0.05
    assert (np.array(trainer.state["policy"].weights.layers.up[...]) != before).mean() > 0.99


def test_on_policy_loss_can_be_zero_while_the_gradient_is_not(plain):
    def agent(reward):
        (yield Generate((1, 2, 3), 1)).reward = reward

    rewards = [[1, 0, 0], [0, 0, 0], [0, 0, 0], [0, 1, 1]]  # only the first mini-batch has any advantage
    _, metrics = plain(1, [[agent(reward) for reward in group] for group in rewards])
    assert abs(metrics["loss"]) < 1e-5
    assert metrics["grad_norm"] > 0.01


@pytest.mark.slow
def test_in_bfloat16_the_samplers_rounding_stays_out_of_the_ratio(tmp_path):
    """Nothing is learnt, so every ratio must be 1, even for so tight a clip."""
    options = {"dtype": "bfloat16", "optimizer": {"learning_rate": 0.0}}
    options["ppo"] = {"mini_batches": 2, "clip_low": 1e-4, "clip_high": 1e-4}
    trainer, _ = make_trainer(make_config_for(save_random_model(tmp_path), **BASE | options))
    rollouts, metrics = trainer(1, toy_groups(REWARDS))
    assert metrics["log_prob_gap"] > 1e-3 and metrics["clip_share"] == 0 and metrics["updates"] == 2
    # Only the second mini-batch costs a pass, and there only the calls that are trained.
    assert {r.group for r in rollouts if any(call.rescored for call in r.calls)} == {3}
