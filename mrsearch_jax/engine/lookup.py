"""Exact search on the devices. The passages' vectors are split by rows over every chip, and each scores all queries.

The devices hold rounded vectors, so they only propose candidates. With those comes a ceiling that the exact score of no
other row exceeds. From it the host can tell whether the candidates hold the true top k.

A suffix names the axes: Q queries, D a vector's numbers, K candidates, and C chunks of R rows, or of B blocks.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

_CHIPS = ("data", "model")
_BLOCK_ROWS = 128
_CHUNK_ROWS = 2**17  # the rows that a chip scores at once
_BLOCKS_FOR_MEAN = 64  # the mean is estimated from so many blocks, evenly spread


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DeviceIndex:
    """The passages' vectors. They are an argument of the step: neither a constant in it, nor part of a checkpoint."""

    vectors: jax.Array  # [C, R, D], with `mean` subtracted, and then rounded
    scales: jax.Array  # [C, R], by which a row is multiplied to undo int8's scaling
    mean: jax.Array  # [D]
    largest_norms: jax.Array  # [C], among a chunk's rounded vectors
    largest_errors: jax.Array  # [C], among the distances by which rounding moved them
    rows: int = dataclasses.field(metadata={"static": True})  # the rest is padding


def abstract_index(size: tuple[int, int], dtype: str, mesh: Mesh) -> DeviceIndex:
    """Returns the shapes and shardings of an index of `size`, which is its rows and their width."""
    rows, width = size
    blocks_per_chip = math.ceil(rows / (mesh.size * _BLOCK_ROWS))
    chunks_per_chip = math.ceil(blocks_per_chip * _BLOCK_ROWS / _CHUNK_ROWS)
    chunks = mesh.size * chunks_per_chip
    chunk_rows = math.ceil(blocks_per_chip / chunks_per_chip) * _BLOCK_ROWS

    def array(shape: tuple[int, ...], dtype: str, spec: P) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    return DeviceIndex(
        vectors=array((chunks, chunk_rows, width), dtype, P(_CHIPS)),
        scales=array((chunks, chunk_rows), "float32", P(_CHIPS)),
        mean=array((width,), "float32", P()),
        largest_norms=array((chunks,), "float32", P(_CHIPS)),
        largest_errors=array((chunks,), "float32", P(_CHIPS)),
        rows=rows,
    )


def load_index(read: Callable[[int, int], np.ndarray], like: DeviceIndex) -> DeviceIndex:
    """Puts the vectors on the devices. `read(start, stop)` returns those rows; a host reads only its own chips' share.

    An encoder's vectors share a large mean. Without it they rank the same, and lose less to rounding.
    """
    starts = np.linspace(0, like.rows - 1, _BLOCKS_FOR_MEAN, dtype=int).tolist()
    mean_D = np.concatenate([read(start, min(start + _BLOCK_ROWS, like.rows)) for start in starts]).mean(axis=0)
    chunks, chunk_rows = like.scales.shape
    # `read_share` fills these in for this host's chunks, which are the only ones that it puts on a device.
    scales_CR = np.ones((chunks, chunk_rows), np.float32)
    largest_norms_C = np.zeros(chunks, np.float32)
    largest_errors_C = np.zeros(chunks, np.float32)

    def read_share(slices: Any) -> np.ndarray:
        own_chunks = range(*slices[0].indices(chunks))
        share_CRD = np.zeros((len(own_chunks), *like.vectors.shape[1:]), like.vectors.dtype)
        for place, chunk in enumerate(own_chunks):
            start = chunk * chunk_rows
            if start >= like.rows:
                break
            centred_RD = read(start, min(start + chunk_rows, like.rows)) - mean_D
            rounded_RD, scales_R = _rounded(centred_RD, share_CRD.dtype)
            share_CRD[place, : len(rounded_RD)] = rounded_RD
            scales_CR[chunk, : len(scales_R)] = scales_R
            restored_RD = rounded_RD.astype(np.float32) * scales_R[:, None]
            largest_norms_C[chunk] = np.linalg.norm(restored_RD, axis=1).max()
            largest_errors_C[chunk] = np.linalg.norm(restored_RD - centred_RD, axis=1).max()
        return share_CRD

    def on_devices(array: np.ndarray, like: jax.Array) -> jax.Array:
        return jax.make_array_from_callback(like.shape, like.sharding, array.__getitem__)

    vectors = jax.make_array_from_callback(like.vectors.shape, like.vectors.sharding, read_share)
    return DeviceIndex(
        vectors=vectors,
        scales=on_devices(scales_CR, like.scales),
        mean=on_devices(mean_D, like.mean),
        largest_norms=on_devices(largest_norms_C, like.largest_norms),
        largest_errors=on_devices(largest_errors_C, like.largest_errors),
        rows=like.rows,
    )


