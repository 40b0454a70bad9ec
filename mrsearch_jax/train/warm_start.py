"""The warm start: supervised fine-tuning (SFT) on a teacher's rollouts, since small models do not follow the protocol.

It is the step's own `update`, with cross-entropy as the loss.
"""

import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import optax
from etils import epath
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from mrsearch_jax.agents.teachers import demonstrate
from mrsearch_jax.config.fields import Config, is_traces
from mrsearch_jax.config.sections import CreditOptions, OptimizerOptions, PpoOptions, SamplingOptions
from mrsearch_jax.data import Question
from mrsearch_jax.data.mixture import Mixture
from mrsearch_jax.engine.host import Host
from mrsearch_jax.engine.requests import Call
from mrsearch_jax.errors import NoRoom, UserError
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.sharding import shardings_of, with_shardings
from mrsearch_jax.rl.update import Learner
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.runtime.stopping import protected
from mrsearch_jax.runtime.threads import in_background, stop_requested
from mrsearch_jax.step.parts import SUPERVISED, TracedParts
from mrsearch_jax.step.programs import shared_program
from mrsearch_jax.step.rollouts import Rollouts, shard_of
from mrsearch_jax.step.train_step import State, supervised_step
from mrsearch_jax.tasks.task import Task
from mrsearch_jax.tasks.traces import read_traces
from mrsearch_jax.workdir.checkpoints import Checkpoints
from mrsearch_jax.workdir.models import Model

Teach = Callable[[Question, float], list[Call]]  # its second argument is a seed, between 0 and 1

_MOST_FAILURES = 1000
_SAVE_SECONDS = 600  # between checkpoints, for a warm start that is killed without notice
_CLOCK_EVERY = 10  # steps; the hosts must agree on the time


@dataclass
class _Lesson:
    """The host's state during one update."""

    rollouts: Rollouts
    signals_seen: set[str] = field(default_factory=set)


