"""Supervised training on a teacher's meta-episodes, because small models do not follow the protocol unaided."""

import functools
import random
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from mrsearch_jax.agents.teachers import demonstrate
from mrsearch_jax.config.fields import Config, is_traces
from mrsearch_jax.data import Question
from mrsearch_jax.data.mixture import Mixture
from mrsearch_jax.engine.packing import Row, fill_row, pack, segments_of
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.kernels import Backend
from mrsearch_jax.model.sharding import spread
from mrsearch_jax.rl.gradients import MicroBatch, gradients
from mrsearch_jax.rl.loss import Objective, cross_entropy
from mrsearch_jax.rl.update import Learner, apply_gradients
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.sizing.memory import row_tokens
from mrsearch_jax.tasks.task import Task
from mrsearch_jax.tasks.traces import read_traces
from mrsearch_jax.workdir.models import Model

Teach = Callable[[Question, float], list[Call]]  # its second argument is a seed, between 0 and 1

_MOST_FAILURES = 1000


def warm_start(task: Task, model: Model, policy: Decoder, questions: Mixture) -> Decoder:
    """Returns `policy` after the supervised updates. Each takes `warm_start.batch_size` demonstrations."""
    config, steps, teach = model.config, task.config.warm_start.steps, teaching(task, model, questions)
    remat = config.engine.remat or task.config.engine.remat is None  # RL may train far fewer weights, with LoRA
    adam = [config.optimizer[name] for name in ("b1", "b2", "weight_decay", "max_grad_norm")]
    begin, add_row, update = _optimizing(policy.backend, steps, config.warm_start.learning_rate, *adam)

    def on_devices(x: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(x.shape, NamedSharding(model.mesh, P("data")), x.__getitem__)

    with jax.set_mesh(model.mesh), progress.bar("warm start", steps) as advance:
        (learner, total), rng = begin(policy), random.Random(config.seed)
        losses: list[jax.Array] = []
        for step in range(1, steps + 1):
            lessons = [(question, rng.random()) for question in questions.sample(rng, config.warm_start.batch_size)]
            rows = demonstrations(config, model, teach, lessons)
            jax.block_until_ready(losses)  # the host prepares one update while the device makes the one before
            weight, losses = np.float32(1 / max(sum((row.records >= 0).sum() for row in rows), 1)), []
            for row in rows:
                total, loss = add_row(total, learner.weights, jax.tree.map(on_devices, row), weight, remat)
                losses.append(loss)
            learner, total = update(learner, total)
            if step % max(steps // 10, 1) == 0:
                progress.note(f"warm start {step}/{steps}: loss {sum(map(float, losses)):.3f}")
            advance()
    return learner.weights


@functools.cache  # so that another seed compiles nothing
def _optimizing(
    backend: Backend, steps: int, peak: float, b1: float, b2: float, decay: float, max_norm: float
) -> tuple[Callable, ...]:
    """Always AdamW. The learning rate rises for a tenth of the steps, and then falls."""
    schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, steps // 10, steps, peak / 10)
    optimizer = optax.chain(optax.clip_by_global_norm(max_norm), optax.adamw(schedule, b1, b2, weight_decay=decay))

    def begin(policy: Decoder) -> tuple[Learner, Decoder]:
        return spread((Learner(policy, optimizer.init(policy)), optax.tree.zeros_like(policy)))

    def update(learner: Learner, total: Decoder) -> tuple[Learner, Decoder]:
        return apply_gradients(learner, total, optimizer, jnp.bool(True))[0], spread(optax.tree.zeros_like(total))

    jit = functools.partial(jax.jit, compiler_options=backend.compiler_options)
    return jit(begin), jit(_add_row, donate_argnums=0, static_argnums=4), jit(update, donate_argnums=(0, 1))


def _add_row(total: Decoder, policy: Decoder, row: Row, weight: jax.Array, remat: bool) -> tuple[Decoder, jax.Array]:
    zeros = jnp.zeros(row.tokens.shape)
    batch = MicroBatch(row.tokens, row.positions, row.targets, zeros, zeros, (row.records >= 0) * weight)
    with policy.precision():
        grads, sums = gradients(policy, batch, Objective(cross_entropy), remat=remat)
    return spread(optax.tree.add(total, grads)), sums.weighted["loss"]


def teaching(task: Task, model: Model, questions: Mixture) -> Teach:
    spec, settings = task.rollout_spec(model.chat, "warm start"), task.config.warm_start
    if is_traces(settings.teacher):
        traces = read_traces(settings.teacher, spec, settings.min_reward)
        return lambda _, seed: traces[int(seed * len(traces))]

    def teach(question: Question, seed: float) -> list[Call]:
        """A question that the teacher gets wrong gives way to another."""
        rng = random.Random(seed)
        for _ in range(_MOST_FAILURES):
            if calls := demonstrate(spec, task.teacher, question, rng):
                return calls
            (question,) = questions.sample(rng, 1)
        raise UserError(
            f"config.warm_start.teacher found no right answer to {_MOST_FAILURES} questions in a row. Check that the "
            "passages hold the answers word for word, within config.agent.observation_tokens, or choose another teacher"
        )

    return teach


def demonstrations(config: Config, model: Model, teach: Teach, lessons: Sequence[tuple[Question, float]]) -> list[Row]:
    """Shared out among the hosts. Packed, with a row for each data shard in every batch."""
    shards = model.mesh.shape["data"]
    mine = {
        index: teach(*lesson) for index, lesson in list(enumerate(lessons))[jax.process_index() :: multihost.count()]
    }
    rollouts = [calls for _, calls in sorted(pair for share in multihost.gather(mine) for pair in share.items())]
    segments = [segment for calls in rollouts for segment in segments_of(enumerate(calls))]
    packed = pack(segments, row_tokens(config), model.abstract.backend.shares_prefixes)
    rows = [fill_row(row, row_tokens(config)) for row in packed + [[]] * (-len(packed) % shards)]
    return [Row(*np.stack(rows[start : start + shards], axis=1)) for start in range(0, len(rows), shards)]
