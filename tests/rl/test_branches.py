import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from mrsearch_jax import load_config
from mrsearch_jax.config.fields import freeze
from mrsearch_jax.rl.credit import Records, episode_advantages, over_paths, turn_advantages
from mrsearch_jax.step.parts import TracedParts


@pytest.mark.parametrize("seed", range(3))
def test_each_path_is_compared_with_the_other_rollouts_and_shared_calls_get_the_mean(seed):
    rng, G, gamma = np.random.default_rng(seed), 3, 0.7
    first, seconds = rng.random(G), [rng.random(rng.integers(1, 4)) for _ in range(G)]
    columns = {name: np.zeros((1, G, 7), np.int32) for name in Records._fields} | {"reward": np.zeros((1, G, 7))}
    expected = np.zeros((G, 7))
    for i, own in enumerate(seconds):  # one shared call, and then two on each branch
        calls = [(0, first[i], 0, 2 ** len(own) - 1)]
        calls += [(1, reward * last, b, 1 << b) for b, reward in enumerate(own) for last in (0, 1)]
        for name, values in zip(("episode", "reward", "branch", "paths"), zip(*calls, strict=True), strict=True):
            columns[name][0, i, : len(calls)] = values
        columns["tokens"][0, i, : len(calls)] = 1
        others = [other for j, other in enumerate(seconds) if j != i]
        later = [reward - np.mean([other[b % len(other)] for other in others]) for b, reward in enumerate(own)]
        expected[i, : len(calls)] = [
            first[i] - np.delete(first, i).mean() + gamma * np.mean(later),
            *np.repeat(later, 2) / len(own),
        ]

    def rloo(records):
        return episode_advantages(records, 2, 0.0, lambda rewards: turn_advantages(rewards, gamma))

    np.testing.assert_allclose(over_paths(rloo, Records(**columns | {"signals": {}}), 3)[0], expected, atol=1e-6)


def straight(records, config):
    """RLOO as a user writes it, with no thought of branches."""
    rewards = jnp.stack([(records.reward * (records.episode == n)).sum(axis=2) for n in (0, 1)], axis=2)
    return jnp.take_along_axis(turn_advantages(rewards, config.gamma), records.episode, axis=2)


def reinforce(records, config):
    """It reads `paths`, and gives each call the mean return of the paths that it lies on."""
    on_path = (records.paths[..., None] >> jnp.arange(3)) & 1
    returns = (records.reward[..., None] * on_path).sum(axis=2, keepdims=True)
    return (on_path * returns).sum(axis=3) / on_path.sum(axis=3)


@pytest.mark.parametrize("branches", [1, 2, 3])
@pytest.mark.parametrize("estimator", ["rloo", straight, reinforce])
def test_the_expected_gradient_is_the_true_one_however_many_branches(estimator, branches):
    """Both episodes choose x = 1 with p = sigmoid(theta) = 1/2, and earn x and -0.6 x. So dJ/dtheta = 0.4 p (1 - p)."""
    x = np.array(list(itertools.product((0, 1), repeat=2 * (1 + branches)))).reshape(-1, 2, 1 + branches)

    def calls(shared, own):
        return jnp.broadcast_to(jnp.array([shared, *own]), x.shape)

    zeros = calls(0, [0] * branches)
    records = Records(*[zeros] * len(Records._fields))._replace(
        episode=calls(0, [1] * branches),
        tokens=zeros + 1,
        reward=x * calls(1.0, [-0.6] * branches),
        signals={},
        branch=calls(0, range(branches)),
        paths=calls(2**branches - 1, [1 << b for b in range(branches)]),
    )
    config = freeze(load_config("demo", {"episodes": 2, "group_size": 2, "credit.estimator": estimator}))
    advantages = TracedParts(config, 1 + branches, branches).advantages(records, config)
    assert float((advantages * (x - 0.5)).sum(axis=2).mean()) == pytest.approx(0.1, abs=1e-6)
