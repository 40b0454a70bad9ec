"""LoRA adapters as the PEFT library stores them."""

import json
from pathlib import Path

import numpy as np

from mrsearch_jax.model.hugging_face import ModelCard, layer_tensor_name, write_card, write_tensors
from mrsearch_jax.model.lora import ADAPTED, Adapters


def write_adapters(folder: Path, card: ModelCard, adapters: Adapters, alpha: float, base: str, dtype: str) -> None:
    """`base` names the model to which they are added."""
    write_card(folder, card, dtype)
    (folder / "config.json").unlink()  # loaders would take the folder for a whole model
    tensors, targets = {}, []
    for name in ADAPTED:
        for side, factors in (("A", adapters.left), ("B", adapters.right)):
            for layer, factor in enumerate(np.asarray(factors[name][...])):
                module = layer_tensor_name(layer, name).removesuffix(".weight")
                tensors[f"base_model.model.{module}.lora_{side}.weight"] = factor.T
        targets.append(module.rpartition(".")[2])
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapters.left[ADAPTED[0]].shape[-1],
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": targets,
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    write_tensors(folder / "adapter_model.safetensors", tensors, dtype)
