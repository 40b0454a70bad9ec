"""The ("data", "model") mesh, and where each array lives on it.

The "data" axis is data parallel, and also shards the master weights and the optimiser's state, as FSDP does. The
"model" axis is tensor parallel. Traced code finds the mesh in its context: callers enter `jax.set_mesh`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from mrsearch_jax.errors import UserError

Tree = TypeVar("Tree")

# How the last two axes of each weight are sharded. Heads, the MLP and the vocabulary are split over "model", and the
# model's width over "data". A weight of any other name is whole on every device.
_RULES = {
    **dict.fromkeys(("embedding", "unembedding", "attention_out", "down"), ("model", "data")),
    **dict.fromkeys(("query", "key", "value", "gate", "up"), ("data", "model")),
    **dict.fromkeys(("query_key_value", "output_gate", "decay", "strength"), ("data", "model")),
}
HEADS = P("data", None, "model")  # [B, T, heads, E]
OWN_ROWS = P(("data", "model"))  # each device has its own part of the first axis, such as a training row


def make_mesh(data: int, model: int, devices: Sequence[Any] | None = None) -> Mesh:
    """Returns the mesh. A `data` of 0 takes the remaining devices.

    The "model" axis stays inside one host, because it all-reduces twice in every layer, and because a data shard's
    callbacks reach only one host.
    """
    devices = devices or jax.devices()
    data = data or max(len(devices) // model, 1)
    if data * model > len(devices):
        raise UserError(f"config.mesh asks for {data} x {model} devices, but there are {len(devices)}")
    if data * model == len(devices):
        grid = mesh_utils.create_device_mesh((data, model), devices, allow_split_physical_axes=True)
        if _within_hosts(grid):
            return Mesh(grid, ("data", "model"))
    # JAX lays an axis along a line of a TPU slice, which crosses hosts.
    grid = np.reshape(sorted(devices, key=_by_host)[: data * model], (data, model))
    if not _within_hosts(grid):
        per_host = sum(device.process_index == devices[0].process_index for device in devices)
        raise UserError(f"config.mesh.model = {model} must divide the number of devices of one host, {per_host}")
    return Mesh(grid, ("data", "model"))


def _within_hosts(grid: np.ndarray) -> bool:
    return all(len({device.process_index for device in row}) == 1 for row in grid)


def _by_host(device: Any) -> tuple[int, ...]:
    """Returns a sort key. A host's TPU chips go up one column and down the other, so that they form a ring."""
    x, y, *_ = getattr(device, "coords", (0, 0))
    return device.process_index, x, -y if x % 2 else y, device.id


def weight_shardings(tree: Any, mesh: Any, axes: tuple[str, ...] = ("data", "model")) -> Any:
    """Returns the shardings of a decoder, or of any tree that holds its weights, such as an optimiser's state."""

    def sharding(path: tuple, leaf: Any) -> NamedSharding:
        *owners, name = leaf_name(path).split("/")
        rule: tuple = _RULES.get(name, ())
        if rule and owners[-1:] in (["left"], ["right"]):  # an adapter's rank stays whole
            rule = (rule[0], None) if owners[-1] == "left" else (None, rule[1])
        rule = rule if leaf.ndim >= len(rule) else ()  # some optimisers keep less than a whole matrix
        sizes = leaf.shape[leaf.ndim - len(rule) :]
        kept = [a if a in axes and size % mesh.shape[a] == 0 else None for a, size in zip(rule, sizes, strict=True)]
        return NamedSharding(mesh, P(*[None] * (leaf.ndim - len(rule)), *kept))

    return jax.tree.map_with_path(sharding, tree)


def with_shardings(shapes: Any, mesh: Mesh) -> Any:
    """Returns a tree of shapes in which each leaf has the sharding that its name calls for."""
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        shapes,
        weight_shardings(shapes, mesh),
    )


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def leaf_name(path: tuple) -> str:
    """Returns a name to store, such as "layers/query". It leaves out the tuple indices and boxes that libraries add."""
    keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
    if keys[-1:] == ["value"]:  # the box of an nnx.Param
        keys.pop()
    return "/".join(key for key in keys if not key.isdigit())


