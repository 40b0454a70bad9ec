"""Running the commands of a sweep: in this process, in a few others, or each in its own."""

import json
import os
import queue
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from mrsearch_jax.config import load_config
from mrsearch_jax.config.fields import SEAMS, listed
from mrsearch_jax.config.resolver import saved_name
from mrsearch_jax.errors import UserError
from mrsearch_jax.experiments.results import Fields
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.environment import has_tpu, prepare_jax


class Crash(UserError):
    """A command died or lost a host, so starting again may help."""


@dataclass(frozen=True)
class Job:
    command: str  # "train" or "eval"
    config: str
    changes: Fields
    folder: str  # the workdir, or the evaluation's
    source: str = ""  # the model to evaluate, or a shorter run to continue

    @property
    def last_file(self) -> str:
        """It exists once the job has finished."""
        return f"{self.folder}/{'curve.png' if self.command == 'train' else 'results.json'}"

    @property
    def arguments(self) -> list[str]:
        names = ("workdir", "continue-from") if self.command == "train" else ("out", "model")
        places = [f"--{name}={value}" for name, value in zip(names, (self.folder, self.source), strict=True) if value]
        return [self.command, f"--config={self.config}", *places, *(_flag(*pair) for pair in self.changes.items())]

    def __str__(self) -> str:
        return shlex.join(["mrsearch", *self.arguments])


def _flag(name: str, value: object) -> str:
    if name in SEAMS:
        specs = listed(value) if name == "agent.tools" else [value]
        value = ",".join(str(spec) if isinstance(spec, str | os.PathLike) else saved_name(spec) for spec in specs)
    elif isinstance(value, list | tuple):
        value = json.dumps(value)
    return f"--config.{name}={value}"


Execute = Callable[[Job], None]


@contextmanager
def executor(processes: int, verbose: bool) -> Iterator[Execute]:
    """A process keeps what it has compiled. Only a job of several hosts must start afresh for each command."""
    if "MRSEARCH_HOSTS" in os.environ or (has_tpu() and "jax" not in sys.modules):
        yield lambda job: _in_its_own_process(job, verbose and processes == 1)
    elif processes == 1:
        yield lambda job: _here(job, verbose)
    else:
        with ExitStack() as stack:
            idle: queue.SimpleQueue[subprocess.Popen] = queue.SimpleQueue()
            yield lambda job: _on_a_worker(job, idle, stack)


def _here(job: Job, verbose: bool) -> None:
    prepare_jax()
    from mrsearch_jax.evaluate.scoring import evaluate
    from mrsearch_jax.train.command import train

    config = load_config(job.config, job.changes)
    with progress.hidden(unless=verbose):
        if job.command == "train":
            train(config, job.folder, job.source)
        else:
            evaluate(config, job.source, job.folder)


def _on_a_worker(job: Job, idle: queue.SimpleQueue[subprocess.Popen], stack: ExitStack) -> None:
    try:
        worker = idle.get_nowait()
    except queue.Empty:
        command, pipe = [sys.executable, "-m", "mrsearch_jax.cli.worker"], subprocess.PIPE
        worker = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
    assert worker.stdin and worker.stdout
    print(json.dumps(job.arguments), file=worker.stdin, flush=True)
    status, errors = json.loads(line) if (line := worker.stdout.readline()) else (worker.wait() or 3, "")
    _check(job, status, errors)
    idle.put(worker)


def _in_its_own_process(job: Job, shown: bool) -> None:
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
