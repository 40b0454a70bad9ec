"""Advantages from a learned critic. NumPy, because it runs inside a callback, where the tokens are."""

import numpy as np
from numpy.typing import ArrayLike


def generalized_advantages(rewards: ArrayLike, values: ArrayLike, discounts: ArrayLike, decay: float) -> np.ndarray:
    """GAE (Schulman et al. 2016) over the tokens that one rollout sampled. `decay` is its lambda; V is 0 at the end.

    A[t] = r[t] + discount[t] V[t + 1] - V[t] + discount[t] lambda A[t + 1]
    """
    values, discounts = np.asarray(values, float), np.asarray(discounts, float)
    errors = np.asarray(rewards) + discounts * np.append(values[1:], 0) - values
    backwards = [0.0]
    for error, discount in zip(errors[::-1].tolist(), discounts[::-1].tolist(), strict=True):
        backwards.append(error + discount * decay * backwards[-1])
    return np.array(backwards[:0:-1], np.float32)
