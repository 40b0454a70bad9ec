"""From the runs that a sweep asks for to the jobs that are still needed."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mrsearch_jax.config import load_config, pickling
from mrsearch_jax.config.checks import check_trainable
from mrsearch_jax.config.code import Code, users_values
from mrsearch_jax.config.contents import json_digest
from mrsearch_jax.config.copies import Copies
from mrsearch_jax.config.fields import Config, freeze, spec_of
from mrsearch_jax.errors import UserError
from mrsearch_jax.experiments import naming
from mrsearch_jax.experiments.jobs import Job
from mrsearch_jax.experiments.results import Fields, Result, Run
from mrsearch_jax.experiments.sweep_folder import SweepFolder
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.redaction import with_references
from mrsearch_jax.schema import RESULTS, Affects

_WARM_START_ALONE = {"steps": 0, "lora.rank": 0, "data.eval": "", "env.eval_tasks": 0}


class Plan(NamedTuple):
    results: list[Result]  # as they will be
    warm_starts: list[list[Job]]  # those to run next
    chains: list[list[Job]]  # all else. The jobs of a chain follow one another, and chains are independent


class _Setup:
    """A config with the user's code in it, both as they were when the sweep was called."""

    def __init__(self, run: Run, more: Fields, folder: SweepFolder) -> None:
        config = _load(run, more)
        values = users_values(config)
        self.config = folder.with_server_named(config)
        self.without_code = naming.identity(config)
        self.code = Code.of(config, values)
        # Bound values tell the arms of a sweep apart. Code does not, so that an edit can be named, or accepted.
        self._bound = {field: pickling.digest(parts, with_code=False).value for field, parts in values.items()}
        self.opaque = {field: digest.opaque for field, digest in self.code.parts.items() if digest.opaque}
        try:
            self.copies = Copies.of(config, values.keys() - self.opaque.keys())
        except UserError as error:
            self.copies = Copies()
            self.opaque = dict.fromkeys(values, (str(error.__cause__),))

    def named(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `fields` of the config, with the values that are bound to any of them."""
        return {**fields, **{f"{field} holds": bound for field, bound in self._bound.items() if field in fields}}

    def code_for(self, affects: Affects) -> Code:
        parts = {field: digest for field, digest in self.code.parts.items() if spec_of(field).affects & affects}
        return Code(parts, self.code.files)

    def is_unrepeatable(self, affects: Affects) -> bool:
        opaque = {field: kinds for field, kinds in self.opaque.items() if spec_of(field).affects & affects}
        for field, kinds in opaque.items():
            progress.warn(f"config.{field} holds what cannot be pickled ({', '.join(kinds)}), so its run is made anew")
        return bool(opaque)


def _load(run: Run, more: Fields) -> Config:
    return freeze(load_config(run.config, {**run.changes, **more}))


class _Arm:
    """One run of the sweep, and the folders that it has."""

    def __init__(self, run: Run, folder: SweepFolder) -> None:
        self.run = run
        self.trained = _Setup(run, {}, folder)
        self.config = self.trained.config
        check_trainable(self.config)
        self.tested = _Setup(run, run.eval_changes, folder) if run.eval_changes else self.trained
        self._folder = folder

    def _version(self, setup: _Setup, fields: Mapping[str, Any], affects: Affects) -> str:
        digest = json_digest(setup.named(fields))
        is_new = setup.is_unrepeatable(affects)
        return self._folder.version(digest, setup.code_for(affects), setup.config.allow_code_change, is_new)

    @functools.cached_property
    def digest(self) -> str:
        """Runs that have the same one differ only in their steps, and continue one another."""
        return self._version(self.trained, naming.run_fields(self.config), RESULTS)

    @functools.cached_property
    def workdir(self) -> str:
        label = naming.label(self.run.config, self.config, RESULTS)
        return self._folder.workdir(label, f"{self.digest}-{self.config.steps}", self.config, RESULTS)

    @functools.cached_property
    def evaluation(self) -> str:
        fields = self.tested.named(naming.identity(self.tested.config))
        if fields == self.trained.named(naming.identity(self.config)):
            return f"{self.workdir}/eval"
        return f"{self.workdir}/eval-{self._version(self.tested, naming.identity(self.tested.config), RESULTS)}"

    @functools.cached_property
    def warm_start_digest(self) -> str:
        return self._version(self.trained, naming.warm_start_fields(self.config), naming.START)

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """Those that the warm start might read."""
        fields = self.trained.named(naming.warm_start_fields(self.config))
        options = {name: value for name, value in fields.items() if name.startswith("options.")}
        return with_references({"options": options})["options"]  # sweep.json stores them

    @functools.cached_property
    def warm_start_kind(self) -> str:
        """Warm starts of one kind differ only in their options."""
        fields = {name: v for name, v in naming.warm_start_fields(self.config).items() if name not in self.options}
        return self._version(self.trained, fields, naming.START) if self.options else self.warm_start_digest

    def warm_start(self) -> str:
        """Returns the folder of its warm start, which may be one that did not read the options in which it differs."""
        if shared := self._folder.shared_warm_start(self.warm_start_digest, self.warm_start_kind, self.options):
            return shared
        label = f"warm-starts/{naming.label(self.run.config, self.config, naming.START)}"
        return self._folder.workdir(label, self.warm_start_digest, self.config, naming.START)


class Planner:
    def __init__(self, runs: Sequence[Run], folder: SweepFolder) -> None:
        self._folder = folder
        self._arms = [_Arm(run, folder) for run in runs]
        self._done: set[str] = set()  # the folders of the jobs that this sweep has run

    def plan(self, done: Sequence[Sequence[Job]] = ()) -> Plan:
        """Returns what is left to do, now that the chains in `done` have run."""
        self._done |= {job.folder for chain in done for job in chain}
        warm_starts: dict[str, Job] = {}
        chains: dict[str, dict[str, Job]] = {}
        workdirs = self._folder.finished()
        for arm in sorted(self._arms, key=lambda arm: arm.config.steps):
            chain = chains.setdefault(arm.digest, {})
            model = arm.config.model
            start: Fields = {}
            if arm.config.warm_start.steps:
                model = arm.warm_start()
                start = {"model": model, "warm_start.steps": 0}
                if self._is_due(model, arm, naming.START):
                    job = Job("train", arm.run, _WARM_START_ALONE, model, copies=arm.trained.copies)
                    likely_same = self._folder.expect_warm_start(
                        arm.warm_start_digest, arm.warm_start_kind, arm.options
                    )
                    warm_starts.setdefault(likely_same, job)
            if arm.config.steps:
                source = _longest_shorter(workdirs, arm.digest, arm.config.steps)
                if self._is_due(arm.workdir, arm, RESULTS):
                    chain.setdefault(arm.workdir, Job("train", arm.run, start, arm.workdir, source, arm.trained.copies))
                model = arm.workdir
                workdirs[f"{arm.digest}-{arm.config.steps}"] = model
            if not self._folder.holds(f"{arm.evaluation}/results.json"):
                job = Job("eval", arm.run, arm.run.eval_changes, arm.evaluation, model, arm.tested.copies)
                chain.setdefault(arm.evaluation, job)
        results = [Result(arm.run, arm.workdir, arm.evaluation) for arm in self._arms]
        self._folder.save()
        return Plan(results, [[job] for job in warm_starts.values()], [list(each.values()) for each in chains.values()])

    def _is_due(self, workdir: str, arm: _Arm, affects: Affects) -> bool:
        """A finished run is opened once more to note a change of its code that has been allowed."""
        if workdir in self._done:
            return False
        if not self._folder.is_finished(workdir):
            return True
        return arm.config.allow_code_change and self._folder.has_other_code(workdir, arm.trained.code_for(affects))

    def check_unchanged(self, job: Job) -> None:
        """Raises if the job's files have been edited, since its results would be stored under a wrong name."""
        setup = next(arm.tested for arm in self._arms if arm.run is job.run)
        same_data = naming.identity(_load(job.run, job.run.eval_changes)) == setup.without_code
        if not same_data or (setup.code.parts and setup.code.is_edited()):
            raise UserError(f"the config, code or data of {job.folder} has changed during the sweep: run it again")


def _longest_shorter(workdirs: Mapping[str, str], digest: str, steps: int) -> str:
    lengths = {int(ending.split("-")[1]): path for ending, path in workdirs.items() if ending.startswith(f"{digest}-")}
    return lengths.get(max((length for length in lengths if length < steps), default=-1), "")
