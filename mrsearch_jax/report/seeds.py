"""Finds the runs, and the evaluations, that are one method's seeds."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from mrsearch_jax.errors import UserError
from mrsearch_jax.report.sources import Source, flat_settings
from mrsearch_jax.workdir.formats import read_run

_MAX_NAME = 60  # characters of settings; a method that needs more goes by its folders' names


@dataclass
class Method:
    name: str
    sources: list[Source]


def find_methods(sources: Sequence[Source]) -> list[Method]:
    """Every source is in one. Where a seed repeats, something unrecorded differs, so each source stands alone."""
    runs = {source.name: _without_seed(source) for source in sources if source.is_run}
    alike: dict[Hashable, list[Source]] = defaultdict(list)
    for source in sources:
        alike[_identity(source, runs)].append(source)
    methods = []
    for group in alike.values():
        seeds = {_seed(source, sources) for source in group}
        if len(seeds) == len(group):
            methods.append(Method(_name(group, runs), group))
            continue
        if len(seeds) > 1:
            group[0].notes.append(f"{len(group)} folders share these settings, but a seed repeats: none are averaged.")
        methods += [Method(source.name, [source]) for source in group]
    return methods


def _seed(source: Source, sources: Sequence[Source]) -> str | None:
    """That of the run which made its weights, if any: an evaluation's own may be the same for all of them."""
    run = next((other for other in sources if other.is_run and other.name == source.run), source)
    return source.settings.get("training.seed") or run.settings.get("seed")


def _identity(source: Source, runs: dict[str, dict[str, str]]) -> Hashable:
    if source.is_run:
        return frozenset(runs[source.name].items())
    if source.run is None and not _warm_start(source) and "training.seed" not in source.settings:
        return None, frozenset(item for item in source.settings.items() if item[0] != "seed")
    # Each seed has weights of its own, so what made them is compared instead.
    ignored = {
        "seed",
        "model",
        "weights",
        "training.seed",
        *["training.model"] * bool(source.run or _warm_start(source)),
    }
    own = frozenset(item for item in source.settings.items() if item[0] not in ignored)
    return source.run and (frozenset(runs[source.run].items()), source.name.removeprefix(source.run)), own


def _warm_start(source: Source) -> str | None:
    """The folder, within a sweep's, that its model came from."""
    match = re.search(r"(?:^|/)(warm-starts/[^/]+)", str(json.loads(source.settings.get("model", "null"))))
    return match[1] if match else None


def _without_seed(run: Source) -> dict[str, str]:
    """A sweep has a warm start for each seed, so what that was made from takes the place of its path."""
    settings = {name: value for name, value in run.settings.items() if name != "seed"}
    if not (warm := _warm_start(run)):
        return settings
    try:
        made = flat_settings(read_run(run.folder.parent / warm)["config"])
    except UserError:  # the run was copied without it
        return settings | {"model": "a warm start"}
    return settings | {name: made[name] for name in made if name == "model" or name.startswith("warm_start.")}


def _name(seeds: Sequence[Source], runs: dict[str, dict[str, str]]) -> str:
    """The settings in which their runs differ from the others, or else the names of all of them."""
    first, listed = seeds[0], " + ".join(seed.name for seed in seeds)
    own = runs.get(run := first.name if first.is_run else first.run or "", {})
    name = ", ".join(f"{key}={value}" for key, value in own.items() if any(o.get(key) != value for o in runs.values()))
    if 0 < len(name) <= _MAX_NAME:
        return name + first.name.removeprefix(run)
    return listed if len(seeds) <= 3 else f"{first.name} + ... + {seeds[-1].name}"
