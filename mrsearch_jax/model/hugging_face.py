"""Reading and writing Hugging Face model folders."""

import functools
import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from mrsearch_jax.errors import UserError
from mrsearch_jax.model.architecture import Architecture, check_supported
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.sharding import leaf_name
from mrsearch_jax.model.stored_tensors import (
    ADAPTER_CONFIG,
    EMBEDDING,
    HEAD,
    Tensor,
    find_adapter,
    has_own_head,
    open_tensors,
)
from mrsearch_jax.runtime import hub
from mrsearch_jax.runtime.paths import expand_home

_LAYER_NAMES = {
    "attention_norm": "input_layernorm.weight",
    "query": "self_attn.q_proj.weight",
    "key": "self_attn.k_proj.weight",
    "value": "self_attn.v_proj.weight",
    "query_bias": "self_attn.q_proj.bias",
    "key_bias": "self_attn.k_proj.bias",
    "value_bias": "self_attn.v_proj.bias",
    "query_norm": "self_attn.q_norm.weight",
    "key_norm": "self_attn.k_norm.weight",
    "attention_out": "self_attn.o_proj.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    "gate": "mlp.gate_proj.weight",
    "up": "mlp.up_proj.weight",
    "down": "mlp.down_proj.weight",
}
_SHARD_BYTES = 4 * 10**9
_CONFIG_FILES = ("config.json", "tokenizer_config.json")


@dataclass(frozen=True)
class ModelCard:
    """All of a model but its weights."""

    config: Any  # a transformers config
    tokenizer: Any
    generation: dict[str, Any]  # generation_config.json

    @functools.cached_property
    def architecture(self) -> Architecture:
        return Architecture.from_hugging_face(self.config.to_dict(), len(self.tokenizer))

    @property
    def end_tokens(self) -> list[int]:
        named = (self.config.eos_token_id, self.generation.get("eos_token_id"))
        return [int(token) for tokens in named if tokens is not None for token in np.ravel(tokens)]

    def save(self, folder: Path) -> None:
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self.generation:
            (folder / "generation_config.json").write_text(json.dumps(self.generation, indent=2))


def find_folder(model: str, weights: bool) -> Path:
    """Returns a model's local folder. For a hub id, it downloads the small files, and the weights if asked."""
    if (folder := expand_home(model)).is_dir():
        return folder
    patterns = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]
    if weights:
        patterns += ["model*.safetensors", "*adapter_model.safetensors"]
    return hub.download(model, patterns)


