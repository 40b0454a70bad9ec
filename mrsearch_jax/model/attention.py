"""Causal attention over packed rows, block by block. It skips masked blocks and never holds a [T, T] array.

The loops' bounds depend on the data, which JAX cannot differentiate, so the backward pass is written out
(as in FlashAttention, Dao et al. 2022).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

from mrsearch_jax.model.kernels import Backend, fused_row_attention
from mrsearch_jax.model.sharding import HEADS

BLOCK_TOKENS = 128  # row lengths should be multiples of this
MASKED = -1e30


def packed_attention(
    backend: Backend, positions_BT: jax.Array, q_BTHE: jax.Array, k_BTKE: jax.Array, v_BTKE: jax.Array
) -> jax.Array:
    @jax.shard_map(in_specs=(P("data"), HEADS, HEADS, HEADS), out_specs=HEADS, check_vma=False)
    def on_each_device(positions: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        _, T, K, E = k.shape
        if backend.fuses_rows(q):
            return fused_row_attention(backend, positions[0], q[0] * E**-0.5, k[0], v[0])[None]
        size = math.gcd(T, BLOCK_TOKENS)

        def blocked(x: jax.Array) -> jax.Array:
            """[block, K, tokens x heads that share a key head, E]"""
            return x.reshape(T // size, size, K, -1, E).swapaxes(1, 2).reshape(T // size, K, -1, E)

        starts = (jnp.arange(T) - positions[0]).reshape(-1, size)
        out = _attention(starts, blocked(q * E**-0.5), blocked(k), blocked(v))
        return out.reshape(T // size, K, size, -1, E).swapaxes(1, 2).reshape(q.shape)

    return on_each_device(positions_BT, q_BTHE, k_BTKE, v_BTKE)


def product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """In the precision of `b`, accumulated in float32."""
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _scores(starts: jax.Array, q: jax.Array, k: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    """Of query block i against key block j. A token sees the keys from its sequence's start up to itself."""
    size = k.shape[2]
    queries, keys = i * size + jnp.arange(size)[:, None], j * size + jnp.arange(size)
    visible = jnp.repeat((starts[i, :, None] <= keys) & (keys <= queries), q.shape[2] // size, axis=0)
    return jnp.where(visible, product("kqe,kte->kqt", q[i], k[j]), MASKED)


@jax.custom_vjp
def _attention(starts: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return _forward(starts, q, k, v)[0]


def _forward(starts: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, tuple]:
    def query_block(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        def add_key_block(j: jax.Array, sums: tuple) -> tuple:
            peak, total, out = sums
            scores = _scores(starts, q, k, i, j)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = total * decay + weights.sum(-1, keepdims=True)
            return new_peak, total, out * decay + product("kqt,kte->kqe", weights, v[j])

        column = jnp.zeros((*q.shape[1:3], 1))
        empty = (column + MASKED, column, jnp.zeros(q.shape[1:]))
        peak, total, out = jax.lax.fori_loop(starts[i, 0] // k.shape[2], i + 1, add_key_block, empty)
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    out, log_total = (checkpoint_name(x, "attention") for x in jax.lax.map(query_block, jnp.arange(len(q))))
    return out, (starts, q, k, v, out, log_total)


def _backward(saved: tuple, d_out: jax.Array) -> tuple[Any, ...]:
    starts, q, k, v, out, log_total = saved
    expected = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)

    def query_block(d_kv: tuple, i: jax.Array) -> tuple[tuple, jax.Array]:
        def add_key_block(j: jax.Array, sums: tuple) -> tuple:
            d_q, d_k, d_v = sums
            weights = jnp.exp(_scores(starts, q, k, i, j) - log_total[i])
            d_scores = weights * (product("kqe,kte->kqt", d_out[i], v[j]) - expected[i])
            return (
                d_q + product("kqt,kte->kqe", d_scores, k[j]),
                d_k.at[j].set(d_k[j] + product("kqt,kqe->kte", d_scores, q[i])),
                d_v.at[j].set(d_v[j] + product("kqt,kqe->kte", weights, d_out[i])),
            )

        d_q, d_k, d_v = jax.lax.fori_loop(
            starts[i, 0] // k.shape[2], i + 1, add_key_block, (jnp.zeros(q.shape[1:]), *d_kv)
        )
        return (d_k, d_v), d_q

    (d_k, d_v), d_q = jax.lax.scan(query_block, (jnp.zeros(k.shape), jnp.zeros(v.shape)), jnp.arange(len(q)))
    return None, d_q.astype(q.dtype), d_k.astype(k.dtype), d_v.astype(v.dtype)


_attention.defvjp(_forward, _backward)
