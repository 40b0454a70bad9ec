import jax
import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from mrsearch_jax.engine.machine import Sampling, draw


@pytest.mark.parametrize(("top_p", "top_k"), [(1.0, 0), (0.8, 0), (1.0, 5), (0.9, 20), (0.01, 0)])
def test_draws_follow_the_distribution_that_transformers_would_use(top_p, top_k):
    logits = torch.tensor(np.random.default_rng(0).normal(scale=2, size=(1, 300)), dtype=torch.float32)
    logits[0, 290:] = -1e9
    cut = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 300)(None, logits))
    expected, count = cut.softmax(-1)[0].numpy(), 40_000
    log_probs = logits.log_softmax(-1)[0].numpy()
    keys = jax.random.split(jax.random.key(0), count)
    tokens = jax.jit(jax.vmap(lambda key: draw(key, log_probs, Sampling(1.0, top_p if top_p < 1 else None, top_k))))(
        keys
    )
    shares = np.bincount(tokens, minlength=300) / count
    assert not shares[expected == 0].any()
    assert (abs(shares - expected) <= 5 * np.sqrt(expected / count) + 2 / count).all()
