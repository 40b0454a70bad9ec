"""`Trainer`: the compiled step with a workdir, evaluations and a safe stop around it."""

import functools
import itertools
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self, TypeVar

from ml_collections import ConfigDict

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.code import Code
from mrsearch_jax.config.copies import Copies
from mrsearch_jax.config.fields import AnyConfig, Config
from mrsearch_jax.config.loading import Overrides, changed, make_config
from mrsearch_jax.config.saving import with_absolute_paths
from mrsearch_jax.data import Question
from mrsearch_jax.errors import NoRoom, UserError
from mrsearch_jax.evaluate.scoring import as_questions, held_out_metrics
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.runtime.paths import PathLike, as_path
from mrsearch_jax.runtime.stopping import protected
from mrsearch_jax.train import replay
from mrsearch_jax.train.batches import Batch, Group, choose_questions, outcomes_of
from mrsearch_jax.train.opening import OpenRun
from mrsearch_jax.train.parents import LiveParent, Parent, StoredParent
from mrsearch_jax.train.part_states import state_owner
from mrsearch_jax.workdir.diagnostics import training_scores
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.formats import Row
from mrsearch_jax.workdir.futility import check_futility, note_waiting
from mrsearch_jax.workdir.outcomes import Outcome

Method = TypeVar("Method", bound=Callable[..., Any])
Result = TypeVar("Result")


