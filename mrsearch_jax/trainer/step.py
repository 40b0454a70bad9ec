"""The training step: sample, assign credit and update, in one compiled program.

The device fetches one packed row at a time from the host, so its memory does not grow with the batch.
"""

import ctypes
import functools
import platform
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from mrsearch_jax.engine.host import as_bits, as_float
from mrsearch_jax.engine.packing import Row, blank_row
from mrsearch_jax.engine.requests import Rollout
from mrsearch_jax.engine.sampling import Sampling
from mrsearch_jax.model.decoder import Decoder, Trainable, make_critic
from mrsearch_jax.model.sharding import shardings_of, with_shardings
from mrsearch_jax.rl.credit import Credit, Records, episode_advantages
from mrsearch_jax.rl.gigpo import gigpo_advantages
from mrsearch_jax.rl.loss import PPO
from mrsearch_jax.rl.mini_batches import assign_mini_batches, token_weights
from mrsearch_jax.rl.update import (
    Learner,
    MicroBatch,
    Sums,
    accumulate,
    apply_gradients,
    critic_gradients,
    gradients,
    make_optimizer,
    on_shortest_rows,
)
from mrsearch_jax.trainer.rows import Rows, row_lengths
from mrsearch_jax.trainer.sampler import Groups, Sampler

State = dict[str, Learner]  # "policy"; "reference" if there is a KL term; "critic" under GAE


class _Advantages(NamedTuple):
    by_call: jax.Array  # [Q, G, C]
    whitening: tuple[jax.Array, jax.Array] | None = None  # under a critic, the mean and scale of those in the rows


class _Updates(NamedTuple):
    done: jax.Array
    learners: State
    sums: dict[str, Sums]
    norms: dict[str, jax.Array]
    skipped: jax.Array
    fault: jax.Array


