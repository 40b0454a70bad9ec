import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mrsearch_jax.model.attention import packed_attention
from mrsearch_jax.model.kernels import Backend
from mrsearch_jax.model.sharding import make_mesh


def obvious_attention(positions, q, k, v):
    segments = jnp.cumsum(positions == 0, axis=1)
    return jax.nn.dot_product_attention(
        q, k, v, mask=(segments[:, :, None] == segments[:, None])[:, None], is_causal=True
    )


@pytest.mark.parametrize("lengths", [[[512], [1] * 512], [[127, 130, 255], [300, 84, 128]]])
def test_values_and_gradients_match_dense_attention(lengths):
    positions = np.array([np.concatenate([np.arange(n) for n in row]) for row in lengths])
    rng = np.random.default_rng(0)
    q, k, v, cotangent = (rng.normal(size=(2, 512, heads, 8)).astype(np.float32) for heads in (6, 2, 2, 6))

    def with_gradients(attention):
        out, backward = jax.vjp(lambda *qkv: attention(positions, *qkv), q, k, v)
        return out, *backward(cotangent)

    with jax.set_mesh(make_mesh(2, 2)):
        ours = jax.jit(lambda: with_gradients(functools.partial(packed_attention, Backend())))()
    for actual, expected in zip(ours, jax.jit(lambda: with_gradients(obvious_attention))(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)
