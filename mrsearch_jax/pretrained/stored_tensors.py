"""The tensors of a Hugging Face folder, found as transformers and PEFT find them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from mrsearch_jax.errors import UserError

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
ADAPTER_CONFIG = "adapter_config.json"

# Whatever stands before these was added by a wrapper, such as torch.compile's `_orig_mod.` or PEFT's `base_model.`.
_NAME = re.compile(r"(?:^|\.)((?:layers\.\d+|embed_tokens|lm_head)\..+|norm\.weight)$")
_WRAPPER = re.compile(r"\._(?:orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\b")
_ROWS_AT_ONCE = 4096

# Whatever these options of an adapter are, it adds scale * B @ A to the stored weights. Any option that is not listed
# must be unset, since PEFT gains new kinds of adapter in every release.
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


class Tensor(NamedTuple):
    """A stored tensor, which is read only when a part of it is asked for."""

    shape: tuple[int, ...]
    read: Callable[[Any], np.ndarray]  # takes a slice for each axis

    def whole(self) -> np.ndarray:
        return self.read((slice(None),) * len(self.shape))


def find_adapter(folder: Path) -> Path | None:
    """Returns the folder of the adapter that belongs to this model: itself, or the subfolder where verl saves one."""
    for place in (folder, folder / "lora_adapter"):
        if (place / ADAPTER_CONFIG).is_file():
            return place
    if other := next(folder.glob(f"*/{ADAPTER_CONFIG}"), None):
        raise UserError(
            f"{folder} has an adapter in {other.parent.name}/, which its weights may or may not include: "
            "name that subfolder to run the adapter on its base, or move it away to run these weights"
        )
    return None


def open_tensors(folder: Path, adapter: Path | None, other_modules: Sequence[str]) -> dict[str, Tensor]:
    """Returns the tensors in `folder` by their plain names, with the LoRA `adapter` merged into them.

    The decoder's are named as a text model names them. `other_modules` are those beside it, such as "model.visual".
    """
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    try:
        names = {single.name}  # it wins over an index, which an earlier save may have left
        if index.exists() and not single.exists():
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        tensors = _open([folder / name for name in sorted(names)], other_modules)
        return _with_adapter(tensors, adapter, other_modules) if adapter else tensors
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise UserError(f"cannot read the safetensors weights in {folder}: {error}") from error


def has_own_head(tensors: dict[str, Tensor]) -> bool:
    """Returns whether the head is stored and differs from the embedding. Then it counts, whatever the config says."""
    if HEAD not in tensors or EMBEDDING not in tensors:
        return False
    rows = tensors[HEAD].shape[0]
    parts = ((slice(start, min(start + _ROWS_AT_ONCE, rows)), slice(None)) for start in range(0, rows, _ROWS_AT_ONCE))
    return any(not np.array_equal(tensors[HEAD].read(part), tensors[EMBEDDING].read(part)) for part in parts)


def _plain_name(stored: str, other_modules: Sequence[str]) -> str | None:
    """Returns a tensor's name without what wrappers have added, or None if it is no part of the model."""
    stored = _WRAPPER.sub("", stored)
    for module in other_modules:  # first, because they have layers and norms of their own
        _, found, rest = f".{stored}".partition(f".{module.rpartition('.')[2]}.")
        if found:
            return f"{module}.{rest}"
    if name := _NAME.search(stored):
        return name[1] if name[1].startswith("lm_head") else f"model.{name[1]}"
    return None


def _open(paths: list[Path], other_modules: Sequence[str]) -> dict[str, Tensor]:
    tensors = {}
    stored_as: dict[str, str] = {}
    for file in (safetensors.safe_open(path, "numpy") for path in paths):
        for stored in file.keys():  # noqa: SIM118 (not a dict)
            if name := _plain_name(stored, other_modules):
                if stored_as.setdefault(name, stored) != stored:
                    raise ValueError(f"both {stored_as[name]} and {stored} could be {name}")
                piece = file.get_slice(stored)
                tensors[name] = Tensor(tuple(piece.get_shape()), piece.__getitem__)
    return tensors


def _check_plain_lora(settings: Mapping[str, Any], folder: Path) -> None:
    """Raises `UserError` unless every option in `settings`, an adapter_config.json, is known to leave LoRA plain."""
    for name, value in {"peft_type": None, **settings}.items():
        is_plain = value in _PLAIN_VALUES[name] if name in _PLAIN_VALUES else name in _HARMLESS or not value
        if not is_plain:
            raise UserError(
                f"the adapter in {folder} is not plain LoRA, since it has {name}={value!r:.100}: "
                "merge it with PEFT's merge_and_unload"
            )


def _with_adapter(tensors: dict[str, Tensor], folder: Path, other_modules: Sequence[str]) -> dict[str, Tensor]:
    settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    _check_plain_lora(settings, folder)
    adapter = _open([folder / "adapter_model.safetensors"], other_modules)
    merged = dict(tensors)
    for name, tensor in adapter.items():
        name = name.replace(".base_layer.", ".")  # a bias that was trained beside the adapter
        target = re.sub(r"\.lora_[AB]\.weight$", ".weight", name)
        if name in tensors or name == HEAD:  # one of `modules_to_save`
            merged[name] = tensor
        elif target not in tensors or not target.startswith(("model.layers.", *other_modules)):
            raise UserError(f"the adapter in {folder} has {name}: merge it with PEFT's merge_and_unload")
        elif ".lora_A." in name:
            rank = tensor.shape[0]
            scale = settings["lora_alpha"] / (rank**0.5 if settings.get("use_rslora") else rank)
            merged[target] = _merged(tensors[target], adapter[name.replace(".lora_A.", ".lora_B.")], tensor, scale)
    if EMBEDDING in adapter and HEAD not in merged:  # PEFT trains a copy, so a tied head keeps the old values
        merged[HEAD] = tensors[EMBEDDING]
    return merged


def _merged(weight: Tensor, b: Tensor, a: Tensor, scale: float) -> Tensor:
    if (b.shape[0], a.shape[1]) != weight.shape:
        raise ValueError(f"the adapter is for a matrix of shape {(b.shape[0], a.shape[1])}, not {weight.shape}")

    def read(part: tuple[slice, slice]) -> np.ndarray:
        rows = b.read((part[0], slice(None)))
        columns = a.read((slice(None), part[1]))
        return weight.read(part).astype(np.float32) + scale * rows.astype(np.float32) @ columns.astype(np.float32)

    return Tensor(weight.shape, read)
