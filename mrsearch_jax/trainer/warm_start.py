"""Supervised training on a teacher's meta-episodes, because small models do not follow the protocol unaided."""

import random
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from mrsearch_jax import progress
from mrsearch_jax.data import Question
from mrsearch_jax.engine.packing import Row, fill_row, pack, segments_of
from mrsearch_jax.hosts import together
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.sharding import spread
from mrsearch_jax.rl.update import Learner, MicroBatch, apply_gradients, gradients, make_optimizer
from mrsearch_jax.trainer.rows import row_tokens
from mrsearch_jax.trainer.setup import Setup


def warm_start(setup: Setup, policy: Decoder, questions: Sequence[Question]) -> Decoder:
    """Each update takes `warm_start.batch_size` demonstrations. The learning rate rises for a tenth, then falls."""
    config, steps = setup.config, setup.config.warm_start.steps
    peak = config.warm_start.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, steps // 10, steps, peak / 10)
    optimizer = make_optimizer(**config.optimizer.to_dict() | {"learning_rate": schedule})

    @jax.jit(donate_argnums=0)
    def add_row(total: Decoder, policy: Decoder, row: Row, weight: jax.Array) -> tuple[Decoder, jax.Array]:
        zeros = jnp.zeros(row.tokens.shape)
        batch = MicroBatch(row.tokens, row.positions, row.targets, zeros, zeros, (row.records >= 0) * weight)
        grads, sums = gradients(policy, batch, ppo=None, temperature=1.0, remat=config.engine.remat)
        return spread(optax.tree.add(total, grads)), sums.loss

    @jax.jit(donate_argnums=(0, 1))
    def update(learner: Learner, total: Decoder) -> tuple[Learner, Decoder]:
        return apply_gradients(learner, total, optimizer, jnp.bool(True))[0], spread(optax.tree.zeros_like(total))

    def on_devices(x: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(x.shape, NamedSharding(setup.model.mesh, P("data")), x.__getitem__)

    with jax.set_mesh(setup.model.mesh), progress.bar("warm start", steps) as advance:
        learner, total = jax.jit(lambda p: spread((Learner(p, optimizer.init(p)), optax.tree.zeros_like(p))))(policy)
        rng = random.Random(config.seed)
        losses: list[jax.Array] = []
        for step in range(1, steps + 1):
            lessons = [(question, rng.random()) for question in rng.choices(questions, k=config.warm_start.batch_size)]
            rows = _demonstrations(setup, lessons)
            jax.block_until_ready(losses)  # the host prepares one update while the device makes the one before
            weight, losses = np.float32(1 / max(sum((row.records >= 0).sum() for row in rows), 1)), []
            for row in rows:
                total, loss = add_row(total, learner.weights, jax.tree.map(on_devices, row), weight)
                losses.append(loss)
            learner, total = update(learner, total)
            if step % max(steps // 10, 1) == 0:
                progress.note(f"warm start {step}/{steps}: loss {sum(map(float, losses)):.3f}")
            advance()
    return learner.weights


def _demonstrations(setup: Setup, lessons: Sequence[tuple[Question, float]]) -> list[Row]:
    """Of (question, seed) pairs, shared out among the hosts. Packed, with a row for each data shard in every batch."""
    config, shards = setup.config, setup.model.mesh.shape["data"]
    if setup.sampler.interrupted.is_set():
        raise KeyboardInterrupt
    mine = {
        index: setup.task.demonstrate(setup.player, question, random.Random(seed))
        for index, (question, seed) in list(enumerate(lessons))[jax.process_index() :: together.count()]
    }
    rollouts = [calls for _, calls in sorted(pair for share in together.gather(mine) for pair in share.items())]
    segments = [segment for calls in rollouts for segment in segments_of(enumerate(calls))]
    packed = pack(segments, row_tokens(config), setup.model.abstract.backend.shares_prefixes)
    rows = [fill_row(row, row_tokens(config)) for row in packed + [[]] * (-len(packed) % shards)]
    return [Row(*np.stack(rows[start : start + shards], axis=1)) for start in range(0, len(rows), shards)]
