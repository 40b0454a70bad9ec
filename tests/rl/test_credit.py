import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from slow_gigpo import slow_gigpo

from mrsearch_jax.config.loading import make_config
from mrsearch_jax.rl import grpo_advantages, mt_grpo_advantages, turn_advantages
from mrsearch_jax.rl.credit import Records
from mrsearch_jax.rl.gae import generalized_advantages
from mrsearch_jax.rl.gigpo import cross_episode_returns, gigpo_advantages
from mrsearch_jax.rl.update import assign_mini_batches, token_weights
from mrsearch_jax.step.parts import rloo

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/mr_search_advantages.json").read_text())
LAMER = json.loads((Path(__file__).parents[1] / "golden/lamer_returns.json").read_text())


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])
def test_golden_advantages(case):
    for gamma, expected in case["advantages"].items():
        np.testing.assert_allclose(turn_advantages(case["rewards"], float(gamma)), expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_advantages_are_centred_and_ignore_a_shared_bonus(seed):
    rng = np.random.default_rng(seed)
    rewards, gamma = rng.random((3, 4, 3)), rng.random()
    advantages = turn_advantages(rewards, gamma)
    np.testing.assert_allclose(advantages.sum(axis=1), 0, atol=1e-5)
    np.testing.assert_allclose(turn_advantages(rewards + rng.random((3, 1, 3)), gamma), advantages, atol=1e-5)
    assert not turn_advantages(np.repeat(rewards[:, :1], 4, axis=1), gamma).any()


def test_a_group_of_one_is_refused():
    with pytest.raises(ValueError, match="at least two"):
        turn_advantages(np.ones((2, 1, 3)), 1.0)


REWARDS = [[[1, 0, 1], [0, 0, 1], [0, 1, 0]]]  # c = 1, -1/2, -1/2 and z = 2, -1, -1 over sqrt(3), in some order


def test_exploration_mask_by_hand():
    expected = [[[0.125, 0.25, 0.5], [0.125, 0.25, 0.5], [-0.25, -0.5, -1]]]
    np.testing.assert_allclose(turn_advantages(REWARDS, 0.5, explore_episodes=2), expected)


def test_grpo_by_hand():
    np.testing.assert_allclose(3**0.5 * grpo_advantages(REWARDS), [[[1] * 3, [1] * 3, [-2] * 3]], rtol=1e-5)
    assert not grpo_advantages(np.full((1, 5, 1), 0.3)).any()


def test_mt_grpo_by_hand():
    expected = [[[2.5, -0.5, 1], [-0.5, -0.5, 1], [-2, 1, -2]]]
    np.testing.assert_allclose(3**0.5 * mt_grpo_advantages(REWARDS, outcome_weight=0.5), expected, rtol=1e-5)


@pytest.mark.parametrize(("decay", "expected"), [(1, [1.5, 1.25, 1]), (0, [0.25, 0.75, 1]), (0.5, [0.75, 1, 1])])
def test_gae_by_hand(decay, expected):
    advantages = generalized_advantages([0, 1, 2], values=[0.5, 0.75, 1], discounts=[1, 0.5, 1], decay=decay)
    np.testing.assert_allclose(advantages, expected)


def make_records(**columns):
    blank = jnp.zeros(np.shape(columns["episode"]), int)
    given = {name: jnp.array(column) for name, column in columns.items()}
    return Records(**dict.fromkeys(Records._fields, blank) | {"tokens": blank + 1, "signals": {}} | given)


def credit(**changes):
    return make_config({"credit": changes}).credit


# The first rollout takes two calls and then one. The second ends after its first episode.
RECORDS = make_records(
    episode=[[[0, 0, 1], [0, 0, 0]]], tokens=[[[4, 3, 2], [1, 0, 0]]], reward=[[[0, 0, 1], [1, 0, 0]]]
)


def test_a_lost_episode_stays_in_the_baseline_as_zero():
    np.testing.assert_allclose(
        rloo(RECORDS, make_config({"episodes": 2, "gamma": 0.5})), [[[-0.5, -0.5, 1], [0.5, 0, 0]]]
    )


def test_an_episode_skipped_after_a_win_counts_as_won_and_an_invalid_call_costs_its_episode():
    records = RECORDS._replace(solved=RECORDS.reward, invalid=jnp.array([[[1, 0, 0], [0, 0, 0]]]))
    advantages = rloo(records, make_config({"episodes": 2, "gamma": 0.5, "credit.invalid_penalty": 0.25}))
    np.testing.assert_allclose(advantages, [[[-1.25, -1.25, 0], [1.25, 0, 0]]])


@pytest.mark.parametrize("case", LAMER["returns"], ids=lambda case: case["name"])
@pytest.mark.parametrize(
    ("form", "key"), [("code", "step_return"), ("paper", "paper_formula_return_NOT_from_reference")]
)
def test_golden_returns(case, form, key):
    played, reflection = iter(np.concatenate(case["episodes"])), [phase == "reflect" for phase in case["row_phase"]]
    rewards = [1.0 if reflects else next(played) for reflects in reflection]  # a reflection's reward is ignored
    columns = {"episode": case["row_episode"], "reward": rewards, "reflection": reflection}
    records = make_records(**{name: [[[*column, 0, 0]]] for name, column in columns.items()})
    returns = cross_episode_returns(records, case["gamma_traj"], case["gamma_step"], form)
    np.testing.assert_allclose(returns[0, 0, :-2], case[key], atol=1e-5)


@pytest.mark.parametrize("case", LAMER["advantages"], ids=lambda case: case["name"])
def test_golden_gigpo_advantages(case):
    names = ("episode", "tokens", "reward", "invalid", "solved", "reflection", "anchor")
    columns = {name: np.zeros((3, 12, 16), float if name == "reward" else int) for name in names}
    anchors, places = sorted({row["anchor"] for row in case["rows"]}), []
    for row in case["rows"]:
        rollout = (row["group"], row["trial"])
        places.append(place := (*rollout, columns["tokens"][rollout].sum()))
        entry = row | {"tokens": 1, "invalid": not row["valid"], "solved": 0, "reflection": row["phase"] == "reflect"}
        for name, column in columns.items():
            column[place] = anchors.index(row["anchor"]) if name == "anchor" else entry[name]
    settings = {name: case[name] for name in ("step_weight", "invalid_penalty")}
    settings |= {"step_gamma": case["gamma_step"], "normalize": case["mode"] == "mean_std_norm"}
    advantages = np.array(gigpo_advantages(make_records(**columns), 3, case["gamma_traj"], credit(**settings)))
    np.testing.assert_allclose([advantages[place] for place in places], case["advantage"], atol=1e-4)
    assert not advantages[columns["tokens"] == 0].any()


@pytest.mark.parametrize("seed", range(8))
def test_gigpo_equals_its_equations_on_random_trials(seed):
    rng, group = np.random.default_rng(seed), []
    settings = credit(returns=("code", "paper")[seed % 2], normalize=seed % 4 > 1, invalid_penalty=0.3, step_weight=0.6)
    for _ in range(4):
        # Every episode but the first begins with a reflection.
        places = [(n, turn) for n in range(rng.integers(1, 4)) for turn in range(-(n > 0), rng.integers(1, 4))]
        group.append(
            [
                {"episode": n, "reflection": turn < 0, "tokens": 1, "invalid": rng.random() < 0.2}
                | {"reward": rng.normal(), "anchor": 0 if turn < 0 else rng.integers(1, 9)}
                for n, turn in places
            ]
        )

    def padded(rollouts):
        return [[[*values, *[0] * (11 - len(values))] for values in rollouts]]

    records = make_records(**{name: padded([[c[name] for c in calls] for calls in group]) for name in group[0][0]})
    expected = padded(slow_gigpo(group, 0.6, settings))
    np.testing.assert_allclose(gigpo_advantages(records, 3, 0.6, settings), expected, atol=1e-4)


@pytest.mark.parametrize(("average", "expected"), [("token", [1 / 10, 1 / 10]), ("rollout", [1 / 18, 1 / 2])])
def test_token_weights(average, expected):
    weights = token_weights(RECORDS.tokens, jnp.ones((1, 2, 3), bool), average)
    np.testing.assert_allclose(weights[0, :, 0], expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_mini_batches_of_calls_are_as_few_and_as_even_as_can_be(seed):
    tokens = np.random.default_rng(seed).integers(3, size=(4, 3, 5))
    assigned = np.array(assign_mini_batches(jnp.array(tokens), 2, mini_batch_calls=8))
    sizes = np.bincount(assigned[tokens > 0])
    assert assigned.max() + 1 == len(sizes) == -(-sizes.sum() // 8)
    assert sizes.max() <= min(8, sizes.min() + 1)
