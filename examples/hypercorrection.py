"""Hypercorrection: a retry earns more for fixing, and loses more for breaking, an answer that the model clung to."""

import jax.numpy as jnp
import numpy as np

from mrsearch_jax import attempt, declare, load_config
from mrsearch_jax.rl import turn_advantages


@declare(scores=["policy"])
def agent(play):
    context, previous = play.opening(), None
    for _ in range(play.settings.episodes):
        anchor = None
        if previous is not None:
            # Asked before the retry, so that the weight cannot depend on the actions that it will scale.
            ids = play.chat.encode(" " + previous)
            log_probs = yield from play.score(context + play.chat.encode("<answer>"), ids)
            anchor = float(np.exp(np.sum(log_probs)))
        context += yield from attempt(play, context)
        episode = play.trajectory.episodes[-1]
        if anchor is not None:
            episode.turns[0].signals["anchor"] = anchor  # on one call only, so that a sum recovers it
        previous = episode.answer
        context += play.chat.follow_up(play.fill(play.prompts.reflection))


def estimator(records, config):
    # [Q, G, C, N]. Padding also has episode 0, hence the mask.
    member = (records.episode[..., None] == jnp.arange(config.episodes)) & (records.tokens > 0)[..., None]
    rewards = (records.reward[..., None] * member).sum(2)
    anchor = (records.signals["anchor"][..., None] * member).sum(2)
    change = jnp.diff(rewards, axis=-1, prepend=rewards[..., :1])
    # The bonus is not passed backwards (gamma 0), or a first attempt would gain by failing on purpose.
    bonus = turn_advantages(anchor * change, 0.0)
    advantages = turn_advantages(rewards, config.gamma) + config.options.boost * bonus
    return (advantages[:, :, None, :] * member).sum(-1)


def get_config():
    config = load_config("demo")
    config.agent.name = agent
    config.credit.estimator = estimator
    config.options.boost = 1.0
    return config
