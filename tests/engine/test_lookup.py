"""Search on the devices, against a sort in NumPy."""

from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest

from mrsearch_jax.data import Passage
from mrsearch_jax.engine import lookup
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.search.folder import Folder
from mrsearch_jax.search.store import Stamp

DTYPES = ["float32", "bfloat16", "int8"]
best_rows = jax.jit(lookup.best_rows, static_argnums=2)


def found(vectors, queries, k, dtype="float32", data=2, model=2):
    """Returns k rows for each query, and then the ceiling's bits."""
    mesh = make_mesh(data, model)
    like = lookup.abstract_index(vectors.shape, dtype, mesh)
    index = lookup.load_index(lambda start, stop: vectors[start:stop], like)
    with jax.set_mesh(mesh):
        return np.asarray(best_rows(index, queries, k + 1))


def exact_scores(queries, vectors):
    """Equal vectors get equal scores, which a matrix product does not promise."""
    return (queries[:, None].astype(np.float64) * vectors).sum(-1)


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def clusters(spread):
    """Returns 25 clusters of 40 vectors, and a query near each. All share a large mean, as an encoder's do."""
    rng = np.random.default_rng(0)
    centres = 2 * unit(rng.normal(size=64)) + unit(rng.normal(size=(25, 64)))
    vectors = unit(centres.repeat(40, axis=0) + spread * unit(rng.normal(size=(1000, 64))))
    return vectors, unit(centres + 0.5 * unit(rng.normal(size=(25, 64))))


@pytest.mark.parametrize(("rows", "k", "data", "model"), [(5000, 5, 2, 2), (1025, 200, 4, 1), (700, 3, 1, 1)])
def test_it_is_exact_and_ties_go_to_the_lower_row(rows, k, data, model, monkeypatch):
    monkeypatch.setattr(lookup, "_CHUNK_ROWS", 512)
    rng = np.random.default_rng(rows)
    distinct = rng.standard_normal((rows // 3, 16), np.float32)
    vectors = distinct[rng.integers(len(distinct), size=rows)]
    queries = rng.standard_normal((8, 16), np.float32)
    expected = np.argsort(-exact_scores(queries, vectors), kind="stable")[:, :k]
    np.testing.assert_array_equal(found(vectors, queries, k, data=data, model=model)[:, :-1], expected)


def test_padding_is_never_found():
    vectors = -np.arange(1, 4, dtype=np.float32)[:, None] * np.ones(8, np.float32)
    assert found(vectors, np.ones((1, 8), np.float32), 5).tolist() == [[0, 1, 2, -1, -1, 0]]


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_large_shared_mean_costs_no_precision(dtype):
    rng = np.random.default_rng(0)
    vectors = 1000 + rng.standard_normal((1000, 64), np.float32)
    queries = rng.standard_normal((25, 64), np.float32)
    best = np.argsort(-exact_scores(queries, vectors))[:, :3]
    candidates = found(vectors, queries, 15, dtype)[:, :-1]
    assert all(set(wanted) <= set(rows) for wanted, rows in zip(best, candidates, strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_row_that_is_left_out_scores_above_the_ceiling(dtype):
    """Cauchy-Schwarz is tight in one dimension, so these vectors differ along one axis, where the queries lie too."""
    rng = np.random.default_rng(0)
    for _ in range(10):
        vectors = np.zeros((1000, 64), np.float32)
        vectors[:, 0] = rng.choice([-1, 1], 1000) * rng.uniform(0.99, 1, 1000)
        vectors[:, 1] = rng.choice([-3, 3], 1000) * (dtype == "int8")  # else a row's scale would restore it exactly
        queries = np.zeros((25, 64), np.float32)
        queries[:, 0] = rng.uniform(0.5, 2, 25)
        result = found(vectors, queries, 15, dtype)
        scores = exact_scores(queries, vectors)
        np.put_along_axis(scores, result[:, :-1], -np.inf, axis=1)
        assert (scores.max(axis=1) <= result[:, -1].view(np.float32)).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spread", [1, 0.01, 1e-6, 0])
def test_the_hits_are_exact_among_near_duplicates_and_faiss_scans_only_there(spread, dtype, tmp_path, unavailable):
    try:
        import faiss  # noqa: F401
    except ImportError:
        unavailable("the dense extra is not installed")
    from mrsearch_jax.search.dense import DenseRetriever, dense_writer

    vectors, queries = clusters(spread)
    ids = [f"{number:04}" for number in np.random.default_rng(0).permutation(len(vectors))]
    folder = Folder(tmp_path)
    folder.data.mkdir()
    stamp = Stamp(encoder="none", probe=[0.0] * 64)
    with dense_writer(folder, stamp) as writer:
        writer.add(0, [Passage(id_, "", "text") for id_ in ids], vectors)
        stamp = replace(stamp, count=len(ids), complete=True)
        writer.commit(stamp)
    retriever = DenseRetriever(folder, stamp, encoder=None)

    with mock.patch.object(retriever, "_scan", wraps=retriever._scan) as scan:
        results = zip(found(vectors, queries, 15, dtype).tolist(), queries, exact_scores(queries, vectors), strict=True)
        for result, query, scores in results:
            expected = [id_ for _, id_ in sorted(zip(-scores, ids, strict=True))[:3]]
            assert [hit.id for hit in retriever.best_of(result, query, 3)] == expected
    assert scan.called == (spread < (0.01 if dtype == "float32" else 1))
