"""Checkpoints that leave out the frozen weights beneath LoRA's adapters, under `lora.store_base=False`.

They keep a checksum of those weights, so that only the same model can take their place.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mrsearch_jax.errors import UserError
from mrsearch_jax.model.sharding import leaf_name

CHECKSUMS = "base_checksums"


@jax.jit
def checksums(leaves: list[jax.Array]) -> jax.Array:
    return jnp.stack([leaf.view(jnp.uint32).sum() for leaf in leaves])


def weights_digest(model: Any) -> str:
    sums = jax.device_get(checksums(jax.tree.leaves(model)))
    return hashlib.sha256(sums.tobytes()).hexdigest()[:16]


def by_name(tree: Any) -> dict[str, Any]:
    return {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _base_name(name: str) -> str:
    """Returns the name that a leaf of the state has in the base model, or "" if it is none of that model's."""
    owner, _, inner = name.partition("/weights/")
    return inner if owner in ("policy", "reference") and not inner.startswith("adapters/") else ""


def to_store(state: Any) -> dict[str, jax.Array]:
    leaves = by_name(state)
    base = [leaves[name] for name in sorted(leaves) if name.startswith("policy/") and _base_name(name)]
    return {name: leaf for name, leaf in leaves.items() if not _base_name(name)} | {CHECKSUMS: checksums(base)}


def restored(like: Any, restore: Callable[[Any], Any], base: dict[str, jax.Array], source: str) -> Any:
    """Returns `like`, filled from the checkpoint and from `base`, the weights of the model named `source`."""
    wanted = by_name(like)
    sums = checksums([base[name] for name in sorted(base)])
    own = {name: leaf for name, leaf in wanted.items() if not _base_name(name)}
    found = restore(own | {CHECKSUMS: jax.ShapeDtypeStruct(sums.shape, sums.dtype, sharding=sums.sharding)})
    if not np.array_equal(found[CHECKSUMS], sums):
        raise UserError(f"{source} no longer holds the weights that this run's adapters were trained on")
    for name in wanted.keys() - own.keys():  # a step donates the policy's arrays, so a reference needs its own
        found[name] = base[_base_name(name)] if name.startswith("policy/") else jnp.copy(base[_base_name(name)])
    return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])
