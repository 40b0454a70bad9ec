"""The engine, set up for one model and config."""

import functools
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from mrsearch_jax.engine.host import Host
from mrsearch_jax.engine.machine import Totals, sample_rollouts
from mrsearch_jax.engine.messages import Layout
from mrsearch_jax.engine.requests import Agent, Rollout
from mrsearch_jax.engine.sampling import Sampling
from mrsearch_jax.engine.scheduler import Scheduler
from mrsearch_jax.model.decoder import Decoder

Groups = Sequence[Sequence[Agent]]  # for each question, its rollouts' agents

_TOOL_THREADS = 32


class Sampler:
    def __init__(self, config: ConfigDict, mesh: Mesh, stops: tuple[str, ...], stop_table: np.ndarray) -> None:
        engine = config.engine
        self.layout = Layout(engine.slots, config.context_tokens, engine.page_tokens, engine.prefill_tokens, stops)
        self.mesh, self.host = mesh, Host(mesh)
        self.schedulers: list[Scheduler] = []
        self.stop_table = stop_table
        self._deterministic = config.deterministic
        self._sample_alone = jax.jit(functools.partial(self.trace, sampling=Sampling(**config.eval_sampling)))
        self._seed = config.seed

    @functools.cached_property
    def device_stop_table(self) -> jax.Array:
        return jax.device_put(self.stop_table, NamedSharding(self.mesh, P()))

    def trace(
        self, policy: Decoder, step: jax.Array, stop_table: jax.Array, sampling: Sampling
    ) -> tuple[Totals, jax.Array]:
        """The sampling loop, as a part of a jitted program. That program must run inside `serving`."""
        return sample_rollouts(
            policy,
            jax.random.fold_in(jax.random.key(self._seed), step),
            stop_table,
            host=self.host,
            exchange=lambda shard, report: self.schedulers[shard].exchange(report),
            layout=self.layout,
            sampling=sampling,
        )

    @contextmanager
    def serving(self, groups: Groups, on_finish: Callable[[], None] = lambda: None) -> Iterator[list[Rollout]]:
        """Deals the groups out to the data shards, and afterwards raises whatever went wrong on the host."""
        shards, per_shard = self.mesh.shape["data"], -(-len(groups) // self.mesh.shape["data"])
        pairs = ((group, agent) for group, agents in enumerate(groups) for agent in agents)
        rollouts = [Rollout(index, group, agent) for index, (group, agent) in enumerate(pairs)]
        workers = ThreadPoolExecutor(_TOOL_THREADS, "tool")
        shares = [[rollout for rollout in rollouts if rollout.group // per_shard == shard] for shard in range(shards)]
        self.schedulers = [Scheduler(self.layout, share, workers, self._deterministic, on_finish) for share in shares]
        try:
            with jax.set_mesh(self.mesh):
                yield rollouts
        finally:
            workers.shutdown(wait=False, cancel_futures=True)
        self.host.raise_error()

    def run(self, policy: Decoder, groups: Groups, on_finish: Callable[[], None] = lambda: None) -> list[Rollout]:
        """Samples without training, under `config.eval_sampling`. Its draws are those of step 0, which never trains."""
        with self.serving(groups, on_finish) as rollouts:
            jax.block_until_ready(self._sample_alone(policy, np.int32(0), self.device_stop_table))
        return rollouts

    def counts(self) -> Counter[str]:
        return sum((scheduler.counts for scheduler in self.schedulers), Counter())


@contextmanager
def stopping_on_signals(host: Host) -> Iterator[None]:
    """Ctrl-C and SIGTERM end the running program at its next call to the host, instead of breaking into it."""

    def stop(*_: object) -> None:
        if isinstance(host.error, KeyboardInterrupt):  # asked twice
            raise KeyboardInterrupt
        host.error = KeyboardInterrupt()

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, stop) for number in signals}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