def _public(method: Method) -> Method:
    """Makes threads take turns, and keeps them from a trainer that is closed or broken."""

    @functools.wraps(method)
    def checked(self: "Trainer", *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            if not self._close.alive:
                raise UserError("this trainer is closed")
            if self._compiled_step.steps_done is None:
                raise UserError("this trainer failed between two updates of a step: start another, from a checkpoint")
            with progress.hidden(unless=self._verbose):
                return method(self, *arguments, **keywords)

    return checked  # type: ignore[return-value]


class Trainer:
    """Warm-starts, or resumes the run in `workdir`. Without one it stores nothing. See docs/python.md.

    A KeyboardInterrupt, or an error in a reward or another part, leaves it usable at its last whole step.
    """

    def __init__(self, config: AnyConfig, workdir: PathLike | None = None, *, verbose: bool = False) -> None:
        self._open(with_absolute_paths(config), workdir, verbose)

    def _open(self, config: Config, workdir: PathLike | None, verbose: bool, parent: Parent | None = None) -> None:
        self.evaluated: list[Trajectory] = []  # of the last evaluation
        self._config = config
        self._verbose = verbose
        self._lock = threading.RLock()
        self._name = uuid.uuid4().hex  # with the step, it names the weights that sampled a rollout
        self._is_training = False
        self._noted_waiting = False
        self._outcomes: list[Outcome] = []  # of the next step's questions, once they have been played
        with ExitStack() as stack, progress.hidden(unless=verbose):
            self._run = OpenRun(config, workdir, stack, parent)
            self._journal = self._run.journal
            self._compiled_step = self._run.step
            self._close = weakref.finalize(self, stack.pop_all().close)  # a fork is often just dropped

    @property
    def config(self) -> ConfigDict:
        """A copy of the config. To change a field, `fork`."""
        return make_config(self._config.to_dict())

    @property
    def steps_done(self) -> int:
        if (done := self._compiled_step.steps_done) is None:  # a step is running, or has failed half-way
            return self._journal.rows[-1]["step"] if self._journal.rows else 0
        return done

    @property
    def metrics(self) -> list[Row]:
        """The rows of metrics.jsonl so far, those of a fork's parent included."""
        return [dict(row) for row in self._journal.rows]

    @_public
    def train(self, until: int | None = None, after_step: Callable[[Row], None] = lambda row: None) -> list[Row]:
        """Steps on to `config.steps`, or `until`, and evaluates when the config says. Returns `metrics`."""
        last = self._config.steps if until is None else until

        def conclude_step() -> None:
            if self._run.held_out and self._journal.evaluation_is_due(self.steps_done):
                self.evaluate()
            if self._journal.rows:
                after_step(dict(self._journal.rows[-1]))

        conclude_step()
        if self.steps_done < self._config.steps:  # even if `until` allows no step, so that a profile can follow
            self._compile()
        try:
            self._is_training = True
            with progress.bar("training", last, self.steps_done) as advance:
                while self.steps_done < last:
                    self.step()
                    conclude_step()
                    advance()
            protected(self._journal.finish_saving)
        except BaseException as error:
            self._save_after(error)
            raise
        finally:
            self._is_training = False
        if self.steps_done >= self._config.steps:
            self._journal.finish(self.steps_done)
        return self.metrics

    @_public
    def step(self) -> Row:
        """Samples, assigns credit and updates, in one compiled step. Returns its row of metrics."""
        self._compile()
        return self._whole_or_not_at_all(self._step)

    def _step(self) -> Row:
        start = time.perf_counter()
        draws, metrics = self._play_next_questions(learn=True)
        if self._config.resample:
            metrics["resampled_groups"] = sum(len(played) - 1 for played in draws)
        # Scores are of the first groups drawn, so that resampling does not flatter them.
        return self._conclude([played[0] for played in draws], [played[-1] for played in draws], metrics, start)

    @_public
    def rollout(self, questions: Sequence[Question | str] | None = None) -> list[Group]:
        """Returns each question's G trajectories, with rewards and advantages. Nothing is updated or logged.

        By default the questions are the next step's. A plain string has no gold answer.
        """
        asked = None if questions is None else as_questions(questions)
        self._compile()
        return self._whole_or_not_at_all(functools.partial(self._rollout, asked))

    def _rollout(self, questions: Sequence[Question] | None) -> list[Group]:
        if questions is None:
            return [played[-1] for played in self._play_next_questions(learn=False)[0]]
        size = self._config.questions_per_step
        batches = [[[question] for question in questions[at : at + size]] for at in range(0, len(questions), size)]
        return [group for number, batch in enumerate(batches) for (group,) in self._play(batch, False, number)[0]]

    @_public
    def update(self, groups: Sequence[Sequence[Trajectory]]) -> Row:
        """Takes a step on groups from `rollout`, which may be filtered, edited or old. Returns its row of metrics."""
        batch = replay.Replay(groups, self._config, self._compiled_step.parts, self._run.spec.chat)
        self._compile(batch.size)
        return self._whole_or_not_at_all(functools.partial(self._update, batch))

    def _update(self, batch: replay.Replay) -> Row:
        start = time.perf_counter()
        step = self._compiled_step
        rollouts = batch.rollouts(step.sampler.mesh, self._weights_name)
        metrics = step.learn_from(self.steps_done + 1, rollouts, batch.size, len(batch.groups))
        return self._conclude(batch.groups, batch.groups, metrics | batch.sampling_metrics(), start)

    def _play_next_questions(self, learn: bool) -> tuple[list[list[Group]], dict[str, float]]:
        run = self._run
        step = self.steps_done + 1
        positions = choose_questions(run.curriculum, self._config, run.questions, step, self._journal.outcomes)
        draws, metrics = self._play([[run.questions[position] for position in own] for own in positions], learn)
        self._outcomes = outcomes_of(positions, draws) if run.curriculum else []
        return draws, metrics

    def _play(
        self, questions: Sequence[Sequence[Question]], learn: bool, number: int = 0
    ) -> tuple[list[list[Group]], dict[str, float]]:
        """Runs the compiled step on a `Batch` of questions. Returns its draws and the step's metrics."""
        size = self._config.group_size
        batch = Batch(self._config, self._run.spec, questions, is_returned=not learn)
        with progress.bar("rollouts", len(questions) * size, stride=multihost.count()) as advance:
            step = self.steps_done + 1
            rollouts, metrics = self._compiled_step(step, batch.agents(), advance, batch.on_group, learn, number)
        trajectories = rollouts.all_results(with_tokens=not learn)
        groups = [trajectories[start : start + size] for start in range(0, len(trajectories), size)]
        if not learn:
            replay.stamp(groups, self._weights_name, metrics["entropy"])
        return batch.draws(groups), metrics

    @property
    def _weights_name(self) -> str:
        return f"{self._name}-{self.steps_done}"

    def _conclude(self, scored: Sequence[Group], trained: Sequence[Group], metrics: Row, start: float) -> Row:
        """Logs the step that has just been taken, and saves it if a checkpoint is due."""
        config = self._config
        journal = self._journal
        step = self.steps_done
        if self._run.curriculum:
            journal.log_outcomes(step, self._outcomes)
            self._outcomes = []
        metrics = training_scores(scored, config.episodes, self._run.spec.tools) | metrics
        row = journal.log(step, metrics | {"seconds": time.perf_counter() - start}, [*itertools.chain(*trained)])
        waited = max(scheduler.seconds_waited for scheduler in self._compiled_step.sampler.schedulers.values())
        self._noted_waiting = self._noted_waiting or note_waiting(waited, row["seconds"])
        if step % config.checkpoint_every == 0 or step == config.steps:
            journal.save(step, self._compiled_step.state, background=self._is_training)
        check_futility(journal.rows, config.max_futile_steps, journal.rewind_to)
        return row

    def _whole_or_not_at_all(self, work: Callable[[], Result]) -> Result:
        """Runs work that plays or learns. If it fails short of a whole step, the user's parts forget it too."""
        step = self.steps_done
        states = self._run.part_states.read()
        try:
            return protected(work)
        except BaseException:
            if self.steps_done == step:
                self._run.part_states.load(states)
            raise

    def _compile(self, groups: int = 0) -> None:
        """Compiles the step outside `protected`, so that a stop need not wait for the compiler."""
        program = self._compiled_step.program_for(groups or self._config.questions_per_step)
        if not program.is_compiled:
            with progress.bar("compiling", None):
                _ = program.compiled
                multihost.wait_for_all()

    @_public
    def evaluate(self) -> dict[str, float]:
        """Scores the policy on `config.data.eval`, and adds the scores to the present step's row."""
        if not self._run.held_out:
            raise UserError("there is nothing to evaluate: name your questions in config.data.eval")
        return self._whole_or_not_at_all(self._evaluate)

    def _evaluate(self) -> dict[str, float]:
        run = self._run
        metrics, self.evaluated = held_out_metrics(*run.evaluation_agent, run.task, run.step.models, run.held_out)
        self._journal.log(self.steps_done, metrics)
        self._journal.keep_if_best(self.steps_done, run.step.state)
        return metrics

    @_public
    def fork(self, changes: Mapping[str, Any] | None = None, workdir: PathLike | None = None) -> "Trainer":
        """Returns another trainer with a copy of the state, and with `changes` such as {"ppo.clip_high": 0.28}."""
        run = self._run
        parent = LiveParent(self._config, run.model, run.step, self._journal, run.scratch)
        # A part that learns is part of the state, so the fork gets a copy of it.
        learning = [field for field, parts in run.users_values.items() if any(map(state_owner, parts))]
        other = object.__new__(Trainer)
        with Copies.of(self._config, learning).loaded() as copies:
            config = with_absolute_paths(changed(self._config, copies | dict(changes or {})))
            other._open(config, workdir, self._verbose, parent)
        return other

    @classmethod
    def fork_from(
        cls,
        checkpoint: PathLike,
        changes: Overrides = (),
        workdir: PathLike | None = None,
        *,
        config: ConfigDict | None = None,
        verbose: bool = False,
        trust: bool = False,
    ) -> Self:
        """Returns a trainer that continues a stored checkpoint, with its run's config and optimiser, and `changes`.

        If `workdir` holds that fork already, it resumes. `config` takes the place of the stored one.
        """
        place = as_path(checkpoint)
        trainer = object.__new__(cls)
        if workdir is not None and Workdir(workdir).is_fork_of(place):
            config = config or Workdir(workdir).config(changes, trust)
            trainer._open(with_absolute_paths(changed(config, changes)), workdir, verbose)
            return trainer
        if not (found := Workdir.find_checkpoint(str(place))):
            raise UserError(f"there is no checkpoint {checkpoint} to fork from: name one as RUN/checkpoints/STEP")
        config = config or found[0].config(changes, trust)
        trainer._open(with_absolute_paths(changed(config, changes)), workdir, verbose, StoredParent(*found))
        return trainer

    def _save_after(self, error: BaseException | None) -> None:
        can_save = error is None or (multihost.all_have(error) and not isinstance(error, NoRoom))
        if self._compiled_step.steps_done is not None and can_save:
            protected(lambda: self._journal.save(self.steps_done, self._compiled_step.state))
        elif multihost.count() == 1:
            protected(self._journal.finish_saving)

    def close(self, error: BaseException | None = None) -> None:
        """Saves the last whole step, and lets go of the workdir and the retriever. Forks go on working."""
        if not self._close.alive:
            return
        try:
            with progress.hidden(unless=self._verbose):
                self._save_after(error)
                if self._journal.workdir and not isinstance(error, NoRoom):
                    self._journal.record_closing(Code.of_parts(self._run.users_values))
                if error and self._journal.workdir:
                    progress.note(f"Stopped. The same command resumes after step {self._journal.saved}.")
        finally:
            self._close()
            # A notebook keeps the object, but need not keep its memory.
            self._compiled_step.state = {}
            self._compiled_step.frozen = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close(error)
