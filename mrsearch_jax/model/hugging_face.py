"""Reading and writing Hugging Face model folders."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from mrsearch_jax.errors import UserError
from mrsearch_jax.model.architecture import Architecture, check_supported
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.sharding import leaf_name
from mrsearch_jax.paths import expand_home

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
    """A local folder as it is; a hub id after downloading its small files, and its weights if asked."""
    from huggingface_hub import snapshot_download

    if (folder := expand_home(model)).is_dir():
        return folder
    patterns = ["*.json", "*.txt", "*.jinja", "tokenizer.model", *(["model*.safetensors"] if weights else [])]
    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the hub client's errors share no narrower base
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"model {model!r} is not a folder, and the hub did not supply it: {reason}") from error


def read_card(folder: Path) -> ModelCard:
    from transformers import AutoConfig, AutoTokenizer

    try:
        check_supported(json.loads((folder / "config.json").read_bytes()))
        generation = folder / "generation_config.json"
        card = ModelCard(
            AutoConfig.from_pretrained(folder),
            AutoTokenizer.from_pretrained(folder),
            json.loads(generation.read_bytes()) if generation.exists() else {},
        )
        if len(card.tokenizer) < 256:  # transformers makes up an empty tokenizer where it finds no files
            raise UserError("it has no tokenizer files")
        return card
    except Exception as error:
        raise UserError(f"cannot use the model in {folder}: {error}") from error


def read_weights(folder: Path, like: Decoder) -> Decoder:
    """Fills an abstract decoder, one weight at a time. A host reads and holds only its own devices' part of each."""
    index = folder / "model.safetensors.index.json"
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        opened = [safetensors.safe_open(folder / name, "numpy") for name in sorted(names)]
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise UserError(f"cannot read the safetensors weights in {folder}: {error}") from error
    files = {name: file for file in opened for name in file.keys()}  # noqa: SIM118 (not a dict)

    def tensor(name: str, shape: tuple[int, ...]) -> Any:
        """Not yet read."""
        if name not in files:
            raise UserError(f"the weights in {folder} lack {name}")
        stored = files[name].get_slice(name)
        if (found := tuple(stored.get_shape())) != shape:
            raise UserError(f"{name} in {folder} has shape {found}, but config.json implies {shape}")
        return stored

    def load(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        stacked, names = _is_stacked(path), _tensor_names(path, like.architecture)
        tensors = [tensor(name, leaf.shape[:0:-1] if stacked else leaf.shape) for name in names]

        def read(part: Any) -> np.ndarray:
            if not stacked:
                return tensors[0][part].astype(np.float32)
            array = np.empty(leaf.sharding.shard_shape(leaf.shape), np.float32)
            for layer, stored in enumerate(tensors):
                array[layer] = stored[part[:0:-1]].T
            return array

        # Waiting frees the host's copy before the next weight is read.
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, read).block_until_ready()

    return jax.tree.map_with_path(load, like)


def write_model(
    folder: Path, card: ModelCard, decoder: Decoder, read: Callable[[str], jax.Array] | None = None
) -> None:
    """In float32, since bfloat16 would round away most of what RL at a small learning rate has changed.

    With `read`, which gives a weight by its name, the decoder may be abstract, and a large one is never held whole.
    """
    folder.mkdir(parents=True, exist_ok=True)
    card.config.dtype = "float32"
    card.save(folder)
    leaves = jax.tree.leaves_with_path(decoder)
    total = sum(4 * leaf.size for _, leaf in leaves)
    groups = [leaves] if total <= _SHARD_BYTES else [[leaf] for leaf in leaves]

    def tensors_of(path: tuple, leaf: jax.Array) -> dict[str, np.ndarray]:
        weight = np.asarray(read(leaf_name(path)) if read else leaf)
        arrays = [layer.T for layer in weight] if _is_stacked(path) else [weight]
        return dict(zip(_tensor_names(path, card.architecture), map(np.ascontiguousarray, arrays), strict=True))

    weight_map: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        file = "model.safetensors" if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        tensors: dict[str, np.ndarray] = {}
        for path, leaf in group:
            tensors |= tensors_of(path, leaf)
        safetensors.numpy.save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    if len(groups) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _is_stacked(path: tuple) -> bool:
    return leaf_name(path).startswith("layers/")


def _tensor_names(path: tuple, architecture: Architecture) -> list[str]:
    name = leaf_name(path).rpartition("/")[2]
    if _is_stacked(path):
        return [f"model.layers.{layer}.{_LAYER_NAMES[name]}" for layer in range(architecture.layers)]
    if name == "final_norm":
        return ["model.norm.weight"]
    return ["model.embed_tokens.weight" if name == "embedding" or architecture.tied_head else "lm_head.weight"]
