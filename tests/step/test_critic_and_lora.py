"""The step with a critic and LoRA, on a 2x2 mesh, against a naive one in PyTorch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from toys import make_config_for, make_trainer, save_random_model, torch_model, toy_groups

from mrsearch_jax.cli import main
from mrsearch_jax.config.loading import changed
from mrsearch_jax.model.cache import CachedDecoder, Tiles
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.families.qwen2 import Qwen2
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.identity import Identity

REWARDS = np.random.default_rng(0).random((2, 2, 2)).round(1)
GAMMA, LAMBDA, RANK, ALPHA = 0.5, 0.9, 2, 6.0
MODULES = {"query": "self_attn.q", "key": "self_attn.k", "value": "self_attn.v", "attention_out": "self_attn.o"}
MODULES |= {name: f"mlp.{name}" for name in ("gate", "up", "down")}


class Naive:
    def __init__(self, folder, adapters, known):
        self.policy, self.body, self.known = torch_model(folder), torch_model(folder).model, known
        self.head = torch.zeros(32, requires_grad=True)
        self.factors = {
            name: [
                torch.tensor(np.array(side[name][...]), requires_grad=True) for side in (adapters.left, adapters.right)
            ]
            for name in MODULES
        }
        self.learners = [
            [factor for pair in self.factors.values() for factor in pair],
            [self.head, *self.body.parameters()],
        ]
        self.optimizers = [torch.optim.AdamW(weights, rate) for weights, rate in zip(self.learners, (3e-3, 1e-2))]  # noqa: B905

    def merged(self):
        weights = {name: weight.detach() for name, weight in self.policy.named_parameters()}
        for name, (left, right) in self.factors.items():
            for layer, change in enumerate(ALPHA / RANK * left @ right):
                key = f"model.layers.{layer}.{MODULES[name]}_proj.weight"
                weights[key] = weights[key] + change.T
        return weights

    def score(self, rollout):
        """The log-probability of each sampled token, and the value before it."""
        log_probs, values = [], []
        for call in rollout.calls:
            tokens, span = torch.tensor([call.request.context + call.ids]), slice(-len(call.ids) - 1, -1)
            logits = torch.func.functional_call(self.policy, self.merged(), tokens).logits[0, span, : self.known]
            log_probs.append(logits.log_softmax(-1)[range(len(call.ids)), call.ids])
            values.append(self.body(tokens).last_hidden_state[0, span] @ self.head)
        return torch.cat(log_probs), torch.cat(values)

    def step(self, rollouts):
        with torch.no_grad():
            old = [self.score(rollout) for rollout in rollouts]
        raw = [gae(rollout, values) for rollout, (_, values) in zip(rollouts, old, strict=True)]
        mean, spread = torch.cat(raw).mean(), torch.cat(raw).std(correction=0)
        figures = []
        for members in ((0, 1), (2, 3)):
            log_prob, value = map(torch.cat, zip(*(self.score(rollouts[i]) for i in members), strict=True))
            old_log_prob, old_value = map(torch.cat, zip(*(old[i] for i in members), strict=True))
            advantage = torch.cat([raw[i] for i in members])
            a, ratio, target = (advantage - mean) / spread, (log_prob - old_log_prob).exp(), advantage + old_value
            surrogate = torch.maximum(-a * ratio, -a * ratio.clamp(0.8, 1.2))
            near = value.clamp(old_value - 0.05, old_value + 0.05)
            losses = (
                torch.where(a < 0, torch.minimum(surrogate, -3 * a), surrogate).mean(),
                torch.maximum((value - target) ** 2, (near - target) ** 2).mean() / 2,
            )
            for loss, weights, optimizer in zip(losses, self.learners, self.optimizers, strict=True):
                optimizer.zero_grad()
                loss.backward()
                figures += [loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()]
                optimizer.step()
        first_call = ((raw[0] - mean) / spread)[: len(rollouts[0].calls[0].ids)].mean().item()
        return np.reshape(figures, (2, 4)).mean(axis=0), first_call


def gae(rollout, values):
    """As the weighted sum of all later errors."""
    episode = torch.tensor([call.request.episode for call in rollout.calls for _ in call.ids])
    reward = torch.tensor([r for call in rollout.calls for r in [0.0] * (len(call.ids) - 1) + [float(call.reward)]])
    errors = reward - values
    errors[:-1] += GAMMA ** episode.diff() * values[1:]
    steps = torch.arange(len(values))
    return torch.stack([(GAMMA ** (episode - episode[t]) * LAMBDA ** (steps - t) * errors)[t:].sum() for t in steps])


def test_a_critic_and_lora_equal_the_naive_step_and_the_export_is_merged(tmp_path):
    folder = save_random_model(tmp_path / "in")
    fields = {
        **{"questions_per_step": 2, "group_size": 2, "episodes": 2, "gamma": GAMMA, "mesh": {"data": 2, "model": 2}},
        "credit": {"estimator": "gae", "gae_lambda": LAMBDA},
        "critic": {"learning_rate": 1e-2, "clip": 0.05},
        "lora": {"rank": RANK, "alpha": ALPHA},
        "optimizer": {"learning_rate": 3e-3},
    }
    trainer, model = make_trainer(config := make_config_for(folder, **fields))
    naive = Naive(folder, trainer.state["policy"].weights.adapters, model.card.architecture.known_tokens)
    for step in (1, 2):
        rollouts, metrics = trainer(step, toy_groups(REWARDS))
        rollouts = list(rollouts)
        figures, advantage = naive.step(rollouts)
        names = ("loss", "grad_norm", "critic_loss", "critic_grad_norm")
        np.testing.assert_allclose([metrics[name] for name in names], figures, rtol=2e-3, atol=1e-4)
        assert rollouts[0].calls[0].advantage == pytest.approx(advantage, abs=1e-3)
        assert metrics["log_prob_gap_max"] < 1e-4
        assert 0 < metrics["trained_row_tokens"] <= metrics["padded_row_tokens"]
    adapters, optimizer = trainer.state["policy"].weights.adapters, trainer.state["policy"].optimizer
    assert len(jax.tree.leaves(optimizer)) == 2 * len(jax.tree.leaves(adapters)) + 1

    workdir = Workdir(tmp_path / "run")
    workdir.begin(Identity(changed(config), {}))
    workdir.save_card(model.card)
    workdir.save(2, trainer.state, keep=1)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    start, expected = dict(naive.policy.named_parameters()), naive.merged()
    for name, weight in torch_model(tmp_path / "out").named_parameters():
        assert (weight - expected[name]).norm() <= 1e-2 * (expected[name] - start[name]).norm(), name


def with_young_adapters(dtype):
    """What they add to a weight is far below half of its last place in bfloat16."""
    architecture = Qwen2(1, 64, 96, 2, 1, 32, 128, 128, tied_head=True, rope_theta=1e4)
    model = Decoder(architecture, dtype, nnx.Rngs(0)).with_adapters(RANK, RANK, nnx.Rngs(1))
    model.layers.down[...] = model.layers.down[...].astype(jnp.bfloat16).astype(jnp.float32)
    model.adapters.right["down"][...] += 1e-7
    return model


def test_training_forms_no_gradient_of_a_frozen_matrix():
    model, ids = with_young_adapters("float32"), np.arange(128)[None]

    def largest_products(model):
        slope = jax.grad(lambda part: model.with_trainable(part)(ids, ids).sum())
        text = jax.jit(slope).lower(model.trainable).as_text()
        return re.findall(r"dot_general.*-> tensor<(64x96|96x64)xf32>", text)

    with jax.set_mesh(make_mesh(1, 1)):
        assert not largest_products(model) and len(largest_products(model.merged())) == 3


def test_bfloat16_does_not_round_a_young_adapter_away():
    model, ids = with_young_adapters("bfloat16"), np.arange(128)[None]
    # The residual stream's first number is 0, and only the adapter writes to it.
    model.head.unembedding[...] = model.head.unembedding[...].at[:, 0].set(0)
    model.layers.attention_out[...] = model.layers.attention_out[...].at[..., 0].set(0)
    model.layers.down[...] = model.layers.down[...].at[:, :2, 0].set(jnp.array([1.0, -1.0])).at[:, 2:, 0].set(0)
    for name in ("gate", "up"):  # so the two weights that are not 0 cancel
        getattr(model.layers, name)[...] = (
            getattr(model.layers, name)[...].at[..., 1].set(getattr(model.layers, name)[..., 0])
        )
    model.adapters.left["down"][...] = jnp.zeros_like(model.adapters.left["down"][...]).at[:, 0].set(1)

    def sampled(model):
        cached = CachedDecoder(model)
        tiles = Tiles(ids[None], ids[None], np.zeros((1, 1, 1), int))
        return cached.one_pass(cached.empty_cache(1, 128), tiles)[1][0]

    with jax.set_mesh(make_mesh(1, 1)):
        for run in (sampled, lambda model: model(ids, ids)):
            kept, rounded = (np.float32(jax.jit(run)(each))[0, :, 0] for each in (model, model.merged()))
            assert (kept != 0).mean() > 0.9 and not rounded.any()
