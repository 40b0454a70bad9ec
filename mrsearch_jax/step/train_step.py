"""The training step: sample, assign credit and update. All of this file is traced into one program.

The floats of `config` are arrays here, so that changing one compiles nothing; programs.py arranges that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mrsearch_jax.config.fields import Config
from mrsearch_jax.engine.host import Host, as_float
from mrsearch_jax.engine.packing import Row
from mrsearch_jax.model.attention import whole_blocks
from mrsearch_jax.model.decoder import Decoder, Trainable
from mrsearch_jax.rl.gradients import (
    MicroBatch,
    Sums,
    critic_gradients,
    gradients,
    on_shortest_rows,
    summed_names,
    target_log_probs,
)
from mrsearch_jax.rl.update import Learner, accumulate, apply_gradients, assign_mini_batches, token_weights
from mrsearch_jax.sizing.memory import row_tokens
from mrsearch_jax.step.critic import Whitening, critic_advantages
from mrsearch_jax.step.handle import RolloutsHandle, Rows
from mrsearch_jax.step.parts import TracedParts
from mrsearch_jax.step.sampler import SamplingInputs, SamplingLoop

State = dict[str, Learner]  # "policy"; "reference" if the starting policy is needed as one; "critic" under GAE
Metrics = dict[str, Any]

_FEW_SEQUENCES = 64
_SHORTEST_ROW = 1024


class Credit(NamedTuple):
    advantages: jax.Array  # [Q, G, C]
    whitening: Whitening | None = None  # under a critic, each token has an advantage of its own in the rows


def train_step(
    loop: SamplingLoop,
    parts: TracedParts,
    host: Host,
    config: Config,
    state: State,
    frozen: dict[str, Decoder],  # "reference", if it is a model of its own
    inputs: SamplingInputs,
    learn: jax.Array,  # 0 leaves the state as it is
) -> tuple[State, Metrics]:
    """Returns the new state and the step's metrics. If a callback fails, "fault" is set and nothing is learnt."""
    models = {name: learner.weights for name, learner in state.items()} | frozen
    rate = parts.learning_rate(inputs.step - 1, config)

    rollouts, sampling_metrics = sample(loop, parts, host, config, models, inputs)
    advantages = credit(rollouts, parts, config, models.get("critic"))
    state, update_metrics = update(state, rollouts, advantages, parts, config, rate, models.get("reference"), learn)

    return state, sampling_metrics | update_metrics | {"advantages": advantages.advantages}


def supervised_step(
    parts: TracedParts, host: Host, config: Config, state: State, rate: jax.Array
) -> tuple[State, Metrics]:
    """Returns the state after one update on rollouts that the host has already. Every call counts alike."""
    rollouts = _handle(host, parts, config, state["policy"].weights, fault=jnp.bool(False))
    return update(state, rollouts, Credit(jnp.ones(rollouts.records.tokens.shape)), parts, config, rate)


def sample(
    loop: SamplingLoop,
    parts: TracedParts,
    host: Host,
    config: Config,
    models: dict[str, Decoder],
    inputs: SamplingInputs,
) -> tuple[RolloutsHandle, Metrics]:
    """Plays the host's agents to their ends, and returns their rollouts."""
    totals, fault = loop(host, config.sampling, models, inputs)
    tokens = jnp.maximum(totals.tokens, 1)
    metrics = {
        "entropy": totals.entropy / tokens,
        "log_prob": totals.log_prob / tokens,
        "decode_steps": totals.decode_steps.astype(int),
        "prefill_passes": totals.prefill_passes.astype(int),
    }
    return _handle(host, parts, config, models["policy"], fault), metrics


def _handle(host: Host, parts: TracedParts, config: Config, policy: Decoder, fault: jax.Array) -> RolloutsHandle:
    shape_QGC = (config.questions_per_step, config.group_size, parts.max_calls)
    rollouts = RolloutsHandle(host, shape_QGC, Rows(host, row_tokens(config), policy.backend), fault)
    rollouts.load_records(parts.signals_read(shape_QGC, config), parts.estimator.label)
    return rollouts


def credit(rollouts: RolloutsHandle, parts: TracedParts, config: Config, critic: Decoder | None) -> Credit:
    """Returns the advantage of each call. The estimator applies gamma; parts.py has the built-in ones."""
    if critic is not None:
        return Credit(*critic_advantages(critic, rollouts, config))
    past = rollouts.past
    advantages = jnp.where(past.has_advantage, past.advantage, parts.advantages(rollouts.records, config))
    if not parts.estimator.built_in:  # ours fail only on rewards near float32's limit, which skips the update
        rollouts.fault |= ~jnp.isfinite(advantages).all()
    return Credit(advantages)


