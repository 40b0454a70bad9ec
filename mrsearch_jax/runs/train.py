"""The training run: warm start or resume, then one compiled step after another."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np
from ml_collections import ConfigDict

from mrsearch_jax.agents.mr_search import Trajectory
from mrsearch_jax.config import check_trainable
from mrsearch_jax.data import Question
from mrsearch_jax.errors import UserError
from mrsearch_jax.runs import display
from mrsearch_jax.runs.evaluate import answer_all
from mrsearch_jax.runs.logs import Logs
from mrsearch_jax.runs.sampler import stopping_on_signals
from mrsearch_jax.runs.scores import evaluation_scores, training_scores
from mrsearch_jax.runs.setup import Setup, load_datasets, searching
from mrsearch_jax.runs.step import TrainStep
from mrsearch_jax.runs.warm_start import warm_start
from mrsearch_jax.runs.workdir import Workdir


def train(config: ConfigDict, folder: str) -> None:
    check_trainable(config)
    workdir = Workdir(folder)
    questions = [question for dataset in load_datasets(config.data.train).values() for question in dataset]
    held_out = load_datasets(config.data.eval, config.data.eval_limit)
    with workdir.claim(config), searching(config, workdir.path) as retriever:
        checkpoint = workdir.latest_step()
        setup = Setup.create(config, config.model if checkpoint is None else str(workdir.path), retriever)
        with closing(Logs(workdir.path, checkpoint)) as logs, stopping_on_signals(setup.sampler.host):
            run = _Run(setup, workdir, logs, questions, held_out)
            run.finish()
    display.print_curve(logs.rows)
    if run.evaluated:
        display.print_trajectory(_most_telling(run.evaluated))
    display.plot_curve(logs.rows, config.episodes, workdir.path / "curve.png")
    display.note(f"\nThe run is in {workdir.path}, with its learning curve in curve.png.")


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
        max_calls = self.config.episodes * self.config.agent.max_turns
        self.trainer = TrainStep(self.config, setup.sampler, setup.model.abstract, max_calls)
        self.evaluated: list[Trajectory] = []

    def finish(self) -> None:
        done = self._start()
        if not self.logs.rows:
            self._log(0, self._evaluate(), [])
        with display.bar("training", self.config.steps, done) as advance:
            for step in range(done + 1, self.config.steps + 1):
                self._step(step)
                if step % self.config.checkpoint_every == 0 or step == self.config.steps:
                    self._save(step)
                advance()

    def _start(self) -> int:
        """Gives the trainer its state, and returns the number of steps behind it."""
        if (done := self.workdir.latest_step()) is not None:
            display.note(f"Resuming after step {done}.")
            self.trainer.state = self.workdir.restore(self.trainer.abstract_state)
            return done
        policy = self.setup.model.load()
        if self.config.warm_start.steps:
            policy = warm_start(self.setup, policy, self.questions)
        self.trainer.start_from(policy)
        self.setup.model.card.save(self.workdir.card)
        self._save(0)
        return 0

    def _step(self, step: int) -> None:
        config = self.config
        indices = batch_indices(len(self.questions), config.questions_per_step, config.seed, step)
        groups = [[self.setup.agent(self.questions[index]) for _ in range(config.group_size)] for index in indices]
        start = time.perf_counter()
        try:
            with display.bar("rollouts", len(groups) * config.group_size) as advance:
                rollouts, metrics = self.trainer(step, groups, advance)
        except BaseException:
            if self.trainer.updates_applied == 0:
                self._save(step - 1)
            display.note(f"Stopped in step {step}. The same command resumes after step {self.workdir.latest_step()}.")
            raise
        trajectories = [rollout.result for rollout in rollouts]
        metrics = training_scores(trajectories) | metrics | {"seconds": time.perf_counter() - start}
        if not metrics["tokens"]:
            raise UserError(f"config.context_tokens ({config.context_tokens}) leaves no room after the prompt")
        if step == config.steps or (config.eval_every and step % config.eval_every == 0):
            metrics |= self._evaluate()
        self._log(step, metrics, trajectories[: config.logged_trajectories])

    def _evaluate(self) -> dict[str, float]:
        """`eval/em` and the like are means over data sets, as in the paper's tables."""
        answered = answer_all(self.setup, self.trainer.state["policy"].weights, self.held_out)
        self.evaluated = [trajectory for dataset in answered.values() for trajectory in dataset]
        metrics: dict[str, float] = {}
        for name, trajectories in answered.items():
            scores = evaluation_scores(trajectories)
            figures = {key: scores[key] for key in ("em", "f1", "searches", "invalid_share", "overflow_share")}
            figures |= {f"em_episode_{n}": em for n, em in enumerate(scores["em_by_episode"], 1)}
            for key, value in figures.items():
                metrics[f"eval/{key}"] = metrics.get(f"eval/{key}", 0.0) + value / len(answered)
            metrics[f"eval/{name}/em"] = scores["em"]
        return metrics

    def _log(self, step: int, metrics: dict[str, float], trajectories: Sequence[Trajectory]) -> None:
        self.logs.write(step, metrics, trajectories)
        shown = [name for name in ("reward", "searches", "grad_norm", "seconds", "eval/em") if name in metrics]
        if shown:
            display.note(f"step {step}: " + "  ".join(f"{name} {metrics[name]:.3f}" for name in shown))

    def _save(self, step: int) -> None:
        if self.workdir.latest_step() != step:
            self.workdir.save(step, self.trainer.state, self.config.keep_checkpoints)


def _most_telling(trajectories: Sequence[Trajectory]) -> Trajectory:
    """The first whose last episode gained most over its first."""
    return max(trajectories, key=lambda trajectory: trajectory.episodes[-1].reward - trajectory.episodes[0].reward)
