"""Trains and evaluates runs, once each: a run's folder is named after all that can change its result."""

import itertools
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mrsearch_jax.config import load_config
from mrsearch_jax.config.fields import check_trainable
from mrsearch_jax.errors import UserError
from mrsearch_jax.experiments import legacy, naming
from mrsearch_jax.experiments.jobs import Job, executor, run_chains
from mrsearch_jax.experiments.live import showing
from mrsearch_jax.experiments.results import Fields, Result, Run
from mrsearch_jax.runtime.paths import PathLike, as_path, reachable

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
    """Every combination of the values in `grid`, on every seed, after `changes`."""
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    runs = [Run(config, {**(changes or {}), **point, "seed": seed}) for point in points for seed in seeds]
    return run_all(runs, folder, jobs=jobs)


def run_all(runs: Iterable[Run], folder: PathLike, *, jobs: int = 1, verbose: bool = False) -> list[Result]:
    """Skips what has finished in `folder`, and resumes what has not.

    The runs take place in this process, or on a CPU in `jobs` others, and each process compiles once for each shape.
    """
    if jobs < 1:
        raise UserError(f"jobs must be at least 1, not {jobs}")
    results, stages = _plan(runs, reachable(folder), look=True)
    # Decided before anything runs, so that all the hosts of a slice decide alike.
    stages = [[[job for job in chain if not as_path(job.last_file).exists()] for chain in stage] for stage in stages]
    due = [job for stage in stages for chain in stage for job in chain]
    workdirs = [job.folder for chain in stages[-1] for job in chain if job.command == "train"]
    with executor(jobs, verbose) as execute, showing(workdirs, len(due)) as advance:

        def run(job: Job) -> None:
            if verbose:
                print(job, file=sys.stderr, flush=True)
            execute(job)
            advance()

        for stage in stages:
            run_chains(stage, run, jobs)
    return results


def commands(runs: Iterable[Run], folder: PathLike) -> list[str]:
    """What `run_all` would run in an empty folder. It does not look at the folder."""
    return [str(job) for stage in _plan(runs, folder, look=False)[1] for chain in stage for job in chain]


def _plan(runs: Iterable[Run], place: PathLike, look: bool) -> tuple[list[Result], list[Stage]]:
    folder, runs = str(as_path(place)).rstrip("/"), list(runs)
    configs = [load_config(run.config, run.changes) for run in runs]
    stored = [path.name for path in as_path(folder).iterdir()] if look and as_path(folder).exists() else []
    finished = [f"{folder}/{name}" for name in stored if (as_path(folder) / name / "curve.png").exists()]
    results: dict[int, Result] = {}
    warm_starts: dict[str, list[Job]] = {}
    chains: dict[str, dict[str, Job]] = {}  # by digest: runs that differ only in their steps continue one another
    known: dict[str, str] = {}  # the workdir for each digest and steps, whatever its label

    def claim(parent: str, name: str, ending: str, listing: Iterable[str]) -> str:
        same = (f"{parent}/{other}" for other in listing if other.endswith(ending))
        return known.setdefault(ending, next(same, f"{parent}/{name}"))

    for index, (run, config) in sorted(enumerate(zip(runs, configs, strict=True)), key=lambda pair: pair[1][1].steps):
        check_trainable(config)
        tested = load_config(run.config, {**run.changes, **run.eval_changes})  # a mistake shows before anything trains
        name, model, start = naming.run_name(run.config, config), config.model, {}
        digest = name.split("-")[-2]
        old = legacy.find(folder, run.config, config) if stored else None
        workdir, chain = old or claim(folder, name, f"-{digest}-{config.steps}", stored), chains.setdefault(digest, {})
        if config.warm_start.steps:
            home, name = f"{folder}/warm-starts", naming.warm_start_name(run.config, config)
            listing = [path.name for path in as_path(home).iterdir()] if "warm-starts" in stored else []
            model = listing and legacy.find(home, run.config, config, warm_start=True)
            model = model or claim(home, name, "-" + name.split("-")[-1], listing)
            warm_starts.setdefault(model, [Job("train", run.config, {**run.changes, **_WARM_START_ALONE}, model)])
            start = {"model": model, "warm_start.steps": 0}
        if config.steps:
            source = _longest_shorter([*finished, *chain], digest, config.steps)
            chain.setdefault(workdir, Job("train", run.config, {**run.changes, **start}, workdir, source))
            model = workdir
        out = f"{workdir}/eval"
        if (identity := naming.identity(tested)) != naming.identity(config):
            before = f"{out}-{legacy.digest(run.eval_changes)}"
            reused = old and as_path(before).exists() and legacy.is_unchanged(tested, as_path(before) / "results.json")
            out = before if reused else f"{out}-{naming.digest(identity)}"
        chain.setdefault(out, Job("eval", run.config, {**run.changes, **run.eval_changes}, out, model))
        results[index] = Result(run, workdir, out)
    stages = [list(warm_starts.values()), [list(chain.values()) for chain in chains.values()]]
    return [results[index] for index in range(len(runs))], stages


def _longest_shorter(folders: Iterable[str], digest: str, steps: int) -> str:
    found = (re.search(rf"-{digest}-(\d+)$", folder) for folder in folders)
    return max(((int(each[1]), each.string) for each in found if each and int(each[1]) < steps), default=(0, ""))[1]
