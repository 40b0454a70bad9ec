"""A run's policy as a Hugging Face folder, or as a PEFT adapter."""

import copy
import dataclasses
import functools
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from mrsearch_jax.agents.chat import Chat
from mrsearch_jax.config.fields import Config
from mrsearch_jax.config.saving import from_json
from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.export.model_card import readme
from mrsearch_jax.model.sharding import leaf_name, with_shardings
from mrsearch_jax.pretrained.hugging_face import ModelCard, find_folder, weight_reader, write_model
from mrsearch_jax.pretrained.peft import write_adapters
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.paths import writing
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.formats import read_metrics
from mrsearch_jax.workdir.models import Model

_SAMPLING = ("do_sample", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "_from_model_config")


def export(workdir: str, out: Path, dtype: str = "float32", adapter: bool = False) -> None:
    if not (checkpoint := Workdir.find_checkpoint(workdir)):
        raise UserError(f"{workdir} is neither a run's workdir nor one of its checkpoints")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not empty: name a new folder")
    run, step = checkpoint
    config = from_json(run.read()["config"]).to_dict()
    config["prompts"] |= run.read()["config"].get("prompts", {})  # as they were written
    if adapter and not config["lora"]["rank"]:
        raise UserError(f"{workdir} was trained without LoRA, so it has no adapter: leave out --adapter")
    jax.config.update("jax_platforms", "cpu")  # so that one host of a slice can do it, also while the run has the chips
    model = Model(workdir, Config())
    card = as_trained(model.card, config)
    base = (_unchanged_source(config, model) or str(out.absolute() / "base")) if adapter else ""
    text = readme(
        config,
        step,
        rows=read_metrics(run.path)[0],
        stops=run.read().get("stops"),
        tool_schemas=run.read().get("tools"),
        end_tokens=card.tokenizer.convert_ids_to_tokens(card.generation["eos_token_id"]),
        hub_id=config["model"] if _is_hub_id(config["model"]) else "",
        adapter_base=base and (base if _is_hub_id(base) else Path(base).name),
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    with writing(out), tempfile.TemporaryDirectory(dir=out.parent) as scratch:  # half a model never has the final name
        folder = Path(scratch, "model")
        if adapter:
            _write_adapter(folder, model, card, config, base, dtype)
        else:
            write_model(folder, card, model.abstract, model.load_weight, dtype)
        (folder / "README.md").write_text(text, encoding="utf-8", errors="backslashreplace")
        folder.replace(out)


def as_trained(card: ModelCard, config: Mapping[str, Any]) -> ModelCard:
    """Returns the card with the run's chat template and end tokens, and the sampling of its evaluations."""
    chat = Chat(card.tokenizer, card.end_tokens, **config["chat"])
    tokenizer = copy.copy(card.tokenizer)
    tokenizer.chat_template = chat.template
    generation = {name: value for name, value in card.generation.items() if name not in _SAMPLING}
    sampling = config["eval_sampling"]
    generation |= {"do_sample": True, **sampling} if sampling["temperature"] else {"do_sample": False}
    generation["eos_token_id"] = sorted(chat.end_tokens)
    return dataclasses.replace(card, tokenizer=tokenizer, generation=generation)


def _is_hub_id(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", model))  # a run stores a local path as an absolute one


def _unchanged_source(config: Mapping[str, Any], model: Model) -> str:
    """Returns the model that the run began with, if PEFT can load it and the adapters are all that was trained."""
    source = config["model"]
    is_folder = Path(source).is_absolute() and Path(source, "config.json").is_file()
    if config["warm_start"]["steps"] or not (is_folder or _is_hub_id(source)):
        return ""
    if not _holds_frozen_weights(source, model):  # it has changed, or the run is a fork of one that trained them
        progress.warn(f"{source} does not hold the weights beneath the adapter, so the export has its own copy")
        return ""
    return source


def _holds_frozen_weights(source: str, model: Model) -> bool:
    leaves = jax.tree.leaves_with_path(model.abstract)
    try:
        there = weight_reader(find_folder(source, weights=True), model.abstract)
        return all(np.array_equal(there(path, leaf), _stored(model, leaf_name(path), leaf)) for path, leaf in leaves)
    except (UserError, Outage):
        return False


def _stored(model: Model, name: str, like: Any) -> Any:
    """Returns a part of the checkpoint's policy, with nothing merged into it."""
    return model.restore({"policy": {"weights": {name: like}}})["policy"]["weights"][name]


def _write_adapter(
    folder: Path, model: Model, card: ModelCard, config: Mapping[str, Any], base: str, dtype: str
) -> None:
    rank = config["lora"]["rank"]
    alpha = config["lora"]["alpha"]
    stored = functools.partial(_stored, model)
    shapes = jax.eval_shape(lambda plain: plain.with_adapters(rank, alpha, nnx.Rngs(0)), model.abstract)
    write_adapters(folder, card, stored("adapters", with_shardings(shapes, model.mesh).adapters), alpha, base, dtype)
    if base != config["model"]:
        leaves = {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(model.abstract)}
        write_model(folder / "base", card, model.abstract, lambda name: stored(name, leaves[name]), dtype)