def _rounded(vectors_RD: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Returns the vectors in `dtype`, and each row's scale."""
    if dtype != np.int8:
        return vectors_RD.astype(dtype), np.ones(len(vectors_RD), np.float32)
    scales_R = np.maximum(np.abs(vectors_RD).max(axis=1), 1e-30) / 127
    return np.rint(vectors_RD / scales_R[:, None]).astype(dtype), scales_R


def best_rows(index: DeviceIndex, queries_QD: jax.Array, k: int) -> jax.Array:
    """Returns k int32 numbers for each query, [Q, K]: the k - 1 rows that score highest, and then the ceiling.

    Ties go to the lower row, and -1 stands for a row that the index lacks. The ceiling is given as the bits of a
    float32. It is never negative, so it cannot be mistaken for a missing row. `DenseRetriever.best_of` reads this.
    """
    rounded_QD = queries_QD
    if index.vectors.dtype != jnp.float32:  # to bfloat16, in a way that XLA may not skip, as it may skip a cast
        rounded_QD = jax.lax.reduce_precision(queries_QD, exponent_bits=8, mantissa_bits=7)
    scores_QK, rows_QK = _top_k(index, rounded_QD, k)
    scores_of_mean_Q = jnp.matmul(queries_QD, index.mean, precision="highest")
    ceilings_Q = scores_QK[:, -1] + scores_of_mean_Q + _error_bound(index, queries_QD, rounded_QD)
    ceiling_bits_Q = jax.lax.bitcast_convert_type(jnp.where(ceilings_Q > 0, ceilings_Q, 0), jnp.int32)
    return jnp.where(scores_QK > -jnp.inf, rows_QK, -1).at[:, -1].set(ceiling_bits_Q)


def _error_bound(index: DeviceIndex, queries_QD: jax.Array, rounded_QD: jax.Array) -> jax.Array:
    """Returns the most by which the devices' score of any row can differ from its exact score, [Q].

    If q and v are rounded to q' and v', then q·v - q'·v' = q·(v - v') + (q - q')·v'. Cauchy-Schwarz bounds both terms.
    """
    query_norms_Q = jnp.linalg.norm(queries_QD, axis=1)
    largest_norm = index.largest_norms.max()
    from_vectors_Q = query_norms_Q * index.largest_errors.max()
    from_queries_Q = jnp.linalg.norm(queries_QD - rounded_QD, axis=1) * largest_norm
    # Each of a dot product's float32 additions rounds too, and so do the few operations around it.
    relative_error = (queries_QD.shape[1] + 8) * jnp.finfo(jnp.float32).eps
    from_sums_Q = relative_error * query_norms_Q * (largest_norm + jnp.linalg.norm(index.mean))
    return from_vectors_Q + from_queries_Q + from_sums_Q


def _top_k(index: DeviceIndex, queries_QD: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns the k highest scores over all chips, and their rows. Padding scores minus infinity."""
    chunk_rows = index.scales.shape[1]
    is_float32 = index.vectors.dtype == jnp.float32
    dtype = jnp.float32 if is_float32 else jnp.bfloat16
    precision = "highest" if is_float32 else None

    @jax.shard_map(in_specs=(P(_CHIPS), P(_CHIPS), P()), out_specs=P(), check_vma=False)
    def on_each_chip(
        vectors_CRD: jax.Array, scales_CR: jax.Array, queries_QD: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        def score_chunk(_: None, chunk: tuple[jax.Array, ...]) -> tuple[None, tuple[jax.Array, jax.Array]]:
            vectors_RD, scales_R, first_row = chunk
            operands = (queries_QD.astype(dtype), vectors_RD.astype(dtype))
            scores_QR = jnp.einsum("qd,rd->qr", *operands, precision=precision, preferred_element_type=jnp.float32)
            is_passage_R = first_row + jnp.arange(chunk_rows) < index.rows
            scores_QK, places_QK = _top_k_by_blocks(jnp.where(is_passage_R, scores_QR * scales_R, -jnp.inf), k)
            return None, (scores_QK, first_row + places_QK)

        chunks = len(scales_CR)
        first_rows_C = (jax.lax.axis_index(_CHIPS) * chunks + jnp.arange(chunks)) * chunk_rows
        with jax.named_scope("scan"):
            _, best_of_chunks = jax.lax.scan(score_chunk, None, (vectors_CRD, scales_CR, first_rows_C))
        best_of_chips = jax.lax.all_gather(_merged(*best_of_chunks), _CHIPS)
        return _merged(*best_of_chips)

    return on_each_chip(index.vectors, index.scales, queries_QD)


def _top_k_by_blocks(scores_QR: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Does what `lax.top_k` does, with no long sort: the best k lie in the k blocks that have the highest maxima."""
    queries = len(scores_QR)
    blocks_QBR = scores_QR.reshape(queries, -1, _BLOCK_ROWS)
    _, best_blocks_QB = jax.lax.top_k(blocks_QBR.max(axis=2), min(k, blocks_QBR.shape[1]))
    best_blocks_QB = jnp.sort(best_blocks_QB, axis=1)  # so that ties go to the lower row
    kept_QR = jnp.take_along_axis(blocks_QBR, best_blocks_QB[..., None], axis=1).reshape(queries, -1)
    kept_QR = jnp.pad(kept_QR, ((0, 0), (0, max(k - kept_QR.shape[1], 0))), constant_values=-jnp.inf)
    scores_QK, places_QK = jax.lax.top_k(kept_QR, k)
    blocks_QK = jnp.take_along_axis(best_blocks_QB, places_QK // _BLOCK_ROWS, axis=1, mode="clip")
    return scores_QK, blocks_QK * _BLOCK_ROWS + places_QK % _BLOCK_ROWS


def _merged(scores_CQK: jax.Array, rows_CQK: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the best K scores of C lists of K, and their rows."""
    _, queries, k = scores_CQK.shape
    scores_QR = scores_CQK.swapaxes(0, 1).reshape(queries, -1)
    rows_QR = rows_CQK.swapaxes(0, 1).reshape(queries, -1)
    scores_QK, places_QK = jax.lax.top_k(scores_QR, k)
    return scores_QK, jnp.take_along_axis(rows_QR, places_QK, axis=1)
