import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from mrsearch_jax.rl import turn_advantages
from mrsearch_jax.rl.credit import Records, record_advantages, token_weights

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/mr_search_advantages.json").read_text())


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


# The first rollout takes two calls and then one. The second overflows before its second episode.
RECORDS = Records(
    episode=jnp.array([[[0, 0, 1], [0, 0, 0]]]),
    tokens=jnp.array([[[4, 3, 2], [1, 0, 0]]]),
    reward=jnp.array([[[0.0, 0, 1], [1, 0, 0]]]),
)


def test_a_lost_episode_stays_in_the_baseline_as_zero():
    np.testing.assert_allclose(record_advantages(RECORDS, 2, 0.5), [[[-0.5, -0.5, 1], [0.5, 0, 0]]])


@pytest.mark.parametrize(("average", "expected"), [("token", [1 / 10, 1 / 10]), ("rollout", [1 / 18, 1 / 2])])
def test_token_weights(average, expected):
    np.testing.assert_allclose(token_weights(RECORDS, jnp.ones((1, 2, 3), bool), average)[0, :, 0], expected, rtol=1e-6)
