"""How often search on the devices gives FAISS's top three: python device_search.py QUESTIONS DENSE_INDEX"""

import sys
from contextlib import closing

import jax
import numpy as np

from mrsearch_jax.data import read_questions
from mrsearch_jax.engine.lookup import abstract_index, best_rows, load_index
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.search import open_retriever

TOP_K, CANDIDATES = 3, 16  # as in a run

if __name__ == "__main__":
    queries, mesh = [each.question for each in read_questions(sys.argv[1])], make_mesh(0, 1)
    with closing(open_retriever(sys.argv[2])) as retriever, jax.set_mesh(mesh):
        dense, expected = retriever.back_end, retriever.search(queries, TOP_K)
        vectors = dense.encode(queries)
        print(f"{len(queries)} questions, {dense.shape[0]} passages")
        for dtype in ("float32", "bfloat16", "int8"):
            index = load_index(dense.vectors, abstract_index(dense.shape, dtype, mesh))
            rows = np.asarray(jax.jit(best_rows, static_argnums=2)(index, vectors, CANDIDATES)).tolist()
            same = [
                sum(
                    dense.best_of(r[:count], v, TOP_K) == hits
                    for r, v, hits in zip(rows, vectors, expected, strict=True)
                )
                for count in (CANDIDATES, TOP_K)
            ]
            print(f"{dtype}: {same[0]} equal; {same[1]} without the host's second scoring")
