import functools

import jax
import numpy as np
import pytest

from mrsearch_jax.model.attention import packed_attention
from mrsearch_jax.model.kernels import Backend
from mrsearch_jax.model.sharding import make_mesh


def obvious_attention(positions, q, k, v):
    mask = np.zeros((*positions.shape, positions.shape[1]), bool)
    for row, depths in enumerate(positions):
        path = []
        for place, depth in enumerate(depths):
            path = [*path[:depth], place]
            mask[row, place, path] = True
    return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None])


@pytest.mark.parametrize(
    "rows",
    [
        [[(0, 512)], [(0, 1)] * 512],
        [[(0, 127), (0, 130), (0, 255)], [(0, 300), (0, 84), (0, 128)]],
        [[(0, 300), (100, 200), (150, 151), (1, 112)], [(0, 128), (128, 256), (128, 257), (0, 64), (63, 126)]],
        [[(0, 900), (300, 600), (10, 346)], [(0, 255), (0, 1281)]],
    ],
    ids=["longest and shortest", "across blocks", "shared prefixes", "long blocks"],
)
def test_values_and_gradients_match_dense_attention(rows):
    positions = np.array([np.concatenate([np.arange(*segment) for segment in row]) for row in rows])
    rng = np.random.default_rng(0)
    q, k, v, cotangent = (rng.normal(size=(*positions.shape, heads, 8)).astype(np.float32) for heads in (6, 2, 2, 6))

    def with_gradients(attention, positions):
        out, backward = jax.vjp(lambda *qkv: attention(positions, *qkv), q, k, v)
        return out, *backward(cotangent)

    with jax.set_mesh(make_mesh(2, 2)):
        ours = jax.jit(with_gradients, static_argnums=0)(functools.partial(packed_attention, Backend()), positions)
    for actual, expected in zip(ours, with_gradients(obvious_attention, positions), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)
