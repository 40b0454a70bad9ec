"""Running the commands of a sweep: in this process, in a few others, or each in its own."""

import io
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass

from mrsearch_jax.config import load_config, pickling, resolver
from mrsearch_jax.config.copies import Copies
from mrsearch_jax.config.fields import SPECS, flatten, listed
from mrsearch_jax.config.resolver import saved_name
from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.experiments.results import Fields, Run
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.environment import has_tpu, prepare_jax
from mrsearch_jax.runtime.stopping import stopping_on_signals


class Crash(UserError):
    """A command died or lost a host, so starting again may help."""


@dataclass(frozen=True)
class Job:
    command: str  # "train" or "eval"
    run: Run
    own_changes: Fields  # after those of the run
    folder: str  # the workdir, or the evaluation's
    source: str = ""  # the model to evaluate, or a shorter run to continue
    copies: Copies = Copies()  # of the user's parts, as they were when the sweep was called

    @property
    def config(self) -> str:
        return self.run.config

    @property
    def changes(self) -> Fields:
        return {**self.run.changes, **self.own_changes}

    @property
    def arguments(self) -> list[str]:
        names = ("workdir", "continue-from") if self.command == "train" else ("out", "model")
        places = [f"--{name}={value}" for name, value in zip(names, (self.folder, self.source), strict=True) if value]
        return [self.command, f"--config={self.config}", *places, *flags_of(self.changes)]

    def __str__(self) -> str:
        return shlex.join(["mrsearch", *self.arguments])


def flags_of(changes: Fields) -> Iterator[str]:
    """Yields the flags. Options go as JSON, which keeps their types. An object goes by its import path."""
    options = {}
    for name, value in flatten(changes):
        if name.startswith("options."):
            options[name.removeprefix("options.")] = value
        elif name in SPECS and SPECS[name].parts is not None:
            parts = listed(value) if SPECS[name].several else [value]
            names = [str(part) if isinstance(part, str | os.PathLike) else saved_name(part) for part in parts]
            yield f"--config.{name}={','.join(names)}"
        else:
            yield f"--config.{name}={value}"
    if options:
        yield f"--config.options={json.dumps(options, default=repr)}"


Execute = Callable[[Job], None]


@contextmanager
def executor(processes: int, verbose: bool) -> Iterator[Execute]:
    """A process keeps what it has compiled. Only a job of several hosts must start afresh for each command."""
    if "MRSEARCH_HOSTS" in os.environ or (has_tpu() and "jax" not in sys.modules):
        yield lambda job: _in_its_own_process(job, verbose and processes == 1)
    elif processes == 1:
        yield lambda job: _here(job, verbose)
    else:
        from joblib.externals.loky import ProcessPoolExecutor  # it can send a notebook's functions and classes

        with ProcessPoolExecutor(processes) as pool:
            yield lambda job: _in_the_pool(job, pool)


def _here(job: Job, verbose: bool) -> None:
    prepare_jax()
    from mrsearch_jax.evaluate.scoring import evaluate
    from mrsearch_jax.train.command import train

    with _fresh_parts(job) as parts, progress.hidden(unless=verbose):
        config = load_config(job.config, {**job.changes, **parts})
        if job.command == "train":
            train(config, job.folder, job.source)
        else:
            evaluate(config, job.source, job.folder)


@contextmanager
def _fresh_parts(job: Job) -> Iterator[Fields]:
    """Yields changes that give the job parts of its own. The user's modules that it imports are forgotten after it."""
    resolver.forget_files()
    known = set(pickling.users_modules())
    try:
        with job.copies.loaded() as parts:
            yield parts
    finally:
        for name in pickling.users_modules().keys() - known:
            if not name.startswith(resolver.PLUGIN):
                del sys.modules[name]


def _in_the_pool(job: Job, pool: Executor) -> None:
    try:
        _check(job, *pool.submit(_quietly, job).result())
    except BrokenExecutor as error:
        raise Crash(f"the process of `{job}` has died: {error}") from error


def _quietly(job: Job) -> tuple[int, str]:
    """Runs in a process of the pool. Returns what a command would: its exit status, and its warnings or its error."""
    with redirect_stdout(io.StringIO()), redirect_stderr(errors := io.StringIO()), stopping_on_signals():
        try:
            _here(job, verbose=True)
        except (UserError, OSError, Outage) as error:
            return 3 if isinstance(error, Outage) else 1, str(error)
    return 0, errors.getvalue()


def _in_its_own_process(job: Job, shown: bool) -> None:
    for name, value in flatten(job.changes):
        try:
            json.dumps(value if name.startswith("options.") else None)
        except TypeError:
            raise UserError(f"config.{name} cannot be sent to another process: set it in the config's file") from None
    process = subprocess.run(
        [sys.executable, "-m", "mrsearch_jax", *job.arguments],
        stdout=sys.__stderr__ if shown else subprocess.DEVNULL,
        stderr=None if shown else subprocess.PIPE,
    )
    _check(job, process.returncode, (process.stderr or b"").decode(errors="replace"))


def _check(job: Job, status: int, errors: str) -> None:
    if status == 130:
        raise KeyboardInterrupt
    if status:
        cause = errors.rpartition("mrsearch: error: ")[2][-2000:]
        raise (UserError if status in (1, 2) else Crash)(f"`{job}` ended with status {status}. {cause}".strip())
    for line in errors.splitlines():
        if line.startswith("Warning: "):
            progress.warn(f"{job.folder}: {line.removeprefix('Warning: ')}")


def run_chains(chains: Sequence[Sequence[Job]], execute: Execute, at_once: int) -> None:
    """Chains do not depend on one another. After a failure it starts nothing more, and waits for what is running."""
    stopped = False

    def run_chain(chain: Sequence[Job]) -> None:
        nonlocal stopped
        try:
            for job in chain:
                if not stopped:
                    execute(job)
        except BaseException:
            stopped = True
            raise

    if at_once == 1:  # on this thread, which is the one that a Ctrl-C reaches
        return run_chain([job for chain in chains for job in chain])
    with ThreadPoolExecutor(at_once) as pool:
        try:
            for future in wait([pool.submit(run_chain, chain) for chain in chains], return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            stopped = True
