import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import yaml
from flax import nnx
from qwen import END_OF_TEXT, IM_END, ISOLATED, save_qwen
from safetensors.torch import load_file
from toys import SMOL, make_config_for, save_random_model, torch_model
from transformers import AutoTokenizer, GenerationConfig

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.cli import main
from mrsearch_jax.config.loading import changed, make_config
from mrsearch_jax.export.folder import as_trained
from mrsearch_jax.export.model_card import readme
from mrsearch_jax.pretrained import hugging_face
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.identity import Identity
from mrsearch_jax.workdir.models import Model

STORED = Path(__file__).parents[1] / "stored/format-1/run"
LOADER = Path(__file__).with_name("load_elsewhere.py")
TOKENS = np.random.default_rng(0).integers(256, size=(1, 32))


def save_run(run, source, change=lambda policy: policy, **fields):
    config = make_config_for(source, **fields)
    model, workdir = Model(source, config), Workdir(run)
    policy = change(model.load())
    workdir.begin(Identity(changed(config), {}))
    workdir.save_card(model.card)
    workdir.save(1, {"policy": {"weights": policy}}, keep=1)
    return policy


def exported(run, out, *flags):
    assert main(["export", str(run), str(out), *flags]) == 0
    return out


def json_blocks(card):
    return [json.loads(block) for block in re.findall(r"^```json\n(.*?)^```$", card, re.M | re.S)]


@pytest.mark.slow
def test_an_export_is_its_source_under_transformers_4_and_5(tmp_path, unavailable):
    qwen = save_qwen(tmp_path, unavailable)
    original = {"original_max_position_embeddings": 256, "factor": 4.0}
    yarn = save_random_model(tmp_path / "yarn", "qwen3", head_dim=16, rope_scaling={"type": "yarn", **original})
    scaling = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **original}
    llama = save_random_model(tmp_path / "llama", "llama", rope_scaling=scaling, vocab_size=49152)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(llama)
    sources, exports = [qwen, yarn, llama], []
    for number, source in enumerate(sources):
        save_run(tmp_path / f"run{number}", source)
        exports.append(exported(tmp_path / f"run{number}", tmp_path / f"out{number}"))

    command = [sys.executable, LOADER, tmp_path / "loaded", *exports, qwen]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ISOLATED), "HF_HUB_OFFLINE": "1"}, check=True)
    *under_4, qwen_under_4 = torch.load(tmp_path / "loaded")
    load = runpy.run_path(str(LOADER))["load"]
    expected, under_5 = [load(folder) for folder in sources], [load(folder) for folder in exports]
    assert under_4[0]["version"].startswith("4.57.") and under_5[0]["version"].startswith("5.")
    assert under_4[0]["ends"] == under_5[0]["ends"] == [END_OF_TEXT, IM_END]
    for found, source in zip([*under_4, *under_5, under_4[0]], [*expected, *expected, qwen_under_4], strict=True):
        assert found["tokens"] == source["tokens"]
        np.testing.assert_allclose(found["logits"], source["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("warm_steps", [0, 5])
def test_peft_loads_an_adapter_and_gives_our_logits(tmp_path, warm_steps):
    from peft import AutoPeftModelForCausalLM

    def trained(policy):
        rng = np.random.default_rng(0)

        def moved(part):
            return jax.tree.map(lambda leaf: leaf + 0.05 * rng.standard_normal(leaf.shape, np.float32), part)

        policy = (moved(policy) if warm_steps else policy).with_adapters(4, 6.0, nnx.Rngs(0))
        return policy.with_trainable(moved(policy.adapters))

    source = save_random_model(tmp_path / "in")
    policy = save_run(tmp_path / "run", source, trained, lora={"rank": 4, "alpha": 6}, warm_start={"steps": warm_steps})
    out = exported(tmp_path / "run", tmp_path / "out", "--adapter")
    base = json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == (str(out / "base") if warm_steps else source)
    assert (out / "base").exists() == bool(warm_steps)
    assert f"added to `{Path(base).name}`" in (out / "README.md").read_text()

    with jax.set_mesh(policy.layers.query[...].sharding.mesh):
        ours = jax.jit(lambda d: d.head.logits(d(TOKENS, np.arange(32)[None])))(policy)
    with torch.no_grad():
        theirs = AutoPeftModelForCausalLM.from_pretrained(out)(torch.tensor(TOKENS)).logits
        assert (theirs - torch_model(base)(torch.tensor(TOKENS)).logits).abs().max() > 0.1
    np.testing.assert_allclose(theirs, ours, atol=1e-4, rtol=0)


def test_an_adapter_never_names_a_base_that_has_changed(tmp_path, capsys):
    source = save_random_model(tmp_path / "in")
    save_run(tmp_path / "run", source, lambda policy: policy.with_adapters(4, 6.0, nnx.Rngs(0)), lora={"rank": 4})
    changed = torch_model(source)
    before = changed.model.norm.weight.detach().clone()
    changed.model.norm.weight.data[3] += 1e-3
    changed.save_pretrained(source)
    out = exported(tmp_path / "run", tmp_path / "out", "--adapter")
    assert f"{source} does not hold the weights" in capsys.readouterr().err
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == str(out / "base")
    assert torch.equal(torch_model(out / "base").model.norm.weight, before)


def test_a_run_without_lora_has_no_adapter(tmp_path, capsys):
    assert main(["export", str(STORED), str(tmp_path / "out"), "--adapter"]) == 1
    assert "trained without LoRA" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_bfloat16_rounds_as_torch_does_and_other_users_can_read_it(tmp_path):
    before = os.umask(0o022)
    try:
        wide, narrow = exported(STORED, tmp_path / "wide"), exported(STORED, tmp_path / "narrow", "--dtype=bfloat16")
    finally:
        os.umask(before)
    expected = {name: weight.bfloat16() for name, weight in load_file(wide / "model.safetensors").items()}
    torch.testing.assert_close(load_file(narrow / "model.safetensors"), expected, atol=0, rtol=0)
    config = json.loads((narrow / "config.json").read_text())
    assert (config["dtype"], config["torch_dtype"], config["rope_theta"]) == ("bfloat16", "bfloat16", 1e6)
    assert {file.stat().st_mode & 0o777 for file in narrow.iterdir()} == {0o644}
    assert narrow.stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.5, "top_p": 0.9}])
