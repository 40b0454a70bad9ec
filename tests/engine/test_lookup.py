"""Search on the devices, against a sort in NumPy."""

import jax
import numpy as np
import pytest

from mrsearch_jax.engine import lookup
from mrsearch_jax.model.sharding import make_mesh


def found(vectors, queries, k, dtype="float32", data=2, model=2):
    mesh = make_mesh(data, model)
    index = lookup.load_index(
        lambda start, stop: vectors[start:stop], lookup.abstract_index(vectors.shape, dtype, mesh)
    )
    with jax.set_mesh(mesh):
        return np.asarray(jax.jit(lookup.best_rows, static_argnums=2)(index, queries, k))


@pytest.mark.parametrize(("rows", "k", "data", "model"), [(5000, 5, 2, 2), (1025, 200, 4, 1), (700, 3, 1, 1)])
def test_it_is_exact_and_ties_go_to_the_lower_row(rows, k, data, model, monkeypatch):
    monkeypatch.setattr(lookup, "_CHUNK_ROWS", 512)
    rng = np.random.default_rng(rows)
    vectors = rng.standard_normal((rows // 3, 16), np.float32)[
        rng.integers(rows // 3, size=rows)
    ]  # each is there thrice
    queries = rng.standard_normal((8, 16), np.float32)
    scores = (queries[:, None].astype(np.float64) * vectors).sum(-1)
    np.testing.assert_array_equal(
        found(vectors, queries, k, data=data, model=model), np.argsort(-scores, kind="stable")[:, :k]
    )


def test_padding_is_never_found():
    vectors = -np.arange(1, 4, dtype=np.float32)[:, None] * np.ones(8, np.float32)
    assert found(vectors, np.ones((1, 8), np.float32), 5).tolist() == [[0, 1, 2, -1, -1]]


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_large_shared_mean_costs_no_precision(dtype):
    rng = np.random.default_rng(0)
    vectors, queries = 1000 + rng.standard_normal((2000, 64), np.float32), rng.standard_normal((32, 64), np.float32)
    best = np.argsort(-queries.astype(np.float64) @ vectors.T)[:, :3]
    assert all(set(wanted) <= set(rows) for wanted, rows in zip(best, found(vectors, queries, 16, dtype), strict=True))
