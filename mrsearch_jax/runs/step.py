"""The training step: sample, assign credit and update, in one compiled program.

Tokens stay on the host. The device fetches one packed row at a time, so its memory does not grow with the batch.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from mrsearch_jax.engine.host import as_float
from mrsearch_jax.engine.packing import Row, Segment, blank_row, fill_row, pack, segments_of
from mrsearch_jax.engine.requests import Rollout
from mrsearch_jax.engine.sampling import Sampling
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.attention import BLOCK_TOKENS
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.hugging_face import with_shardings
from mrsearch_jax.rl.credit import Records, assign_mini_batches, record_advantages, token_weights
from mrsearch_jax.rl.loss import PPO
from mrsearch_jax.rl.update import Learner, MicroBatch, Sums, accumulate, apply_gradients, gradients, make_optimizer
from mrsearch_jax.runs.sampler import Groups, Sampler

State = dict[str, Learner]  # "policy", and "reference" if there is a KL term


def row_tokens(config: ConfigDict) -> int:
    return -(-(config.engine.micro_batch_tokens or config.context_tokens) // BLOCK_TOKENS) * BLOCK_TOKENS


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


class TrainStep:
    """Owns the state, because every call donates it."""

    state: State

    def __init__(self, config: ConfigDict, sampler: Sampler, abstract_policy: Decoder, max_calls: int) -> None:
        shards = sampler.mesh.shape["data"]
        if config.questions_per_step % shards:
            raise UserError(f"config.questions_per_step must be a multiple of the {shards} data shards")
        self.sampler, self._config, self._ppo = sampler, config, PPO(**config.ppo)
        self._optimizer = make_optimizer(**config.optimizer)
        self._records_shape = (config.questions_per_step // shards, config.group_size, max_calls)  # of one shard
        self._rows: dict[int, list[list[Segment]]] = {}  # by shard, of the current mini-batch
        self.steps_done: int | None = 0  # None while a step runs, and after one that failed between two of its updates
        self.abstract_state = with_shardings(jax.eval_shape(self._initial_state, abstract_policy), sampler.mesh)

    def start_from(self, policy: Decoder) -> None:
        self.state = jax.jit(self._initial_state, out_shardings=shardings_of(self.abstract_state))(policy)

    def _initial_state(self, policy: Decoder) -> State:
        state = {"policy": Learner(policy, self._optimizer.init(policy))}
        return state | ({"reference": Learner(jax.tree.map(jnp.copy, policy), ())} if self._ppo.kl_weight else {})

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        """Compiled ahead of time from shapes alone, so that it cannot compile again."""
        step = jax.jit(self._step, donate_argnums=0, out_shardings=(shardings_of(self.abstract_state), None))
        numbers = (jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct(self.sampler.stop_table.shape, np.int32))
        with jax.set_mesh(self.sampler.mesh):
            return step.lower(self.abstract_state, *with_shardings(numbers, self.sampler.mesh)).compile()

    def __call__(
        self, step: int, groups: Groups, on_finish: Callable[[], None] = lambda: None
    ) -> tuple[list[Rollout], dict[str, float]]:
        program = functools.partial(self.compiled, self.state, np.int32(step), self.sampler.device_stop_table)
        self.steps_done = None
        rollouts, (self.state, results) = self.sampler.serve(groups, program, on_finish)
        metrics = {name: value.item() for name, value in jax.device_get(results).items()}
        fault, updates = metrics.pop("fault"), metrics.pop("updates_tried")
        if not fault or updates <= 1:  # the update in which a fault falls is not applied
            self.steps_done = step - fault
        self.sampler.host.raise_error()
        return rollouts, metrics | self.sampler.counts()

    # On the device.

    def _step(self, state: State, step: jax.Array, stop_table: jax.Array) -> tuple[State, dict[str, Any]]:
        config, ppo, host = self._config, self._ppo, self.sampler.host
        totals, fault = self.sampler.trace(state["policy"].weights, step, stop_table, Sampling(**config.sampling))

        blank = Records(*np.zeros((len(Records._fields), *self._records_shape), np.int32))  # type: ignore[arg-type]
        records, failed = host.call(self._collect, host.per_shard(fault), blank)  # the flag puts it after sampling
        records = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), records._replace(reward=as_float(records.reward)))
        advantages = record_advantages(records, config.episodes, config.gamma)
        mini_batch = assign_mini_batches(records, ppo.mini_batches)
        updates = mini_batch.max() + 1
        reference = state["reference"].weights if ppo.kl_weight else None

        def update(loop: tuple) -> tuple:
            index, learner, sums, norms, skipped, _ = loop
            weights = token_weights(records, mini_batch == index, ppo.average)
            grads, new, fault = self._mini_batch_gradients(learner.weights, reference, advantages, weights)
            learner, norm = apply_gradients(learner, grads, self._optimizer, ~fault)
            # Only before the first update do sampler and trainer have the same weights.
            first = index == 0
            new = new._replace(tokens=new.tokens * first, gap=new.gap * first, largest_gap=new.largest_gap * first)
            return index + 1, learner, sums.merge(new), norms + norm, skipped + ~jnp.isfinite(norm), fault

        start = (0, state["policy"], Sums.zeros(), 0.0, 0, fault | failed)
        tried, learner, sums, norms, skipped, fault = jax.lax.while_loop(
            lambda loop: (loop[0] < updates) & ~loop[-1], update, start
        )
        sampled = jnp.maximum(totals.tokens, 1)
        metrics = {
            "fault": fault,
            "updates_tried": tried,
            "loss": sums.loss / updates,
            "grad_norm": norms / updates,
            "skipped_updates": skipped,
            "clip_share": sums.clipped / updates,
            "entropy": totals.entropy / sampled,
            "log_prob": totals.log_prob / sampled,
            "log_prob_gap": sums.gap / jnp.maximum(sums.tokens, 1),
            "log_prob_gap_max": sums.largest_gap,
            "zero_advantage_share": (advantages == 0).all(axis=(1, 2)).mean(),
            "decode_steps": totals.decode_steps.astype(int),
            "prefill_passes": totals.prefill_passes.astype(int),
        }
        return state | {"policy": learner}, metrics | ({"kl": sums.kl / updates} if ppo.kl_weight else {})

    def _mini_batch_gradients(
        self, policy: Decoder, reference: Decoder | None, advantages: jax.Array, weights: jax.Array
    ) -> tuple[Decoder, Sums, jax.Array]:
        config, ppo, host = self._config, self._ppo, self.sampler.host
        advantages, weights = (x.reshape(host.mesh.shape["data"], -1) for x in (advantages, weights))
        needed = weights > 0
        if config.engine.drop_zero_advantage and not (ppo.kl_weight or ppo.entropy_weight):
            needed &= advantages != 0
        counts, failed = host.call(self._pack, needed, np.int32(0))

        @jax.named_scope("train")
        def micro_batch(index: jax.Array) -> tuple[Decoder, Sums, jax.Array]:
            row, fault = host.call(self._fetch, host.per_shard(index), blank_row(row_tokens(config)))

            def on_tokens(by_record: jax.Array) -> jax.Array:
                return jnp.where(row.records < 0, 0, jnp.take_along_axis(by_record, row.records, axis=1))

            batch = MicroBatch(
                row.tokens,
                row.positions,
                row.targets,
                as_float(row.log_probs),
                on_tokens(advantages),
                on_tokens(weights),
            )
            temperature, remat = config.sampling.temperature, config.engine.remat
            return *gradients(policy, reference, batch, ppo=ppo, temperature=temperature, remat=remat), fault

        grads, sums, fault = accumulate(policy, counts.max(), micro_batch)
        return grads, sums, fault | failed

    # On the host, for one shard.

    def _collect(self, shard: int, _: Any) -> Records:
        episode, tokens, reward = (np.zeros(self._records_shape, kind) for kind in (np.int32, np.int32, np.float32))
        for index, rollout in enumerate(self.sampler.schedulers[shard].rollouts):
            for number, call in enumerate(rollout.calls):
                place = (*divmod(index, self._config.group_size), number)
                episode[place], tokens[place], reward[place] = call.request.episode, len(call.tokens), call.reward
        return Records(episode, tokens, reward.view(np.int32))  # type: ignore[arg-type]

    def _pack(self, shard: int, needed: np.ndarray) -> np.int32:
        segments = []
        for index, rollout in enumerate(self.sampler.schedulers[shard].rollouts):
            calls = enumerate(rollout.calls, index * self._records_shape[-1])
            segments += segments_of((record, call) for record, call in calls if needed[record])
        self._rows[shard] = rows = pack(segments, row_tokens(self._config))
        trained = sum(len(segment.tokens) for segment in segments)
        self.sampler.schedulers[shard].counts.update(trained_rows=len(rows), trained_row_tokens=trained)
        return np.int32(len(rows))

    def _fetch(self, shard: int, index: np.ndarray) -> Row:
        rows = self._rows[shard]
        return fill_row(rows[index] if index < len(rows) else [], row_tokens(self._config))
