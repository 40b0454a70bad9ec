"""The engine, set up for one model and config."""

import functools
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from mrsearch_jax.engine.host import Host
from mrsearch_jax.engine.machine import Totals, sample_rollouts
from mrsearch_jax.engine.messages import Layout, Orders, Report
from mrsearch_jax.engine.requests import Agent, Rollout
from mrsearch_jax.engine.sampling import Sampling
from mrsearch_jax.engine.scheduler import Scheduler
from mrsearch_jax.hosts import together
from mrsearch_jax.model.decoder import Decoder

Groups = Sequence[Sequence[Agent]]  # for each question, its rollouts' agents

_TOOL_THREADS = 32


class Sampler:
    def __init__(self, config: ConfigDict, mesh: Mesh, stops: tuple[str, ...], stop_table: np.ndarray) -> None:
        together.check_mesh(mesh)
        engine = config.engine
        self.layout = Layout(engine.slots, config.context_tokens, engine.page_tokens, engine.prefill_tokens, stops)
        self.mesh, self.host = mesh, Host(mesh)
        self.schedulers: dict[int, Scheduler] = {}  # of this host's data shards
        self.stop_table = stop_table
        self.interrupted = threading.Event()
        self._deterministic = config.deterministic
        self._sample_alone = jax.jit(functools.partial(self.trace, sampling=Sampling(**config.eval_sampling)))
        self._seed = config.seed

    @functools.cached_property
    def device_stop_table(self) -> jax.Array:
        table = self.stop_table
        return jax.make_array_from_callback(table.shape, NamedSharding(self.mesh, P()), table.__getitem__)

    def trace(
        self, policy: Decoder, step: jax.Array, stop_table: jax.Array, sampling: Sampling
    ) -> tuple[Totals, jax.Array]:
        """The sampling loop, as a part of a jitted program. That program must run through `serve`."""
        return sample_rollouts(
            policy,
            jax.random.fold_in(jax.random.key(self._seed), step),
            stop_table,
            host=self.host,
            exchange=self.exchange,
            layout=self.layout,
            sampling=sampling,
        )

    def exchange(self, shard: int, report: Report) -> Orders:
        return self.schedulers[shard].exchange(report)

    def serve(
        self, groups: Groups, program: Callable[[], Any], on_finish: Callable[[], None], first: int = 0
    ) -> tuple[list[Rollout], Any]:
        """Deals the groups out to the data shards and runs the program. Returns this host's rollouts.

        An agent does nothing until it is started, so each host reads and searches for its own share alone.
        """
        per_shard = -(-len(groups) // self.mesh.shape["data"])
        pairs = ((group, agent) for group, agents in enumerate(groups) for agent in agents)
        rollouts = [Rollout(index, group, agent) for index, (group, agent) in enumerate(pairs, first)]
        workers = ThreadPoolExecutor(1 + _TOOL_THREADS)
        self.schedulers = {}
        for shard in together.local_shards(self.mesh):
            share = [rollout for rollout in rollouts if rollout.group // per_shard == shard]
            self.schedulers[shard] = Scheduler(
                self.layout, share, workers, self._deterministic, on_finish, self.interrupted
            )
        rollouts = [rollout for scheduler in self.schedulers.values() for rollout in scheduler.rollouts]

        def run_to_end() -> Any:
            with jax.set_mesh(self.mesh):
                return jax.block_until_ready(program())

        try:
            # On another thread, because Python handles no signal while its main thread is inside a program.
            return rollouts, workers.submit(run_to_end).result()
        finally:
            workers.shutdown(wait=False, cancel_futures=True)

    def run(
        self, policy: Decoder, groups: Groups, on_finish: Callable[[], None] = lambda: None, first: int = 0
    ) -> list[Rollout]:
        """Samples without training, under `config.eval_sampling`.

        Its draws are those of step 0, which never trains, and its rollouts are numbered from `first`.
        """
        rollouts, (_, fault) = self.serve(
            groups, lambda: self._sample_alone(policy, np.int32(0), self.device_stop_table), on_finish, first
        )
        self.raise_if(bool(fault))
        return rollouts

    def raise_if(self, fault: bool) -> None:
        """Raises, on every host, the error behind a program's fault flag."""
        error, self.host.error = self.host.error, None
        if fault:
            together.raise_together(error)

    def counts(self) -> dict[str, int]:
        counts = sum(together.gather(sum((each.counts for each in self.schedulers.values()), Counter())), Counter())
        return {
            name: counts[name] for name in ("prefilled_tokens", "reused_tokens", "trained_rows", "trained_row_tokens")
        }

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        """Ctrl-C or SIGTERM ends sampling at once, but lets updates finish. A second one ends those too.

        In a job, the command is not on the main thread, and runs/job.py takes the signals instead.
        """

        def stop(*_: object) -> None:
            if self.interrupted.is_set():
                self.host.error = KeyboardInterrupt()
                raise KeyboardInterrupt
            self.interrupted.set()

        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        handlers = {number: signal.signal(number, stop) for number in signals}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
