"""Exact search on the devices. The passages' vectors are split by rows over every chip, and each scores all queries.

A suffix names the axes: Q queries, D a vector's numbers, K candidates, and C chunks of R rows.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

_CHIPS = ("data", "model")
_BLOCK_ROWS = 128
_CHUNK_ROWS = 2**17  # that a chip scores at once
_MEAN_OF = 64  # blocks, evenly spread


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DeviceIndex:
    """It is an argument of the step: neither a constant in it, nor part of a checkpoint."""

    vectors: jax.Array  # [C, R, D], less their mean
    scales: jax.Array  # [C, R], by which a row's scores are multiplied
    rows: int = dataclasses.field(metadata={"static": True})  # the rest is padding


def abstract_index(size: tuple[int, int], dtype: str, mesh: Mesh) -> DeviceIndex:
    rows, width = size
    blocks = -(-rows // (mesh.size * _BLOCK_ROWS))  # on each chip
    chunks = -(-blocks * _BLOCK_ROWS // _CHUNK_ROWS)
    shape, sharding = (mesh.size * chunks, -(-blocks // chunks) * _BLOCK_ROWS), NamedSharding(mesh, P(_CHIPS))
    arrays: Any = (((*shape, width), dtype), (shape, "float32"))
    return DeviceIndex(*(jax.ShapeDtypeStruct(*each, sharding=sharding) for each in arrays), rows)  # type: ignore[call-arg, arg-type]


def load_index(read: Callable[[int, int], np.ndarray], like: DeviceIndex) -> DeviceIndex:
    """`read(start, stop)` gives those rows. A host reads only its own chips' share.

    An encoder's vectors share a large mean. Without it they rank the same, and lose less to rounding.
    """
    starts = np.linspace(0, like.rows - 1, _MEAN_OF, dtype=int).tolist()
    mean = np.concatenate([read(start, min(start + _BLOCK_ROWS, like.rows)) for start in starts]).mean(axis=0)
    scales_CR, chunk_rows = np.ones(like.scales.shape, np.float32), like.scales.shape[1]

    def share(index: Any) -> np.ndarray:
        chunks = range(*index[0].indices(len(scales_CR)))
        held = np.zeros((len(chunks), *like.vectors.shape[1:]), like.vectors.dtype)
        for place, chunk in enumerate(chunks):
            if (start := chunk * chunk_rows) < like.rows:
                centred = read(start, min(start + chunk_rows, like.rows)) - mean
                if held.dtype == np.int8:
                    scales_CR[chunk, : len(centred)] = scales = np.maximum(np.abs(centred).max(axis=1), 1e-30) / 127
                    centred = np.rint(centred / scales[:, None])
                held[place, : len(centred)] = centred
        return held

    vectors = jax.make_array_from_callback(like.vectors.shape, like.vectors.sharding, share)
    scales = jax.make_array_from_callback(scales_CR.shape, like.scales.sharding, scales_CR.__getitem__)
    return DeviceIndex(vectors, scales, like.rows)


def best_rows(index: DeviceIndex, queries_QD: jax.Array, k: int) -> jax.Array:
    """Returns the k rows that score highest for each query, [Q, K], with -1 for any that the index lacks.

    Ties go to the lower row.
    """
    chunk_rows = index.scales.shape[1]
    dtype, precision = (jnp.float32, "highest") if index.vectors.dtype == jnp.float32 else (jnp.bfloat16, None)

    @jax.shard_map(in_specs=(P(_CHIPS), P(_CHIPS), P()), out_specs=P(), check_vma=False)
    def on_each_chip(vectors_CRD: jax.Array, scales_CR: jax.Array, queries_QD: jax.Array) -> jax.Array:
        def score_chunk(_: None, chunk: tuple[jax.Array, ...]) -> tuple[None, tuple[jax.Array, jax.Array]]:
            vectors_RD, scales_R, first_row = chunk
            operands = (queries_QD.astype(dtype), vectors_RD.astype(dtype))
            scores_QR = jnp.einsum("qd,rd->qr", *operands, precision=precision, preferred_element_type=jnp.float32)
            is_passage_R = first_row + jnp.arange(chunk_rows) < index.rows
            scores_QK, places_QK = _top_k_by_blocks(jnp.where(is_passage_R, scores_QR * scales_R, -jnp.inf), k)
            return None, (scores_QK, first_row + places_QK)

        first_rows_C = (jax.lax.axis_index(_CHIPS) * len(scales_CR) + jnp.arange(len(scales_CR))) * chunk_rows
        with jax.named_scope("scan"):
            _, by_chunk = jax.lax.scan(score_chunk, None, (vectors_CRD, scales_CR, first_rows_C))
        scores_QK, rows_QK = _merged(*jax.lax.all_gather(_merged(*by_chunk), _CHIPS))
        return jnp.where(scores_QK > -jnp.inf, rows_QK, -1)

    return on_each_chip(index.vectors, index.scales, queries_QD)


def _top_k_by_blocks(scores_QR: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """It needs no long sort: the best k lie within the k blocks that have the highest maxima."""
    blocks = scores_QR.reshape(len(scores_QR), -1, _BLOCK_ROWS)
    chosen = jnp.sort(jax.lax.top_k(blocks.max(axis=2), min(k, blocks.shape[1]))[1], axis=1)
    within = jnp.take_along_axis(blocks, chosen[..., None], axis=1).reshape(len(blocks), -1)
    within = jnp.pad(within, ((0, 0), (0, max(k - within.shape[1], 0))), constant_values=-jnp.inf)
    scores_QK, places_QK = jax.lax.top_k(within, k)
    block_QK = jnp.take_along_axis(chosen, places_QK // _BLOCK_ROWS, axis=1, mode="clip")
    return scores_QK, block_QK * _BLOCK_ROWS + places_QK % _BLOCK_ROWS


def _merged(scores_CQK: jax.Array, rows_CQK: jax.Array) -> tuple[jax.Array, jax.Array]:
    scores, rows = (x.swapaxes(0, 1).reshape(x.shape[1], -1) for x in (scores_CQK, rows_CQK))
    best_QK, places_QK = jax.lax.top_k(scores, scores_CQK.shape[2])
    return best_QK, jnp.take_along_axis(rows, places_QK, axis=1)
