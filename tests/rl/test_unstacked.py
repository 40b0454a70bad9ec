"""A user's optimiser does to the stacked decoder what it does to a plain dict of each layer's weights."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from mrsearch_jax import load_config
from mrsearch_jax.config.fields import freeze
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.step.parts import TracedParts
from mrsearch_jax.workdir.without_base import by_name

SHAPE = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24}


def optimizer_of(make):
    config = freeze(load_config("demo", {"optimizer.name": make, "optimizer.max_grad_norm": 1e9}))
    return TracedParts(config, 1).optimizer(0.1, config)


def plain(weights):
    arrays = {name: np.asarray(array) for name, array in by_name(weights).items()}
    layers = {
        f"{name}/{n}": layer for name, array in arrays.items() for n, layer in enumerate(array) if "head" not in name
    }
    return layers | {name: array for name, array in arrays.items() if "head" in name}


def two_updates(optimizer, weights):
    state = optimizer.init(weights)
    for _ in range(2):
        updates, state = optimizer.update(jax.tree.map(lambda x: jax.numpy.sin(50 * x + 1), weights), state, weights)
    return updates


def decay_matrices(rate):
    return optax.lamb(rate, weight_decay=0.5, mask=lambda weights: jax.tree.map(lambda x: x.ndim == 2, weights))


@pytest.mark.parametrize(("make", "rank"), [(optax.contrib.muon, 0), (decay_matrices, 0), (optax.contrib.muon, 2)])
def test_it_equals_the_optimiser_on_unstacked_weights(make, rank):
    model = Decoder(tiny_card([], **SHAPE).architecture, "float32", nnx.Rngs(0))
    weights = model.with_adapters(rank, 4.0, nnx.Rngs(1)).trainable if rank else model
    run = jax.jit(two_updates, static_argnums=0)
    ours, expected = plain(run(optimizer_of(make), weights)), run(make(0.1), plain(weights))
    assert ours.keys() == expected.keys()
    for name, update in expected.items():
        np.testing.assert_allclose(ours[name], update, atol=2e-4, err_msg=name)


def test_its_state_is_stored_as_that_of_the_stacked_weights_was():
    model = jax.eval_shape(lambda: Decoder(tiny_card([], **SHAPE).architecture, "float32", nnx.Rngs(0)))
    ours, stacked = (jax.eval_shape(each.init, model) for each in (optimizer_of(optax.lion), optax.lion(0.1)))
    assert by_name(ours) == by_name(stacked)
