"""An estimator of one's own: a call earns the best reward from its episode on, less a price for its tokens."""

import jax
import jax.numpy as jnp

from mrsearch_jax import load_config


def best_of_rest(records, config):
    in_episode_QGCN = jax.nn.one_hot(records.episode, config.episodes)
    rewards_QGN = jnp.einsum("qgc,qgcn->qgn", records.reward, in_episode_QGCN)
    tokens_QGN = jnp.einsum("qgc,qgcn->qgn", records.tokens, in_episode_QGCN)
    returns_QGN = jax.lax.cummax(rewards_QGN, axis=2, reverse=True) - config.options.token_price * tokens_QGN
    # Against the other rollouts of the group. Differences come first, so that equal returns give exactly 0.
    advantages_QGN = (returns_QGN[:, :, None] - returns_QGN[:, None]).sum(axis=2) / (config.group_size - 1)
    return jnp.take_along_axis(advantages_QGN, records.episode, axis=2)


def get_config():
    config = load_config("demo")
    config.credit.estimator = best_of_rest
    config.options.token_price = 0.001  # a float, so changing it compiles nothing
    return config
