"""Trains and evaluates runs, once each. A run is reused if its config, its data and its code are the same."""

import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mrsearch_jax.config.fields import flatten
from mrsearch_jax.errors import UserError
from mrsearch_jax.experiments.jobs import Job, executor, run_chains
from mrsearch_jax.experiments.live import showing
from mrsearch_jax.experiments.planning import Planner
from mrsearch_jax.experiments.results import Fields, Result, Run
from mrsearch_jax.experiments.sweep_folder import SweepFolder
from mrsearch_jax.runtime.paths import PathLike, reachable

_SEEDS = (0, 1, 2)


def sweep(
    config: str,
    grid: Mapping[str, Sequence[Any]],
    folder: PathLike,
    *,
    seeds: Sequence[int] | None = None,
    changes: Fields | None = None,
    jobs: int = 1,
) -> list[Result]:
    """Runs every combination of the values in `grid`, on every seed, after `changes`. Returns a result for each.

    The seeds are 0, 1 and 2, unless `seeds`, `grid` or `changes` names others.
    """
    changes = dict(flatten(changes or {}))
    grid = dict(grid)
    if "seed" in grid or "seed" in changes:
        if seeds is not None:
            raise UserError("the seeds are named twice: give `seeds`, or a `seed` in the grid or the changes")
    else:
        grid["seed"] = _SEEDS if seeds is None else seeds
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return run_all([Run(config, changes | point) for point in points], folder, jobs=jobs)


def run_all(runs: Iterable[Run], folder: PathLike, *, jobs: int = 1, verbose: bool = False) -> list[Result]:
    """Skips what has finished in `folder`, and resumes what has not.

    The runs take place in this process, or on a CPU in `jobs` others, and each process compiles once for each shape.
    """
    if jobs < 1:
        raise UserError(f"jobs must be at least 1, not {jobs}")
    planner = Planner(list(runs), SweepFolder(reachable(folder), look=True))
    # Each plan is made while nothing runs, so that all the hosts of a slice decide alike.
    plan = planner.plan()
    due = [job for chain in (*plan.warm_starts, *plan.chains) for job in chain]
    workdirs = [job.folder for chain in plan.chains for job in chain if job.command == "train"]
    with executor(jobs, verbose) as execute, showing(workdirs, len(due)) as advance:

        def run(job: Job) -> None:
            planner.check_unchanged(job)
            if verbose:
                print(job, file=sys.stderr, flush=True)
            execute(job)
            advance()

        # A warm start shows which options it reads, and so which other runs can share it.
        while plan.warm_starts:
            run_chains(plan.warm_starts, run, jobs)
            plan = planner.plan(done=plan.warm_starts)
        run_chains(plan.chains, run, jobs)
    return plan.results


def commands(runs: Iterable[Run], folder: PathLike) -> list[str]:
    """Returns what `run_all` would run at most in an empty folder. It does not look at the folder."""
    plan = Planner(list(runs), SweepFolder(folder, look=False)).plan()
    return [str(job) for chain in (*plan.warm_starts, *plan.chains) for job in chain]
