"""Hindsight self-distillation: the policy, shown the right answer, scores its own earlier tokens."""

import jax
import jax.numpy as jnp

from mrsearch_jax import declare, load_config
from mrsearch_jax.rewards import exact_match


@declare(scores=["policy"])
def reward(play):
    """Exact match. Each of the episode's calls gets a signal too: how much likelier hindsight makes each token."""
    episode = play.trajectory.episodes[-1]
    hint = play.chat.opening(play.fill(play.options.hint, gold=play.question.golden_answers[0]))
    for call in episode.turns:
        context = hint + call.context[len(play.opening()) :]
        if len(context) + call.tokens <= play.settings.context_tokens:  # a call without the signal counts as 0
            knowing = yield from play.score(context, call.ids)
            call.signals["hindsight"] = [after - before for after, before in zip(knowing, call.log_probs, strict=True)]
    return exact_match(episode.answer, play.question.golden_answers)


@declare(token_signals=["hindsight"])
def loss(batch, log_probs, config):
    """A policy gradient in which each token adds its own advantage to that of its call."""
    own = jnp.clip(batch.signals["hindsight"], -1, 1)
    advantages = batch.advantages + config.options.weight * own
    ratio = jax.lax.stop_gradient(jnp.exp(log_probs - batch.old_log_probs))
    return -jnp.minimum(ratio, 1 + config.ppo.clip_high) * advantages * log_probs, {"hindsight": own}


def get_config():
    config = load_config("demo")
    config.reward = reward
    config.ppo.loss = loss
    config.options.weight = 0.05
    config.options.hint = "{gold} {question}"  # for a real model: the usual prompt, and "The answer is {gold}."
    return config
