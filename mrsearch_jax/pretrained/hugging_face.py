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
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.families import FAMILIES
from mrsearch_jax.model.layers import Weight
from mrsearch_jax.model.sharding import leaf_name
from mrsearch_jax.pretrained.stored_tensors import (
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

PUBLISHED = {name: shape for family in FAMILIES for name, shape in family.published().items()}

_FAMILY_OF = {model_type: family for family in FAMILIES for model_type in family.model_types}
_SHARD_BYTES = 4 * 10**9
_CONFIG_FILES = ("config.json", "tokenizer_config.json")
_PROCESSOR_FILES = "*processor_config.json"  # how a vision-language model reads images and videos
_UNTRAINED_FILE = "untrained.safetensors"


@dataclass(frozen=True)
class ModelCard:
    """All of a model but its decoder's weights."""

    config: Any  # a transformers config
    tokenizer: Any
    generation: dict[str, Any]  # generation_config.json
    folder: Path | None = None  # that it was read from

    @functools.cached_property
    def architecture(self) -> Architecture:
        return _FAMILY_OF[self.config.model_type].from_hugging_face(self.config.to_dict(), len(self.tokenizer))

    @property
    def end_tokens(self) -> list[int]:
        named = (self.config.get_text_config().eos_token_id, self.generation.get("eos_token_id"))
        return [int(token) for tokens in named if tokens is not None for token in np.ravel(tokens)]

    @property
    def is_nested(self) -> bool:
        """Whether the decoder is the text model of a vision-language model."""
        return self.config.get_text_config() is not self.config

    def stored_name(self, plain_name: str) -> str:
        """Returns the name that one of the decoder's tensors has in this model's class."""
        return plain_name.replace("model.", "model.language_model.", 1) if self.is_nested else plain_name

    def untrained_tensors(self) -> dict[str, np.ndarray]:
        """Returns the tensors beside the decoder's, such as a vision tower's. An export holds them as they came."""
        modules = tuple(f"{module}." for module in self.architecture.untrained_modules)
        if not (modules and self.folder):
            return {}
        if (self.folder / _UNTRAINED_FILE).exists():
            return safetensors.numpy.load_file(self.folder / _UNTRAINED_FILE)
        tensors = _tensors(self.folder, type(self.architecture))
        return {name: tensor.whole() for name, tensor in tensors.items() if name.startswith(modules)}

    def save(self, folder: Path) -> None:
        """Writes all that an export needs beside a checkpoint, so that it does not depend on the model's source."""
        self.save_settings(folder)
        if self.architecture.untrained_modules:
            write_tensors(folder / _UNTRAINED_FILE, self.untrained_tensors())

    def save_settings(self, folder: Path) -> None:
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self.generation:
            (folder / "generation_config.json").write_text(json.dumps(self.generation, indent=2))
        if self.is_nested and self.folder:
            for file in _base_of(self.folder).glob(_PROCESSOR_FILES):
                shutil.copyfile(file, folder / file.name)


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


def _tensors(folder: Path, family: type[Architecture]) -> dict[str, Tensor]:
    return open_tensors(_base_of(folder), find_adapter(folder), family.untrained_modules)


def _read_config(folder: Path) -> tuple[type[Architecture], Any]:
    """Returns a folder's family and its transformers config, unless the decoder would compute that model wrongly."""
    from transformers import AutoConfig

    settings = json.loads((folder / "config.json").read_bytes())
    model_type = settings.get("model_type")
    if model_type not in _FAMILY_OF:
        kind = ", a mixture of experts," if "_moe" in str(model_type) else ""
        names = ", ".join(family.model_types[0] for family in FAMILIES)
        raise UserError(f"model_type {model_type!r}{kind} is not supported: only these are: {names}")
    _FAMILY_OF[model_type].check_settings(settings)
    config = AutoConfig.from_pretrained(folder)
    _tie_head(config, config.tie_word_embeddings or config.get_text_config().tie_word_embeddings)
    return _FAMILY_OF[model_type], config


def _tie_head(config: Any, is_tied: bool) -> None:
    """A vision-language model has this setting twice, and each of its classes reads another."""
    config.tie_word_embeddings = is_tied
    config.get_text_config().tie_word_embeddings = is_tied


def read_shapes(model: str) -> Architecture:
    """Returns the shapes of a folder, a published model or a hub id. It reads no tokenizer, so spare rows may count."""
    folder = expand_home(model)
    if not folder.is_dir():
        if model in PUBLISHED:
            return PUBLISHED[model]
        folder = hub.download(model, ["config.json"])
    try:
        family, config = _read_config(folder)
        return family.from_hugging_face(config.to_dict())
    except Exception as error:  # transformers raises many kinds
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot read the config.json of model {model!r}: {reason}") from error


def read_card(folder: Path) -> ModelCard:
    """Returns all but the weights. If they are there too, they decide whether the head is tied."""
    from transformers import AutoTokenizer

    try:
        base = _base_of(folder)
        family, config = _read_config(base)
        if config.tie_word_embeddings and any(base.glob("model*.safetensors")):
            _tie_head(config, not has_own_head(_tensors(folder, family)))
        generation = next(filter(Path.exists, (place / "generation_config.json" for place in (folder, base))), None)
        card = ModelCard(
            config,
            AutoTokenizer.from_pretrained(folder if (folder / "tokenizer_config.json").exists() else base),
            json.loads(generation.read_bytes()) if generation else {},
            folder,
        )
        if len(card.tokenizer) < 256:  # transformers makes up an empty tokenizer where it finds no files
            raise UserError("it has no tokenizer files")
        return card
    except Exception as error:
        raise UserError(f"cannot use the model in {folder}: {error}") from error


def read_weights(folder: Path, like: Decoder) -> Decoder:
    """Fills an abstract decoder, one weight at a time. A host holds only its own devices' part of each."""
    return jax.tree.map_with_path(weight_reader(folder, like), like)


def weight_reader(folder: Path, like: Decoder) -> Callable[[tuple, jax.ShapeDtypeStruct], jax.Array]:
    """Returns a function that reads one weight, given its path and its leaf in `like`."""
    stored = _tensors(folder, type(like.architecture))
    if like.architecture.tied_head and HEAD in stored:  # of two tied tensors, a file may keep either
        stored.setdefault(EMBEDDING, stored[HEAD])

    def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in stored:
            raise UserError(f"the weights in {folder} lack {name}")
        if stored[name].shape != shape:
            raise UserError(f"{name} in {folder} has shape {stored[name].shape}, but config.json implies {shape}")
        return stored[name]

    def load(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        weight, names = _tensors_of_leaf(path, like.architecture)
        tensors = [tensor(name, _tensor_shape(weight) if weight else leaf.shape) for name in names]

        def read(part: Any) -> np.ndarray:
            if not weight:
                return tensors[0].read(part).astype(np.float32)
            array = np.empty(leaf.sharding.shard_shape(leaf.shape), np.float32)
            for period, of_layer in enumerate(tensors):
                array[period] = _from_tensor(weight, of_layer, part[1:])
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

    def tensors_of(path: tuple, leaf: jax.Array) -> dict[str, np.ndarray]:
        weight, names = _tensors_of_leaf(path, card.architecture)
        whole = np.asarray(read(leaf_name(path)) if read else leaf, dtype)
        arrays = [_as_tensor(weight, layer) for layer in whole] if weight else [whole]
        return dict(zip(map(card.stored_name, names), arrays, strict=True))

    leaves = jax.tree.leaves_with_path(decoder)
    parts: list[Callable[[], dict[str, np.ndarray]]] = [functools.partial(tensors_of, *leaf) for leaf in leaves]
    total = np.dtype(dtype).itemsize * sum(leaf.size for _, leaf in leaves)
    if untrained := card.untrained_tensors():
        parts.append(lambda: untrained)
        total += sum(array.nbytes for array in untrained.values())
    if total <= _SHARD_BYTES:
        write_tensors(folder / "model.safetensors", {name: x for part in parts for name, x in part().items()})
        return

    weight_map: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        file = f"model-{number:05d}-of-{len(parts):05d}.safetensors"
        tensors = part()
        write_tensors(folder / file, tensors)
        weight_map |= dict.fromkeys(tensors, file)
        del tensors  # before the next are read
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_card(folder: Path, card: ModelCard, dtype: str) -> None:
    """Writes the config and the tokenizer as transformers 4 spells them, which 5 reads too.

    Given the spelling of 5, version 4 would silently take a default rope_theta.
    """
    folder.mkdir(parents=True, exist_ok=True)
    card.save_settings(folder)
    config, tokenizer = (json.loads((folder / name).read_bytes()) for name in _CONFIG_FILES)
    for settings in (config, config.get("text_config", {})):
        settings |= {"dtype": dtype, "torch_dtype": dtype}
    if card.architecture.is_known_to_transformers_4:
        rope = config.pop("rope_parameters")
        config["rope_theta"] = rope.pop("rope_theta")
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


def write_tensors(file: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes a safetensors file into a folder that already has its tokenizer."""
    arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(arrays, file, metadata={"format": "pt"})
    shutil.copymode(file.with_name("tokenizer_config.json"), file)  # safetensors lets only the owner read


def layer_tensors(architecture: Architecture, place: int, name: str) -> tuple[Weight, list[str]]:
    """Returns a weight of the block at that place in the period, and the plain name of its tensor in each period."""
    weight = architecture.period[place].weights(architecture)[name]
    layers = range(place, architecture.layers, len(architecture.period))
    return weight, [f"model.layers.{layer}.{weight.tensor}" for layer in layers]


def _tensors_of_leaf(path: tuple, architecture: Architecture) -> tuple[Weight | None, list[str]]:
    """Returns what `layer_tensors` does. A leaf outside the layers has no `Weight`, and is its one tensor as it is."""
    match leaf_name(path).split("/"):
        case ["layers", name]:
            return layer_tensors(architecture, 0, name)
        case ["layers", block, name]:
            return layer_tensors(architecture, int(block.removeprefix("block_")), name)
        case ["head", "final_norm"]:
            return None, ["model.norm.weight"]
        case ["head", "unembedding"] if not architecture.tied_head:
            return None, [HEAD]
    return None, [EMBEDDING]


def _tensor_shape(weight: Weight) -> tuple[int, ...]:
    return weight.tensor_shape or weight.shape[::-1]


def _from_tensor(weight: Weight, tensor: Tensor, part: tuple[slice, ...]) -> np.ndarray:
    """Returns a part of one layer's weight. Only that part is read, unless the tensor is laid out otherwise."""
    if weight.tensor_rows is None and weight.tensor_shape is None:
        return tensor.read(part[::-1]).T
    rows = slice(None) if weight.tensor_rows is None else weight.tensor_rows
    return tensor.whole().reshape(weight.shape[::-1])[rows].T[part]


def _as_tensor(weight: Weight, of_layer: np.ndarray) -> np.ndarray:
    return weight.as_tensor_rows(of_layer).reshape(_tensor_shape(weight))