def test_an_export_chats_and_samples_as_the_run_did(tmp_path, sampling):
    tiny, fields = tiny_card(["<search>"]), {"template": "plain", "system": "Be {{ brief }}."}
    publishers = {"do_sample": True, "repetition_penalty": 1.05, "top_k": 20, "max_new_tokens": 99}
    config = make_config({"eval_sampling": sampling}).to_dict() | {"chat": fields}
    card = as_trained(hugging_face.ModelCard(tiny.config, tiny.tokenizer, publishers), config)
    hugging_face.write_card(tmp_path, card, "float32")

    tokenizer, expected = AutoTokenizer.from_pretrained(tmp_path), Chat(tiny.tokenizer, **fields).opening("<search>")
    served = tokenizer.apply_chat_template([{"role": "user", "content": "<search>"}], add_generation_prompt=True)
    assert tuple(served["input_ids"]) == expected == Chat(tokenizer).opening("<search>")
    assert tokenizer.decode(expected) == "System:\nBe {{ brief }}.\n\nUser:\n<search>\n\nAssistant:\n"
    generation = GenerationConfig.from_pretrained(tmp_path).to_diff_dict()
    del generation["transformers_version"]
    sampled = {"do_sample": True, "top_k": 0, **sampling} if sampling else {"do_sample": False}
    assert generation == {"eos_token_id": [256], "max_new_tokens": 99, **sampled}


