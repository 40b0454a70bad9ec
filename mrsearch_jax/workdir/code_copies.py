"""The copies of the user's Python files in a workdir's code/, from which a colleague can evaluate the run."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from mrsearch_jax.config.code import File
from mrsearch_jax.config.fields import SPECS, flatten, listed
from mrsearch_jax.config.saving import is_code
from mrsearch_jax.runtime.paths import index_home, is_remote, write_atomically
from mrsearch_jax.runtime.signing import is_signed


def write(workdir: epath.Path, files: Mapping[str, File], resumed_after: int | None) -> None:
    """Stores the files. On a resume, an earlier version of one moves to code-until-STEP/."""
    for name, file in files.items():
        path = workdir / "code" / name
        earlier = path.read_bytes() if path.exists() else None
        if earlier not in (None, file.content) and resumed_after is not None:
            write_atomically(workdir / f"code-until-{resumed_after}" / name, earlier)
        if earlier != file.content:
            write_atomically(path, file.content)


def config_on_copies(workdir: epath.Path, run: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored config, with its parts in the run's own copies. Only a run that is trusted may come here.

    The user's own run goes on using the originals, if the files of its parts are still there.
    """
    config = dict(flatten(run["config"]))
    names = {recorded["path"]: name for name, recorded in run.get("code_files", {}).items()}
    specs = {
        field: listed(value) if SPECS[field].several else [value]
        for field, value in config.items()
        if field in SPECS and SPECS[field].parts is not None
    }
    places = [spec.rpartition(":")[0] for field, each in specs.items() for spec in each if is_code(field, spec)]
    originals_exist = all(Path(place).exists() for place in places if place in names)
    if not (places and names) or (originals_exist and is_signed(run["config"], run.get("signature"))):
        return run["config"]
    folder = _local_folder(workdir, list(names.values()))
    sys.path.insert(0, str(folder))  # for the modules that the parts import

    def on_copy(spec: str) -> str:
        place, _, name = spec.rpartition(":")
        return f"{folder / names[place]}:{name}" if place in names else spec

    own_file = str(folder / names[config["file"]]) if config["file"] in names else ""
    return config | {field: ",".join(map(on_copy, each)) for field, each in specs.items()} | {"file": own_file}


def _local_folder(workdir: epath.Path, names: list[str]) -> Path:
    folder = index_home(workdir) / "code"
    for name in names if is_remote(workdir) else ():
        write_atomically(folder / name, (workdir / "code" / name).read_bytes())
    return folder
