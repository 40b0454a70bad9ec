import random
from collections import Counter
from itertools import pairwise

import pytest

from mrsearch_jax.report.sampling import EvenSample


def sample_of(stream, max_count, max_length=10**9):
    """The indices kept, from (strata, length) pairs."""
    sample = EvenSample(max_count, max_length, max_item_length=50)
    for index, (strata, length) in enumerate(stream):
        sample.offer(strata, (index,), f"{index:<{length}}".__str__)
    return [int(text) for text in sample.kept()]


@pytest.mark.parametrize("seed", range(20))
def test_groups_share_equally_and_are_sampled_evenly(seed):
    rng = random.Random(seed)
    groups = [name for name in range(rng.randint(1, 6)) for _ in range(rng.choice([1, 7, 40, 300]))]
    if seed % 2:
        rng.shuffle(groups)
    limit = rng.randint(6, 120)
    kept = sample_of([((name,), 4) for name in groups], limit)

    assert len(kept) == min(limit, len(groups))
    offered, held = Counter(groups), Counter(groups[index] for index in kept)
    for name, total in offered.items():
        assert held[name] == total or held[name] >= max(held.values()) - 1
        places = [groups[:index].count(name) for index in kept if groups[index] == name]
        assert places[0] == 0
        assert max(after - before for before, after in pairwise([*places, total])) <= 2 * total / held[name] + 1


def test_with_more_groups_than_room_the_groups_are_sampled_evenly():
    steps = [index // 8 for index in sample_of([(("run", step), 4) for step in range(300) for _ in range(8)], 30)]
    assert len(set(steps)) == 30
    assert max(after - before for before, after in pairwise([*steps, 300])) <= 20


def test_the_length_is_limited_and_an_oversized_item_displaces_nothing():
    assert len(sample_of([(("a",), 10)] * 100, 1000, max_length=205)) == 20
    assert sample_of([(("a",), 10), (("b",), 51), (("a",), 50)], 10, max_length=60) == [0, 2]
