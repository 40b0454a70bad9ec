"""The attention interface. It has two operations: over packed training rows, and over the paged KV cache.

`plain.py`, `tpu.py` and `gpu.py` each implement it for one device's share of the heads, and this file shards it.
`model/kernels.py` chooses among them, once, when the model is built. Each operation takes a plan, which depends only on
the positions, and so is made once for all layers.

A packed row is a forest in preorder, and a token's position is its depth. So the positions 0 1 2 3 2 3 0 1 are three
sequences, of which the first two share their first two tokens. A token attends to itself and to its ancestors.
"""

import abc
import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from mrsearch_jax.model.sharding import HEADS, OWN_ROWS, is_on_one_device

BLOCK_TOKENS = 128  # the kernels take only rows whose length is a multiple of this
KERNEL_HEAD_WIDTHS = (64, 128, 256)
MASKED = -1e30  # the score of a hidden key; finite, so that a query that sees nothing gives no NaN

Pool = Any  # the arrays that hold keys and values, laid out as the implementation likes


class PagePlan(NamedTuple):
    """What S tiles write to the cache and read from it. A tile is a run of T tokens of one sequence."""

    positions: jax.Array  # [S, T]; -1 pads the end of a tile, or all of it
    tables: jax.Array  # [S, P] each tile's block table: the pages of its sequence, in order
    writes: jax.Array  # [S * T] the place of each new token among all pages' tokens; -1 for padding
    reads: Any  # from `Attention.plan_reads`