class TrainStep:
    """Owns the state, because every call donates it."""

    state: State

    def __init__(self, config: ConfigDict, sampler: Sampler, abstract_policy: Decoder, max_calls: int) -> None:
        self.sampler, self._config = sampler, config
        self._rows = Rows(config, sampler, max_calls, abstract_policy.backend.shares_prefixes)
        self._row_lengths = row_lengths(config, sampler.mesh.shape["data"])
        self._ppo, self._credit = PPO(**config.ppo), Credit(**config.credit)
        self._optimizers = {"policy": make_optimizer(**config.optimizer)}
        if self._credit.estimator == "gae":
            settings = config.optimizer.to_dict() | {"learning_rate": config.critic.learning_rate}
            self._optimizers["critic"] = make_optimizer(**settings)
        self.steps_done: int | None = 0  # None while a step runs, and after one that failed between two of its updates
        self.abstract_state = with_shardings(jax.eval_shape(self._initial_state, abstract_policy), sampler.mesh)

    def start_from(self, policy: Decoder) -> None:
        """Takes over the memory of `policy`."""
        shardings = shardings_of(self.abstract_state)
        self.state = jax.jit(self._initial_state, out_shardings=shardings, donate_argnums=0)(policy)

    def _initial_state(self, start: Decoder) -> State:
        lora = self._config.lora
        models = {
            "policy": start.with_adapters(lora.rank, lora.alpha, nnx.Rngs(self._config.seed)) if lora.rank else start
        }
        if "critic" in self._optimizers:
            models["critic"] = make_critic(start)
        state = {name: Learner(model, self._optimizers[name].init(model.trainable)) for name, model in models.items()}
        return state | ({"reference": Learner(jax.tree.map(jnp.copy, start), ())} if self._ppo.kl_weight else {})

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        """Compiled ahead of time from shapes alone, so that it cannot compile again."""
        compiled = self.lower().compile()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # or the compiler's freed heap, some 0.5 GB, stays with the process
        return compiled

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        """For the mesh's own devices, or for another `platform`."""
        mesh = self.sampler.mesh
        shardings = (shardings_of(self.abstract_state), NamedSharding(mesh, P()))
        step = jax.jit(self._step, donate_argnums=0, out_shardings=shardings)
        numbers = (jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct(self.sampler.stop_table.shape, np.int32))
        with jax.set_mesh(mesh):
            traced = step.trace(self.abstract_state, *with_shardings(numbers, mesh))
            return traced.lower(lowering_platforms=(platform,) if platform else None)

    def __call__(
        self, step: int, groups: Groups, on_finish: Callable[[], None] = lambda: None
    ) -> tuple[list[Rollout], dict[str, float]]:
        """Returns this host's rollouts, and the metrics of all hosts."""
        program = functools.partial(self.compiled, self.state, np.int32(step), self.sampler.device_stop_table)
        self.steps_done = None
        rollouts, (self.state, results) = self.sampler.serve(groups, program, on_finish)
        results = jax.device_get(results)
        advantages = results.pop("advantages")
        metrics = {name: value.item() for name, value in results.items()}
        fault = metrics.pop("fault")
        if not fault or metrics["updates"] <= 1:  # the update in which a fault falls is not applied
            self.steps_done = step - fault
        self.sampler.raise_if(fault)
        for rollout in rollouts:
            for call, advantage in zip(rollout.calls, advantages[divmod(rollout.index, len(groups[0]))], strict=False):
                call.advantage = float(advantage)
        return rollouts, metrics | self.sampler.counts()

    # All below is traced.

    def _step(self, state: State, step: jax.Array, stop_table: jax.Array) -> tuple[State, dict[str, Any]]:
        config, host = self._config, self.sampler.host
        totals, fault = self.sampler.trace(state["policy"].weights, step, stop_table, Sampling(**config.sampling))

        # Sending the flag puts a callback after those that made the flag.
        records, failed = host.call(self._rows.records, host.per_shard(fault), self._rows.blank_records())
        records = jax.tree.map(_all_shards, records._replace(reward=as_float(records.reward)))
        fault |= failed
        if "critic" in state:
            advantages, fault = self._critic_advantages(state["critic"].weights, records, fault)
        else:
            estimate = gigpo_advantages if self._credit.estimator == "gigpo" else episode_advantages
            advantages = _Advantages(estimate(records, config.episodes, config.gamma, self._credit))
        updates = self._update(state, records, advantages, fault)

        sampled, count, sums = jnp.maximum(totals.tokens, 1), jnp.maximum(updates.done, 1), updates.sums["policy"]
        metrics = {
            "fault": updates.fault,
            "advantages": advantages.by_call,
            "updates": updates.done,
            "loss": sums.loss / count,
            "grad_norm": updates.norms["policy"] / count,
            "skipped_updates": updates.skipped,
            "clip_share": sums.clipped / count,
            "entropy": totals.entropy / sampled,
            "log_prob": totals.log_prob / sampled,
            "log_prob_gap": sums.gap / jnp.maximum(sums.tokens, 1),
            "log_prob_gap_max": sums.largest_gap,
            "zero_advantage_share": (advantages.by_call == 0).all(axis=(1, 2)).mean(),
            "decode_steps": totals.decode_steps.astype(int),
            "prefill_passes": totals.prefill_passes.astype(int),
            "padded_row_tokens": sums.places.astype(int),
        }
        if "reference" in state:
            metrics["kl"] = sums.kl / count
        if "critic" in state:
            metrics["critic_loss"] = updates.sums["critic"].loss / count
            metrics["critic_grad_norm"] = updates.norms["critic"] / count
        return state | updates.learners, metrics

    @jax.named_scope("score")
    def _critic_advantages(self, critic: Decoder, records: Records, fault: jax.Array) -> tuple[_Advantages, jax.Array]:
        """The critic scores every row, and the host runs GAE. The result is whitened over the whole batch."""
        host = self.sampler.host
        count, failed = self._pack(records.tokens > 0, training=False)

        def score_row(index: jax.Array, fault: jax.Array) -> jax.Array:
            row, failed = self._fetch(index)
            message = (host.per_shard(index), as_bits(critic.values(row.tokens, row.positions)))
            return fault | failed | host.call(self._rows.keep_values, message, np.int32(0))[1]

        fault = jax.lax.fori_loop(0, count, score_row, fault | failed)
        moments, failed = host.call(self._rows.estimate_advantages, host.per_shard(fault), self._rows.blank_moments())
        sums_QGC, squares_QGC = jnp.moveaxis(_all_shards(as_float(moments)), -1, 0)
        tokens = jnp.maximum(records.tokens.sum(), 1)
        mean = sums_QGC.sum() / tokens
        scale = jax.lax.rsqrt(jnp.maximum(squares_QGC.sum() / tokens - mean**2, 0) + 1e-8)
        by_call = (sums_QGC - mean * records.tokens) * scale / jnp.maximum(records.tokens, 1)
        return _Advantages(by_call, (mean, scale)), fault | failed

    @jax.named_scope("train")
    def _update(self, state: State, records: Records, advantages: _Advantages, fault: jax.Array) -> _Updates:
        config, ppo = self._config, self._ppo
        mini_batch = assign_mini_batches(records.tokens, ppo)
        may_drop = config.engine.drop_zero_advantage and not (ppo.kl_weight or ppo.entropy_weight or "critic" in state)
        reference, remat = state["reference"].weights if "reference" in state else None, config.engine.remat
        losses: dict[str, Callable] = {
            "policy": functools.partial(
                gradients, reference=reference, ppo=ppo, temperature=config.sampling.temperature, remat=remat
            ),
            "critic": functools.partial(critic_gradients, clip=config.critic.clip, remat=remat),
        }

        def one_update(before: _Updates) -> _Updates:
            weights = token_weights(records.tokens, mini_batch == before.done, ppo.average)
            count, fault = self._pack((weights > 0) & (advantages.by_call != 0) if may_drop else weights > 0)

            def micro_batch(name: str, index: jax.Array) -> tuple[Trainable, Sums, jax.Array]:
                row, fault = self._fetch(index)
                differentiate = functools.partial(losses[name], before.learners[name].weights)
                return *on_shortest_rows(
                    differentiate, _micro_batch(row, advantages, weights), self._row_lengths
                ), fault

            grads, sums, learners, norms = {}, {}, {}, {}
            for name, learner in before.learners.items():
                grads[name], new, failed = accumulate(learner.weights, count, functools.partial(micro_batch, name))
                sums[name], fault = before.sums[name].merge(_gaps_only_if(before.done == 0, new)), fault | failed
            for name, learner in before.learners.items():
                learners[name], norms[name] = apply_gradients(learner, grads[name], self._optimizers[name], ~fault)
            skipped = before.skipped + sum(~jnp.isfinite(norm) for norm in norms.values())
            return _Updates(before.done + 1, learners, sums, jax.tree.map(jnp.add, before.norms, norms), skipped, fault)

        names, zero = self._optimizers, jnp.int32(0)
        sums, norms = dict.fromkeys(names, Sums.zeros()), dict.fromkeys(names, jnp.float32(0))
        start = _Updates(zero, {name: state[name] for name in names}, sums, norms, zero, fault)
        last = mini_batch.max()
        return jax.lax.while_loop(lambda updates: (updates.done <= last) & ~updates.fault, one_update, start)

    def _pack(self, needed_QGC: jax.Array, training: bool = True) -> tuple[jax.Array, jax.Array]:
        """The most rows that any shard has, and a fault flag."""
        by_shard = needed_QGC.reshape(self.sampler.mesh.shape["data"], -1)
        counts, fault = self.sampler.host.call(
            functools.partial(self._rows.pack, training=training), by_shard, np.int32(0)
        )
        return counts.max(), fault

    def _fetch(self, index: jax.Array) -> tuple[Row, jax.Array]:
        host = self.sampler.host
        return host.call(self._rows.fetch, host.per_shard(index), blank_row(self._row_lengths[0]))


def _gaps_only_if(first: jax.Array, sums: Sums) -> Sums:
    """Only before the first update do sampler and trainer have the same weights."""
    return sums._replace(tokens=sums.tokens * first, gap=sums.gap * first, largest_gap=sums.largest_gap * first)


def _all_shards(x: jax.Array) -> jax.Array:
    return x.reshape(-1, *x.shape[2:])


def _micro_batch(row: Row, advantages: _Advantages, weights_QGC: jax.Array) -> MicroBatch:
    def on_tokens(x_QGC: jax.Array) -> jax.Array:
        return jnp.where(row.records < 0, 0, jnp.take_along_axis(x_QGC.reshape(len(row.records), -1), row.records, 1))

    known = (row.tokens, row.positions, row.targets, as_float(row.log_probs))
    if advantages.whitening is None:
        return MicroBatch(*known, on_tokens(advantages.by_call), on_tokens(weights_QGC))
    (mean, scale), values, raw = advantages.whitening, as_float(row.values), as_float(row.advantages)
    return MicroBatch(*known, (raw - mean) * scale, on_tokens(weights_QGC), old_values=values, returns=values + raw)
