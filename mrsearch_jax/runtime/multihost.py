"""What the hosts of one job do together. Each calls these functions in the same order; a lone host loses no time."""

import pickle
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.runtime.job import host_number
from mrsearch_jax.runtime.paths import is_remote

Value = TypeVar("Value")

_SHARING_SECONDS = 5  # for a network file system to show one host's new file to the others


def is_first() -> bool:
    """The first host writes the logs and results."""
    return host_number() == 0


def count() -> int:
    return jax.process_count()


def local_shards(mesh: Mesh) -> list[int]:
    """The data shards whose callbacks reach this host."""
    return [shard for shard, device in enumerate(mesh.devices[:, 0]) if device.process_index == jax.process_index()]


def gather(value: Value) -> list[Value]:
    """Every host's value, on every host."""
    if count() == 1:
        return [value]
    data = pickle.dumps((host_number(), value))
    longest = int(_all_gather(np.int32(len(data))).max())
    padded = np.frombuffer(data.ljust(1 << max(longest.bit_length(), 16)), np.uint8)  # few sizes, so few compilations
    values = dict(pickle.loads(row.tobytes()) for row in _all_gather(padded))
    return [values[host] for host in range(count())]


def _all_gather(array: Any) -> np.ndarray:
    try:
        return multihost_utils.process_allgather(array)
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either for a lost peer
        raise Outage(f"another host was lost: {error}") from error


def wait_for_all() -> None:
    gather(None)


def on_first(action: Callable[[], Value]) -> Value:
    """Only the first host acts. The others wait for it, and get its result."""
    return gather(action() if is_first() else None)[0]  # type: ignore[return-value]


def raise_together(error: BaseException | None) -> None:
    """If any host has an error, all of them raise one, so that they can go on to save together."""
    is_outage = any(gather(isinstance(error, Outage)))
    cause = error and ("" if isinstance(error, KeyboardInterrupt) else str(error) or repr(error))
    causes = {host: cause for host, cause in enumerate(gather(cause)) if cause is not None}
    if not causes:
        return
    if error is None or not cause:  # a fault elsewhere counts for more than a signal here
        faults = (
            (Outage if is_outage else UserError)(f"on host {host}: {cause}") for host, cause in causes.items() if cause
        )
        error = next(faults, error or KeyboardInterrupt())
    vars(error)["raised_together"] = True
    raise error


def all_have(error: BaseException) -> bool:
    """Whether every host is handling this error. If not, its handler must not wait for the others."""
    return count() == 1 or "raised_together" in vars(error)


def check_same(values: Mapping[str, Any]) -> None:
    first, *others = gather(dict(values))
    for host, other in enumerate(others, 1):
        differences = [
            f"{name} ({first.get(name)!r:.100} on host 0, {other.get(name)!r:.100} on host {host})"
            for name in first | other
            if first.get(name) != other.get(name)
        ]
        if differences:
            raise_together(UserError(f"the hosts must all run the same job, and differ in {'; '.join(differences)}"))


def check_mesh(mesh: Mesh) -> None:
    """Every host takes part in every program."""
    if len({device.process_index for device in mesh.devices.flat}) < count():
        raise UserError(
            f"config.mesh ({mesh.shape['data']} x {mesh.shape['model']}) leaves some of the {count()} hosts out: "
            "set --config.mesh.data=0 to use them all"
        )


def check_shared(folder: epath.Path) -> None:
    """Each host saves its own part of a checkpoint, so all must see the one folder."""
    if count() == 1 or is_remote(folder):
        return
    probe = folder / on_first(lambda: _touch(folder / f".shared-{uuid.uuid4().hex}"))
    deadline = time.monotonic() + _SHARING_SECONDS
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = gather(probe.exists())
    if is_first():
        probe.unlink()
    if not all(seen):
        message = f"host {seen.index(False)} does not see the files of host 0 in {folder}"
        raise_together(UserError(f"{message}: the workdir must be in a bucket (gs://) or on a shared file system"))


def _touch(path: epath.Path) -> str:
    path.touch()
    return path.name
