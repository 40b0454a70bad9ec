"""Counts how often search on the devices has to fall back on FAISS: python device_search.py QUESTIONS DENSE_INDEX"""

import sys
from contextlib import closing
from unittest import mock

import jax
import numpy as np

from mrsearch_jax.data import read_questions
from mrsearch_jax.engine.lookup import abstract_index, best_rows, load_index
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.search import open_retriever

TOP_K = 3
CANDIDATES = 16  # as in a run

if __name__ == "__main__":
    queries = [each.question for each in read_questions(sys.argv[1])]
    mesh = make_mesh(0, 1)
    with closing(open_retriever(sys.argv[2])) as retriever, jax.set_mesh(mesh):
        dense = retriever.back_end
        vectors = dense.encode(queries)
        expected = dense._scan(vectors, TOP_K)
        print(f"{len(queries)} questions, {dense.shape[0]} passages")
        for dtype in ("float32", "bfloat16", "int8"):
            index = load_index(dense.vectors, abstract_index(dense.shape, dtype, mesh))
            found = np.asarray(jax.jit(best_rows, static_argnums=2)(index, vectors, CANDIDATES)).tolist()
            with mock.patch.object(dense, "_scan", wraps=dense._scan) as scan:
                hits = [dense.best_of(rows, vector, TOP_K) for rows, vector in zip(found, vectors, strict=True)]
            equal = sum(ours == theirs for ours, theirs in zip(hits, expected, strict=True))
            print(f"{dtype}: {equal} equal FAISS's, and {scan.call_count} fell back on it")
