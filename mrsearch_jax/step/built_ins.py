"""The built-in estimators, loss, optimiser and schedules. They have the signatures that a user's have."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from mrsearch_jax.config.fields import Config
from mrsearch_jax.rl import credit
from mrsearch_jax.rl.credit import Records, episode_advantages
from mrsearch_jax.rl.gigpo import gigpo_advantages
from mrsearch_jax.rl.loss import Batch, clipped_surrogate


def rloo(records: Records, config: Config) -> jax.Array:
    """MR-Search's estimator: leave-one-out advantages of each episode, summed over later episodes with `gamma`."""

    def estimate(rewards_QGN: jax.Array) -> jax.Array:
        return credit.turn_advantages(rewards_QGN, config.gamma, config.credit.explore_episodes)

    return episode_advantages(records, config.episodes, config.credit.invalid_penalty, estimate)


def grpo(records: Records, config: Config) -> jax.Array:
    return episode_advantages(records, config.episodes, config.credit.invalid_penalty, credit.grpo_advantages)


def mt_grpo(records: Records, config: Config) -> jax.Array:
    def estimate(rewards_QGN: jax.Array) -> jax.Array:
        return credit.mt_grpo_advantages(rewards_QGN, config.credit.outcome_weight)

    return episode_advantages(records, config.episodes, config.credit.invalid_penalty, estimate)


def gigpo(records: Records, config: Config) -> jax.Array:
    return gigpo_advantages(records, config.episodes, config.gamma, config.credit)


def ppo(batch: Batch, log_probs: jax.Array, config: Config) -> tuple[jax.Array, dict[str, jax.Array]]:
    clips = config.ppo.clip_low, config.ppo.clip_high, config.ppo.dual_clip
    losses, clipped = clipped_surrogate(log_probs - batch.old_log_probs, batch.advantages, *clips)
    return losses, {"clip_share": clipped}


def adamw(learning_rate: Any, config: Config) -> optax.GradientTransformation:
    own = config.optimizer
    return optax.adamw(learning_rate, own.b1, own.b2, weight_decay=own.weight_decay)


def constant(steps_done: jax.Array, config: Config) -> jax.Array:
    return jnp.asarray(config.optimizer.learning_rate)


def linear(steps_done: jax.Array, config: Config) -> jax.Array:
    return config.optimizer.learning_rate * (1 - _progress(steps_done, config))


def cosine(steps_done: jax.Array, config: Config) -> jax.Array:
    return config.optimizer.learning_rate * (1 + jnp.cos(jnp.pi * _progress(steps_done, config))) / 2


def _progress(steps_done: jax.Array, config: Config) -> jax.Array:
    warmup = config.optimizer.warmup_steps
    return jnp.clip((steps_done - warmup) / jnp.maximum(config.steps - warmup, 1), 0, 1)


BUILT_INS: dict[str, dict[str, Any]] = {
    # GAE needs a model of its own and a pass over the rows, so critic.py takes the place of a function.
    "credit.estimator": {"rloo": rloo, "grpo": grpo, "mt_grpo": mt_grpo, "gigpo": gigpo, "gae": None},
    "ppo.loss": {"ppo": ppo},
    "optimizer.name": {"adamw": adamw},
    "optimizer.schedule": {"constant": constant, "linear": linear, "cosine": cosine},
}
