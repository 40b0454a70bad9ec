import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from toys import SMOL, make_config_for, save_random_model, torch_model

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.engine.requests import Generate
from mrsearch_jax.engine.stops import stop_table
from mrsearch_jax.errors import UserError
from mrsearch_jax.export.folder import export
from mrsearch_jax.model.decoder import rotation_at
from mrsearch_jax.model.families.llama import Llama
from mrsearch_jax.pretrained import hugging_face
from mrsearch_jax.step.sampler import Sampler
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.models import Model

TOKENS = np.random.default_rng(0).integers(256, size=(1, 384))
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3["original_max_position_embeddings"] = 256


def torch_logits(folder):
    with torch.no_grad():
        return torch_model(folder)(torch.tensor(TOKENS)).logits.numpy()


@pytest.mark.parametrize(
    ("options", "model_axis"),
    [
        ({}, 1),
        (
            {"tie_word_embeddings": False, "shard_size": "20KB", "dtype": torch.bfloat16},
            4,
        ),  # more devices than KV heads
        ({"family": "llama", "head_dim": 16}, 2),
        ({"family": "qwen3", "head_dim": 16}, 2),
        ({"family": "smollm3", "num_hidden_layers": 4, "no_rope_layer_interval": 2, "pad_token_id": None}, 2),
        ({"family": "llama", "head_dim": 32, "rope_scaling": LLAMA_3}, 1),
        ({"head_dim": 32, "rope_scaling": YARN}, 1),
    ],
)
def test_logits_match_transformers_and_survive_export(tmp_path, monkeypatch, options, model_axis):
    folder = save_random_model(tmp_path / "in", **options)
    model = Model(folder, make_config_for(folder, mesh={"data": 1, "model": model_axis}))
    decoder = model.load()
    with jax.set_mesh(model.mesh):
        logits = jax.jit(lambda d: d.head.logits(d(TOKENS, np.arange(384)[None])))(decoder)
    np.testing.assert_allclose(logits, torch_logits(folder), atol=1e-4, rtol=0)

    if "shard_size" in options:
        monkeypatch.setattr(hugging_face, "_SHARD_BYTES", 1000)
    hugging_face.write_model(tmp_path / "out", model.card, decoder)
    assert (tmp_path / "out/model.safetensors.index.json").exists() == ("shard_size" in options)
    np.testing.assert_array_equal(torch_logits(tmp_path / "out"), torch_logits(folder))


@pytest.mark.parametrize(
    "scaling",
    [
        LLAMA_3 | {"original_max_position_embeddings": 8192},  # Llama 3.1
        LLAMA_3 | {"original_max_position_embeddings": 8192, "factor": 32.0},  # Llama 3.2
        YARN | {"original_max_position_embeddings": 32768},  # as Qwen advises for long texts
        YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "factor": None},
    ],
)
def test_scaled_rotations_match_transformers_at_real_sizes(scaling):
    config = transformers.LlamaConfig(rope_theta=5e5, rope_scaling=dict(scaling), max_position_embeddings=131072)
    positions = np.array([[0, 1, 7, 300, 9000, 100_000]])
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    ours = rotation_at(positions, Llama.from_hugging_face(config.to_dict(), 256))
    rounding = 1e-6 + 1e-6 * positions[..., None] * rotary.inv_freq.numpy()  # of a float32 angle
    for found, expected in zip(ours, rotary(torch.zeros(1), torch.tensor(positions)), strict=True):
        np.testing.assert_array_less(np.abs(found[:, :, 0] - expected.numpy()[..., :64]), rounding)


@pytest.mark.slow
def test_smollm2_continues_as_transformers_does():
    config = make_config_for(SMOL, engine={"slots": 2, "prefill_tokens": 32})
    model = Model(SMOL, config)
    chat = Chat(model.card.tokenizer, model.card.end_tokens)
    prompts = [chat.opening(text) for text in ("Why is the sky blue?", "Name three rivers of Europe, and their seas.")]

    def agent(prompt):
        return (yield Generate(prompt, 40)).ids

    sampler = Sampler(model.config, model.mesh, (), stop_table(chat.token_texts(), (), chat.end_tokens))
    rollouts = sampler.run({"policy": model.load()}, [[agent(prompt)] for prompt in prompts])
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    for prompt, rollout in zip(prompts, rollouts, strict=True):
        expected = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=40)[0, len(prompt) :]
        assert len(expected) > 10
        assert list(rollout.result) == expected.tolist()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5}}, "llama3"),  # without its factors
        ({"rope_scaling": {"type": "yarn", "factor": 0.0}}, "factor of yarn"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"intermediate_size": 64}, "has shape"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
        ({"vocab_size": 100}, "vocab_size is 100"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(tmp_path, change, named):
    folder = save_random_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=named):
        Model(folder, make_config_for(folder)).load()


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_download_names_its_folder(tmp_path, file):
    folder = save_random_model(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:100])
    with pytest.raises(UserError, match=tmp_path.name):
        Model(folder, make_config_for(folder)).load()


def test_an_export_restores_one_weight_at_a_time(tmp_path, monkeypatch):
    run, restore, restored = str(Path(__file__).parents[1] / "stored/format-1/run"), Workdir.restore, []

    def counting(self, step, like):
        restored.append(len(jax.tree.leaves(like)))
        return restore(self, step, like)

    whole = Model(run, make_config_for(run)).load()
    monkeypatch.setattr(Workdir, "restore", counting)
    export(run, tmp_path / "out")
    assert restored == [1] * len(jax.tree.leaves(whole))
    jax.tree.map(np.testing.assert_array_equal, hugging_face.read_weights(tmp_path / "out", whole), whole)
