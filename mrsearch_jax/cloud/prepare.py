"""Runs on each host before a job, with the job's flags, and gets the extras and the index that its config needs."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from mrsearch_jax.cloud.checkout import CHECKOUT
from mrsearch_jax.config import load_config
from mrsearch_jax.config.fields import Config, freeze, is_own_retriever
from mrsearch_jax.errors import UserError
from mrsearch_jax.search import build_index
from mrsearch_jax.search.cluster import ClusterIndex
from mrsearch_jax.search.folder import Folder
from mrsearch_jax.search.spec import parse_spec

_PUBLISHED = "e5_Flat.index"
_MODULES = {"dense": "sentence_transformers", "wandb": "wandb"}  # by extra, the module that shows it is there


def extras_for(config: Config) -> list[str]:
    return ["dense"] * _encodes_queries(config) + ["wandb"] * bool(config.wandb_project)


def _encodes_queries(config: Config) -> bool:
    if config.search_options.encoder or config.search_options.on_devices:
        return True
    if not config.search or is_own_retriever(config.search):
        return False
    if isinstance(place := parse_spec(config.search), Path):
        return place.is_file() or bool((stamp := Folder(place).read_stamp()) and stamp.encoder)
    return place.is_cluster and bool(
        (stamp := ClusterIndex(place, config.search_options).read_stamp()) and stamp.encoder
    )


def main(words: list[str]) -> None:
    name = next((word.removeprefix("--config=") for word in words if word.startswith("--config=")), "paper_7b")
    flags = [word.replace("--search=", "--config.search=", 1) for word in words if not word.startswith("--config=")]
    config = freeze(load_config(name, flags))
    if missing := [extra for extra in extras_for(config) if not importlib.util.find_spec(_MODULES[extra])]:
        subprocess.run(["bash", CHECKOUT / "launch/lib/on_host.sh", "extras", ",".join(missing)], check=True)
        importlib.invalidate_caches()
    index = Path(str(config.search)).expanduser()
    if index.name == _PUBLISHED and not (index.is_file() and (stamp := Folder(index).read_stamp()) and stamp.complete):
        subprocess.run(["bash", CHECKOUT / "launch/lib/wiki18.sh", index.parent, "vectors"], check=True)
        build_index(str(index.with_name("wiki-18.jsonl.gz")), str(index), config.search_options)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except UserError as error:
        sys.exit(f"mrsearch: error: {error}")
    except subprocess.CalledProcessError:
        sys.exit(3)  # a download has failed, and may work at the next start
