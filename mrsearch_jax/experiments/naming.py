"""The name of a run's folder in a sweep: a digest of the fields that can change its result, and of no others.

Files count by their content, so they may move. Settings that change results only by rounding, those of `engine` and
`mesh`, do not count. Nor does the user's code, which the sweep's folder records and compares by itself.
"""

import re
from pathlib import Path, PurePath
from typing import Any

from mrsearch_jax.config import load_config
from mrsearch_jax.config.contents import source_digest
from mrsearch_jax.config.fields import SPECS, AnyConfig, Config, flatten, is_own_retriever, listed, spec_of
from mrsearch_jax.config.resolver import resolve
from mrsearch_jax.config.saving import as_json, is_code, users_parts
from mrsearch_jax.data import dataset_name
from mrsearch_jax.runtime.redaction import redacted
from mrsearch_jax.schema import MODEL, RESULTS, WARM_START, Affects
from mrsearch_jax.search.folder import Folder
from mrsearch_jax.search.spec import parse_spec

START = MODEL | WARM_START  # what makes the weights that RL starts from
_TRACED = ("credit.estimator", "ppo.loss", "optimizer.name", "optimizer.schedule")
_YOURS = "yours"  # stands for a part of the user's


def run_fields(config: Config) -> dict[str, Any]:
    """Returns what names a run. That leaves out its steps, if a longer run can continue a shorter one."""
    return {name: value for name, value in identity(config).items() if name != "steps" or may_read_steps(config)}


def warm_start_fields(config: Config) -> dict[str, Any]:
    """Returns what names a warm start, which many runs may share."""
    fields = identity(config, START)
    if config.warm_start.episodes:
        fields.pop("episodes", None)
    elif config.env.name and config.eval_episodes:  # a single-episode baseline is shown as many as it is tested on
        fields["eval_episodes"] = config.eval_episodes
    reads_options = "world" in fields or any(SPECS[name].affects & START for name, _ in users_parts(config))
    return {name: value for name, value in fields.items() if reads_options or not name.startswith("options.")}


def may_read_steps(config: Config) -> bool:
    """Returns whether the compiled step may depend on `config.steps`. The user's parts in it get the whole config."""
    traced = [(name, resolve(name, spec, {})) for name, spec in users_parts(config) if name in _TRACED]
    return config.schedule_spans_steps or any(
        "config" in part.parameters or not name.startswith("optimizer.") for name, part in traced
    )


def identity(config: Config, affects: Affects = RESULTS) -> dict[str, Any]:
    """Returns the fields with these effects, without defaults, so that a later release's field renames nothing."""
    fields = {k: v for k, v in changes(config, Config()).items() if spec_of(k).affects & affects}
    if not is_own_retriever(config.search):
        fields.pop("search", None)  # it counts by what it holds, as `_retriever` says
    fields = {name: value for name, value in fields.items() if name.partition(".")[0] != "search_options"}
    for name in fields:
        if (spec := spec_of(name)).file or spec.parts is not None:
            fields[name] = [_digest(name, item) for item in (listed(config[name]) if spec.several else [config[name]])]
    if "data.eval" in fields:  # their names head the scores
        fields["data.eval"] += [
            dataset_name(each) for each in listed(config.data.eval) if not each.startswith("world:")
        ]
    return fields | _retriever(config)


def changes(config: AnyConfig, base: AnyConfig) -> dict[str, Any]:
    """Returns the fields in which `config` differs from `base`, as JSON."""
    before = dict(flatten(as_json(base)))
    return {name: value for name, value in flatten(as_json(config)) if name not in before or value != before[name]}


def label(name: str, config: Config, affects: Affects) -> str:
    """Returns a name for people: that of the config, and what the run changes in it that has these effects."""
    base = re.sub(r":\w+$", "", name)
    shown = {k: v for k, v in changes(config, load_config(base)).items() if spec_of(k).affects & affects}
    words = [f"{field.rpartition('.')[2]}={value}" for field, value in redacted(shown).items() if field != "steps"]
    return "-".join([PurePath(base).stem, *(word for word in words if re.fullmatch(r"[\w=.+-]{1,30}", word))])[:120]


def _digest(name: str, value: Any) -> str:
    if is_code(name, value):
        return _YOURS
    return value if value in (SPECS[name].parts or ("",)) else source_digest(value)


def _retriever(config: Config) -> dict[str, Any]:
    if is_own_retriever(config.search):
        return {}
    encoder = config.search_options.encoder
    place = parse_spec(config.search) if config.search else None
    found: dict[str, Any] = {"encoder": encoder and source_digest(encoder), "shards": config.search_options.shards - 1}
    found |= {name: value for name, value in changes(config, Config()).items() if _is_other_ranking_option(name)}
    if config.search_name or not isinstance(place, Path):
        found["server"] = config.search_name or config.search
    elif stamp := Folder(place).read_stamp():
        found["encoder"] = found["encoder"] or stamp.encoder
        found["index"] = not config.data.corpus and stamp.digest  # else it is built from that corpus, or refused
    elif not config.data.corpus:
        found["index"] = str(place.absolute())
    return {f"retriever {name}": value for name, value in found.items() if value}


def _is_other_ranking_option(name: str) -> bool:
    return (
        name.startswith("search_options.") and bool(SPECS[name].affects & RESULTS) and name != "search_options.encoder"
    )