@dataclass(frozen=True)
class Attention(abc.ABC):
    """Causal grouped-query attention. It holds no weights and no arrays, so it is a static part of a model."""

    shares_prefixes: ClassVar[bool] = True  # whether the sequences of a packed row may share their first tokens

    def plan_rows(self, positions_BT: jax.Array) -> Any:
        """Returns the plan that `over_rows` takes."""
        return jax.vmap(self.plan_row)(positions_BT)

    def over_rows(self, plan: Any, q_BTHE: jax.Array, k_BTKE: jax.Array, v_BTKE: jax.Array, scale: float) -> jax.Array:
        """Returns attention over packed rows, [B, T, H, E]. It is differentiable. Each device must get one row."""

        def on_each_device(*arguments: Any) -> jax.Array:
            own_plan, q, k, v = only_row(arguments)
            return self.attend_row(own_plan, q, k, v, scale)[None]

        if not is_on_one_device():
            specs = (P("data"), HEADS, HEADS, HEADS)
            on_each_device = jax.shard_map(on_each_device, in_specs=specs, out_specs=HEADS, check_vma=False)
        return on_each_device(plan, q_BTHE, k_BTKE, v_BTKE)

    def empty_pool(self, pages: int, page_tokens: int, kv_heads: int, head_width: int, dtype: DTypeLike) -> Pool:
        """Returns a pool with so many pages on each data shard. Every shard numbers its own pages from 0."""
        own_heads = max(kv_heads // jax.sharding.get_abstract_mesh().shape["model"], 1)

        @jax.shard_map(in_specs=(), out_specs=OWN_ROWS, check_vma=False)
        def on_each_device() -> Pool:
            return self.new_pool(pages, page_tokens, own_heads, head_width, dtype)

        return on_each_device()

    def plan_pages(self, positions_BST: jax.Array, tables_BSP: jax.Array, page_tokens: int) -> PagePlan:
        """Returns a plan that `over_pages` takes."""

        def of_shard(positions_ST: jax.Array, tables_SP: jax.Array) -> PagePlan:
            page_ST = jnp.take_along_axis(tables_SP, jnp.maximum(positions_ST, 0) // page_tokens, axis=1)
            writes_ST = jnp.where(positions_ST < 0, -1, page_ST * page_tokens + positions_ST % page_tokens)
            reads = self.plan_reads(positions_ST, tables_SP, page_tokens)
            return PagePlan(positions_ST, tables_SP, writes_ST.ravel(), reads)

        return jax.vmap(of_shard)(positions_BST, tables_BSP)

    @jax.jit(static_argnames=("self", "scale"))  # so that unrolled layers are traced once
    def over_pages(
        self,
        plans: list[PagePlan],
        pool: Pool,
        first_page: ArrayLike,
        q_BTHE: jax.Array,
        k_BTKE: jax.Array,
        v_BTKE: jax.Array,
        scale: float,
    ) -> tuple[jax.Array, Pool]:
        """Adds the keys and values to the pool, and then attends to it. Returns the output and the new pool.

        The T tokens are those of all the plans, one plan after another. The plans count their pages from `first_page`,
        so several layers can share one pool. The output at a padded position is finite, and means nothing.
        """

        @jax.shard_map(in_specs=(P("data"), OWN_ROWS, P(), HEADS), out_specs=(HEADS, OWN_ROWS), check_vma=False)
        def on_each_device(plans: list[PagePlan], pool: Pool, first_page: ArrayLike, qkv: tuple) -> tuple:
            plans = only_row(plans)
            q, k, v = only_row(qkv)
            pool = self.write(pool, first_page, jnp.concatenate([plan.writes for plan in plans]), k, v)
            queries = jnp.split(q, list(itertools.accumulate(len(plan.writes) for plan in plans[:-1])))
            outputs = [self.read(pool, first_page, *pair, scale) for pair in zip(plans, queries, strict=True)]
            return jnp.concatenate(outputs)[None], pool

        return on_each_device(plans, pool, first_page, (q_BTHE, k_BTKE, v_BTKE))

    # An implementation defines the rest. These methods see one device's arrays, without the leading axis.

    @abc.abstractmethod
    def plan_row(self, positions_T: jax.Array) -> Any:
        """Returns the arrays that `attend_row` needs to know which keys each query sees."""

    @abc.abstractmethod
    def attend_row(self, plan: Any, q_THE: jax.Array, k_TKE: jax.Array, v_TKE: jax.Array, scale: float) -> jax.Array:
        """Returns attention over one row. It must save no scores for its backward pass."""

    @abc.abstractmethod
    def new_pool(self, pages: int, page_tokens: int, kv_heads: int, head_width: int, dtype: DTypeLike) -> Pool:
        """Returns a pool of zeros."""

    @abc.abstractmethod
    def write(self, pool: Pool, first_page: ArrayLike, places_T: jax.Array, k_TKE: jax.Array, v_TKE: jax.Array) -> Pool:
        """Returns the pool with the keys and values at their places, which are those of `PagePlan.writes`."""

    def plan_reads(self, positions_ST: jax.Array, tables_SP: jax.Array, page_tokens: int) -> Any:
        """Returns any arrays that `read` needs beside the positions and the block tables."""
        return None

    @abc.abstractmethod
    def read(self, pool: Pool, first_page: ArrayLike, plan: PagePlan, q_THE: jax.Array, scale: float) -> jax.Array:
        """Returns the attention of the plan's S * T queries to their sequences, each up to its own position."""


def only_row(tree: Any) -> Any:
    """Drops the leading axis of each array, which is 1 long on a device."""
    return jax.tree.map(lambda x: x.squeeze(0), tree)


def whole_blocks(tokens: int) -> int:
    """Returns `tokens` rounded up to a length that a packed row can have."""
    return -(-tokens // BLOCK_TOKENS) * BLOCK_TOKENS


def subtree_ends(positions_T: jax.Array) -> jax.Array:
    """Returns, for each token of a row, the index of the next token that is no deeper, or else T.

    Query i sees key j if j <= i < ends[j]. The search goes by blocks, so that it builds no [T, T] array: the answer
    lies in the token's own block, or in the first later block that has a shallow enough token.
    """
    length = len(positions_T)
    positions = positions_T.reshape(-1, math.gcd(length, BLOCK_TOKENS))
    blocks = jnp.arange(len(positions))
    index = jnp.arange(length).reshape(positions.shape)
    depth = positions[..., None]

    def first_in(block: jax.Array) -> jax.Array:
        found = (positions[block] <= depth) & (index[block] > index[..., None])
        return jnp.where(found, index[block], length).min(-1)

    has_one = (positions.min(-1) <= depth) & (blocks > blocks[:, None, None])
    later_block = jnp.where(has_one, blocks, len(blocks) - 1).min(-1)
    return jnp.minimum(first_in(blocks[:, None]), first_in(later_block)).ravel()


def set_rows(array: jax.Array, rows: jax.Array, is_padding: jax.Array, new: jax.Array) -> jax.Array:
    """Returns `array` with `new` in the given rows, apart from those that are padding.

    Each padded entry gets an index of its own beyond the end. With `deterministic=True`, a GPU would write one row
    after another if the indices could repeat.
    """
    beyond = len(array) + jnp.arange(rows.size).reshape(rows.shape)
    return array.at[jnp.where(is_padding, beyond, rows)].set(new, mode="drop", unique_indices=True)


def write_interleaved(
    pool: jax.Array, first_page: ArrayLike, places_T: jax.Array, k_TKE: jax.Array, v_TKE: jax.Array
) -> jax.Array:
    """Writes to a pool of shape [P, tokens of a page, 2 K, E], in which each head's key comes before its value."""
    _, page_tokens, *token_shape = pool.shape
    both = jnp.stack([k_TKE, v_TKE], axis=2).reshape(-1, *token_shape)
    rows = first_page * page_tokens + places_T
    return set_rows(pool.reshape(-1, *token_shape), rows, places_T < 0, both).reshape(pool.shape)
