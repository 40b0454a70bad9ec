"""The training run: warm start or resume, then one compiled step after another."""

import copy
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from mrsearch_jax import plugins, progress
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.cli import display
from mrsearch_jax.config.fields import check_trainable
from mrsearch_jax.data import Question
from mrsearch_jax.hosts import job, together
from mrsearch_jax.paths import expand_home, index_home
from mrsearch_jax.perf.profiling import trace_folder, tracing
from mrsearch_jax.trainer.evaluate import play
from mrsearch_jax.trainer.models import TINY
from mrsearch_jax.trainer.setup import Setup, make_task
from mrsearch_jax.trainer.step import TrainStep
from mrsearch_jax.trainer.warm_start import warm_start
from mrsearch_jax.workdir import curve
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.formats import Row, questions_digest, read_metrics
from mrsearch_jax.workdir.logs import Logs, StoredLogs
from mrsearch_jax.workdir.scores import episode_scores, evaluation_scores, training_scores


def train(config: ConfigDict, folder: str, profile: Path | None = None) -> None:
    """With `profile`, the first step that it takes is traced."""
    check_trainable(config)
    config, workdir, profile = _with_absolute_paths(config), Workdir(folder), trace_folder(profile)
    task = make_task(config)
    questions, held_out = task.training_questions(), task.held_out(config.data.eval_limit)
    inputs = {"training questions": questions_digest(questions)}
    together.check_same_job(config, held_out, **inputs, workdir=str(workdir.path))
    with workdir.claim():
        done, rows = together.on_first(lambda: _progress(workdir, config, inputs))
        evaluated: list[Trajectory] = []
        if done is not None and done >= config.steps and not (held_out and _evaluation_is_due(config, rows, done)):
            progress.note(f"The run has finished its {done} steps.")
        else:
            with task.opened(index_home(workdir.path)) as retrieval:
                together.check_same({"retrieval": retrieval})
                together.on_first(lambda: workdir.begin(config, inputs | {"retrieval": retrieval}))
                setup = Setup.create(config, config.model if done is None else str(workdir.path), task)
                setup.check_room(questions)
                with closing(_logs(workdir, rows, done)) as logs, setup.sampler.stopping_on_signals():
                    run = _Run(setup, workdir, logs, questions, held_out, profile)
                    run.finish(done)
            rows, evaluated = logs.rows, run.evaluated
        if together.is_first():
            _conclude(workdir, rows, evaluated)


def _progress(workdir: Workdir, config: ConfigDict, inputs: Mapping[str, str]) -> tuple[int | None, list[Row]]:
    """The step of the checkpoint to resume from, and the metrics up to it. Later steps are about to run again."""
    if (done := workdir.latest_step()) is None:
        return None, []
    workdir.check_same_run(config, inputs)
    rows, _ = read_metrics(workdir.path)
    return done, [row for row in rows if row["step"] <= done]


def _logs(workdir: Workdir, rows: list[Row], done: int | None) -> Logs:
    first_new = 0 if done is None else done + 1
    return StoredLogs(rows, workdir.path, first_new, workdir.check_claim) if together.is_first() else Logs(rows)


def _evaluation_is_due(config: ConfigDict, rows: Sequence[Row], step: int) -> bool:
    due = step in (0, config.steps) or (config.eval_every > 0 and step % config.eval_every == 0)
    return due and not any(row["step"] == step and "eval/em" in row for row in rows)


def _conclude(workdir: Workdir, rows: Sequence[Row], evaluated: Sequence[Trajectory]) -> None:
    curve.plot_curve(rows, workdir.path / "curve.png")
    display.print_curve(rows)
    if evaluated:
        display.print_trajectory(_most_telling(evaluated))
    progress.note(f"\nThe run is in {workdir.path}, with its learning curve in curve.png.")


def _with_absolute_paths(config: ConfigDict) -> ConfigDict:
    """So that the saved config means the same from any folder."""

    def absolute(name: str) -> str:
        path = expand_home(name)
        return str(path.absolute()) if name and path.exists() else name

    config = copy.deepcopy(config)
    for field in ("train", "eval"):
        config.data[field] = ",".join(absolute(source.strip()) for source in config.data[field].split(","))
    for field in ("data.corpus", "env.catalogue", "env.attributes", "search_options.ca_file", "search_options.encoder"):
        config.update_from_flattened_dict({field: absolute(config[field])})
    config.reward, config.env.name = plugins.absolute(config.reward), plugins.absolute(config.env.name)
    if config.model != TINY:
        config.model = absolute(config.model)
    if config.search and "://" not in config.search:
        config.search = str(expand_home(config.search).absolute())
    return config


