"""Writes LoRA adapters as the PEFT library stores them."""

import json
from pathlib import Path
from typing import Any

import jax

from mrsearch_jax.model.decoder import members_of
from mrsearch_jax.pretrained.hugging_face import ModelCard, layer_tensors, write_card, write_tensors


def write_adapters(folder: Path, card: ModelCard, adapters: Any, alpha: float, base: str, dtype: str) -> None:
    """Writes a decoder's `adapters`. `base` names the model to which they are added."""
    write_card(folder, card, dtype)
    (folder / "config.json").unlink()  # loaders would take the folder for a whole model
    tensors = {}
    targets = []
    for place, own in enumerate(members_of(jax.device_get(adapters))):
        for name in own.left:
            weight, names = layer_tensors(card.architecture, place, name)
            for tensor, left, right in zip(names, own.left[name][...], own.right[name][...], strict=True):
                module = card.stored_name(tensor).removesuffix(".weight")
                tensors[f"base_model.model.{module}.lora_A.weight"] = left.T
                tensors[f"base_model.model.{module}.lora_B.weight"] = weight.as_tensor_rows(right)
            targets.append(module.rpartition(".")[2])
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": left.shape[1],
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(set(targets)),
        "inference_mode": True,
    }
    if card.is_nested:
        # Given a task, PEFT would load the text model alone, whose modules have other names, and so adapt nothing.
        config["task_type"] = None
        config["auto_mapping"] = {"parent_library": "transformers", "base_model_class": "AutoModelForImageTextToText"}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    write_tensors(folder / "adapter_model.safetensors", {name: x.astype(dtype) for name, x in tensors.items()})
