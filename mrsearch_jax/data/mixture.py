"""The training questions, and the order in which steps take them."""

import heapq
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from mrsearch_jax.data.layouts import QUESTIONS
from mrsearch_jax.data.types import Question
from mrsearch_jax.errors import UserError


def weight_of(source: str) -> Fraction | None:
    """Returns the number after `#weight=`, if the source has one."""
    place, layout = QUESTIONS.of(source)
    if "weight" not in layout.named:
        return None
    text = layout.named["weight"][-1]
    try:
        if 1e-6 <= float(text) <= 1e6:
            return Fraction(text)
    except ValueError:
        pass
    raise UserError(f"{place}: #weight= must be a number from 0.000001 to 1000000, not {text!r:.50}")


class Mixture(list[Question]):
    """The questions of all sources, end to end.

    Without weights they are one pool. With weights, each source has its share of every stretch of draws, whatever its
    size. Either way the order is a function of the seed and the step, so there is no iterator to restore.
    """

    def __init__(self, sources: Sequence[Sequence[Question]], weights: Sequence[Fraction | None] = ()) -> None:
        super().__init__(itertools.chain.from_iterable(sources))
        self.pools = [(range(len(self)), Fraction(1))]  # each a range of the questions, and its share of the draws
        if len(sources) > 1 and any(weights):
            ends = [0, *itertools.accumulate(map(len, sources))]
            total = sum(weight or 1 for weight in weights)
            places = itertools.starmap(range, itertools.pairwise(ends))
            self.pools = [(place, Fraction(weight or 1) / total) for place, weight in zip(places, weights, strict=True)]

    def batch(self, size: int, seed: int, step: int) -> list[int]:
        """Returns the positions of a step's questions. Each pool is an endless stream of shuffled epochs."""
        draws = itertools.islice(self._draws((step - 1) * size), size)
        positions = []
        shuffled: dict[tuple[int, int], np.ndarray] = {}
        for pool, number in draws:
            place = self.pools[pool][0]
            epoch, offset = divmod(number, len(place))
            if (pool, epoch) not in shuffled:
                key = [seed, epoch, pool] if pool else [seed, epoch]
                shuffled[pool, epoch] = np.random.default_rng(key).permutation(len(place))
            positions.append(place[shuffled[pool, epoch][offset]])
        if len(self.pools) > 1:  # the pools take turns in a fixed cycle, which would tie each to one mini-batch
            np.random.default_rng([seed, step, len(self.pools)]).shuffle(positions)
        return positions

    def _draws(self, start: int) -> Iterator[tuple[int, int]]:
        """Yields, from the draw `start` on, the pool of each, and how many that pool has had before.

        A pool's k-th draw falls at the time (k + 1/2) / share, and draws are made in the order of their times.
        """
        half = Fraction(1, 2)
        time = max(start - len(self.pools), 0)
        before = [math.ceil(time * share - half) for _, share in self.pools]

        def stream(pool: int) -> Iterator[tuple[Fraction, int, int]]:
            return (((k + half) / self.pools[pool][1], pool, k) for k in itertools.count(before[pool]))

        merged = heapq.merge(*map(stream, range(len(self.pools))))
        return ((pool, k) for _, pool, k in itertools.islice(merged, start - sum(before), None))

    def draw(self, rng: np.random.Generator) -> int:
        """Returns the position of one question, at random and by weight."""
        places, shares = zip(*self.pools, strict=True)
        place = places[rng.choice(len(places), p=np.array(shares, float))] if len(places) > 1 else places[0]
        return place[rng.integers(len(place))]

    def sample(self, rng: random.Random, count: int) -> list[Question]:
        """Returns so many questions, at random and by weight."""
        if len(self.pools) == 1:
            return rng.choices(self, k=count)
        return [self[self.draw(np.random.default_rng(rng.getrandbits(64)))] for _ in range(count)]
