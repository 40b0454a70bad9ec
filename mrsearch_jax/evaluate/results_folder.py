"""The folder that `mrsearch eval --out` writes. An evaluation may have been paid for, so none is ever overwritten."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from mrsearch_jax.agents.trajectory import Trajectory
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.paths import write_atomically, write_together
from mrsearch_jax.workdir.formats import json_lines, read_results

_FILES = ("trajectories.jsonl", "results.json")


def earlier_results(folder: epath.Path) -> dict[str, Any] | None:
    """Returns the results that `folder` holds. Raises if it cannot be written, or if other files are in the way."""
    write_atomically(folder / ".writable", "")
    (folder / ".writable").unlink()
    present = [name for name in _FILES if (folder / name).exists()]
    if not present or ("results.json" not in present and any(folder.glob("unfinished-*"))):
        return None
    try:
        return read_results(folder)
    except UserError as error:
        raise UserError(
            f"{folder / present[-1]} is not from a finished `mrsearch eval`: choose another --out"
        ) from error


def check_same_model(earlier: Mapping[str, Any], now: Mapping[str, Any], folder: epath.Path) -> None:
    """Takes the `settings` of two evaluations. A run that has trained on is still the same model."""
    same_weights = earlier.get("weights") == now["weights"] != "hosted"
    names = {str(settings.get("model")).split("/checkpoints/")[0] for settings in (earlier, now)}
    same_name = earlier.get("model") == now["model"] or (len(names) == 1 and earlier["checkpoint"] == now["checkpoint"])
    if not (same_name or same_weights):
        raise UserError(f"{folder} holds the evaluation of another model, {earlier.get('model')}: choose another --out")


def write(folder: epath.Path, results: Mapping[str, Any], trajectories: Mapping[str, Sequence[Trajectory]]) -> None:
    """An earlier evaluation is first copied to the folder earlier-N inside."""
    if (folder / "results.json").exists():
        kept = next(path for n in itertools.count(1) if not (path := folder / f"earlier-{n}").exists())
        write_together({kept / name: (folder / name).read_bytes() for name in _FILES if (folder / name).exists()})
        progress.note(f"The earlier evaluation is now in {kept}.")
    lines = "".join(json_lines(played, dataset=name) for name, played in trajectories.items())
    write_together(
        {folder / "trajectories.jsonl": lines, folder / "results.json": json.dumps(results, indent=2) + "\n"}
    )
