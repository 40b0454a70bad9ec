"""What a trainer remembers of its run: the rows of metrics, and in a workdir the logs and checkpoints too."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import jax

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.config.code import Code
from mrsearch_jax.config.fields import Config
from mrsearch_jax.config.saving import as_json
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.runtime.paths import PathLike, is_remote
from mrsearch_jax.runtime.redaction import redacted
from mrsearch_jax.workdir import best, curve, without_base
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.formats import RUN_FORMAT, Row, is_evaluated, read_metrics
from mrsearch_jax.workdir.futility import futile_streak
from mrsearch_jax.workdir.identity import Identity, keep_evaluations_apart
from mrsearch_jax.workdir.logs import Logs, StoredLogs, numbers_from
from mrsearch_jax.workdir.outcomes import Outcome, read_outcomes, write_outcomes
from mrsearch_jax.workdir.tracker import Tracker

_QUICK_BYTES = 2**28  # a checkpoint of this size is on a disk too soon to be worth a background save


class Past(NamedTuple):
    """What a fork's journal takes from that of its parent."""

    run: Mapping[str, Any]  # as in run.json
    workdir: str | None
    step: int
    rows: Sequence[Row]
    outcomes: Sequence[list[Outcome]]


class Journal:
    def __init__(self, config: Config, folder: PathLike | None, identity: Identity, stack: ExitStack) -> None:
        """Claims the folder for as long as `stack` is open, and refuses one that holds another run."""
        if config.keep_best and config.steps and not identity.held_out:  # a sweep's warm start has no steps
            raise UserError("config.keep_best needs an evaluation: name your questions in config.data.eval")
        self.workdir = None if folder is None else Workdir(folder)
        self.saved: int | None = None  # the step of the last checkpoint
        self.outcomes: list[list[Outcome]] = []  # of each step, if there is a curriculum
        self.lacks_base = not config.lora.store_base  # its checkpoints leave out LoRA's frozen weights
        self.part_states: Callable[[], str] = str  # gives what a checkpoint stores of the user's parts
        self._config = config
        self._identity = identity
        self._code = identity.code
        self._stack = stack
        self._saving: int | None = None  # the step of a checkpoint that is being written
        self._best_by: list[str] = []  # every score that `keep_best` has named in this run
        self._logs = Logs([])
        self._renamed = False  # the earlier scores, because the evaluation has changed
        self._tracker: Tracker | None = None
        if self.workdir:
            self._open(self.workdir)

    def _open(self, workdir: Workdir) -> None:
        multihost.check_same({"workdir": str(workdir.path)})
        self._stack.enter_context(workdir.claim())
        if multihost.on_first(workdir.latest_step) is not None:
            multihost.on_first(lambda: self._identity.check(workdir.read(), workdir.path))
            self.saved = workdir.resume()
        if (done := self.saved) is None:
            return
        if not self._config.keep_best:  # or a resume that leaves it out would delete the best checkpoint
            self._keep_best_as_stored(multihost.on_first(workdir.read))
        rows, self._renamed = multihost.on_first(lambda: self._read(workdir, done))
        self._logs = Logs(rows)
        if self._config.data.curriculum:
            self.outcomes = multihost.on_first(lambda: read_outcomes(workdir.path, done))

    def _keep_best_as_stored(self, stored: Mapping[str, Any]) -> None:
        self._config = self._config.with_values({"keep_best": stored["config"].get("keep_best", "")})
        self._identity = dataclasses.replace(self._identity, config=self._config)

    def _read(self, workdir: Workdir, done: int) -> tuple[list[Row], bool]:
        """Returns the rows up to the checkpoint, and whether their scores had to be renamed."""
        stored, is_cut_short = read_metrics(workdir.path)
        rows = [row for row in stored if row["step"] <= done]
        last = stored[-1]["step"] if stored else 0
        if is_cut_short or last < done:
            lost = f"The rows after step {last}, up to step {done}, are lost" if last < done else "Its step runs again"
            progress.warn(f"{workdir.path / 'metrics.jsonl'} was cut short{' in its last row' * is_cut_short}. {lost}")
        if renamed := self._identity.evaluates_otherwise(workdir.read()):
            rows = keep_evaluations_apart(rows, done)
            progress.warn(f"the evaluation has changed, so the earlier scores are now named eval-until-{done}/...")
        return rows, renamed

    @property
    def rows(self) -> list[Row]:
        return self._logs.rows

    def past(self) -> Past:
        run = self._identity.record() | {"format": RUN_FORMAT}
        return Past(run, str(self.workdir.path) if self.workdir else None, 0, self.rows, self.outcomes)

    def begin(self, inputs: Mapping[str, str], facts: Mapping[str, Any], parent: Past | None = None) -> None:
        """Records the run, with further `inputs` and `facts` for its `Identity`. A fork takes its `parent`'s rows."""
        multihost.check_same({"retrieval": inputs.get("retrieval")})
        if parent:
            rows = list(map(dict, parent.rows))
            if rows and self._identity.evaluates_otherwise(parent.run):
                rows = keep_evaluations_apart(rows, rows[-1]["step"])
            self._logs = Logs(rows)
            facts = {**facts, "parent": {"workdir": parent.workdir, "step": parent.step}}
        first_new = 0 if self.saved is None or self._renamed else self.saved + 1
        if workdir := self.workdir:
            inputs = {**self._identity.inputs, **inputs}
            identity = dataclasses.replace(self._identity, inputs=inputs, facts=dict(facts))
            multihost.on_first(lambda: workdir.begin(identity, self.saved))
            self._best_by = multihost.on_first(workdir.read)["kept_best"]
            if multihost.is_first():
                logs = StoredLogs(self.rows, workdir.path, first_new, workdir.check_claim)
                self._logs = self._stack.enter_context(closing(logs))
        if parent and self._config.data.curriculum:
            # Positions mean nothing among other questions.
            same = parent.run["inputs"]["training questions"] == self._identity.inputs["training questions"]
            for step in range(1, parent.step + 1):
                self.log_outcomes(step, parent.outcomes[step - 1] if same and parent.outcomes else [])
        if self._config.wandb_project and multihost.is_first():
            self._tracker = self._stack.enter_context(closing(Tracker(redacted(as_json(self._config)), workdir)))
            for step, metrics in numbers_from(self.rows, first_new if self._tracker.is_resumed else 0):
                self._tracker.write(step, metrics)

    def log(self, step: int, metrics: Mapping[str, float], trajectories: Sequence[Trajectory] = ()) -> Row:
        if self.workdir:
            self._raise_if_saving_failed(self.workdir)
        self._logs.write(step, dict(metrics), trajectories[: self._config.logged_trajectories])
        if self._tracker:
            self._tracker.write(step, metrics)
        score = next(
            (name for name in ("eval/em", "eval/reward", "eval/left_out_share") if name in metrics), "eval/searches"
        )
        shown = [name for name in ("reward", "searches", "grad_norm", "seconds", score) if name in metrics]
        progress.note(f"step {step}: " + "  ".join(f"{name} {metrics[name]:.3f}" for name in shown))
        return dict(self.rows[-1])

    def log_outcomes(self, step: int, outcomes: list[Outcome]) -> None:
        self.outcomes[step - 1 :] = [outcomes]
        if self.workdir and multihost.is_first():
            write_outcomes(self.workdir.path, step, outcomes)

    def save(self, step: int, state: Any, background: bool = False) -> None:
        """With `background`, a slow save goes on while training does. A later call, or `finish_saving`, ends it."""
        if not self.workdir:
            return
        if step not in (self.saved, self._saving):
            self.finish_saving()
            self._logs.flush()  # a resumed run would never write the rows up to its checkpoint
            self._record_late_imports(self.workdir, step)
            stored = without_base.to_store(state) if self.lacks_base else state
            keep = self._config.keep_checkpoints
            self.workdir.save(
                step, stored, keep, self._also_kept(self.workdir, step), self.part_states(), background=True
            )
            self._saving = step
        is_slow = is_remote(self.workdir.path) or sum(leaf.nbytes for leaf in jax.tree.leaves(state)) > _QUICK_BYTES
        if not (background and is_slow):
            self.finish_saving()

    def _record_late_imports(self, workdir: Workdir, step: int) -> None:
        known = self._code.files
        self._code = self._code.with_late_imports()
        late = {name: file for name, file in self._code.files.items() if name not in known}
        if late and multihost.is_first():
            workdir.record_files(late, step)

    def _raise_if_saving_failed(self, workdir: Workdir) -> None:
        step = self._saving
        self._saving = None
        workdir.checkpoints.wait(only_if_ended=True)
        self._saving = step

    def finish_saving(self) -> None:
        if self.workdir and (step := self._saving) is not None:
            self._saving = None
            self.workdir.checkpoints.wait()
            self.saved = step

    def keep_if_best(self, step: int, state: Any) -> None:
        """Saves the state if its evaluation is the best so far."""
        if self._config.keep_best:
            best.check_reported(self.rows, self._config.keep_best)
            self.finish_saving()
            if self.workdir and step in self._best(self.workdir, step):
                self.save(step, state)
                self.workdir.prune(self._config.keep_checkpoints, self._also_kept(self.workdir, step))

    def _also_kept(self, workdir: Workdir, step: int) -> set[int]:
        rewind_to = self.last_before_futility()
        return self._best(workdir, step) | (set() if rewind_to is None else {rewind_to})

    def last_before_futility(self) -> int | None:
        """Returns the last checkpoint from before the present streak of futile steps, if there is such a streak."""
        if not (self.workdir and (streak := futile_streak(self.rows))):
            return None
        first_futile = self.rows[-streak]["step"]
        steps = [*multihost.on_first(self.workdir.checkpoints.steps), self._saving]
        return max((step for step in steps if step is not None and step < first_futile), default=None)

    def rewind_to(self) -> str | None:
        """Returns the path of `last_before_futility`."""
        step = self.last_before_futility()
        return None if step is None or not self.workdir else f"{self.workdir.path}/checkpoints/{step}"

    def _best(self, workdir: Workdir, step: int) -> set[int]:
        steps = {step, *multihost.on_first(workdir.checkpoints.steps)} if self._best_by else set()
        return {found for score in self._best_by for found in best.best_steps(self.rows, score, steps)}

    def evaluation_is_due(self, step: int) -> bool:
        config = self._config
        due = step in (0, config.steps) or (config.eval_every > 0 and step % config.eval_every == 0)
        return due and not any(row["step"] == step and is_evaluated(row) for row in self.rows)

    def check_finished(self, inputs: Mapping[str, str]) -> None:
        """Takes the place of `begin` for a run that has nothing left to do. Only a change of its code is recorded."""
        workdir = self.workdir
        assert workdir
        identity = dataclasses.replace(self._identity, inputs={**self._identity.inputs, **inputs})
        stored = multihost.on_first(workdir.read)
        multihost.on_first(lambda: identity.check(stored, workdir.path))
        if multihost.is_first() and identity.code.differences(stored):
            workdir.begin(identity, self.saved)

    def finish(self, step: int) -> None:
        """Marks the run as having taken all its steps and evaluations, and draws its curve."""
        if self.workdir and multihost.is_first():
            curve.plot_curve(self.rows, self.workdir.path / "curve.png")
            self.workdir.update({"finished": step})

    def record_closing(self, code: Code) -> None:
        """Notes the parts as they are now, so that this process can resume with what they have counted or cached."""
        if self.workdir and multihost.is_first() and code.parts != self._identity.code.parts:
            self.workdir.update({"code_at_close": code.record()["code"]})
