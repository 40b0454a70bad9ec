"""95% intervals, over the choice of questions, for scores that were stored without one."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

_Z = NormalDist().inv_cdf(0.975)


def of_share(share: float | None, count: float | None) -> list[float]:
    """Wilson's, which stays wide at 0 and 1. It is empty where the figures allow none."""
    if share is None or count is None or count < 1 or not 0 <= share <= 1:
        return []
    pull = _Z**2 / count
    centre, half = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return [max(0.0, (centre - half) / (1 + pull)), min(1.0, (centre + half) / (1 + pull))]


def of_mean(shares: Sequence[float], intervals: Sequence[Sequence[float]]) -> list[float]:
    """Data sets are independent, so on each side their margins add in squares."""
    if not (intervals and all(intervals)):
        return []
    below, above = (math.dist(shares, ends) / len(shares) for ends in zip(*intervals, strict=True))
    return [fmean(shares) - below, fmean(shares) + above]
