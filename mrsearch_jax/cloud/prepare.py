"""Runs on each host before a job, with the job's flags, and gets the extras, games and index that its config needs."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from mrsearch_jax.cloud import wiki18
from mrsearch_jax.cloud.checkout import CHECKOUT
from mrsearch_jax.cloud.host_commands import run_on_host
from mrsearch_jax.config import load_config
from mrsearch_jax.config.fields import Config, freeze, is_own_retriever
from mrsearch_jax.search import build_index
from mrsearch_jax.search.cluster import ClusterIndex
from mrsearch_jax.search.folder import Folder
from mrsearch_jax.search.spec import parse_spec

# For each extra, a module that shows that it is installed.
_MODULES = {"dense": "sentence_transformers", "wandb": "wandb", "alfworld": "alfworld"}


def extras_for(config: Config) -> list[str]:
    """Returns the package's extras that a run of `config` needs."""
    needed = {
        "dense": _encodes_queries(config),
        "wandb": config.wandb_project,
        "alfworld": config.env.name == "alfworld",
    }
    return [extra for extra, is_needed in needed.items() if is_needed]


def _encodes_queries(config: Config) -> bool:
    if config.search_options.encoder or config.search_options.on_devices:
        return True
    if not config.search or is_own_retriever(config.search):
        return False
    place = parse_spec(config.search)
    if isinstance(place, Path):
        if place.is_file() or place.name == wiki18.VECTORS:
            return True
        stamp = Folder(place).read_stamp()
    else:
        stamp = ClusterIndex(place, config.search_options).read_stamp() if place.is_cluster else None
    return bool(stamp and stamp.encoder)


def _install_extras(config: Config) -> None:
    if missing := [extra for extra in extras_for(config) if not importlib.util.find_spec(_MODULES[extra])]:
        subprocess.run(["bash", CHECKOUT / "launch/lib/on_host.sh", "extras", ",".join(missing)], check=True)
        importlib.invalidate_caches()


def _fetch_games(folder: Path) -> None:
    """Downloads ALFWorld's games, unless `folder` has files. Those are the user's own, or a whole download."""
    if not any(folder.glob("*")):
        partial = folder.with_name(f"{folder.name}.partial")
        subprocess.run([Path(sys.executable).with_name("alfworld-download"), f"--data-dir={partial}"], check=True)
        partial.replace(folder)


def _is_indexed(vectors: Path) -> bool:
    stamp = Folder(vectors).read_stamp() if vectors.is_file() else None
    return bool(stamp and stamp.complete)


def main(words: list[str]) -> None:
    name = next((word.removeprefix("--config=") for word in words if word.startswith("--config=")), "paper_7b")
    flags = [word.replace("--search=", "--config.search=", 1) for word in words if not word.startswith("--config=")]
    config = freeze(load_config(name, flags))
    index = Path(str(config.search)).expanduser()
    lacks_wiki18 = index.name == wiki18.VECTORS and not _is_indexed(index)
    if lacks_wiki18:  # before anything that takes long
        still_to_write = wiki18.PASSAGES_BYTES - wiki18.bytes_used(Folder(index).root)
        wiki18.check_room(index.parent, vectors=True, other_bytes=still_to_write)
    _install_extras(config)
    if config.env.name == "alfworld":
        _fetch_games(Path(config.env.catalogue).expanduser())
    if lacks_wiki18:
        wiki18.fetch(index.parent, vectors=True)
        build_index(str(index.with_name(wiki18.CORPUS)), str(index), config.search_options)


if __name__ == "__main__":
    run_on_host(lambda: main(sys.argv[1:]))
