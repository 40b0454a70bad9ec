import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from mrsearch_jax.config.fields import Config
from mrsearch_jax.config.loading import make_config
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.rl.gradients import MicroBatch, gradients, on_shortest_rows
from mrsearch_jax.rl.loss import Batch, Objective, clipped_surrogate, kl_estimate
from mrsearch_jax.rl.update import Learner, apply_gradients
from mrsearch_jax.step.parts import ppo

PPO = Objective(lambda batch, log_probs: ppo(batch, log_probs, make_config({})))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.0, 2, -2.0, -2.0),
        (1.5, 2, -2.6, 0),
        (0.5, 2, -1.0, -1.0),
        (0.5, -2, 1.6, 0),
        (2.0, -2, 4.0, 4.0),
        (np.exp(30), -2, 6.0, 0),  # a token sampled at log-probability -30 that has since become certain
    ],
)
def test_clipped_surrogate_by_hand(ratio, advantage, loss, slope):
    differentiate = jax.value_and_grad(clipped_surrogate, has_aux=True)
    (value, clipped), gradient = differentiate(jnp.log(ratio), jnp.float32(advantage), 0.2, 0.3, 3.0)
    np.testing.assert_allclose([value, gradient], [loss, slope], rtol=1e-6)
    assert clipped == (slope == 0)


def test_kl_estimate_by_hand():
    np.testing.assert_allclose(kl_estimate(jnp.array([-1.0, -2, -90]), jnp.full(3, -1.0)), [0, np.e - 2, 10], rtol=1e-6)


@pytest.fixture(scope="module")
def policy():
    with jax.set_mesh(make_mesh(1, 1)):
        yield jax.jit(lambda: Decoder(tiny_card([], num_hidden_layers=1).architecture, "float32", nnx.Rngs(0)))()


def test_untrained_positions_cannot_poison_the_gradient(policy):
    compute = jax.jit(lambda batch: gradients(policy, batch, PPO, remat=False)[0])
    tokens, weights = np.arange(16)[None], (np.arange(16)[None] == 5).astype(np.float32)
    batch = MicroBatch(tokens, tokens, tokens, 0 * weights, weights, weights)
    clean = compute(batch)
    assert optax.tree.norm(clean) > 0
    for poison in (np.nan, -np.inf, -1e4):
        poisoned = compute(batch._replace(old_log_probs=np.where(weights, batch.old_log_probs, np.float32(poison))))
        jax.tree.map(np.testing.assert_array_equal, poisoned, clean)
    assert optax.tree.norm(compute(batch._replace(weights=0 * weights))) == 0


def test_a_gradient_that_is_not_finite_changes_nothing(policy):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    apply = jax.jit(lambda learner, grads: apply_gradients(learner, grads, optimizer, jnp.bool(True)))
    learner, _ = apply(Learner(policy, optimizer.init(policy)), policy)
    assert not np.array_equal(learner.weights.layers.up[...], policy.layers.up[...])
    after, norm = apply(learner, jax.tree.map(lambda x: x.at[0].set(jnp.nan), policy))
    assert np.isnan(norm)
    jax.tree.map(np.testing.assert_array_equal, after, learner)


@pytest.mark.parametrize(("last_trained", "length"), [(0, 2), (1, 2), (2, 4), (3, 4), (4, 8), (7, 8)])
def test_rows_are_cut_to_the_shortest_length_that_keeps_every_shards_targets(last_trained, length):
    weights = np.zeros((2, 8), np.float32)
    weights[0, 0] = weights[1, last_trained] = 1
    batch = MicroBatch(*[jnp.asarray(weights)] * 6)
    assert on_shortest_rows(lambda cut: (cut.tokens.shape[1], cut.weights.sum()), batch, [8, 4, 2]) == (length, 2)


def test_importance_weights_equal_a_hand_computed_case():
    """The sampler gave each token 0.2. The trainer gives 0.1, 0.3 and 0.8, so the ratios are 0.5, 1.5 and 4."""
    trainer, sampler = jnp.log(jnp.array([0.1, 0.3, 0.8])), jnp.log(jnp.full(3, 0.2))
    batch = Batch(jnp.ones(3, bool), jnp.zeros(3, int), trainer, jnp.array([1.0, -2.0, 3.0]), {}, sampler)
    config = Config().with_values({"ppo.importance_cap": jnp.float32(2)})
    grads, metrics = jax.grad(lambda new: (lambda x, m: (x.sum(), m))(*ppo(batch, new, config)), has_aux=True)(trainer)
    np.testing.assert_allclose(grads, [-0.5 * 1, 1.5 * 2, -2 * 3], rtol=1e-6)
    assert metrics["importance_clip_share"].tolist() == [False, False, True]
