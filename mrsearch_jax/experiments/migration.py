"""Takes the runs of an earlier sweep folder into the present format. Each run passes through here once.

Format 1's names may say nothing of files' contents, and format 2's have digests of the user's code that this release
cannot compute. So such a run is taken up only if its own records show that it is the one that is asked for.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from mrsearch_jax.config.fields import SPECS, Config, flatten, listed, spec_of
from mrsearch_jax.config.saving import as_json, from_json, is_code, lost_option, users_parts, with_absolute_paths
from mrsearch_jax.data.layouts import split_source
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import progress
from mrsearch_jax.schema import Affects
from mrsearch_jax.search.folder import STAMP
from mrsearch_jax.workdir.formats import read_metrics, read_run


def unnamed_runs(folder: epath.Path, stored: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """Returns the runs that cannot be found by their names, in the order in which the sweep planned them."""
    if stored["format"] == 1:
        return [name for name in names if (folder / name / "run.json").exists()]

    def has_users_code(name: str) -> bool:
        config = from_json(read_run(folder / name)["config"])
        return bool(users_parts(config) or lost_option(config))

    begun = [name for name in stored["runs"].values() if (folder / name / "run.json").exists()]
    return [*stored.get("from_format_1", []), *filter(has_users_code, begun)]


def is_finished(workdir: epath.Path, run: Mapping[str, Any]) -> bool:
    """Returns whether a run from before format 5, which does not say so itself, has ended."""
    steps = run["config"]["steps"]
    rows = [row for row in read_metrics(workdir)[0] if row["step"] == steps]
    is_logged = any("eval/em" in row for row in rows) if run.get("held_out") else bool(rows) or not steps
    checkpoint = workdir / "checkpoints" / str(steps)
    signs = [checkpoint / "checksums.json", checkpoint / "commit_success.txt", workdir / "eval" / "results.json"]
    return is_logged and (any(sign.exists() for sign in signs) or (run["format"] == 1 and checkpoint.exists()))


def find_run(folder: epath.Path, names: Sequence[str], config: Config, affects: Affects) -> str | None:
    """Returns the first of the named runs that agrees with `config` in all that has these effects."""
    if not (name := next((name for name in names if _is_run_of(folder / name, config, affects)), None)):
        return None
    parts = [field for field, _ in users_parts(config) if spec_of(field).affects & affects]
    if parts or lost_option(from_json(as_json(config))):
        what = f"config.{parts[0]}" if parts else "an option"
        if not config.allow_code_change:
            raise UserError(
                f"{folder / name} is from a release that did not record the code of {what}. If that code is as it "
                "was, run the sweep once with allow_code_change=true among its changes. Or choose a new folder"
            )
        progress.warn(f"{folder / name} is taken to be the run of {what} as it is now")
    return name


def _is_run_of(workdir: epath.Path, config: Config, affects: Affects) -> bool:
    """Returns whether the stored config is the same, and none of its data is newer than the run."""
    before = _fields(read_run(workdir))
    now = dict(flatten(as_json(with_absolute_paths(config))))
    if (start := Path(before["model"])).parent.name == "warm-starts":
        if not (warm_start := workdir.parent / "warm-starts" / start.name).exists():
            return False
        before |= {name: _fields(read_run(warm_start))[name] for name in ("model", "warm_start.steps")}
    if "://" in before["search"] and config.search_name in (before["search"], before["search_name"]):
        before["search"] = now["search"]  # the same server, wherever it is now
    written = (workdir / "run.json").stat().mtime
    return all(
        _is_same(name, before.get(name), now.get(name), written)
        for name in before | now
        if spec_of(name).affects & affects
    )


def _is_same(name: str, before: Any, now: Any, written: int) -> bool:
    if name in SPECS and is_code(name, before) and is_code(name, now):
        return _part_names(before) == _part_names(now)
    if not spec_of(name).file:
        return before == now
    old = _files(name, before)
    new = _files(name, now)
    has_moved = [file.name for file in old] == [file.name for file in new] and not any(map(Path.exists, old))
    if before != now and not (has_moved and old and all(map(Path.is_absolute, old))):
        return False
    stamped = [file / STAMP if name == "search" else file for file in new]
    return not any(file.exists() and int(file.stat().st_mtime) > written for file in stamped)


def _part_names(saved: str) -> list[str]:
    return [Path(part).name for part in saved.split(",")]


def _fields(run: Mapping[str, Any]) -> dict[str, Any]:
    return dict(flatten(as_json(with_absolute_paths(from_json(run["config"])))))


def _files(name: str, value: str) -> list[Path]:
    items = listed(value) if SPECS[name].several else [value]
    return [Path(split_source(item)[0]) for item in items if item]