def _base_of(folder: Path) -> Path:
    """Returns the folder that has the config and the weights: this one, unless it holds only an adapter."""
    if (folder / "config.json").exists() or not (folder / ADAPTER_CONFIG).exists():
        return folder
    if (folder / "base" / "config.json").exists():  # an export of ours, wherever it has been moved
        return folder / "base"
    base = json.loads((folder / ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
    try:
        return find_folder(base or "None", weights=True)
    except UserError as error:
        raise UserError(f"it is an adapter, whose base cannot be had: {error}") from error


def _tensors(folder: Path) -> dict[str, Tensor]:
    return open_tensors(_base_of(folder), find_adapter(folder))


def read_card(folder: Path) -> ModelCard:
    """Returns all but the weights. If they are there too, they decide whether the head is tied."""
    from transformers import AutoConfig, AutoTokenizer

    try:
        base = _base_of(folder)
        check_supported(json.loads((base / "config.json").read_bytes()))
        config = AutoConfig.from_pretrained(base)
        if config.tie_word_embeddings and any(base.glob("model*.safetensors")) and has_own_head(_tensors(folder)):
            config.tie_word_embeddings = False
        generation = next(filter(Path.exists, (place / "generation_config.json" for place in (folder, base))), None)
        card = ModelCard(
            config,
            AutoTokenizer.from_pretrained(folder if (folder / "tokenizer_config.json").exists() else base),
            json.loads(generation.read_bytes()) if generation else {},
        )
        if len(card.tokenizer) < 256:  # transformers makes up an empty tokenizer where it finds no files
            raise UserError("it has no tokenizer files")
        return card
    except Exception as error:
        raise UserError(f"cannot use the model in {folder}: {error}") from error


def read_weights(folder: Path, like: Decoder) -> Decoder:
    """Fills an abstract decoder, one weight at a time. A host reads and holds only its own devices' part of each."""
    return jax.tree.map_with_path(weight_reader(folder, like), like)


def weight_reader(folder: Path, like: Decoder) -> Callable[[tuple, jax.ShapeDtypeStruct], jax.Array]:
    """Returns a function that reads one weight, given its path and its leaf in `like`."""
    stored = _tensors(folder)
    if like.architecture.tied_head and HEAD in stored:  # of two tied tensors, a file may keep either
        stored.setdefault(EMBEDDING, stored[HEAD])

    def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in stored:
            raise UserError(f"the weights in {folder} lack {name}")
        if stored[name].shape != shape:
            raise UserError(f"{name} in {folder} has shape {stored[name].shape}, but config.json implies {shape}")
        return stored[name]

    def load(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        stacked = _is_stacked(path)
        names = _tensor_names(path, like.architecture)
        # A file has one tensor for each layer, and its matrices are the transposes of ours.
        tensors = [tensor(name, leaf.shape[:0:-1] if stacked else leaf.shape) for name in names]

        def read(part: Any) -> np.ndarray:
            if not stacked:
                return tensors[0].read(part).astype(np.float32)
            array = np.empty(leaf.sharding.shard_shape(leaf.shape), np.float32)
            for layer, matrix in enumerate(tensors):
                array[layer] = matrix.read(part[:0:-1]).T
            return array

        # Waiting frees the host's copy before the next weight is read.
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, read).block_until_ready()

    return load


def write_model(
    folder: Path,
    card: ModelCard,
    decoder: Decoder,
    read: Callable[[str], jax.Array] | None = None,
    dtype: str = "float32",
) -> None:
    """Writes a model folder. The default is float32, since bfloat16 rounds away most of a small RL update.

    With `read`, which gives a weight by its name, the decoder may be abstract, and a large one is never held whole.
    """
    write_card(folder, card, dtype)
    leaves = jax.tree.leaves_with_path(decoder)
    total = np.dtype(dtype).itemsize * sum(leaf.size for _, leaf in leaves)
    groups = [leaves] if total <= _SHARD_BYTES else [[leaf] for leaf in leaves]

    def tensors_of(path: tuple, leaf: jax.Array) -> dict[str, np.ndarray]:
        weight = np.asarray(read(leaf_name(path)) if read else leaf)
        arrays = [layer.T for layer in weight] if _is_stacked(path) else [weight]
        return dict(zip(_tensor_names(path, card.architecture), arrays, strict=True))

    weight_map: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        file = "model.safetensors" if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        tensors: dict[str, np.ndarray] = {}
        for path, leaf in group:
            tensors |= tensors_of(path, leaf)
        write_tensors(folder / file, tensors, dtype)
        weight_map |= dict.fromkeys(tensors, file)
    if len(groups) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_card(folder: Path, card: ModelCard, dtype: str) -> None:
    """Writes the config and the tokenizer as transformers 4 spells them, which 5 reads too.

    Given the spelling of 5, version 4 would silently take a default rope_theta.
    """
    folder.mkdir(parents=True, exist_ok=True)
    card.save(folder)
    config, tokenizer = (json.loads((folder / name).read_bytes()) for name in _CONFIG_FILES)
    rope = config.pop("rope_parameters")
    config |= {"dtype": dtype, "torch_dtype": dtype, "rope_theta": rope.pop("rope_theta")}
    config["rope_scaling"] = rope if card.architecture.rope_scaling else None
    if isinstance(tokenizer.get("extra_special_tokens"), list):
        tokenizer["additional_special_tokens"] = tokenizer.pop("extra_special_tokens")
    # This class takes tokenizer.json as it is. The others rebuild parts of it, and differently in each version.
    tokenizer |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    for name in ("backend", "is_local", "local_files_only"):
        tokenizer.pop(name, None)
    tokenizer["add_prefix_space"] = bool(tokenizer.get("add_prefix_space"))
    for name, content in zip(_CONFIG_FILES, (config, tokenizer), strict=True):
        (folder / name).write_text(json.dumps(content, indent=2, sort_keys=True))


def write_tensors(file: Path, tensors: Mapping[str, np.ndarray], dtype: str) -> None:
    """Writes a safetensors file into a folder that already has its card."""
    arrays = {name: np.ascontiguousarray(tensor, dtype) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(arrays, file, metadata={"format": "pt"})
    shutil.copymode(file.with_name("tokenizer_config.json"), file)  # safetensors lets only the owner read


def layer_tensor_name(layer: int, name: str) -> str:
    return f"model.layers.{layer}.{_LAYER_NAMES[name]}"


def _is_stacked(path: tuple) -> bool:
    """Returns whether the weight has a leading axis of layers."""
    return leaf_name(path).startswith("layers/")


def _tensor_names(path: tuple, architecture: Architecture) -> list[str]:
    name = leaf_name(path).rpartition("/")[2]
    if _is_stacked(path):
        return [layer_tensor_name(layer, name) for layer in range(architecture.layers)]
    if name == "final_norm":
        return ["model.norm.weight"]
    return [EMBEDDING if name == "embedding" or architecture.tied_head else HEAD]