class WarmStart:
    def __init__(self, task: Task, model: Model, questions: Mixture, folder: epath.Path | None) -> None:
        """With a `folder`, an interrupted warm start is saved there, and goes on from there."""
        self._model = model
        self._questions = questions
        self._teach, max_calls = teaching(task, model, questions)
        self._config = _supervised_config(task.config, model)
        self._parts = TracedParts(self._config, max_calls)
        self._checkpoints = Checkpoints(folder) if folder else None
        self._saved = 0
        self._done = 0

    def run(self) -> Decoder:
        """Returns the model after the supervised updates. Each takes `warm_start.batch_size` demonstrations."""
        config = self._config
        mesh = self._model.mesh
        parts = self._parts
        like = with_shardings(jax.eval_shape(self._initial_state, self._model.abstract), mesh)

        def step(host: Host, config: Config, state: State, rate: jax.Array) -> Any:
            with state["policy"].weights.precision():
                return supervised_step(parts, host, config, state, rate)

        self._program = shared_program(
            (SUPERVISED, parts.max_calls),
            step,
            mesh,
            config,
            (like, with_shardings(np.float32(0), mesh)),
            donate_argnums=1,
            compiler_options=self._model.abstract.backend.compiler_options,
            out_shardings=(shardings_of(like), NamedSharding(mesh, P())),
        )
        if self._checkpoints and (saved := self._checkpoints.resume()):
            progress.note(f"Resuming the warm start after its step {saved}.")
            self._state = self._checkpoints.restore(saved, like)
            self._saved = saved
            self._done = saved
        else:
            start = jax.jit(self._initial_state, out_shardings=shardings_of(like), donate_argnums=0)
            self._state = start(self._model.load())
        _ = self._program.compiled  # while a signal may still end the process at once
        multihost.wait_for_all()
        protected(self._train)
        return self._state["policy"].weights

    def _initial_state(self, policy: Decoder) -> State:
        return {"policy": Learner(policy, self._parts.optimizer(0.0, self._config).init(policy))}

    def _train(self) -> None:
        settings = self._config.warm_start
        steps = settings.steps
        peak = settings.learning_rate
        # The learning rate rises for a tenth of the steps, and then falls.
        schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, steps // 10, steps, peak / 10)
        rates = np.asarray(schedule(np.arange(steps)), np.float32)
        lessons = self._lessons()
        upcoming = in_background(next, lessons)
        saved_at = time.monotonic()
        try:
            with progress.bar("warm start", steps, self._done) as advance:
                while self._done < steps:
                    interrupt = KeyboardInterrupt() if stop_requested.is_set() else None
                    multihost.raise_together(upcoming.exception() or interrupt)
                    lesson = upcoming.result()
                    if self._done + 1 < steps:
                        upcoming = in_background(next, lessons)  # the teacher works while the device does
                    loss = self._update(lesson, rates[self._done])
                    if self._done % max(steps // 10, 1) == 0:
                        progress.note(f"warm start {self._done}/{steps}: loss {loss:.3f}")
                    is_due = time.monotonic() - saved_at > _SAVE_SECONDS
                    if self._done % _CLOCK_EVERY == 0 and multihost.gather(is_due)[0]:
                        self._save()
                        saved_at = time.monotonic()
                    advance()
        except BaseException as error:
            if multihost.all_have(error) and not isinstance(error, NoRoom):
                self._save()
            raise

    def _update(self, lesson: _Lesson, rate: np.float32) -> float:
        (self._state, metrics), error = self._program.run(lesson, self._config, self._state, rate)
        if metrics["fault"]:  # so nothing was updated
            multihost.raise_together(error)
        self._done += 1
        return float(metrics["loss"])

    def _save(self) -> None:
        if self._checkpoints and self._done > self._saved:
            self._checkpoints.save(self._done, self._state, newest=1)
            self._checkpoints.wait()
            self._saved = self._done

    def _lessons(self) -> Iterator[_Lesson]:
        """Yields the demonstrations of each remaining step. A host makes those of its own data shards alone."""
        config = self._config
        mesh = self._model.mesh
        rng = random.Random(config.seed)
        size = config.questions_per_step
        shards = multihost.local_shards(mesh)
        for step in itertools.count():
            questions = self._questions.sample(rng, config.warm_start.batch_size)
            seeds = [rng.random() for _ in questions]
            if step < self._done:
                continue
            groups: list[list[list[Call]]] = [[] for _ in range(size)]
            for place, (question, seed) in enumerate(zip(questions, seeds, strict=True)):
                if shard_of(place, size, mesh) in shards:
                    groups[place].append(self._teach(question, seed))
            yield _Lesson(Rollouts.of_calls(groups, 1, mesh))


def _supervised_config(asked: Config, model: Model) -> Config:
    """Returns the config of the update: one mini-batch of single rollouts, with AdamW on every weight."""
    config = model.config
    shards = model.mesh.shape["data"]
    adam = {name: config.optimizer[name] for name in ("b1", "b2", "weight_decay", "max_grad_norm")}
    return config.with_values(
        {
            "questions_per_step": shards * -(-config.warm_start.batch_size // shards),
            "group_size": 1,
            "sampling": SamplingOptions(),
            "credit": CreditOptions(),
            "ppo": PpoOptions(loss=SUPERVISED, mini_batches=1, old_log_probs="sampler"),
            "optimizer": OptimizerOptions(**adam),
            # An automatic choice may count on LoRA, under which RL trains far fewer weights.
            "engine.remat": config.engine.remat or asked.engine.remat is None,
        }
    )


def teaching(task: Task, model: Model, questions: Mixture) -> tuple[Teach, int]:
    """Returns the function that makes a demonstration, and the most calls that one has."""
    spec = task.rollout_spec(model.chat, "warm start")
    settings = task.config.warm_start
    if is_traces(settings.teacher):
        traces = read_traces(settings.teacher, spec, settings.min_reward)
        return lambda _, seed: traces[int(seed * len(traces))], max(map(len, traces))
    demonstration = functools.partial(demonstrate, spec, task.teacher)

    def teach(question: Question, seed: float) -> list[Call]:
        """A question on which the teacher has nothing to show gives way to another."""
        rng = random.Random(seed)
        for _ in range(_MOST_FAILURES):
            if calls := demonstration(question, rng):
                return calls
            (question,) = questions.sample(rng, 1)
        raise UserError(
            f"config.warm_start.teacher had nothing to show for {_MOST_FAILURES} questions in a row. Check that its "
            f"turns fit config.agent.turn_tokens, {spec.settings.turn_tokens}, and that the passages hold gold answers "
            "word for word, within config.agent.observation_tokens. Or choose another teacher"
        )

    return teach, spec.max_calls
