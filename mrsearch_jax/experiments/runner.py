"""Trains and evaluates runs, once each: a run's folder is named after all that can change its result."""

import itertools
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mrsearch_jax.config import load_config
from mrsearch_jax.config.checks import check_trainable
from mrsearch_jax.config.contents import json_digest
from mrsearch_jax.config.fields import Config, freeze, spec_of
from mrsearch_jax.errors import UserError
from mrsearch_jax.experiments import naming
from mrsearch_jax.experiments.jobs import Job, executor, run_chains
from mrsearch_jax.experiments.live import showing
from mrsearch_jax.experiments.results import Fields, Result, Run
from mrsearch_jax.experiments.sweep_folder import SweepFolder
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.paths import PathLike, as_path, reachable
from mrsearch_jax.schema import RESULTS, Affects

Stage = list[list[Job]]  # chains of jobs, which do not depend on one another

_WARM_START_ALONE = {"steps": 0, "lora.rank": 0, "data.eval": "", "env.eval_tasks": 0}


def sweep(
    config: str,
    grid: Mapping[str, Sequence[Any]],
    folder: PathLike,
    *,
    seeds: Sequence[int] = (0, 1, 2),
    changes: Fields | None = None,
    jobs: int = 1,
) -> list[Result]:
    """Runs every combination of the values in `grid`, on every seed, after `changes`. Returns a result for each."""
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    runs = [Run(config, {**(changes or {}), **point, "seed": seed}) for point in points for seed in seeds]
    return run_all(runs, folder, jobs=jobs)


def run_all(runs: Iterable[Run], folder: PathLike, *, jobs: int = 1, verbose: bool = False) -> list[Result]:
    """Skips what has finished in `folder`, and resumes what has not.

    The runs take place in this process, or on a CPU in `jobs` others, and each process compiles once for each shape.
    """
    if jobs < 1:
        raise UserError(f"jobs must be at least 1, not {jobs}")
    runs, place = list(runs), SweepFolder(reachable(folder), look=True)
    results, stages = _plan(runs, place)
    planned = {id(run): naming.identity(_config(run, run.eval_changes)) for run in runs}
    place.save()
    # Decided before anything runs, so that all the hosts of a slice decide alike.
    stages = [[[job for job in chain if not as_path(job.last_file).exists()] for chain in stage] for stage in stages]
    due = [job for stage in stages for chain in stage for job in chain]
    workdirs = [job.folder for chain in stages[-1] for job in chain if job.command == "train"]
    with executor(jobs, verbose) as execute, showing(workdirs, len(due)) as advance:

        def run(job: Job) -> None:
            if naming.identity(_config(job.run, job.run.eval_changes)) != planned[id(job.run)]:
                raise UserError(f"the config, code or data of {job.folder} has changed during the sweep: run it again")
            if verbose:
                print(job, file=sys.stderr, flush=True)
            execute(job)
            advance()

        for stage in stages:
            run_chains(stage, run, jobs)
    return results


def commands(runs: Iterable[Run], folder: PathLike) -> list[str]:
    """What `run_all` would run in an empty folder. It does not look at the folder."""
    stages = _plan(list(runs), SweepFolder(folder, look=False))[1]
    return [str(job) for stage in stages for chain in stage for job in chain]


def _config(run: Run, more: Fields | None = None) -> Config:
    return freeze(load_config(run.config, {**run.changes, **(more or {})}))


def _plan(runs: Sequence[Run], folder: SweepFolder) -> tuple[list[Result], list[Stage]]:
    """Returns each run's result to be, and the jobs that lead there: first the warm starts, and then the rest."""
    configs = [folder.with_server_named(_config(run)) for run in runs]
    results: dict[int, Result] = {}
    warm_starts: dict[str, list[Job]] = {}
    chains: dict[str, dict[str, Job]] = {}  # by digest: runs that differ only in their steps continue one another
    workdirs = folder.finished()
    for index in sorted(range(len(runs)), key=lambda index: configs[index].steps):
        run, config = runs[index], configs[index]
        check_trainable(config)
        tested = folder.with_server_named(_config(run, run.eval_changes))  # a mistake shows before anything trains
        digest = json_digest(naming.run_fields(config) | _unrepeatable(config, RESULTS))
        chain, model, start = chains.setdefault(digest, {}), config.model, {}
        ending = f"{digest}-{config.steps}"
        workdir = folder.workdir(naming.label(run.config, config, RESULTS), ending, config, RESULTS)
        if config.warm_start.steps:
            label, fields = naming.label(run.config, config, naming.START), naming.warm_start_fields(config)
            start_digest = json_digest(fields | _unrepeatable(config, naming.START))
            model = folder.workdir(f"warm-starts/{label}", start_digest, config, naming.START)
            warm_starts.setdefault(model, [Job("train", run, _WARM_START_ALONE, model)])
            start = {"model": model, "warm_start.steps": 0}
        if config.steps:
            chain.setdefault(
                workdir, Job("train", run, start, workdir, _longest_shorter(workdirs, digest, config.steps))
            )
            model = workdirs[ending] = workdir
        out = f"{workdir}/eval"
        if (identity := naming.identity(tested)) != naming.identity(config):
            out += f"-{json_digest(identity | _unrepeatable(tested, RESULTS))}"
        chain.setdefault(out, Job("eval", run, run.eval_changes, out, model))
        results[index] = Result(run, workdir, out)
    stages = [list(warm_starts.values()), [list(chain.values()) for chain in chains.values()]]
    return [results[index] for index in range(len(runs))], stages


def _unrepeatable(config: Config, affects: Affects) -> dict[str, str]:
    """A field that makes a name new, if a part with these effects holds values that cannot be compared."""
    opaque = {name: kinds for name, kinds in naming.opaque_parts(config).items() if spec_of(name).affects & affects}
    for name, kinds in opaque.items():
        progress.warn(f"config.{name} holds what cannot be fingerprinted ({', '.join(kinds)}), so its run is made anew")
    return {"unrepeatable": uuid.uuid4().hex} if opaque else {}


def _longest_shorter(workdirs: Mapping[str, str], digest: str, steps: int) -> str:
    lengths = {int(ending.split("-")[1]): path for ending, path in workdirs.items() if ending.startswith(f"{digest}-")}
    return lengths.get(max((length for length in lengths if length < steps), default=-1), "")
