"""Trains and evaluates runs by calling `mrsearch`, once each: a run's folder is named after what it learns from."""

import functools
import hashlib
import itertools
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from mrsearch_jax.config import default_config, load_config
from mrsearch_jax.config.fields import check_trainable, flatten
from mrsearch_jax.errors import UserError
from mrsearch_jax.paths import PathLike, as_path, reachable
from mrsearch_jax.workdir.formats import read_metrics, read_results

Fields = Mapping[str, Any]  # flat, such as {"gamma": 0.5, "agent.top_k": 2}

# These do not name a run, so it is found again when its search server has moved or it has another slice.
_PLACE = ("search", "search_options", "engine", "mesh", "checkpoint_every", "keep_checkpoints", "logged_trajectories")
# A warm start does not depend on these, so runs that differ only in them share one. Both lists hold prefixes.
_AFTER_WARM_START = (
    *("steps", "gamma", "group_size", "questions_per_step", "credit", "critic", "lora", "ppo", "sampling"),
    *("optimizer.learning_rate", "data.eval", "env.eval_tasks"),
    *("eval_every", "eval_sampling", "eval_samples", "eval_agreement"),
)


class Crash(UserError):
    """A command died or lost a host, so starting again may help."""


@dataclass(frozen=True)
class Run:
    config: str  # as --config takes it
    changes: Fields = field(default_factory=dict)
    eval_changes: Fields = field(default_factory=dict)  # for the final evaluation alone


@dataclass(frozen=True)
class Result:
    run: Run
    workdir: str
    evaluation: str  # the folder of results.json

    @functools.cached_property
    def datasets(self) -> dict[str, dict[str, Any]]:
        return read_results(self.evaluation)["datasets"]

    @functools.cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl; none if the run has no steps."""
        return read_metrics(self.workdir)[0]

    def rollouts(self, step: int) -> list[dict[str, Any]]:
        """The trajectories that a training step logged, as they are stored."""
        path = as_path(self.workdir) / "trajectories" / f"{step:06d}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()]

    def score(self, name: str = "em") -> Any:
        """A figure of the final evaluation, as the mean over data sets."""
        return np.mean([scores[name] for scores in self.datasets.values()], axis=0).tolist()


@dataclass(frozen=True)
class _Job:
    arguments: tuple[str, ...]
    last_file: str  # exists once the job has finished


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
    """Skips what has finished in `folder`, and resumes what has not. `jobs` processes run at once, on a CPU."""
    results, stages = _plan(runs, reachable(folder))
    # Decided before anything runs, so that all the hosts of a slice decide alike.
    stages = [[[job for job in chain if not as_path(job.last_file).exists()] for chain in stage] for stage in stages]
    for stage in stages:
        _run_chains(stage, jobs, verbose)
    return results


def commands(runs: Iterable[Run], folder: PathLike) -> list[str]:
    """What `run_all` would run in an empty folder. It does not look at the folder."""
    return [_command(job) for stage in _plan(runs, folder)[1] for chain in stage for job in chain]


def _plan(runs: Iterable[Run], place: PathLike) -> tuple[list[Result], list[list[list[_Job]]]]:
    """The jobs come in stages, each a list of chains that do not depend on one another."""
    folder, results = str(as_path(place)).rstrip("/"), []
    warm_starts: dict[str, list[_Job]] = {}
    chains: dict[str, dict[str, _Job]] = {}
    for run in runs:
        config = load_config(run.config, _flags(run.changes))
        check_trainable(config)
        load_config(run.config, _flags({**run.changes, **run.eval_changes}))  # a mistake shows before anything trains
        workdir, model = f"{folder}/{_name(run, _PLACE)}", config.model
        chain = chains.setdefault(workdir, {})

        def add_training(workdir: str, changes: Fields, run: Run = run) -> _Job:
            arguments = ("train", f"--config={run.config}", f"--workdir={workdir}", *_flags({**run.changes, **changes}))
            return _Job(arguments, f"{workdir}/curve.png")

        start = {}
        if config.warm_start.steps:
            warm = f"{folder}/warm-starts/{_name(run, _PLACE + _AFTER_WARM_START)}"
            alone = {"steps": 0, "lora.rank": 0, "data.eval": "", "env.eval_tasks": 0}
            warm_starts.setdefault(warm, [add_training(warm, alone)])
            start = {"model": (model := warm), "warm_start.steps": 0}
        if config.steps:
            chain.setdefault(workdir, add_training(workdir, start))
            model = workdir
        out = f"{workdir}/eval-{_digest(run.eval_changes)}" if run.eval_changes else f"{workdir}/eval"
        flags = _flags({**run.changes, **run.eval_changes})
        arguments = ("eval", f"--config={run.config}", f"--model={model}", f"--out={out}", *flags)
        chain.setdefault(out, _Job(arguments, f"{out}/results.json"))
        results.append(Result(run, workdir, out))
    return results, [list(warm_starts.values()), [list(chain.values()) for chain in chains.values()]]


def _name(run: Run, ignored: tuple[str, ...]) -> str:
    """What it changes in its config, and a digest of all that it changes in the defaults."""
    base = re.sub(r":\w+$", "", run.config)
    fields = dict(flatten(load_config(run.config, _flags(run.changes)).to_dict()))

    def changed_from(config: Any) -> dict[str, Any]:
        before = dict(flatten(config.to_dict()))
        return {name: value for name, value in fields.items() if value != before[name] and not name.startswith(ignored)}

    words = [f"{name.rpartition('.')[2]}={value}" for name, value in changed_from(load_config(base)).items()]
    label = "-".join([PurePath(base).stem, *(word for word in words if re.fullmatch(r"[\w=.+-]{1,30}", word))])
    return f"{label[:120]}-{_digest(changed_from(default_config()))}"


def _digest(fields: Fields) -> str:
    return hashlib.sha256(" ".join(sorted(_flags(fields))).encode()).hexdigest()[:8]


def _flags(fields: Fields) -> list[str]:
    return [f"--config.{name}={value}" for name, value in fields.items()]


def _command(job: _Job) -> str:
    return shlex.join(["mrsearch", *job.arguments])


def _run_chains(chains: Sequence[Sequence[_Job]], jobs: int, verbose: bool) -> None:
    """After a failure or an interruption it starts nothing more, and waits for what is running."""
    stopped = False

    def run_chain(chain: Sequence[_Job]) -> None:
        nonlocal stopped
        for job in chain:
            if stopped:
                return
            if verbose:
                print(_command(job), file=sys.stderr, flush=True)
            shown = verbose and jobs == 1
            process = subprocess.run(
                [sys.executable, "-m", "mrsearch_jax", *job.arguments],
                stdout=sys.__stderr__ if shown else subprocess.DEVNULL,
                stderr=None if shown else subprocess.PIPE,
            )
            if process.returncode:
                stopped = True
                if process.returncode == 130:
                    raise KeyboardInterrupt
                cause = (process.stderr or b"").decode(errors="replace").rpartition("mrsearch: error: ")[2][-2000:]
                failure = UserError if process.returncode in (1, 2) else Crash
                raise failure(f"`{_command(job)}` ended with status {process.returncode}. {cause}".strip())

    with ThreadPoolExecutor(jobs) as pool:
        try:
            for future in wait([pool.submit(run_chain, chain) for chain in chains], return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            stopped = True
