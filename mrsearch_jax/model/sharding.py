"""The ("data", "model") mesh, and where each array lives on it.

Traced code finds the mesh in its context: callers enter `jax.set_mesh`.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from mrsearch_jax.errors import UserError
from mrsearch_jax.model.architecture import Architecture

Tree = TypeVar("Tree")

# By weight name, for its last axes. Heads, the MLP and the vocabulary split over "model"; the width over "data".
_RULES = {
    **dict.fromkeys(("embedding", "unembedding", "attention_out", "down"), ("model", "data")),
    **dict.fromkeys(("query", "key", "value", "gate", "up"), ("data", "model")),
}
HEADS = P("data", None, "model")  # [B, T, heads, E]


def make_mesh(data: int, model: int) -> Mesh:
    devices = jax.devices()
    data = data or max(len(devices) // model, 1)
    if data * model > len(devices):
        raise UserError(f"config.mesh asks for {data} x {model} devices, but there are {len(devices)}")
    if data * model == len(devices):
        return Mesh(mesh_utils.create_device_mesh((data, model), allow_split_physical_axes=True), ("data", "model"))
    return Mesh(np.reshape(devices[: data * model], (data, model)), ("data", "model"))


def check_mesh(architecture: Architecture, mesh: Mesh) -> None:
    model, heads, kv_heads = mesh.shape["model"], architecture.heads, architecture.kv_heads
    if heads % model or (kv_heads % model and model % kv_heads):
        raise UserError(f"config.mesh.model = {model} cannot split {heads} query heads with {kv_heads} key heads")


def weight_shardings(tree: Any, mesh: Any, axes: tuple[str, ...] = ("data", "model")) -> Any:
    """For a decoder, a part of one, or anything that holds some, such as an optimiser's state."""

    def sharding(path: tuple, leaf: Any) -> NamedSharding:
        rule = _RULES.get(leaf_name(path).rpartition("/")[2], ())
        sizes = leaf.shape[leaf.ndim - len(rule) :]
        kept = [a if a in axes and size % mesh.shape[a] == 0 else None for a, size in zip(rule, sizes, strict=True)]
        return NamedSharding(mesh, P(*[None] * (leaf.ndim - len(rule)), *kept))

    return jax.tree.map_with_path(sharding, tree)


def with_shardings(shapes: Any, mesh: Mesh) -> Any:
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        shapes,
        weight_shardings(shapes, mesh),
    )


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def leaf_name(path: tuple) -> str:
    """Such as "layers/query". It leaves out what libraries add, tuple indices and boxes, so that it can be stored."""
    keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
    if keys[-1:] == ["value"]:  # the box of an nnx.Param
        keys.pop()
    return "/".join(key for key in keys if not key.isdigit())


def spread(tree: Tree) -> Tree:
    """Sharded over the whole mesh, as master weights and their gradients are."""
    return jax.lax.with_sharding_constraint(tree, weight_shardings(tree, jax.sharding.get_abstract_mesh()))


def for_compute(tree: Tree, dtype: str) -> Tree:
    """Cast, and gathered over "data"."""
    tree = jax.tree.map(lambda weight: weight.astype(dtype), tree)
    return jax.lax.with_sharding_constraint(tree, weight_shardings(tree, jax.sharding.get_abstract_mesh(), ("model",)))


def by_shard(x: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, P("data"))


def one_head_per_device(x_BTKE: jax.Array) -> jax.Array:
    """Repeats key or value heads where the "model" axis is longer than their number."""
    return jnp.repeat(x_BTKE, max(jax.sharding.get_abstract_mesh().shape["model"] // x_BTKE.shape[2], 1), axis=2)
