"""Qwen3.5 against transformers, on random weights: its gradients, its packed rows, its sampler and its exports."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers
from flax import nnx
from safetensors.torch import load_file, save_file
from toys import QWEN_3_5, make_config_for, make_sampler, save_random_model, torch_model
from whole_runs import checkpoint

from mrsearch_jax import Trainer, declare, load_config
from mrsearch_jax.agents.mr_search import mr_search
from mrsearch_jax.config.loading import changed
from mrsearch_jax.engine.requests import Generate, UseTool
from mrsearch_jax.errors import UserError
from mrsearch_jax.export.folder import export
from mrsearch_jax.model.cache import CachedDecoder, Tiles
from mrsearch_jax.model.delta_net import DeltaInputs, DeltaNet
from mrsearch_jax.model.kernels import Backend
from mrsearch_jax.model.layers import replaced
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.pretrained.hugging_face import write_model
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.identity import Identity
from mrsearch_jax.workdir.models import Model

# As the published models are: nested, with three delta nets to an attention layer, and with chunks of 64 tokens.
AS_PUBLISHED = QWEN_3_5 | {"vision": True, "num_hidden_layers": 4, "full_attention_interval": 4}
AS_PUBLISHED |= {"linear_key_head_dim": 64, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 3}
AS_PUBLISHED |= {"tie_word_embeddings": False, "head_dim": 32, "num_key_value_heads": 1}
AS_PUBLISHED["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
# Segments begin inside a chunk and at its edge, and two are shorter than the convolution.
LENGTHS = (37, 1, 2, 24, 150, 30)
TOKENS = np.random.default_rng(0).integers(256, size=(1, 256))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two periods."""
    return save_random_model(tmp_path_factory.mktemp("qwen3_5"), **QWEN_3_5, num_hidden_layers=4)


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    folder = Path(save_random_model(tmp_path_factory.mktemp("nested"), **AS_PUBLISHED))
    # The published folders also have these, whose names end as the decoder's do.
    mtp = {name: torch.randn(32).bfloat16() for name in ("mtp.norm.weight", "mtp.layers.0.input_layernorm.weight")}
    save_file(load_file(folder / "model.safetensors") | mtp, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    return str(folder)


@pytest.mark.parametrize(
    ("source", "data", "model_axis", "split_rows"),
    [("nested", 1, 1, False), ("folder", 2, 2, False), pytest.param("folder", 2, 2, True, marks=pytest.mark.slow)],
)
def test_a_packed_row_has_the_logits_losses_and_gradients_of_its_segments_alone(
    request, tmp_path, source, data, model_axis, split_rows
):
    source = request.getfixturevalue(source)
    config = make_config_for(source, mesh={"data": data, "model": model_axis}, engine={"split_rows": split_rows})
    model = Model(source, config)
    rows = data * model.abstract.backend.rows_per_shard(model.mesh)
    rng = np.random.default_rng(0)
    lengths = [np.roll(LENGTHS, row) for row in range(rows)]
    positions = np.array([np.r_[*map(np.arange, own), [0] * (256 - sum(LENGTHS))] for own in lengths])
    tokens, targets = rng.integers(256, size=(2, rows, 256))
    weights = np.float32(rng.normal(size=(rows, 256)) * (np.arange(256) < sum(LENGTHS)) / (rows * 256))

    def loss(decoder):
        logits = decoder.head.logits(decoder(tokens, positions))
        log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]
        return (weights * log_probs).sum(), (logits, log_probs)

    with jax.set_mesh(model.mesh):
        grads, (logits, log_probs) = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(model.load()))

    theirs = torch_model(source)
    for row, own in enumerate(lengths):
        for span in np.split(np.arange(sum(own)), np.cumsum(own)[:-1]):
            alone = theirs(torch.tensor(tokens[None, row, span]), use_cache=False).logits[0]
            expected = alone.log_softmax(-1)[range(len(span)), targets[row, span]]
            (expected * torch.tensor(weights[row, span])).sum().backward()
            np.testing.assert_allclose(logits[row, span], alone.detach(), atol=1e-4, rtol=0)
            np.testing.assert_allclose(log_probs[row, span], expected.detach(), atol=1e-4, rtol=0)
    write_model(tmp_path, model.card, grads)
    for (name, weight), ours in zip(theirs.named_parameters(), torch_model(tmp_path).parameters(), strict=True):
        largest = weight.grad.abs().max().item()
        assert largest > 0, name
        np.testing.assert_allclose(ours.detach(), weight.grad, atol=1e-4 * min(largest, 1), rtol=0, err_msg=name)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_a_token_that_repeats_without_decay_does_not_blow_up_a_chunk(dtype, tolerance):
    """With equal keys, the chunk's system is as badly conditioned as it can be. Each value just replaces the last."""
    net = DeltaNet(key_heads=1, value_heads=1, key_width=64, value_width=8, convolved=2)
    values = np.random.default_rng(0).uniform(1, 2, (1, 128, 8))
    both = jnp.asarray(np.concatenate([np.ones((1, 128, 128)), values], axis=-1), dtype)
    inputs = DeltaInputs(both, log_decay=jnp.zeros((1, 128, 1)), strength=jnp.ones((1, 128, 1)))
    last_tap = jnp.zeros((2, net.channels), dtype).at[1].set(1)
    with jax.set_mesh(make_mesh(1, 1)):
        out = jax.jit(net.over_rows)(np.arange(128)[None], inputs, last_tap)
    np.testing.assert_allclose(np.float32(out[:, :, 0]) * 8, values / (1 + np.exp(-values)), rtol=tolerance)


