"""A model folder means what it means to transformers and PEFT."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from toys import make_config_for, save_random_model, torch_model

from mrsearch_jax import UserError
from mrsearch_jax.pretrained.hugging_face import write_model
from mrsearch_jax.workdir.models import Model

TOKENS = torch.arange(12)[None]


def logits(model):
    return model(TOKENS).logits.detach().numpy()


def as_we_read_it(folder, tmp_path):
    """By way of an export, which other tests show to be exact."""
    model = Model(str(folder), make_config_for(folder))
    write_model(tmp_path / "read", model.card, jax.device_get(model.load()))
    return logits(torch_model(tmp_path / "read"))


def rename(folder, new_name):
    tensors = load_file(folder / "model.safetensors")
    save_file({new_name(name): x.clone() for name, x in tensors.items()}, folder / "model.safetensors")


@pytest.fixture
def folder(tmp_path):
    return Path(save_random_model(tmp_path / "model"))


def test_a_trained_head_counts_under_a_tied_config(tmp_path):
    folder = Path(save_random_model(tmp_path / "model", tie_word_embeddings=False))
    expected, config = logits(torch_model(folder)), json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    np.testing.assert_allclose(as_we_read_it(folder, tmp_path), expected, atol=1e-5)


@pytest.mark.parametrize(
    "new_name",
    [
        lambda name: name.replace("model.embed_tokens", "lm_head"),
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.removeprefix("model."),
    ],
    ids=["only the head", "a prefix", "a bare decoder"],
)
def test_other_names(folder, tmp_path, new_name):
    expected = logits(torch_model(folder))
    rename(folder, new_name)
    np.testing.assert_allclose(as_we_read_it(folder, tmp_path), expected, atol=1e-5)


def test_shards_of_an_earlier_save_are_passed_over(folder, tmp_path):
    older = Path(save_random_model(tmp_path / "older", shard_size="20KB"))
    for shard in older.glob("model-*"):
        save_file({name: 2 * x for name, x in load_file(shard).items()}, shard)
    shutil.copy(folder / "model.safetensors", older)
    np.testing.assert_allclose(as_we_read_it(older, tmp_path), logits(torch_model(folder)), atol=1e-5)


def save_adapter(base, place, **settings):
    settings = {
        "r": 4,
        "lora_alpha": 8,
        "target_modules": ["q_proj", "down_proj"],
        "init_lora_weights": False,
    } | settings
    model = peft.get_peft_model(torch_model(base), peft.LoraConfig(**settings))
    for name, weight in model.named_parameters():
        if weight.requires_grad and "lora_A" not in name:  # as if it had been trained
            weight.data += torch.randn_like(weight) / 10
    model.save_pretrained(place)
    return logits(model)


@pytest.mark.parametrize(
    ("place", "named", "settings"),
    [
        ("model", "model", {}),
        ("model/lora_adapter", "model", {"use_rslora": True}),
        ("model/lora_adapter", "model/lora_adapter", {}),
        ("apart", "apart", {"rank_pattern": {"q_proj": 2}}),
        ("apart", "apart", {"init_lora_weights": "orthogonal", "bias": "all"}),
    ],
)
def test_an_adapter_is_added(folder, tmp_path, place, named, settings):
    base, expected = logits(torch_model(folder)), save_adapter(folder, tmp_path / place, **settings)
    assert np.abs(expected - base).max() > 0.01
    np.testing.assert_allclose(as_we_read_it(tmp_path / named, tmp_path), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("place", "settings", "message"),
    [
        (".", {"use_dora": True}, "not plain LoRA, since it has use_dora=True"),
        (".", {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        (".", {"init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        (".", {"lora_bias": True, "target_modules": ["q_proj"]}, "lora_bias=True"),
        ("step-9", {}, "adapter in step-9/"),
    ],
)
def test_an_adapter_in_doubt_is_never_left_out_in_silence(folder, tmp_path, place, settings, message):
    save_adapter(folder, folder / place, **settings)
    with pytest.raises(UserError, match=message):
        as_we_read_it(folder, tmp_path)


def test_an_option_of_a_later_peft_is_refused_by_name_if_it_is_set(folder, tmp_path):
    expected, file = save_adapter(folder, folder), folder / "adapter_config.json"
    settings = json.loads(file.read_text())
    file.write_text(json.dumps(settings | {"use_next_idea": False}))
    np.testing.assert_allclose(as_we_read_it(folder, tmp_path), expected, atol=1e-4)
    file.write_text(json.dumps(settings | {"use_next_idea": True}))
    with pytest.raises(UserError, match="use_next_idea=True"):
        as_we_read_it(folder, tmp_path)