def batch_indices(count: int, batch: int, seed: int, step: int) -> list[int]:
    """Step 1 takes the first batch of an endless stream of shuffled epochs, so there is no iterator to restore."""
    start = (step - 1) * batch
    epochs = range(start // count, (start + batch - 1) // count + 1)
    stream = np.concatenate([np.random.default_rng([seed, epoch]).permutation(count) for epoch in epochs])
    return stream[start % count :][:batch].tolist()


class _Run:
    def __init__(
        self,
        setup: Setup,
        workdir: Workdir,
        logs: Logs,
        questions: Sequence[Question],
        held_out: Mapping[str, Sequence[Question]],
        profile: Path | None,
    ) -> None:
        self.setup, self.config, self.workdir, self.logs = setup, setup.config, workdir, logs
        self.questions, self.held_out = questions, held_out
        self.trainer = TrainStep(self.config, setup.sampler, setup.model.abstract, setup.player.max_calls)
        self.evaluated: list[Trajectory] = []
        self._profile = profile
        self._saved: int | None = None  # the step of the last checkpoint

    def finish(self, checkpoint: int | None) -> None:
        self._saved = checkpoint
        done = self.trainer.steps_done = self._start()
        try:
            self._evaluate_if_due(done)
            if done < self.config.steps:
                with progress.bar("compiling", None):
                    _ = self.trainer.compiled  # while all is saved, so that a job need not wait for this to stop
                    together.wait_for_all()
                with job.stopping_through(self.setup.sampler.interrupted):
                    self._train_after(done)
        except BaseException:
            progress.note(f"Stopped. The same command resumes after step {self._saved}.")
            raise

    def _train_after(self, done: int) -> None:
        try:
            with progress.bar("training", self.config.steps, done) as advance:
                while done < self.config.steps:
                    with tracing(self._profile):
                        self._step(done + 1)
                    done, self._profile = done + 1, None
                    if done % self.config.checkpoint_every == 0 or done == self.config.steps:
                        self._save(done)
                    self._evaluate_if_due(done)
                    advance()
        except BaseException as error:
            if together.all_have(error) and self.trainer.steps_done == done:
                self._save(done)
            raise

    def _start(self) -> int:
        """Gives the trainer its state, and returns the number of steps behind it."""
        if self._saved is not None:
            progress.note(f"Resuming after step {self._saved}.")
            self.trainer.state = self.workdir.restore(self._saved, self.trainer.abstract_state)
            return self._saved
        policy = self.setup.model.load()
        if self.config.warm_start.steps:
            policy = warm_start(self.setup, policy, self.questions)
        with job.stopping_through(self.setup.sampler.interrupted):
            self.trainer.start_from(policy)
            together.on_first(lambda: self.workdir.save_card(self.setup.model.card))
            self._save(0)
        return 0

    def _step(self, step: int) -> None:
        config = self.config
        indices = batch_indices(len(self.questions), config.questions_per_step, config.seed, step)
        groups = [[self.setup.player(self.questions[index]) for _ in range(config.group_size)] for index in indices]
        start = time.perf_counter()
        with progress.bar("rollouts", len(groups) * config.group_size, stride=together.count()) as advance:
            rollouts, metrics = self.trainer(step, groups, advance)
        for rollout in rollouts:
            for turn, call in zip(rollout.result.turns(), rollout.calls, strict=True):
                turn.advantage = call.advantage
        trajectories = together.all_results(rollouts)
        metrics = training_scores(trajectories, config.episodes) | metrics | {"seconds": time.perf_counter() - start}
        self._log(step, metrics, trajectories[: config.logged_trajectories])

    def _evaluate_if_due(self, step: int) -> None:
        """`eval/em` and the like are means over data sets, as in the paper's tables."""
        if not (self.held_out and _evaluation_is_due(self.config, self.logs.rows, step)):
            return
        episodes, samples = self.setup.tested_player.episodes, self.config.eval_samples
        self.evaluated = []
        metrics: dict[str, float] = {}
        for name, questions in self.held_out.items():
            with progress.bar(f"evaluating {name}", len(questions) * samples, stride=together.count()) as advance:
                trajectories = play(self.setup, self.trainer.state["policy"].weights, questions, advance)
            self.evaluated += trajectories
            scores = evaluation_scores(trajectories, episodes, samples, intervals=False)
            figures = {key: scores[key] for key in ("em", "f1", "searches", "invalid_share", "overflow_share")}
            figures |= {f"em_episode_{n}": em for n, em in enumerate(scores["em_by_episode"], 1)}
            for key, value in figures.items():
                metrics[f"eval/{key}"] = metrics.get(f"eval/{key}", 0.0) + value / len(self.held_out)
            metrics[f"eval/{name}/em"] = scores["em"]
        self._log(step, metrics, [])

    def _log(self, step: int, metrics: dict[str, float], trajectories: Sequence[Trajectory]) -> None:
        self.logs.write(step, metrics, trajectories)
        shown = [name for name in ("reward", "searches", "grad_norm", "seconds", "eval/em") if name in metrics]
        progress.note(f"step {step}: " + "  ".join(f"{name} {metrics[name]:.3f}" for name in shown))

    def _save(self, step: int) -> None:
        if self._saved != step:
            self.workdir.save(step, self.trainer.state, self.config.keep_checkpoints)
            self._saved = step


def _most_telling(trajectories: Sequence[Trajectory]) -> Trajectory:
    """The first whose last episode gained most over its first."""
    return max(trajectories, key=lambda t: episode_scores(t, t.episodes[-1])[0] - episode_scores(t, t.episodes[0])[0])