def log_probs_of(theirs, context, ids, known):
    with torch.no_grad():
        logits = theirs(torch.tensor([context + ids])).logits[0, -len(ids) - 1 : -1, :known]
    return logits.log_softmax(-1)[range(len(ids)), ids]


def wandering_agent(number, may_rebuild):
    """Mostly it extends its context. It may also keep only its last turn, or go back as a branch does."""
    rng = np.random.default_rng(number)
    prompt = tuple(np.random.default_rng(number // 3).integers(256, size=[1, 40, 70, 18][number // 3]).tolist())
    contexts = [prompt]
    for _ in range(4):
        call = yield Generate(contexts[-1], int(rng.choice([1, 6, 12])))
        turn = call.ids + (yield UseTool(list, tuple(rng.integers(256, size=rng.choice([1, 2, 17, 33])).tolist())))
        before = [contexts[-1], prompt, contexts[len(contexts) // 2 - 1]][rng.integers(3) if may_rebuild else 0]
        contexts.append(before + turn)


@pytest.mark.parametrize(
    ("fields", "evicts"),
    [
        ({"engine": {"slots": 3, "prefill_tokens": 80}}, False),
        (
            {
                "engine": {"slots": 2, "prefill_tokens": 32, "mixed_passes": True, "cache_tokens": 256},
                "mesh": {"data": 2, "model": 2},
                "deterministic": False,
            },
            True,
        ),
    ],
    ids=["a pool with room", "mixed passes and a small pool on a 2 x 2 mesh"],
)
def test_the_sampler_has_the_log_probabilities_of_transformers(folder, fields, evicts):
    config = make_config_for(folder, eval_sampling={"temperature": 1.0}, **fields)
    model = Model(folder, config)
    sampler = make_sampler(config, model)
    models = {"policy": model.load()}
    theirs = torch_model(folder)
    for may_rebuild in (False, True):
        groups = [[wandering_agent(3 * group + member, may_rebuild) for member in range(3)] for group in range(4)]
        rollouts = list(sampler.run(models, groups))
        for call in (call for rollout in rollouts for call in rollout.calls):
            expected = log_probs_of(theirs, call.context, call.ids, model.card.architecture.known_tokens)
            np.testing.assert_allclose(call.log_probs, expected, atol=1e-4, rtol=0)
        if not may_rebuild:  # then only an eviction makes it read a token twice
            given = sum(
                len(each.calls[-1].context) - sum(len(call.ids) for call in each.calls[:-1]) for each in rollouts
            )
            assert (sampler.counts()["prefilled_tokens"] > given - len(rollouts)) == evicts


@declare(branches=2, scores=["policy"])
def branching_agent(play):
    """Plays MR-Search twice, and gives each path's first call the trainer's own score of it as a signal."""

    def one_path():
        yield from mr_search(play)
        call = next(play.trajectory.turns())
        call.signals["scored"] = yield from play.score(call.context, call.ids)

    yield from play.branch(2, one_path)


def by_position(records, config):
    return jnp.sin(jnp.arange(records.reward.size, dtype=float)).reshape(records.reward.shape)


@pytest.mark.slow
def test_a_run_with_branches_and_rebuilt_contexts_samples_as_transformers_does_and_resumes_exactly(tmp_path):
    source = save_random_model(tmp_path / "model", **QWEN_3_5)
    fields = {"model": source, "steps": 2, "checkpoint_every": 1, "questions_per_step": 2, "group_size": 3}
    fields |= {"data.eval": "", "warm_start.steps": 0, "mesh.data": 1, "lora.rank": 2, "credit.estimator": by_position}
    fields["agent"] = {"name": branching_agent, "memory": "last", "max_turns": 2, "observation_tokens": 64}
    fields["engine"] = {"slots": 4, "prefill_tokens": 48, "cache_tokens": 256, "micro_batch_tokens": 384}
    config = load_config("demo", fields)
    theirs = torch_model(source)
    with Trainer(config, tmp_path / "whole") as trainer:
        calls = [call for trajectory in trainer.rollout()[0] for call in trajectory.distinct_calls()]
        assert {call.branch for call in calls} == {0, 1}
        for call in calls:
            expected = log_probs_of(theirs, call.context, call.ids, len(tiny_card([]).tokenizer))
            np.testing.assert_allclose(call.log_probs, expected, atol=1e-4, rtol=0)
            np.testing.assert_allclose(call.signals.get("scored", call.log_probs), expected, atol=1e-4, rtol=0)
        assert sum("scored" in call.signals for call in calls) > 2
        *_, last = trainer.train()
    assert last["grad_norm"] > 0 and last["log_prob_gap_max"] < 1e-4

    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/checkpoints/2")
    with Trainer(config, tmp_path / "resumed") as trainer:
        assert trainer.steps_done == 1
        trainer.train()
    np.testing.assert_equal(checkpoint(tmp_path / "resumed", 2), checkpoint(tmp_path / "whole", 2))


def test_a_tpus_loop_over_periods_keeps_their_states_apart(folder):
    model = Model(folder, make_config_for(folder))
    decoder = model.load()
    decoder.backend = Backend("tpu", is_recurrent=True)

    def run(decoder):
        cached = CachedDecoder(decoder)
        cache = cached.empty_cache(2, 16, slots=1, parked=2)
        table = np.array([[[0, 1]]])
        prompt = Tiles(TOKENS[None, :, :16], np.arange(16)[None, None], table, slots=np.array([[[0]]]))
        cache, _ = cached.one_pass(cache, prompt)
        cache = cache.with_states_swapped(np.array([[[0, 1], [0, 0], [0, 1], [0, 0]]]), np.array([3]))  # and back
        for position in (16, 17):
            own = Tiles(TOKENS[None, :, position, None], np.full((1, 1, 1), position), table)
            cache, hidden = cached.one_pass(cache, own)
        return cached.head.logits(hidden[0])

    with jax.set_mesh(model.mesh), torch.no_grad():
        expected = torch_model(folder)(torch.tensor(TOKENS[:, :18])).logits[:, -1:]
        np.testing.assert_allclose(jax.jit(run)(decoder), expected, atol=1e-4, rtol=0)


def test_an_export_is_of_its_sources_class_and_needs_only_the_run(nested, tmp_path):
    source = shutil.copytree(nested, tmp_path / "source")
    config = make_config_for(source, lora={"rank": 2, "alpha": 3})
    model = Model(str(source), config)
    policy = model.load().with_adapters(2, 3.0, nnx.Rngs(0))
    rng = np.random.default_rng(0)
    moved = jax.tree.map(lambda x: np.float32(x + 0.05 * rng.normal(size=x.shape)), jax.device_get(policy.adapters))
    policy = replaced(policy, adapters=jax.device_put(moved))
    workdir = Workdir(tmp_path / "run")
    workdir.begin(Identity(changed(config), {}))
    workdir.save_card(model.card)
    workdir.save(1, {"policy": {"weights": policy}}, keep=1)
    with jax.set_mesh(model.mesh):
        ours = jax.jit(lambda d: d.head.logits(d(TOKENS[:, :32], np.arange(32)[None])))(policy)

    def check(theirs):
        with torch.no_grad():
            np.testing.assert_allclose(theirs(torch.tensor(TOKENS[:, :32])).logits, ours, atol=1e-4, rtol=0)

    export(str(tmp_path / "run"), tmp_path / "adapter", adapter=True)
    check(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"))
    read_again = Model(str(tmp_path / "adapter"), config)
    write_model(tmp_path / "read", read_again.card, read_again.load())
    check(torch_model(tmp_path / "read"))

    shutil.rmtree(source)
    out = tmp_path / "out"
    export(str(tmp_path / "run"), out)
    (name,) = json.loads((out / "config.json").read_text())["architectures"]
    theirs, loading = getattr(transformers, name).from_pretrained(out, output_loading_info=True)
    assert name == "Qwen3_5ForConditionalGeneration" and not any(loading.values())
    check(theirs)
    before, after = (load_file(Path(place, "model.safetensors")) for place in (nested, out))
    assert before.keys() == after.keys() and (out / "preprocessor_config.json").read_text() == '{"patch_size": 2}'
    assert all(torch.equal(before[name], after[name]) for name in before if name.startswith(("model.visual", "mtp")))
    with pytest.raises(AssertionError):
        check(torch_model(nested))


@pytest.mark.parametrize(
    ("outer", "inner", "named"),
    [
        ({"model_type": "qwen3_5_moe"}, {}, "'qwen3_5_moe', a mixture of experts, is not supported"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantization_config"),
        ({}, {"attention_bias": True}, "attention_bias"),
        ({}, {"attn_output_gate": False}, "attn_output_gate"),
        ({}, {"layer_types": ["linear_attention"] * 3 + ["sliding_attention"]}, "sliding_attention"),
        ({}, {"linear_conv_kernel_dim": 40}, "linear_conv_kernel_dim"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(nested, tmp_path, outer, inner, named):
    shutil.copytree(nested, tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "config.json").read_text()) | outer
    settings["text_config"] |= inner
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=named):
        Model(str(tmp_path), make_config_for(tmp_path))


def test_a_mesh_or_a_policy_that_would_cut_a_state_in_two_is_refused(folder, tmp_path):
    with pytest.raises(UserError, match="a delta net's 2 key heads"):
        Model(folder, make_config_for(folder, mesh={"data": 1, "model": 4}))
    policy = save_random_model(tmp_path)  # its rows share prefixes
    with pytest.raises(UserError, match="has recurrent layers"):
        Model(policy, make_config_for(policy, reference_model=folder)).load_reference()