def spread(tree: Tree) -> Tree:
    """Returns the tree sharded over the whole mesh, as master weights and their gradients are."""
    return jax.lax.with_sharding_constraint(tree, weight_shardings(tree, jax.sharding.get_abstract_mesh()))


def for_compute(tree: Tree, dtype: str) -> Tree:
    """Returns the weights cast to `dtype`, and all-gathered over "data"."""
    tree = jax.tree.map(lambda weight: weight.astype(dtype), tree)
    return jax.lax.with_sharding_constraint(tree, weight_shardings(tree, jax.sharding.get_abstract_mesh(), ("model",)))


def on_own_rows(
    function: Callable[..., jax.Array], weights: Any, dtype: Any, *rows: Any, gathered: Any = None
) -> jax.Array:
    """Runs `function(weights, *rows)` on each device, with its own row and whole weights, so no activation moves.

    The weights are gathered in `dtype`, unless they have been `gathered` already. Either way they get the gradient.
    """
    specs = jax.tree.map(lambda each: each.spec, weight_shardings(weights, jax.sharding.get_abstract_mesh()))

    @jax.shard_map(in_specs=(specs, P(), OWN_ROWS), out_specs=OWN_ROWS, check_vma=False)
    def on_each_device(parts: Any, gathered: Any, rows: tuple) -> jax.Array:
        def whole(part: jax.Array, spec: P, known: jax.Array | None = None) -> jax.Array:
            return _all_gather(part.astype(dtype), known, spec)

        if gathered is None:
            return function(jax.tree.map(whole, parts, specs), *rows)
        return function(jax.tree.map(whole, parts, specs, gathered), *rows)

    return on_each_device(weights, jax.lax.stop_gradient(gathered), rows)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _all_gather(part: jax.Array, known: jax.Array | None, spec: P) -> jax.Array:
    """Returns the whole weight, which is `known` if it has been gathered already."""
    if known is not None:
        return known
    for axis, name in enumerate(spec):
        if name:
            part = jax.lax.all_gather(part, name, axis=axis, tiled=True)
    return part


def _reduce_scatter(spec: P, _: None, grad: jax.Array) -> tuple[jax.Array, None]:
    """Sums a micro-batch's gradient over the devices, in the compute type. Gradient accumulation is in float32."""
    for axis, name in enumerate(spec):
        if name:
            grad = jax.lax.psum_scatter(grad, name, scatter_dimension=axis, tiled=True)
    return grad, None


_all_gather.defvjp(lambda *arguments: (_all_gather(*arguments), None), _reduce_scatter)


def gather_whole(tree: Tree, dtype: str) -> Tree:
    """Returns the weights cast to `dtype`, with all of them on every device."""
    whole = jax.lax.with_sharding_constraint(spread(jax.tree.map(lambda weight: weight.astype(dtype), tree)), P())
    return jax.lax.optimization_barrier(whole)  # or XLA may gather again wherever it is used


def copy_for_each_device(tree: Tree) -> Tree:
    """Returns the copies on a new leading axis. Each has its own gradient, so those can be summed once, at the end."""
    mesh = jax.sharding.get_abstract_mesh()

    def copies(weight: jax.Array) -> jax.Array:
        whole = jax.lax.with_sharding_constraint(weight, P())
        return jax.lax.with_sharding_constraint(jnp.broadcast_to(whole, (mesh.size, *whole.shape)), OWN_ROWS)

    return jax.tree.map(copies, tree)


def is_on_one_device() -> bool:
    """Returns whether the code that is being traced lies within `on_own_rows`."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def by_shard(x: jax.Array) -> jax.Array:
    """Returns an activation with its first axis split over "data", and the rest whole."""
    return x if is_on_one_device() else jax.lax.with_sharding_constraint(x, P("data"))


def one_head_per_device(x_BTKE: jax.Array) -> jax.Array:
    """Repeats key or value heads where the "model" axis is longer than their number."""
    devices = 1 if is_on_one_device() else jax.sharding.get_abstract_mesh().shape["model"]
    return jnp.repeat(x_BTKE, max(devices // x_BTKE.shape[2], 1), axis=2)
