"""Groups runs, and evaluations, into methods: those that differ only in their seed."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from mrsearch_jax.errors import UserError
from mrsearch_jax.report.sources import Source, flat_settings
from mrsearch_jax.workdir.formats import read_run

_MAX_NAME_CHARACTERS = 60

_Settings = dict[str, str]


@dataclass
class Method:
    name: str | None  # without one, the page lists the names of those of its sources that are ticked
    sources: list[Source]


def find_methods(sources: Sequence[Source]) -> list[Method]:
    """Returns the methods, with every source in one.

    If a seed repeats, then something differs that is not recorded, so each of those sources is a method of its own.
    """
    run_settings = {source.name: _without_seed(source) for source in sources if source.is_run}
    groups: dict[Hashable, list[Source]] = defaultdict(list)
    for source in sources:
        groups[_identity(source, run_settings)].append(source)
    methods = []
    for group in groups.values():
        seeds = {_seed(source, sources) for source in group}
        if len(seeds) == len(group):
            methods.append(Method(_name(group[0], run_settings), group))
            continue
        if len(seeds) > 1:
            group[0].notes.append(f"{len(group)} folders share these settings, but a seed repeats: none are averaged.")
        methods += [Method(None, [source]) for source in group]
    return methods


def _seed(source: Source, sources: Sequence[Source]) -> str | None:
    """Returns the seed of the run that made the source's weights. An evaluation's own may be the same for all runs."""
    run = next((other for other in sources if other.is_run and other.name == source.run), source)
    return source.settings.get("training.seed") or run.settings.get("seed")


def _identity(source: Source, run_settings: dict[str, _Settings]) -> Hashable:
    """Returns a value that two sources share if they differ only in their seeds."""
    if source.is_run:
        return frozenset(run_settings[source.name].items())
    ignored = {"seed"}
    has_own_start = source.run or _warm_start(source)
    if has_own_start or "training.seed" in source.settings:
        # Each seed has weights of its own, so what made the weights is compared instead.
        ignored |= {"model", "weights", "training.seed"}
    if has_own_start:
        ignored.add("training.model")
    own_settings = frozenset(item for item in source.settings.items() if item[0] not in ignored)
    if not source.run:
        return None, own_settings
    return frozenset(run_settings[source.run].items()), source.name.removeprefix(source.run), own_settings


def _warm_start(source: Source) -> str | None:
    """Returns the folder within a sweep that the source's model came from, if it is a warm start."""
    model = str(json.loads(source.settings.get("model", "null")))
    match = re.search(r"(?:^|/)(warm-starts/[^/]+)", model)
    return match[1] if match else None


def _without_seed(run: Source) -> _Settings:
    """Returns a run's other settings. A sweep has a warm start for each seed, so its settings replace its path."""
    settings = {name: value for name, value in run.settings.items() if name != "seed"}
    warm_start = _warm_start(run)
    if not warm_start:
        return settings
    try:
        theirs = flat_settings(read_run(run.folder.parent / warm_start)["config"])
    except UserError:  # the run was copied without it
        return settings | {"model": "a warm start"}
    return settings | {name: theirs[name] for name in theirs if name == "model" or name.startswith("warm_start.")}


def _name(source: Source, run_settings: dict[str, _Settings]) -> str | None:
    """Returns the settings in which the source's run differs from other runs, if they make a short name."""
    run = source.name if source.is_run else source.run or ""
    differences = [
        f"{name}={value}"
        for name, value in run_settings.get(run, {}).items()
        if any(other.get(name) != value for other in run_settings.values())
    ]
    name = ", ".join(differences)
    return name + source.name.removeprefix(run) if 0 < len(name) <= _MAX_NAME_CHARACTERS else None
