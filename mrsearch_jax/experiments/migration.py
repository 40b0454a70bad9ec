"""Takes a run of a sweep folder of format 1 into the present format. Each run passes through here once.

Such a folder's names may say nothing of files' contents, code or retrievers. So a run is taken up only if its own
records show that it is the one that is asked for.
"""

from pathlib import Path
from typing import Any

from etils import epath

from mrsearch_jax.config.fields import SPECS, Config, flatten, listed, spec_of
from mrsearch_jax.config.resolver import resolve
from mrsearch_jax.config.saving import as_json, from_json, users_parts, with_absolute_paths
from mrsearch_jax.data.layouts import split_source
from mrsearch_jax.experiments.naming import may_read_steps
from mrsearch_jax.schema import Affects
from mrsearch_jax.search.folder import STAMP
from mrsearch_jax.workdir import format2_digest
from mrsearch_jax.workdir.formats import read_run


def is_run_of(workdir: epath.Path, config: Config, affects: Affects) -> bool:
    """Returns whether `workdir` agrees with `config` in all that has these effects, and no input is newer than it."""
    run, config = read_run(workdir), with_absolute_paths(config)
    before, now = _fields(run), dict(flatten(as_json(config)))
    if (start := Path(before["model"])).parent.name == "warm-starts":
        if not (warm_start := workdir.parent / "warm-starts" / start.name).exists():
            return False
        before |= {name: _fields(read_run(warm_start))[name] for name in ("model", "warm_start.steps")}
    if "://" in before["search"] and config.search_name in (before["search"], before["search_name"]):
        before["search"] = now["search"]  # the same server, wherever it is now
    written = (workdir / "run.json").stat().mtime
    for name in (name for name in before | now if spec_of(name).affects & affects):
        if spec_of(name).file or spec_of(name).parts is not None:
            old, new = _files(name, before[name]), _files(name, now[name])
            has_moved = [file.name for file in old] == [file.name for file in new] and not any(map(Path.exists, old))
            if before[name] != now[name] and not (has_moved and old and all(map(Path.is_absolute, old))):
                return False
            stamped = [file / STAMP if name == "search" else file for file in new]
            if any(file.exists() and int(file.stat().st_mtime) > written for file in stamped):
                return False
        elif before.get(name) != now.get(name):
            return False
    return _has_same_code(run, config)


def _fields(run: dict[str, Any]) -> dict[str, Any]:
    return dict(flatten(as_json(with_absolute_paths(from_json(run["config"])))))


def _files(name: str, value: str) -> list[Path]:
    items = listed(value) if SPECS[name].several else [value]
    return [
        Path(item.partition(".py:")[0] + ".py" if ".py:" in item else split_source(item)[0]) for item in items if item
    ]


def _has_same_code(run: dict[str, Any], config: Config) -> bool:
    """The digests of then missed the values that an object holds, and a schedule that reads `steps`."""
    if not (parts := users_parts(config)):
        return True
    if may_read_steps(config) or not all(isinstance(spec, str) for _, spec in parts):
        return False
    digests = {format2_digest.code_digest(resolve(name, spec, {}).value) for name, spec in parts}
    return digests.issuperset(run.get("code", {}).values())
