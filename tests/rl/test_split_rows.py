"""Gradients with a row on each device, against those with each layer split over the "model" axis."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.families.qwen2 import Qwen2
from mrsearch_jax.model.kernels import Backend
from mrsearch_jax.model.sharding import make_mesh, weight_shardings
from mrsearch_jax.rl.gradients import MicroBatch, critic_gradients, gradients
from mrsearch_jax.rl.loss import Objective


def loss(batch, log_probs):
    return -batch.advantages * log_probs, {}


def with_every_term(model, batch):
    return gradients(
        model,
        batch,
        Objective(loss, 0.8, kl_weight=0.3, entropy_weight=0.1),
        reference=jax.tree.map(lambda x: x * 0.9, model),
        remat=True,
    )


def plainly(model, batch):
    return gradients(model.with_gathered() if model.backend.split_rows else model, batch, Objective(loss), remat=False)


@pytest.mark.parametrize(
    ("differentiate", "vocabulary", "tied", "rank"),
    [
        (with_every_term, 66, False, 0),
        (plainly, 64, True, 0),
        pytest.param(plainly, 64, True, 2, marks=pytest.mark.slow),
        pytest.param(functools.partial(critic_gradients, clip=0.5, remat=True), 64, False, 0, marks=pytest.mark.slow),
    ],
    ids=["policy", "gathered once", "LoRA", "critic"],
)
def test_gradients_are_the_same(differentiate, vocabulary, tied, rank):
    architecture = Qwen2(2, 16, 24, 2, 1, 8, vocabulary, 60, tied_head=tied, rope_theta=1e4)
    rng, mesh, shape = np.random.default_rng(0), make_mesh(2, 2), (4, 384)  # several chunks of the head
    positions = np.array([np.r_[:cut, : 384 - cut] for cut in (0, 1, 100, 300)])
    tokens, targets = rng.integers(60, size=(2, *shape))
    floats = rng.normal(size=(4, *shape)).astype(np.float32)
    weights = np.float32(rng.random(shape) < [[0.9], [0], [0.1], [0.5]]) / 500
    batch = MicroBatch(tokens, positions, targets, floats[0] - 4, floats[1], weights, None, *floats[2:])

    def make(split):
        model = Decoder(architecture, "float32", nnx.Rngs(0), Backend(split_rows=split))
        return model.with_adapters(rank, 4.0, nnx.Rngs(1)) if rank else model

    def results(split, *micro_batches):
        shapes, rng = jax.eval_shape(lambda: make(split)), np.random.default_rng(1)
        model = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape) * 0.3), shapes)
        model, run = jax.device_put(model, weight_shardings(model, mesh)), jax.jit(differentiate)
        assert ("reduce_scatter" in str(run.trace(model, micro_batches[0]).jaxpr)) == split
        found = [run(model, each) for each in micro_batches]
        return jax.tree.leaves(
            functools.reduce(optax.tree.add, jax.device_get([(g, sums.weighted) for g, sums in found]))
        )

    with jax.set_mesh(mesh):
        halves = [jax.tree.map(lambda x, start=start: x[start::2], batch) for start in range(2)]
        for actual, expected in zip(results(True, batch), results(False, *halves), strict=True):
            assert abs(expected).max() > 0
            np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())
