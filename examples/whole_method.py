"""All of MR-Search on one page: the agent, the credit, the loss and the loop. Run it with `python whole_method.py`.

The built-in parts do the same, with more options. A name's suffix gives its axes: Q questions, G rollouts of each,
N episodes in a rollout, and C calls of the model.
"""

import jax
import jax.numpy as jnp

from mrsearch_jax import Trainer, attempt, load_config


def agent(play):
    """One rollout, on the host: N attempts at a question in one growing context, with no word of what was right."""
    context = play.opening()
    for _ in range(play.settings.episodes):
        # The model searches until it answers. The answer then earns its reward, by default exact match.
        context += yield from attempt(play, context)
        context += play.chat.follow_up(play.fill(play.prompts.reflection))


def estimator(records, config):
    """Turn-level RLOO. It is traced into the step, and returns an advantage for each call."""
    in_episode_QGCN = jax.nn.one_hot(records.episode, config.episodes)
    rewards_QGN = jnp.einsum("qgc,qgcn->qgn", records.reward, in_episode_QGCN)
    # An episode is measured against the same episode of the question's other rollouts.
    relative_QGN = (rewards_QGN[:, :, None] - rewards_QGN[:, None]).sum(axis=2) / (config.group_size - 1)
    # It also shares in what later episodes gain, discounted by gamma, so that it pays to explore early.
    advantages_QGN = relative_QGN
    for n in reversed(range(config.episodes - 1)):
        advantages_QGN = advantages_QGN.at[..., n].add(config.gamma * advantages_QGN[..., n + 1])
    return jnp.take_along_axis(advantages_QGN, records.episode, axis=2)


def loss(batch, log_probs, config):
    """PPO's clipped loss for each token that the model sampled. Prompts and passages are never trained on."""
    ratio = jnp.exp(log_probs - batch.old_log_probs)
    clipped = jnp.clip(ratio, 1 - config.ppo.clip_low, 1 + config.ppo.clip_high)
    losses = jnp.maximum(-batch.advantages * ratio, -batch.advantages * clipped)
    # The dual clip bounds what one token with a negative advantage can cost.
    return jnp.where(batch.advantages < 0, jnp.minimum(losses, -batch.advantages * config.ppo.dual_clip), losses)


def get_config():
    config = load_config("demo")
    config.agent.name, config.credit.estimator, config.ppo.loss = agent, estimator, loss
    return config


if __name__ == "__main__":
    with Trainer(get_config()) as trainer:  # a supervised warm start first teaches the tiny model the tags
        print(f"before RL: held-out exact match {trainer.evaluate()['eval/em']:.1%}")
        while trainer.steps_done < trainer.config.steps:
            # One compiled program samples Q x G rollouts, calling back to `agent`, and then updates the weights.
            row = trainer.step()
            print(f"step {row['step']}: reward {row['reward']:.2f}, {row['searches']:.1f} searches a rollout")
        print(f"after RL: held-out exact match {trainer.evaluate()['eval/em']:.1%}")