class _Learning(NamedTuple):
    """How one model learns."""

    gradients: Callable[[Decoder, MicroBatch], tuple[Trainable, Sums]]
    sum_names: Sequence[str]
    optimizer: optax.GradientTransformation


class _Updates(NamedTuple):
    """What the loop over a step's updates carries. The dicts have an entry for each model that learns."""

    done: jax.Array
    learners: State
    sums: dict[str, Sums]
    grad_norms: dict[str, jax.Array]
    skipped: jax.Array
    fault: jax.Array


@jax.named_scope("train")
def update(
    state: State,
    rollouts: RolloutsHandle,
    credit: Credit,
    parts: TracedParts,
    config: Config,
    rate: jax.Array,
    reference: Decoder | None = None,
    learn: jax.Array | int = 1,
) -> tuple[State, Metrics]:
    """Makes an optimiser's update for each mini-batch of each epoch, by gradient accumulation over packed rows.

    The device fetches one micro-batch at a time from the host, so its memory does not grow with the batch.
    """
    ppo = config.ppo
    policy = state["policy"].weights
    tokens_QGC = rollouts.records.tokens
    learning = _how_models_learn(parts, config, rate, reference)
    lengths = row_lengths(config, rollouts.host.mesh.shape["data"], policy.backend.platform)

    mini_batch_QGC = assign_mini_batches(tokens_QGC, ppo.mini_batches, ppo.mini_batch_calls)
    mini_batches = jnp.where(tokens_QGC > 0, mini_batch_QGC, 0).max() + 1
    is_trained_QGC = tokens_QGC > 0
    if parts.may_drop_zero_advantage(config):
        is_trained_QGC &= credit.advantages != 0

    # In bfloat16 the sampler rounds otherwise than the trainer, so PPO's ratio starts from the trainer's own
    # log-probabilities. The first update is on-policy, and needs no second forward pass for them. Later ones do.
    is_rescored = ppo.old_log_probs == "trainer" or (ppo.old_log_probs == "auto" and policy.dtype != "float32")
    is_fresh_QGC = ~rollouts.past.is_stale
    if is_rescored and (ppo.epochs > 1 or ppo.mini_batches > 1 or ppo.mini_batch_calls):
        is_later_QGC = (mini_batch_QGC > 0) | (ppo.epochs > 1)
        _rescore(rollouts, is_trained_QGC & is_later_QGC & is_fresh_QGC & (learn > 0), policy, config)

    def one_update(before: _Updates) -> _Updates:
        is_first = before.done == 0
        weights_QGC = token_weights(tokens_QGC, mini_batch_QGC == before.done % mini_batches, ppo.average)
        micro_batches, fault = rollouts.pack((weights_QGC > 0) & is_trained_QGC)

        def micro_batch(name: str, model: Decoder, index: jax.Array) -> tuple[Trainable, Sums, jax.Array]:
            row, failed = rollouts.rows.fetch(index)
            batch = _micro_batch(row, credit, weights_QGC)
            if is_rescored:
                on_policy = _on_tokens(is_first & is_fresh_QGC, row) > 0
                batch = batch._replace(sampler_log_probs=as_float(row.log_probs), on_policy=on_policy)
            return *on_shortest_rows(functools.partial(learning[name].gradients, model), batch, lengths), failed

        grads = {}
        sums = {}
        for name, learner in before.learners.items():
            of_index = functools.partial(micro_batch, name, _gathered(learner.weights, config))
            grads[name], new, failed = accumulate(learner.weights, micro_batches, of_index, learning[name].sum_names)
            sums[name] = before.sums[name].merge(_gaps_only_if(is_first, new))
            fault |= failed
        if not parts.loss.built_in:
            fault |= ~jnp.isfinite(sums["policy"].weighted["loss"])

        learners = {}
        norms = {}
        for name, learner in before.learners.items():
            learners[name], norms[name] = apply_gradients(learner, grads[name], learning[name].optimizer, ~fault)
        skipped = before.skipped + sum(~jnp.isfinite(norm) for norm in norms.values())
        return _Updates(
            before.done + 1, learners, sums, jax.tree.map(jnp.add, before.grad_norms, norms), skipped, fault
        )

    start = _Updates(
        done=jnp.int32(0),
        learners={name: state[name] for name in learning},
        sums={name: Sums.zeros(each.sum_names) for name, each in learning.items()},
        grad_norms=dict.fromkeys(learning, jnp.float32(0)),
        skipped=jnp.int32(0),
        fault=rollouts.fault,
    )
    wanted = learn * ppo.epochs * mini_batches
    updates = jax.lax.while_loop(lambda updates: (updates.done < wanted) & ~updates.fault, one_update, start)
    return state | updates.learners, _metrics(updates) | {"learning_rate": rate}


