"""The training run: warm start or resume, then one compiled step after another."""

import copy
import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from mrsearch_jax import plugins
from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config import check_trainable
from mrsearch_jax.data import Question
from mrsearch_jax.runs import display, hosts
from mrsearch_jax.runs.evaluate import play, score
from mrsearch_jax.runs.files import index_home
from mrsearch_jax.runs.logs import Logs
from mrsearch_jax.runs.models import TINY
from mrsearch_jax.runs.scores import episode_scores, training_scores
from mrsearch_jax.runs.setup import Setup, make_task
from mrsearch_jax.runs.step import TrainStep
from mrsearch_jax.runs.warm_start import warm_start
from mrsearch_jax.runs.workdir import Workdir


def train(config: ConfigDict, folder: str) -> None:
    check_trainable(config)
    config, workdir = _with_absolute_paths(config), Workdir(folder)
    task = make_task(config)
    questions, held_out = task.training_questions(), task.held_out(config.data.eval_limit)
    digest = hashlib.sha256(json.dumps([(q.question, q.golden_answers) for q in questions]).encode()).hexdigest()
    with workdir.claim(), task.opened(index_home(workdir.path)) as retrieval:
        workdir.begin(config, {"training questions": f"{len(questions)}, {digest[:16]}", "retrieval": retrieval})
        checkpoint = workdir.latest_step()
        setup = Setup.create(config, config.model if checkpoint is None else str(workdir.path), task)
        setup.check_room(questions)
        with closing(Logs(workdir.path, checkpoint)) as logs, setup.sampler.stopping_on_signals():
            run = _Run(setup, workdir, logs, questions, held_out)
            run.finish()
    display.print_curve(logs.rows)
    if run.evaluated:
        display.print_trajectory(_most_telling(run.evaluated))
    display.plot_curve(logs.rows, config.eval_episodes or config.episodes, workdir.path / "curve.png")
    display.note(f"\nThe run is in {workdir.path}, with its learning curve in curve.png.")


def _with_absolute_paths(config: ConfigDict) -> ConfigDict:
    """So that the saved config means the same from any folder."""

    def absolute(name: str) -> str:
        path = Path(name).expanduser()
        return str(path.absolute()) if name and path.exists() else name

    config = copy.deepcopy(config)
    for field in ("train", "eval"):
        config.data[field] = ",".join(absolute(source.strip()) for source in config.data[field].split(","))
    config.data.corpus = absolute(config.data.corpus)
    config.reward, config.env.name = plugins.absolute(config.reward), plugins.absolute(config.env.name)
    if config.model != TINY:
        config.model = absolute(config.model)
    if config.search and "://" not in config.search:
        config.search = str(Path(config.search).expanduser().absolute())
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
    ) -> None:
        self.setup, self.config, self.workdir, self.logs = setup, setup.config, workdir, logs
        self.questions, self.held_out = questions, held_out
        self.trainer = TrainStep(self.config, setup.sampler, setup.model.abstract, setup.player.max_calls)
        self.evaluated: list[Trajectory] = []

    def finish(self) -> None:
        done = self.trainer.steps_done = self._start()
        try:
            self._evaluate_if_due(done)
            with display.bar("training", self.config.steps, done) as advance:
                while done < self.config.steps:
                    self._step(done + 1)
                    done += 1
                    if done % self.config.checkpoint_every == 0 or done == self.config.steps:
                        self._save(done)
                    self._evaluate_if_due(done)
                    advance()
        except BaseException:
            if self.trainer.steps_done == done:
                self._save(done)
            display.note(f"Stopped. The same command resumes after step {self.workdir.latest_step()}.")
            raise

    def _start(self) -> int:
        """Gives the trainer its state, and returns the number of steps behind it."""
        if (done := self.workdir.latest_step()) is not None:
            display.note(f"Resuming after step {done}.")
            self.trainer.state = self.workdir.restore(done, self.trainer.abstract_state)
            return done
        policy = self.setup.model.load()
        if self.config.warm_start.steps:
            policy = warm_start(self.setup, policy, self.questions)
        self.trainer.start_from(policy)
        self.workdir.save_card(self.setup.model.card)
        self._save(0)
        return 0

    def _step(self, step: int) -> None:
        config = self.config
        indices = batch_indices(len(self.questions), config.questions_per_step, config.seed, step)
        groups = [[self.setup.player(self.questions[index]) for _ in range(config.group_size)] for index in indices]
        start = time.perf_counter()
        with display.bar("rollouts", len(groups) * config.group_size) as advance:
            rollouts, metrics = self.trainer(step, groups, advance)
        for rollout in rollouts:
            for turn, call in zip(rollout.result.turns(), rollout.calls, strict=True):
                turn.advantage = call.advantage
        trajectories = hosts.all_results(rollouts)
        metrics = training_scores(trajectories, config.episodes) | metrics | {"seconds": time.perf_counter() - start}
        self._log(step, metrics, trajectories[: config.logged_trajectories])

    def _evaluate_if_due(self, step: int) -> None:
        """`eval/em` and the like are means over data sets, as in the paper's tables."""
        due = step in (0, self.config.steps) or (self.config.eval_every and step % self.config.eval_every == 0)
        if not (due and self.held_out) or any(row["step"] == step and "eval/em" in row for row in self.logs.rows):
            return
        self.evaluated = []
        metrics: dict[str, float] = {}
        for name, questions in self.held_out.items():
            with display.bar(f"evaluating {name}", len(questions) * self.config.eval_samples) as advance:
                trajectories = play(self.setup, self.trainer.state["policy"].weights, questions, advance)
            self.evaluated += trajectories
            scores = score(self.config, trajectories)
            figures = {key: scores[key] for key in ("em", "f1", "searches", "invalid_share", "overflow_share")}
            figures |= {f"em_episode_{n}": em for n, em in enumerate(scores["em_by_episode"], 1)}
            for key, value in figures.items():
                metrics[f"eval/{key}"] = metrics.get(f"eval/{key}", 0.0) + value / len(self.held_out)
            metrics[f"eval/{name}/em"] = scores["em"]
        self._log(step, metrics, [])

    def _log(self, step: int, metrics: dict[str, float], trajectories: Sequence[Trajectory]) -> None:
        self.logs.write(step, metrics, trajectories)
        shown = [name for name in ("reward", "searches", "grad_norm", "seconds", "eval/em") if name in metrics]
        display.note(f"step {step}: " + "  ".join(f"{name} {metrics[name]:.3f}" for name in shown))

    def _save(self, step: int) -> None:
        if self.workdir.latest_step() != step:
            self.workdir.save(step, self.trainer.state, self.config.keep_checkpoints)


def _most_telling(trajectories: Sequence[Trajectory]) -> Trajectory:
    """The first whose last episode gained most over its first."""
    return max(trajectories, key=lambda t: episode_scores(t, t.episodes[-1])[0] - episode_scores(t, t.episodes[0])[0])
