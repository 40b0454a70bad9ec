"""The name of a run's folder in a sweep: a digest of all that can change its result, and of nothing else.

Files count by their content and code by its digest, so either may move. Settings that change results only by rounding,
those of `engine` and `mesh`, do not count.
"""

import functools
import hashlib
import json
import re
from pathlib import Path, PurePath
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from mrsearch_jax.config import default_config, load_config
from mrsearch_jax.config.fields import SEAMS, flatten, is_own_retriever, is_traces, listed
from mrsearch_jax.config.resolver import resolve
from mrsearch_jax.config.saving import TINY, as_json
from mrsearch_jax.data import dataset_name
from mrsearch_jax.data.layouts import split_source
from mrsearch_jax.runtime.paths import as_path, expand_home
from mrsearch_jax.search.folder import Folder
from mrsearch_jax.search.spec import parse_spec

# All three hold prefixes of fields.
PLACE = (
    *("search", "engine", "mesh", "checkpoint_every", "keep_checkpoints", "logged_trajectories"),
    *("max_futile_steps", "code_timeout", "allow_code_change", "hosted", "keep_best", "wandb_project"),
)
AFTER_WARM_START = (
    *("steps", "gamma", "group_size", "questions_per_step", "credit", "critic", "lora", "ppo", "sampling"),
    *("optimizer.learning_rate", "data.eval", "env.eval_tasks"),
    *("eval_every", "eval_sampling", "eval_samples", "eval_agreement"),
)
_RL_ONLY = (
    *("reward", "eval_reward", "resample", "silence_may_pay", "reference_model", "judge"),
    *("optimizer.name", "optimizer.schedule", "optimizer.warmup_steps"),
)
_FILES = ("model", "reference_model", "data.train", "data.eval", "data.corpus", "env.catalogue", "env.attributes")
_BLOCK, _BLOCKS = 2**20, 256  # a file of more blocks than this is sampled evenly


def run_name(name: str, config: ConfigDict) -> str:
    """`name` is as --config takes it. Runs that differ only in their steps differ only in the last part."""
    fields = identity(config)
    if config.optimizer.schedule not in ("linear", "cosine"):
        fields.pop("steps", None)
    return f"{label(name, config, (*PLACE, 'steps'))}-{digest(fields)}-{config.steps}"


def warm_start_name(name: str, config: ConfigDict) -> str:
    ignored = [*AFTER_WARM_START, *_RL_ONLY, *["episodes"] * bool(config.warm_start.episodes)]
    fields = identity(config)
    if not fields.keys() & {"world", "agent.name", "agent.tools", "warm_start.teacher", "retriever code"}:
        ignored.append("options")  # nothing in the warm start reads them
    kept = {field: value for field, value in fields.items() if not field.startswith(tuple(ignored))}
    return f"{label(name, config, (*PLACE, *ignored))}-{digest(kept)}"


def identity(config: ConfigDict) -> dict[str, Any]:
    """Defaults are left out, so that a field of a later release renames nothing."""
    fields = changed(config, default_config(), PLACE)
    for field in fields:
        if field in _FILES or (field == "warm_start.teacher" and is_traces(config[field])):
            sources = listed(config[field]) if field in ("data.train", "data.eval") else [config[field]]
            fields[field] = [_source(source) for source in sources]
            if field == "data.eval":  # their names head the scores
                fields[field] += [dataset_name(source) for source in sources if not source.startswith("world:")]
        elif field in SEAMS:
            fields[field] = [
                _code(field, spec) for spec in (listed(config[field]) if field == "agent.tools" else [config[field]])
            ]
    return fields | _retriever(config)


def changed(config: ConfigDict, base: ConfigDict, ignored: tuple[str, ...]) -> dict[str, Any]:
    before = dict(flatten(as_json(base)))
    fields = flatten(as_json(config))
    return {name: value for name, value in fields if value != before.get(name) and not name.startswith(ignored)}


def label(name: str, config: ConfigDict, ignored: tuple[str, ...]) -> str:
    """For people: the config's name, and what the run changes in it."""
    base = re.sub(r":\w+$", "", name)
    words = [
        f"{field.rpartition('.')[2]}={value}" for field, value in changed(config, load_config(base), ignored).items()
    ]
    return "-".join([PurePath(base).stem, *(word for word in words if re.fullmatch(r"[\w=.+-]{1,30}", word))])[:120]


def digest(fields: Any) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:10]


def _code(field: str, spec: Any) -> str:
    return resolve(field, spec, dict.fromkeys(SEAMS[field])).digest or spec


def _retriever(config: ConfigDict) -> dict[str, Any]:
    if is_own_retriever(config.search):
        return {"retriever code": _code("search", config.search)}
    encoder, place = config.search_options.encoder, parse_spec(config.search) if config.search else None
    found: dict[str, Any] = {"encoder": encoder and _source(encoder), "shards": config.search_options.shards - 1}
    if config.search_name:
        found["server"] = config.search_name
    elif not isinstance(place, Path):
        found["server"] = config.search  # what it holds cannot be known, so its address must stand for it
    elif stamp := Folder(place).read_stamp():
        found["encoder"] = found["encoder"] or stamp.encoder
        found["index"] = not config.data.corpus and stamp.digest  # else it is built from that corpus, or refused
    elif not config.data.corpus:
        found["index"] = str(place.absolute())
    return {f"retriever {name}": value for name, value in found.items() if value}


def _source(source: str) -> str:
    """A name that is no file or folder, such as a hub id, stands for itself."""
    place, suffix = split_source(source)
    if place.endswith("/checkpoints/best"):  # it is no folder, and may be any of those beside it
        return _source(place.removesuffix("/best")) + "/best"
    if place == TINY or not (place.startswith("gs://") or expand_home(place).exists()):
        return source
    path = as_path(place)
    if (path / "run.json").is_file() and (path / "checkpoints").is_dir():  # a workdir stands for its last checkpoint
        steps = [each for each in (path / "checkpoints").iterdir() if each.name.isdigit()]
        path = max(steps, key=lambda each: int(each.name), default=path)
    return digest(_content(path)) + suffix


def _content(path: epath.Path) -> Any:
    if (stat := path.stat()).is_directory:
        return {each.name: _content(each) for each in path.iterdir() if not each.name.startswith(".")}
    local = Path(path).stat().st_mtime_ns if "://" not in str(path) else stat.mtime
    return _file_digest(path, stat.length, local)


@functools.lru_cache(maxsize=4096)
def _file_digest(path: epath.Path, length: int, modified: int) -> str:
    found = hashlib.sha256(str(length).encode())
    with path.open("rb") as file:
        for start in range(0, length, max(_BLOCK, length // _BLOCKS)):
            file.seek(start)
            found.update(file.read(_BLOCK))
    return found.hexdigest()
