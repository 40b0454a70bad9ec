"""Tells a plain LoRA adapter, which adds scale * B @ A to the stored weights, from the other kinds that PEFT saves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mrsearch_jax.errors import UserError

# Whatever these are, the adapter's tensors say all that is needed. Any option that is not listed must be unset, since
# PEFT gains new kinds of adapter in every release.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("r", "rank_pattern", "lora_alpha", "use_rslora", "lora_dropout", "bias", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
_PLAIN_VALUES = {
    "peft_type": ("LORA",),
    # The others, such as PiSSA and OLoRA, take the adapter's starting point out of the base's weights as they load.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
}


def check_plain_lora(settings: Mapping[str, Any], folder: Path) -> None:
    """Raises `UserError` unless every option in `settings`, an adapter_config.json, is known to leave LoRA plain."""
    for name, value in {"peft_type": None, **settings}.items():
        is_plain = value in _PLAIN_VALUES[name] if name in _PLAIN_VALUES else name in _HARMLESS or not value
        if not is_plain:
            raise UserError(
                f"the adapter in {folder} is not plain LoRA, since it has {name}={value!r:.100}: "
                "merge it with PEFT's merge_and_unload"
            )
