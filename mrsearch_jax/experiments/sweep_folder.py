"""A sweep's folder: which of its runs has which name, and what its search servers hold. sweep.json keeps both."""

import contextlib
import dataclasses
import json
from typing import Any

from mrsearch_jax.config.fields import Config, is_own_retriever
from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.experiments import migration
from mrsearch_jax.runtime.paths import PathLike, as_path, write_atomically
from mrsearch_jax.schema import Affects
from mrsearch_jax.search import open_retriever
from mrsearch_jax.workdir.formats import read_sections

SWEEP_FORMAT = 2


class SweepFolder:
    def __init__(self, place: PathLike, look: bool) -> None:
        """Without `look` it is taken to be empty, and nothing is read, written or contacted."""
        self.path, self._look = str(as_path(place)).rstrip("/"), look
        folder, self._file = as_path(place), as_path(place) / "sweep.json"
        homes = [home for home in (folder, folder / "warm-starts") if look and home.exists()]
        self._names = [str(run).removeprefix(f"{self.path}/") for home in homes for run in home.iterdir()]
        self._held: dict[str, str] = {}  # by address, what a server has just said that it holds
        self._record: dict[str, Any] = {"format": SWEEP_FORMAT, "runs": {}, "servers": {}, "contents": {}}
        if look and self._file.exists():
            self._record = read_sections(self._file, SWEEP_FORMAT, "runs", "servers", "contents")
        else:
            self._record["from_format_1"] = [name for name in self._names if (folder / name / "run.json").exists()]

    def finished(self) -> dict[str, str]:
        """Returns the workdirs of the finished runs, by the digest and the steps that end their names."""
        names = {"-".join(name.split("-")[-2:]): name for name in self._names} | self._record["runs"]
        return {
            k: f"{self.path}/{name}" for k, name in names.items() if as_path(f"{self.path}/{name}/curve.png").exists()
        }

    def workdir(self, label: str, ending: str, config: Config, affects: Affects) -> str:
        """Returns the folder of the run whose name has this ending, whatever its label. `label` may have a parent."""
        runs, waiting = self._record["runs"], self._record["from_format_1"]
        if ending not in runs:
            beside = [name for name in self._names if ("/" in name) == ("/" in label)]
            named = (name for name in beside if name.endswith(f"-{ending}"))
            old = (n for n in beside if n in waiting and migration.is_run_of(as_path(self.path) / n, config, affects))
            runs[ending] = next(named, None) or next(old, f"{label}-{ending}")
            waiting[:] = [name for name in waiting if name != runs[ending]]
        return f"{self.path}/{runs[ending]}"

    def with_server_named(self, config: Config) -> Config:
        """Returns `config` with a `search_name` that stands for what its server holds, so that the server may move.

        The name is the address at which those contents were first seen. A server that does not answer is taken to
        hold what it last did.
        """
        address, servers, names = config.search, self._record["servers"], self._record["contents"]
        if config.search_name or is_own_retriever(address) or "://" not in address:
            return config
        if self._look and address not in self._held:
            self._held[address] = _ask_server(config)
        if contents := self._held.get(address):
            servers[address] = names.setdefault(contents, contents if address in names.values() else address)
        return config.with_values({"search_name": servers.get(address, address)})

    def save(self) -> None:
        """Finished runs can be read from a folder that cannot be written. Any other run says so itself."""
        with contextlib.suppress(UserError, OSError):
            write_atomically(self._file, json.dumps(self._record, indent=2))


def _ask_server(config: Config) -> str:
    options = dataclasses.replace(config.search_options, patience=0.0)
    with contextlib.suppress(UserError, Outage), contextlib.closing(open_retriever(config.search, options)) as server:
        return server.contents
    return ""
