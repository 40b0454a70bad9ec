"""The training run: warm start or resume, then one compiled step after another."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from ml_collections import ConfigDict

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.fields import check_trainable, flatten
from mrsearch_jax.config.loading import make_config
from mrsearch_jax.config.saving import as_json, with_absolute_paths
from mrsearch_jax.data import Question
from mrsearch_jax.errors import NoRoom, UserError
from mrsearch_jax.evaluate.scoring import as_questions, held_out_metrics
from mrsearch_jax.evaluate.setup import Setup
from mrsearch_jax.runtime import job, multihost, progress
from mrsearch_jax.runtime.paths import PathLike, Scratch, index_home
from mrsearch_jax.runtime.threads import shielded
from mrsearch_jax.step.sampler import all_results
from mrsearch_jax.step.updater import Stepper, needs_reference
from mrsearch_jax.train import batches
from mrsearch_jax.train.futility import check_futility
from mrsearch_jax.train.inputs import Inputs
from mrsearch_jax.train.warm_start import warm_start
from mrsearch_jax.workdir.diagnostics import training_scores
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.formats import Row
from mrsearch_jax.workdir.journal import Journal

Method = TypeVar("Method", bound=Callable[..., Any])

_BEFORE_A_FORK = ("model", "dtype", "mesh.", "engine.kernels", "chat.", "warm_start.")  # prefixes of fields


def _public(method: Method) -> Method:
    @functools.wraps(method)
    def checked(self: "Trainer", *arguments: Any, **keywords: Any) -> Any:
        if not self._close.alive:
            raise UserError("this trainer is closed")
        if self._stepper.steps_done is None:
            raise UserError("this trainer failed between two updates of a step: start another, from a checkpoint")
        with progress.hidden(unless=self._verbose):
            return method(self, *arguments, **keywords)

    return checked  # type: ignore[return-value]


class Trainer:
    """Warm-starts, or resumes the run in `workdir`. Without one it stores nothing. See docs/python.md.

    A KeyboardInterrupt, or an error in a tool or a reward, leaves it usable at its last whole step.
    """

    def __init__(self, config: ConfigDict, workdir: PathLike | None = None, *, verbose: bool = False) -> None:
        self._open(config, workdir, verbose, parent=None)

    def _open(self, config: ConfigDict, workdir: PathLike | None, verbose: bool, parent: "Trainer | None") -> None:
        self._config, self._verbose = with_absolute_paths(config), verbose
        check_trainable(self._config)
        self.evaluated: list[Trajectory] = []  # of the last evaluation
        with ExitStack() as stack, progress.hidden(unless=verbose):
            self._inputs: Inputs = Inputs(self._config, parent._inputs if parent else None)
            self._journal = journal = Journal(self._config, workdir, self._inputs.identity, stack)
            if parent and journal.saved is not None:
                raise UserError(f"{workdir} holds a run already: a fork needs a new workdir")
            self._home: _Home = _Home(journal, self._inputs.corpus, parent._home if parent else None)
            retrieval = stack.enter_context(self._inputs.task.opened(self._home.path))
            resumed = journal.workdir and journal.saved is not None and str(journal.workdir.path)
            self._setup: Setup = Setup(self._inputs.task, parent._setup if parent else resumed or self._config.model)
            self._cast, sampler = self._setup.stage("training")
            self._setup.check_room(self._inputs.questions, most_too_long=0.5)
            journal.begin(retrieval, sampler.layout.stops, parent._journal.rows if parent else ())
            sampler.signals_seen |= {
                name.removeprefix("signal/") for row in journal.rows for name in row if "signal/" in name
            }
            recipe, name, reference = self._inputs.recipe, self._config.reference_model, None
            if name and needs_reference(self._config, recipe, self._cast.scores):
                kept = parent and name == parent._config.reference_model and parent._stepper.frozen.get("reference")
                reference = kept or self._setup.load_reference(name)
            self._stepper: Stepper = Stepper(
                sampler, self._setup.model.abstract, self._cast.max_calls, recipe, reference
            )
            self._start(parent)
            self._close = weakref.finalize(self, stack.pop_all().close)  # a fork is often just dropped

    def _start(self, parent: "Trainer | None") -> None:
        stepper, journal = self._stepper, self._journal
        if journal.workdir and journal.saved is not None:
            progress.note(f"Resuming after step {journal.saved}.")
            stepper.state, stepper.steps_done = (
                journal.workdir.restore(journal.saved, stepper.abstract_state),
                journal.saved,
            )
            return
        if parent:
            stepper.copy_from(parent._stepper)
        else:
            policy = self._setup.model.load()
            stepper.start_from(
                warm_start(self._setup, policy, self._inputs.questions) if self._config.warm_start.steps else policy
            )
        if workdir := journal.workdir:
            with job.stopping_gracefully():
                multihost.on_first(lambda: workdir.save_card(self._setup.model.card))
                self._save()

    @property
    def config(self) -> ConfigDict:
        """A copy. To change a field, `fork`."""
        return make_config(self._config.to_dict())

    @property
    def steps_done(self) -> int:
        assert self._stepper.steps_done is not None
        return self._stepper.steps_done

    @property
    def metrics(self) -> list[Row]:
        """The rows of metrics.jsonl so far, those of a fork's parent included."""
        return [dict(row) for row in self._journal.rows]

    @_public
    def rollout(self, questions: Sequence[Question | str] | None = None) -> list[list[Trajectory]]:
        """For each question its G trajectories, with rewards and advantages. Nothing is updated or logged.

        By default the questions are the next step's. A plain string has no gold answer.
        """
        asked = self._next_questions() if questions is None else as_questions(questions)
        batch, size = batches.Batch(self._config, self._cast, self.steps_done + 1), self._config.questions_per_step
        groups = []
        for part, start in enumerate(range(0, len(asked), size)):
            groups += shielded(functools.partial(self._play, batch, asked[start : start + size], False, part))[0]
        return groups

    @_public
    def step(self) -> Row:
        """One compiled step. Returns its row of metrics."""
        return shielded(self._step)

    def _step(self) -> Row:
        config, step = self._config, self.steps_done + 1
        self._compile()
        batch, start = batches.Batch(config, self._cast, step, self._inputs.questions), time.perf_counter()
        groups, metrics = self._play(batch, self._next_questions(), learn=True)
        first_drawn = list(groups)  # scores are of these, so that resampling does not flatter them
        if config.resample:
            discarded = {place: each for share in multihost.gather(batch.discarded) for place, each in share.items()}
            first_drawn = [discarded.get(place, [group])[0] for place, group in enumerate(groups)]
            metrics["resampled_groups"] = sum(map(len, discarded.values()))
        metrics = training_scores(first_drawn, config.episodes, self._cast.tools) | metrics
        row = self._journal.log(step, metrics | {"seconds": time.perf_counter() - start}, [*itertools.chain(*groups)])
        if step % config.checkpoint_every == 0 or step == config.steps:
            self._save()
        check_futility(self._journal.rows, config.max_futile_steps)
        return row

    def _next_questions(self) -> list[Question]:
        config, questions = self._config, self._inputs.questions
        indices = batches.batch_indices(len(questions), config.questions_per_step, config.seed, self.steps_done + 1)
        return [questions[index] for index in indices]

    def _play(
        self, batch: batches.Batch, questions: Sequence[Question], learn: bool, part: int = 0
    ) -> tuple[list[list[Trajectory]], dict[str, float]]:
        size, groups = self._config.group_size, [batch.agents(question) for question in questions]
        groups += [[]] * (self._config.questions_per_step - len(groups))
        with progress.bar("rollouts", len(questions) * size, stride=multihost.count()) as advance:
            rollouts, metrics = self._stepper(self.steps_done + 1, groups, advance, batch.on_group, learn, part)
        trajectories = all_results(rollouts)
        return [trajectories[start : start + size] for start in range(0, len(trajectories), size)], metrics

    def _compile(self) -> None:
        if "compiled" not in vars(self._stepper.program):
            with progress.bar("compiling", None):
                _ = self._stepper.program.compiled
                multihost.wait_for_all()

    @_public
    def evaluate(self) -> dict[str, float]:
        """Scores the policy on `config.data.eval`, and adds the scores to the present step's row."""
        if not self._inputs.held_out:
            raise UserError("there is nothing to evaluate: name your questions in config.data.eval")
        models = self._stepper.models
        metrics, self.evaluated = held_out_metrics(*self._testing, self._inputs.task, models, self._inputs.held_out)
        shielded(lambda: self._journal.log(self.steps_done, metrics))
        shielded(lambda: self._journal.keep_if_best(self.steps_done, self._stepper.state))
        return metrics

    @functools.cached_property
    def _testing(self) -> tuple[Any, Any]:
        return self._setup.stage("evaluation")

    @_public
    def train(self, until: int | None = None, after_step: Callable[[Row], None] = lambda row: None) -> list[Row]:
        """Steps on to `config.steps`, or `until`, and evaluates when the config says. Returns `metrics`."""
        last = self._config.steps if until is None else until

        def conclude_step() -> None:
            if self._inputs.held_out and self._journal.evaluation_is_due(self.steps_done):
                self.evaluate()
            if self._journal.rows:
                after_step(dict(self._journal.rows[-1]))

        conclude_step()
        if self.steps_done < self._config.steps:
            self._compile()  # while all is saved, so that a job need not wait for this to stop
        with job.stopping_gracefully(), progress.bar("training", last, self.steps_done) as advance:
            try:
                while self.steps_done < last:
                    self.step()
                    conclude_step()
                    advance()
            except BaseException as error:
                self._save_after(error)
                raise
        if self.steps_done >= self._config.steps:  # a sweep knows a finished run by its picture
            self._journal.plot()
        return self.metrics

    @_public
    def fork(self, changes: Mapping[str, Any] | None = None, workdir: PathLike | None = None) -> "Trainer":
        """Another trainer, with a copy of the state, under a config with `changes` such as {"ppo.clip_high": 0.28}."""
        config = with_absolute_paths(make_config(self._config.to_dict(), changes or {}))
        before = dict(flatten(as_json(self._config)))
        for name, value in flatten(as_json(config)):
            if name.startswith(_BEFORE_A_FORK) and value != before[name]:
                raise UserError(f"a fork copies the model as it is, so it cannot change config.{name}: make a Trainer")
        other = object.__new__(Trainer)
        other._open(config, workdir, self._verbose, parent=self)
        return other

    def _save(self) -> None:
        shielded(lambda: self._journal.save(self.steps_done, self._stepper.state))

    def _save_after(self, error: BaseException | None) -> None:
        can_save = error is None or (multihost.all_have(error) and not isinstance(error, NoRoom))
        if self._stepper.steps_done is not None and can_save:
            self._save()

    def close(self, error: BaseException | None = None) -> None:
        """Saves the last whole step, and lets go of the workdir and the retriever. Forks go on working."""
        if not self._close.alive:
            return
        try:
            with progress.hidden(unless=self._verbose):
                self._save_after(error)
                if error and self._journal.workdir:
                    progress.note(f"Stopped. The same command resumes after step {self._journal.saved}.")
        finally:
            self._close()
            self._stepper.state, self._stepper.frozen = {}, {}  # a notebook keeps the object, but need not its memory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close(error)


class _Home:
    """Where the index is: in the workdir; else with the parent's, if the corpus is the same; else a scratch folder."""

    def __init__(self, journal: Journal, corpus: Any, parents: "_Home | None") -> None:
        self._corpus = corpus
        self._scratch: Scratch | None = None  # removed with the last trainer that has it
        if journal.workdir:
            self.path: Path = index_home(journal.workdir.path)
        elif parents and parents._corpus == corpus:
            self.path, self._scratch = parents.path, parents._scratch
        else:
            self._scratch = Scratch()
            self.path = self._scratch.path


def finished_rows(config: ConfigDict, workdir: PathLike) -> list[Row] | None:
    """The metrics of a run that has nothing left to do, found without its model or its retriever."""
    if (done := multihost.on_first(Workdir(workdir).latest_step)) is None or done < config.steps:
        return None
    config = with_absolute_paths(config)
    inputs = Inputs(config)
    with ExitStack() as stack:
        journal = Journal(config, workdir, inputs.identity, stack)
        if journal.saved is None or journal.saved < config.steps:
            return None
        if inputs.held_out and journal.evaluation_is_due(journal.saved):
            return None
        progress.note(f"The run has finished its {journal.saved} steps.")
        journal.plot()
        return journal.rows
