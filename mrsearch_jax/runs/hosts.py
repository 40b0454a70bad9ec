"""Several processes as one job. Every host calls these functions in the same order; alone, they do nothing."""

import pickle
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from mrsearch_jax.engine.requests import Rollout
from mrsearch_jax.errors import UserError

Value = TypeVar("Value")


def is_first() -> bool:
    """The first host writes the logs and results."""
    return jax.process_index() == 0


def local_shards(mesh: Mesh) -> list[int]:
    """The data shards whose callbacks reach this host."""
    return [shard for shard, device in enumerate(mesh.devices[:, 0]) if device.process_index == jax.process_index()]


def gather(value: Value) -> list[Value]:
    """Every host's value, on every host."""
    if jax.process_count() == 1:
        return [value]
    data = pickle.dumps(value)
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    padded = np.frombuffer(data.ljust(1 << max(longest.bit_length(), 12)), np.uint8)  # few sizes, so few compilations
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def all_results(rollouts: Iterable[Rollout]) -> list[Any]:
    """The results of every host's rollouts, in the order of the batch."""
    shares = gather({rollout.index: rollout.result for rollout in rollouts})
    return [result for _, result in sorted(pair for share in shares for pair in share.items())]


def raise_together(error: BaseException | None) -> None:
    """If any host has an error, all of them raise one, so that they can go on to save together."""
    causes = gather(error and ("" if isinstance(error, KeyboardInterrupt) else str(error) or repr(error)))
    if error is not None:
        raise error
    for host, cause in enumerate(causes):
        if cause is not None:
            raise UserError(f"on host {host}: {cause}") if cause else KeyboardInterrupt()
