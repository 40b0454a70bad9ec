"""Calls from the compiled program to the host, once per data shard."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from mrsearch_jax.runtime.environment import check_platforms
from mrsearch_jax.runtime.threads import stop_forced

Tree = TypeVar("Tree")


class Host:
    """The host, as traced code sees it.

    An exception that escapes a callback hangs every process. So it is kept in `error`, and the device gets a flag.
    """

    state: Any  # what the callbacks work on. It is set only while the program runs, which serves many trainers

    def __init__(self, mesh: Mesh) -> None:
        check_platforms(jax.config.values["jax_platforms"])
        self.mesh = mesh
        self.error: BaseException | None = None

    def call(self, function: Callable[[int, Any], Any], message: Any, like: Any) -> tuple[Any, jax.Array]:
        """Traces `function(shard, message of that shard)`. Returns the replies, and whether any shard failed.

        On the device, messages and replies are int32 trees with a leading axis of shards. A reply has the shapes of
        `like`, and is `like` itself after a fault. `function` must not use JAX arrays, or it may deadlock.
        """
        shards = self.mesh.shape["data"]
        message_like = jax.tree.map(lambda leaf: np.empty(leaf.shape[1:]), message)
        failure = _ravel((like, 1))

        def guarded(shard: np.ndarray, flat: np.ndarray) -> np.ndarray:
            try:
                if stop_forced.is_set():
                    raise KeyboardInterrupt
                if self.error is None:
                    reply = function(int(np.asarray(shard)), _unravel(np.asarray(flat), message_like))
                    return _ravel((reply, 0)).reshape(failure.shape)
            except BaseException as error:
                self.error = error
            return failure

        # One flat array each way, because a callback with results of mixed rank does not lower for TPU.
        @jax.shard_map(mesh=self.mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
        def on_each_shard(flat: jax.Array) -> jax.Array:
            zeros = jnp.zeros(failure.shape, jnp.int32)
            reply = jax.lax.cond(
                jax.lax.axis_index("model") == 0,
                lambda: io_callback(guarded, zeros, jax.lax.axis_index("data"), flat[0]),
                lambda: zeros,
            )
            return jax.lax.psum(reply, "model")[None]

        leaves = [leaf.reshape(shards, -1).astype(jnp.int32) for leaf in jax.tree.leaves(message)]
        reply, failed = _unravel(on_each_shard(jnp.concatenate(leaves, axis=1)), (like, 0))
        return reply, failed.any()

    def per_shard(self, tree: Tree) -> Tree:
        """Returns the same message for every shard."""
        shards = self.mesh.shape["data"]
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (shards, *jnp.shape(leaf))), tree)


def as_float(bits: jax.typing.ArrayLike) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def as_bits(floats: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(floats, jnp.int32)


def _ravel(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=np.int32)


def _unravel(flat: Any, like: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    pieces, start = [], 0
    for leaf in leaves:
        pieces.append(flat[..., start : start + np.size(leaf)].reshape(flat.shape[:-1] + np.shape(leaf)))
        start += np.size(leaf)
    return jax.tree.unflatten(structure, pieces)