def _how_models_learn(
    parts: TracedParts, config: Config, rate: jax.Array, reference: Decoder | None
) -> dict[str, _Learning]:
    objective = parts.objective(config)
    remat = bool(config.engine.remat)
    if not parts.loss_needs_reference(config):
        reference = None
    of_policy = functools.partial(gradients, objective=objective, reference=reference, remat=remat)
    names = summed_names(objective, reference is not None)
    learning = {"policy": _Learning(of_policy, names, parts.optimizer(rate, config))}
    if parts.has_critic:
        of_critic = functools.partial(critic_gradients, clip=config.critic.clip, remat=remat)
        learning["critic"] = _Learning(of_critic, ["loss"], parts.optimizer(config.critic.learning_rate, config))
    return learning


def row_lengths(config: Config, shards: int, platform: str) -> list[int]:
    """Returns the lengths at which a row can run, longest first.

    Packing leaves many rows a little short of full, and at most one below half. Compiling several lengths pays on a
    CPU, or in a small mini-batch.
    """
    full = row_tokens(config)
    sequences = config.ppo.mini_batch_calls or config.questions_per_step * config.group_size / config.ppo.mini_batches
    pays = platform == "cpu" or sequences / shards <= _FEW_SEQUENCES
    shorter = {whole_blocks(full * eighths // 8) for eighths in (7, 6, 3) if pays}
    return [full, *sorted((length for length in shorter if _SHORTEST_ROW <= length < full), reverse=True)]


@jax.named_scope("rescore")
def _rescore(rollouts: RolloutsHandle, needed_QGC: jax.Array, policy: Decoder, config: Config) -> None:
    policy = _gathered(policy, config)

    def log_probs(row: Row) -> jax.Array:
        wanted = row.records >= 0
        return target_log_probs(policy, row.tokens, row.positions, row.targets, wanted, config.sampling.temperature)

    rollouts.score(needed_QGC & ~rollouts.fault, log_probs, keep_as="rescored")


def _gathered(model: Decoder, config: Config) -> Decoder:
    """Without remat, a device with a row of its own has room to all-gather the weights once per update."""
    return model.with_gathered() if model.backend.split_rows and not config.engine.remat else model


def _micro_batch(row: Row, credit: Credit, weights_QGC: jax.Array) -> MicroBatch:
    batch = MicroBatch(
        tokens=row.tokens,
        positions=row.positions,
        targets=row.targets,
        old_log_probs=as_float(row.old_log_probs),
        advantages=_on_tokens(credit.advantages, row),
        weights=_on_tokens(weights_QGC, row),
        calls=row.records,
    )
    return credit.whitening.complete(batch, row) if credit.whitening else batch


def _on_tokens(x_QGC: jax.Array, row: Row) -> jax.Array:
    """Gives each trained token of the rows its call's value, and any other token 0."""
    shards = jax.sharding.get_abstract_mesh().shape["data"]
    by_row = jnp.repeat(x_QGC.reshape(shards, -1), len(row.records) // shards, axis=0)
    return jnp.where(row.records < 0, 0, jnp.take_along_axis(by_row, row.records, 1))


def _gaps_only_if(is_first: jax.Array, sums: Sums) -> Sums:
    """Leaves out the gaps of later updates. Only before the first do sampler and trainer have the same weights."""
    return sums._replace(
        tokens=sums.tokens * is_first, gap=sums.gap * is_first, largest_gap=sums.largest_gap * is_first
    )


def _metrics(updates: _Updates) -> Metrics:
    count = jnp.maximum(updates.done, 1)
    sums = updates.sums["policy"]
    metrics = {
        **{name: value / count for name, value in sums.weighted.items()},
        "fault": updates.fault,
        "updates": updates.done,
        "skipped_updates": updates.skipped,
        "grad_norm": updates.grad_norms["policy"] / count,
        "log_prob_gap": sums.gap / jnp.maximum(sums.tokens, 1),
        "log_prob_gap_max": sums.largest_gap,
        "padded_row_tokens": sums.places.astype(int),
    }
    if "critic" in updates.sums:
        metrics["critic_loss"] = updates.sums["critic"].weighted["loss"] / count
        metrics["critic_grad_norm"] = updates.grad_norms["critic"] / count
    return metrics
