"""The parts that are traced into the step: the estimator, the loss, the optimiser and the schedule.

The built-in ones come first, and have the signatures that a user's have. `TracedParts` holds each to its contract.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from mrsearch_jax.config.fields import Config
from mrsearch_jax.config.resolver import resolve
from mrsearch_jax.errors import UserError
from mrsearch_jax.rl import credit
from mrsearch_jax.rl.credit import Records, episode_advantages, over_paths, path_shares
from mrsearch_jax.rl.gigpo import gigpo_advantages
from mrsearch_jax.rl.loss import Batch, Objective, clipped_surrogate, cross_entropy, truncated_importance
from mrsearch_jax.rl.unstacked import on_unstacked_weights
from mrsearch_jax.runtime.parts import declare
from mrsearch_jax.step.programs import unless_off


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


@declare(all_rows=False)
def ppo(batch: Batch, log_probs: jax.Array, config: Config) -> tuple[jax.Array, dict[str, jax.Array]]:
    own = config.ppo
    log_ratio = log_probs - batch.old_log_probs
    losses, clipped = clipped_surrogate(log_ratio, batch.advantages, own.clip_low, own.clip_high, own.dual_clip)
    if (cap := unless_off(own.importance_cap)) is None:
        return losses, {"clip_share": clipped}
    assert batch.sampler_log_probs is not None
    weights, capped = truncated_importance(batch.old_log_probs, batch.sampler_log_probs, cap)
    return weights * losses, {"clip_share": clipped, "importance_clip_share": capped}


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


SUPERVISED = "cross_entropy"  # the warm start's loss
BUILT_INS: dict[str, dict[str, Any]] = {
    # GAE needs a model of its own and a pass over the rows, so critic.py takes the place of a function.
    "credit.estimator": {"rloo": rloo, "grpo": grpo, "mt_grpo": mt_grpo, "gigpo": gigpo, "gae": None},
    "ppo.loss": {"ppo": ppo, SUPERVISED: lambda batch, log_probs, config: cross_entropy(batch, log_probs)},
    "optimizer.name": {"adamw": adamw},
    "optimizer.schedule": {"constant": constant, "linear": linear, "cosine": cosine},
}


class TracedParts:
    """The four parts that a config names, for an agent with at most `max_calls` calls and `branches` paths."""

    def __init__(self, config: Config, max_calls: int, branches: int = 1) -> None:
        self.by_field = {field: resolve(field, config[field], built_ins) for field, built_ins in BUILT_INS.items()}
        self.estimator, self.loss, self._optimizer, self._schedule = self.by_field.values()
        self.max_calls = max_calls
        self.branches = branches
        if config.ppo.importance_cap and (config.ppo.old_log_probs == "sampler" or config.ppo.importance_cap < 1):
            raise UserError("config.ppo.importance_cap must be at least 1, and needs the trainer's ppo.old_log_probs")
        if branches > 1 and self.has_critic:
            raise UserError("the estimator gae follows one path through a rollout, but this agent branches")

    @property
    def all_built_in(self) -> bool:
        return all(part.built_in for part in self.by_field.values())

    @property
    def has_critic(self) -> bool:
        return self.estimator.value is None

    def loss_needs_reference(self, config: Config) -> bool:
        return _is_on(config.ppo.kl_weight) or self.loss.needs.reference

    def may_drop_zero_advantage(self, config: Config) -> bool:
        """Returns whether a call whose advantage is 0 adds no gradient, and so can be left out of the rows."""
        has_other_terms = self.loss_needs_reference(config) or _is_on(config.ppo.entropy_weight) or self.has_critic
        return config.engine.drop_zero_advantage and not (has_other_terms or self.loss.needs.all_rows)

    def signals_read(self, shape_QGC: tuple[int, int, int], config: Config) -> list[str]:
        """Returns the names of the signals that the estimator reads, so that only these travel to the device."""
        return [] if self.estimator.built_in else self._probe_estimator(shape_QGC, config)[0]

    def _probe_estimator(self, shape_QGC: tuple[int, ...], config: Config) -> tuple[list[str], bool]:
        """Returns the signals that the user's estimator reads, and whether it reads `branch` or `paths`."""
        signals = _SignalNames(shape_QGC)
        members: set[str] = set()

        class Watched(Records):
            def __getattribute__(self, name: str) -> Any:
                members.add(name)
                return super().__getattribute__(name)

        ints = jax.ShapeDtypeStruct(shape_QGC, jnp.int32)
        columns: Any = dict.fromkeys(Records._fields, ints) | {"reward": ints.update(dtype=jnp.float32)}
        jax.eval_shape(lambda records: self._estimate(records, config), Watched(**columns | {"signals": signals}))
        return sorted(signals.names), bool(members & {"branch", "paths"})

    def advantages(self, records: Records, config: Config) -> jax.Array:
        """Returns each call's advantage, [Q, G, C]. Under branches, it is scaled by the call's share of the paths."""
        estimate: Callable[[Records], jax.Array] = functools.partial(self._estimate, config=config)
        if self.branches == 1:
            return estimate(records)
        if self.estimator.built_in or not self._probe_estimator(records.tokens.shape, config)[1]:
            return over_paths(estimate, records, self.branches)
        return estimate(records) * path_shares(records)

    def _estimate(self, records: Records, config: Config) -> jax.Array:
        found = self.estimator.trace(records, config)
        shape = records.tokens.shape
        rule = f"an estimator must return an advantage for each call, of shape [Q, G, C] = {shape}"
        self.estimator.require(getattr(found, "shape", None) == shape, rule, getattr(found, "shape", found))
        return jnp.where(records.tokens > 0, found, 0).astype(jnp.float32)

    def objective(self, config: Config) -> Objective:
        part = self.loss

        def loss(batch: Batch, log_probs: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
            result = part.trace(batch, log_probs, config)
            losses, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
            part.require(isinstance(metrics, Mapping), "a loss's metrics must be a dict", metrics)
            for name, x in [("its losses", losses), *((f"its metric {name!r}", x) for name, x in metrics.items())]:
                rule = f"{name} must have a value for each token, as log_probs has (the step takes the mean)"
                part.require(getattr(x, "shape", None) == log_probs.shape, rule, getattr(x, "shape", x))
            return losses, {
                name if part.built_in or name == "clip_share" else f"loss/{name}": x for name, x in metrics.items()
            }

        return Objective(
            loss,
            temperature=config.sampling.temperature,
            kl_weight=unless_off(config.ppo.kl_weight),
            entropy_weight=unless_off(config.ppo.entropy_weight),
            entropy=part.needs.entropy,
            call_sums=part.needs.call_sums,
            token_signals=part.needs.token_signals,
        )

    def learning_rate(self, steps_done: jax.Array, config: Config) -> jax.Array:
        rate = self._schedule.trace(steps_done, config=config)
        self._schedule.require(jnp.shape(rate) == (), "a schedule must return one number", rate)
        return rate * jnp.minimum((steps_done + 1) / (config.optimizer.warmup_steps + 1), 1)

    def optimizer(self, learning_rate: Any, config: Config) -> optax.GradientTransformation:
        part = self._optimizer
        inner = part.trace(learning_rate, config=config) if callable(part.value) else part.value
        rule = "an optimiser must be an Optax transformation, or a function from a learning rate to one"
        part.require(isinstance(inner, optax.GradientTransformation), rule, inner)
        if not part.built_in:  # AdamW treats every number alike, and so does not mind stacked layers
            inner = on_unstacked_weights(inner)
        return optax.chain(optax.clip_by_global_norm(config.optimizer.max_grad_norm), inner)


def _is_on(weight: Any) -> bool:
    """Returns whether a weight of the config counts, inside a trace or outside."""
    return isinstance(weight, jax.Array) or bool(weight)


@jax.tree_util.register_static
class _SignalNames:
    """Stands in for `records.signals`, and notes which are read."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self.names: set[str] = set()

    def __getitem__(self, name: str) -> jax.Array:
        self.names.add(name)
        return jnp.zeros(self._shape)
