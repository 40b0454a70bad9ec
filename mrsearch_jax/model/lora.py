"""LoRA (Hu et al. 2022): each matrix of a layer is W + scale * left @ right, and only the two factors learn.

A layer computes x @ W + scale * (x @ left) @ right. So training forms no gradient of W's size, and bfloat16 does not
round a small update away, as it would if the matrices were added up. They are merged in float32 only.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from mrsearch_jax.model.layers import SAVED, Block, Dense, replaced


class Adapters(nnx.Module):
    """The two factors for each matrix of a block, stacked as its weights are. At first they change nothing."""

    def __init__(self, block: Block, rank: int, alpha: float, rngs: nnx.Rngs) -> None:
        self.scale = alpha / rank
        left = {}
        right = {}
        for name in block.matrices:
            L, inputs, outputs = getattr(block, name).shape
            left[name] = nnx.Param(jax.random.normal(rngs.params(), (L, inputs, rank)) * inputs**-0.5)
            right[name] = nnx.Param(jnp.zeros((L, rank, outputs)))
        self.left = nnx.Dict(left)
        self.right = nnx.Dict(right)

    def __call__(self, name: str, x: jax.Array, dense: Dense) -> jax.Array:
        """Returns what one layer's adapter adds to `x @ W` for the matrix of that name. Slice the adapters first."""
        thin = checkpoint_name(dense(x, self.left[name][...]), SAVED)
        return dense(self.scale * thin, self.right[name][...])

    def added_to(self, block: Block) -> Block:
        """Returns the block with the adapters merged into its matrices."""

        def adapted(name: str) -> nnx.Param:
            return nnx.Param(merge(block[name], self.left[name][...], self.right[name][...], self.scale))

        return replaced(block, **{name: adapted(name) for name in block.matrices})


def merge(matrix: jax.Array, left: jax.Array, right: jax.Array, scale: float) -> jax.Array:
    return matrix + scale * left @ right
