"""A sweep's folder. Its sweep.json says which run has which name and which code, and what its search servers hold."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Mapping
from typing import Any

from mrsearch_jax.config.code import Code
from mrsearch_jax.config.contents import json_digest
from mrsearch_jax.config.fields import Config, is_own_retriever
from mrsearch_jax.errors import Outage, UserError
from mrsearch_jax.experiments import migration
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.paths import PathLike, as_path, write_atomically
from mrsearch_jax.schema import Affects
from mrsearch_jax.search import open_retriever
from mrsearch_jax.workdir.formats import read_results, read_run, read_sections

SWEEP_FORMAT = 3


class SweepFolder:
    def __init__(self, place: PathLike, look: bool) -> None:
        """Without `look` it is taken to be empty, and nothing is read, written or contacted."""
        self._folder = as_path(place)
        self.path = str(self._folder).rstrip("/")
        self._look = look
        homes = [home for home in (self._folder, self._folder / "warm-starts") if look and home.exists()]
        self._names = [str(run).removeprefix(f"{self.path}/") for home in homes for run in home.iterdir()]
        self._held: dict[str, str] = {}  # by address, what a server has just said that it holds
        self._taken: dict[str, Code] = {}  # by digest, the code of the run that has it in this sweep
        stored: dict[str, Any] = {"format": 1}
        if look and (file := self._folder / "sweep.json").exists():
            stored = read_sections(file, SWEEP_FORMAT, "runs", "servers", "contents")
        self._record: dict[str, Any] = {name: {} for name in ("runs", "code", "warm_starts", "servers", "contents")}
        self._record |= stored | {"format": SWEEP_FORMAT}
        if stored["format"] < SWEEP_FORMAT:
            self._record["unnamed"] = migration.unnamed_runs(self._folder, stored, self._names)
            self._record.pop("from_format_1", None)

    def holds(self, path: str) -> bool:
        return self._look and as_path(path).exists()

    def is_finished(self, workdir: str) -> bool:
        """Returns whether the run has taken all its steps and evaluations."""
        if not self.holds(f"{workdir}/run.json"):
            return False
        run = read_run(workdir)
        if "finished" not in run:
            return migration.is_finished(as_path(workdir), run)
        return run["finished"] is not None and run["finished"] >= run["config"]["steps"]

    def has_other_code(self, workdir: str, code: Code) -> bool:
        return bool(code.differences(read_run(workdir)))

    def finished(self) -> dict[str, str]:
        """Returns the workdirs of the finished runs, by the digest and the steps that end their names."""
        names = {"-".join(name.split("-")[-2:]): name for name in self._names} | self._record["runs"]
        paths = {ending: f"{self.path}/{name}" for ending, name in names.items()}
        return {ending: path for ending, path in paths.items() if self.is_finished(path)}

    def version(self, digest: str, code: Code, allow_change: bool, is_new: bool = False) -> str:
        """Returns the digest under which this code has the run that `digest` names. Each edit of it gets another.

        With `allow_change`, edited code takes over the latest version instead. With `is_new` no version is reused.
        """
        records = self._record["code"]
        versions = (json_digest([digest, number]) if number else digest for number in itertools.count())
        known = list(itertools.takewhile(records.__contains__, versions))
        # Two arms whose parts differ never share a version.
        free = [] if is_new else [each for each in known if self._taken.get(each, code).parts == code.parts]
        stored = {each: self._code_of(each) for each in free}
        chosen = next((each for each in free if not code.differences(stored[each])), None)
        if not chosen and free:
            changed = "; ".join(code.differences(stored[free[-1]]))
            if allow_change:
                chosen = free[-1]
                progress.warn(f"a run in {self.path} is reused although this has changed: {changed}")
            else:
                advice = "To reuse the earlier one, set allow_code_change=true"
                progress.warn(f"a run in {self.path} is trained anew, because this has changed: {changed}. {advice}")
        chosen = chosen or (json_digest([digest, len(known)]) if known else digest)
        records[chosen] = code.with_recorded_files(stored.get(chosen, {})).record()
        self._taken[chosen] = code
        return chosen

    def _code_of(self, digest: str) -> dict[str, Any]:
        """Returns a version's record, with the files that its runs imported only as they went."""
        record = self._record["code"][digest]
        late: dict[str, Any] = {}
        for ending, name in self._record["runs"].items():
            if ending.partition("-")[0] == digest and self.holds(f"{self.path}/{name}/run.json"):
                late |= read_run(self._folder / name).get("code_files", {})
            for evaluation in ("eval", f"eval-{digest}"):
                is_own = evaluation != "eval" or ending.partition("-")[0] == digest
                if is_own and self.holds(f"{self.path}/{name}/{evaluation}/results.json"):
                    late |= read_results(self._folder / name / evaluation).get("code_files", {})
        return record | {"code_files": late | record["code_files"]}

    def workdir(self, label: str, ending: str, config: Config, affects: Affects) -> str:
        """Returns the folder of the run whose name has this ending, whatever its label. `label` may have a parent."""
        runs = self._record["runs"]
        if ending not in runs:
            beside = [name for name in self._names if ("/" in name) == ("/" in label)]
            named = next((name for name in beside if name.endswith(f"-{ending}")), None)
            unnamed = self._record["unnamed"]
            older = [name for name in unnamed if name in beside]
            runs[ending] = named or migration.find_run(self._folder, older, config, affects) or f"{label}-{ending}"
            unnamed[:] = [name for name in unnamed if name != runs[ending]]
        return f"{self.path}/{runs[ending]}"

    def shared_warm_start(self, digest: str, kind: str, options: Mapping[str, Any]) -> str | None:
        """Returns a finished warm start of this kind that differs only in options that it did not read."""
        runs = self._record["runs"]
        if digest in runs and self.holds(f"{self.path}/{runs[digest]}/run.json"):
            return None
        for other, its_options in self._record["warm_starts"].get(kind, {}).items():
            read = self._options_read(other)
            if read is not None and _only(its_options, read) == _only(options, read):
                return f"{self.path}/{runs[other]}"
        return None

    def expect_warm_start(self, digest: str, kind: str, options: Mapping[str, Any]) -> str:
        """Notes a warm start that is due. Returns a key that is the same for those that may well serve each other."""
        of_kind = self._record["warm_starts"].setdefault(kind, {})
        of_kind[digest] = dict(options)
        if not self._look:
            return digest
        read = [name for other in of_kind for name in self._options_read(other) or ()]
        return json_digest([kind, _only(options, read)])

    def _options_read(self, digest: str) -> list[str] | None:
        workdir = f"{self.path}/{self._record['runs'][digest]}"
        return read_run(workdir).get("options_read") if self.is_finished(workdir) else None

    def with_server_named(self, config: Config) -> Config:
        """Returns `config` with a `search_name` that stands for what its server holds, so that the server may move.

        The name is the address at which those contents were first seen. A server that does not answer is taken to
        hold what it last did.
        """
        address = config.search
        servers = self._record["servers"]
        names = self._record["contents"]
        if config.search_name or is_own_retriever(address) or "://" not in address:
            return config
        if self._look and address not in self._held:
            self._held[address] = _ask_server(config)
        if contents := self._held.get(address):
            servers[address] = names.setdefault(contents, contents if address in names.values() else address)
        return config.with_values({"search_name": servers.get(address, address)})

    def save(self) -> None:
        """Finished runs can be read from a folder that cannot be written. Any other run says so itself."""
        if self._look:
            with contextlib.suppress(UserError, OSError):
                write_atomically(self._folder / "sweep.json", json.dumps(self._record, indent=2))


def _only(options: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Returns the options that are among `names`, or lie within one of them. The name "*" stands for all."""
    return {
        field: value
        for field, value in options.items()
        if "*" in names or field.removesuffix(" holds").split(".")[1] in names
    }


def _ask_server(config: Config) -> str:
    options = dataclasses.replace(config.search_options, patience=0.0)
    with contextlib.suppress(UserError, Outage), contextlib.closing(open_retriever(config.search, options)) as server:
        return server.contents
    return ""