def test_the_card_has_the_runs_prompts_stops_scores_and_config(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    stored = json.loads((run / "run.json").read_text())
    stored["config"]["prompts"]["reflection"] = "Again?\n```\n# é {x}"
    (run / "run.json").write_text(json.dumps(stored | {"stops": ["</mine>"]}))
    rows = [{"step": step, "eval/em": em, "eval/a|b/em": None} for step, em in enumerate((0.25, 0.5, 0.75))]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    card = (exported(run, tmp_path / "out") / "README.md").read_text(encoding="utf-8")
    prompts, stops, sampling, config = json_blocks(card)
    assert prompts.items() >= stored["config"]["prompts"].items()
    assert stops == {"stop": ["</mine>"], "end_tokens": ["<|endoftext|>", "<|im_end|>"]}
    assert sampling == {"temperature": 0, "top_p": 1, "top_k": -1}
    assert (config["agent"], config["prompts"]) == (
        make_config(stored["config"] | {"prompts": {}}).agent.to_dict(),
        prompts,
    )
    assert "| Score | Step 0 | Step 1 |\n| --- | --- | --- |\n| `em` | 0.250 | 0.500 |\n| `a\\|b/em` |  |  |\n" in card
    assert yaml.safe_load(card.split("---")[1]) == {"library_name": "transformers", "pipeline_tag": "text-generation"}


@pytest.mark.parametrize(
    ("fields", "stops", "prompt"),
    [
        ({}, ["</search>", "</answer>"], "question"),
        ({"agent": {"separate_reflection": True}}, ["</search>", "</answer>", "</remark>"], "review"),
        ({"env": {"name": "sokoban"}}, ["</action>", "</remark>"], "prompt_play"),
    ],
)
def test_the_card_knows_the_built_in_agents(fields, stops, prompt):
    card = readme(make_config(fields).to_dict(), 3, [{"step": 2, "eval/em": 1.0}], None, [], SMOL, "")
    assert prompt in json_blocks(card)[0]
    assert json_blocks(card)[1]["stop"] == stops
    assert "Step 3 itself was not evaluated" in card
    assert yaml.safe_load(card.split("---")[1])["base_model"] == SMOL


@pytest.mark.parametrize("calls", ["tags", "native"])
def test_the_card_says_what_a_search_leaves_out(calls):
    def card(**agent):
        return readme(make_config({"agent": {"calls": calls, **agent}}).to_dict(), 3, [], None, [], SMOL, "")

    assert "next best" in card(unseen_passages=True) and "next best" not in card()
    assert "each passage to 17 tokens" in card(snippet_tokens=17) and "each passage to" not in card()


def test_the_card_publishes_no_secret_path_or_address(tmp_path):
    fields = {"options.api_key": "sk-secret", "wandb_project": "secret", "search": "http://secret.invalid/retrieve"}
    fields |= {"data.train": "/home/secret/q.jsonl", "reward": "/home/secret/r.py:brevity", "gamma": 0.25}
    fields |= {"judge.model": "http://secret.invalid/v1#big", "hosted.key_variable": "SECRET"}
    save_run(tmp_path / "run", save_random_model(tmp_path / "secret"), **fields)
    out = exported(tmp_path / "run", tmp_path / "out")
    assert not [file for file in out.iterdir() if b"secret" in file.read_bytes().lower()]
    card = (out / "README.md").read_text()
    assert {"gamma": 0.25, "reward": "brevity"}.items() <= json_blocks(card)[-1].items() and "--dtype float32" in card


def test_an_adapter_over_trained_weights_never_names_the_hub_model(tmp_path, monkeypatch):
    def trained(policy):
        return jax.tree.map(lambda weight: weight * 2, policy).with_adapters(2, 32.0, nnx.Rngs(0))

    source = Path(save_random_model(tmp_path / "source"))
    monkeypatch.setattr(hugging_face.hub, "download", lambda *_: source)
    policy = save_run(tmp_path / "run", "owner/model", trained, lora={"rank": 2})
    moved = exported(tmp_path / "run", tmp_path / "out", "--adapter").rename(tmp_path / "moved")
    assert json.loads((moved / "adapter_config.json").read_text())["base_model_name_or_path"].endswith("out/base")
    np.testing.assert_allclose(
        Model(str(moved), make_config_for(moved)).load().layers.query[...], policy.layers.query[...]
    )
