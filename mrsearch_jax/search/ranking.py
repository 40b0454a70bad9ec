"""A top k that rounding cannot disturb.

Libraries add up a score in an order that depends on the index's layout or the batch's size, so its last bits vary,
and they break ties by position. So they only propose candidates, which are scored again in a fixed way.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

from mrsearch_jax.search.base import Hit

SPARE = 8  # candidates fetched beyond the top k; usually enough to see where the ties end
TOLERANCE = 1e-4  # well above the rounding error of a float32 score


def contenders(scores: Sequence[float], top_k: int) -> int:
    """How many of these descending scores could be in the top k. If that is all of them, fetch more."""
    if len(scores) <= top_k:
        return len(scores)
    floor = scores[top_k - 1] - TOLERANCE * max(1.0, abs(scores[top_k - 1]))
    return sum(score >= floor for score in scores)


def best(hits: Iterable[Hit], top_k: int) -> list[Hit]:
    return sorted(hits, key=lambda hit: (-hit.score, hit.id, hit.title, hit.text))[:top_k]


def fused(rankings: Iterable[Sequence[Hit]], top_k: int) -> list[Hit]:
    """Reciprocal rank fusion (Cormack et al. 2009): a passage scores the sum of 1 / (60 + its rank)."""
    scores: defaultdict[Hit, float] = defaultdict(float)
    for ranking in rankings:
        for rank, hit in enumerate(ranking, 1):
            scores[dataclasses.replace(hit, score=0)] += 1 / (60 + rank)
    return best((dataclasses.replace(hit, score=score) for hit, score in scores.items()), top_k)
