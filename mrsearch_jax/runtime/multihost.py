"""What the hosts of one job do together. Each calls these functions in the same order; a lone host loses no time."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from mrsearch_jax.errors import Outage, UserError

Value = TypeVar("Value")


def cluster() -> Any:
    """Returns JAX's view of the job, which has no public name. Only a job of several hosts depends on it."""
    try:
        from jax._src.distributed import global_state

        _ = global_state.client, global_state.process_id, global_state.num_processes, global_state.coordinator_address
    except (ImportError, AttributeError) as error:
        raise UserError(f"JAX {jax.__version__} cannot run several hosts here: use that of requirements.txt") from error
    return global_state


def host_number() -> int:
    """Returns this host's number as the launcher counts. On a TPU, `jax.process_index` follows the chips instead."""
    return cluster().process_id if jax.distributed.is_initialized() else 0


def is_first() -> bool:
    """Returns whether this is the host that writes the logs and results."""
    return host_number() == 0


def count() -> int:
    return jax.process_count()


def local_shards(mesh: Mesh) -> list[int]:
    """Returns the data shards whose callbacks reach this host."""
    return [shard for shard, device in enumerate(mesh.devices[:, 0]) if device.process_index == jax.process_index()]


def gather(value: Value) -> list[Value]:
    """Returns every host's value, on every host."""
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
    """Returns whether every host is handling this error. If not, its handler must not wait for the others."""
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
    """Raises unless every host has a device in the mesh, since each takes part in every program."""
    if len({device.process_index for device in mesh.devices.flat}) < count():
        raise UserError(
            f"config.mesh ({mesh.shape['data']} x {mesh.shape['model']}) leaves some of the {count()} hosts out: "
            "set --config.mesh.data=0 to use them all"
        )
