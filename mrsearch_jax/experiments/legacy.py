"""Sweep folders of format 1, whose names say nothing of files' contents, code or retrievers.

Such a run is taken up only if its own records show that it is the one that is asked for.
"""

import hashlib
from pathlib import Path

from etils import epath
from ml_collections import ConfigDict

from mrsearch_jax.config import default_config
from mrsearch_jax.config.fields import SEAMS, listed
from mrsearch_jax.config.saving import as_json, with_absolute_paths
from mrsearch_jax.data.layouts import split_source
from mrsearch_jax.experiments.naming import AFTER_WARM_START, PLACE, changed, label
from mrsearch_jax.experiments.results import Fields
from mrsearch_jax.runtime.paths import as_path
from mrsearch_jax.search.folder import STAMP
from mrsearch_jax.workdir.formats import read_run


def digest(fields: Fields) -> str:
    flags = sorted(f"--config.{name}={value}" for name, value in fields.items())
    return hashlib.sha256(" ".join(flags).encode()).hexdigest()[:8]


def find(folder: str, name: str, config: ConfigDict, warm_start: bool = False) -> str | None:
    ignored = PLACE + AFTER_WARM_START * warm_start
    old = f"{folder}/{label(name, config, ignored)}-{digest(changed(config, default_config(), ignored))}"
    if not (record := as_path(old) / "run.json").exists():
        return None
    before, now = read_run(old)["config"], as_json(config := with_absolute_paths(config))
    same_server = config.search_name or before["search"] == now["search"]
    if not (same_server and before["search_options"]["encoder"] == now["search_options"]["encoder"]):
        return None
    return old if is_unchanged(config, record) else None


def is_unchanged(config: ConfigDict, record: epath.Path) -> bool:
    """Whether no local file that the config names is newer than `record`."""
    named = [config.model, config.data.corpus, *listed(config.data.train), *listed(config.data.eval)]
    files = [split_source(source)[0] for source in (*named, config.env.catalogue, config.env.attributes) if source]
    files += [spec.rpartition(":")[0] for field in SEAMS if isinstance(spec := config[field], str)]
    if config.search and not config.data.corpus:
        files.append(f"{config.search}/{STAMP}")
    written = record.stat().mtime if record.exists() else 0
    return all(int(Path(file).stat().st_mtime) <= written for file in files if file and Path(file).exists())
