"""A run's checkpoints: written whole or not at all, verified before they are read, and pruned with care.

STEP/default is Orbax's. STEP/checksums.json has the checksum of each of its `files`, and may name a `base`: an earlier
checkpoint that holds the arrays which LoRA never changes. It also has the state of the user's `parts`, if any.
"""

import itertools
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_managers as policies

from mrsearch_jax.errors import NoRoom, UserError
from mrsearch_jax.model.sharding import leaf_name
from mrsearch_jax.runtime import multihost, progress
from mrsearch_jax.runtime.paths import bucket_errors, is_remote, write_atomically
from mrsearch_jax.workdir import checksums
from mrsearch_jax.workdir.checkpoint_writer import Save
from mrsearch_jax.workdir.checksums import MANIFEST
from mrsearch_jax.workdir.formats import read_run

_MARKER = "commit_success.txt"  # Orbax's sign that a folder in a bucket is complete
_UNFINISHED = r"[0-9]+(\.partial.*|\.orbax-checkpoint-tmp.*)?"


class Checkpoints:
    """Every host of a job calls `save`, `wait`, `restore` and `resume`. `steps` and `prune` are for one alone."""

    def __init__(self, workdir: epath.Path) -> None:
        self._workdir = workdir
        self._folder = workdir / "checkpoints"
        self._verdicts: dict[int, str | None] = {}  # an export restores one weight at a time
        self._saving: Save | None = None

    def steps(self) -> list[int]:
        """Returns the steps of the checkpoints that were written to the end, oldest first."""
        numbers = (int(path.name) for path in self._entries() if re.fullmatch("0|[1-9][0-9]*", path.name))
        return sorted(filter(self.has, numbers))

    def has(self, step: int) -> bool:
        """On a disk, a checkpoint gets its number for a name last. A bucket cannot rename, so there files say it."""
        path = self._path(step)
        return any((path / name).exists() for name in (_MARKER, MANIFEST)) if is_remote(path) else path.is_dir()

    def save(
        self,
        step: int,
        state: Any,
        newest: int,
        also: Iterable[int] = (),
        check_claim: Callable[[], None] = lambda: None,
        parts: str = "",
    ) -> None:
        """Starts a save, which `wait` ends. `parts` is the state of the user's parts, if they have any.

        Once it is complete, only the first checkpoint, the `newest` so many and those in `also` are kept.
        """
        self.wait()
        arrays = _by_name(state)
        steps = multihost.on_first(self._tidied_steps)
        base = self._base_for(_frozen(arrays), steps)
        changing = {name: array for name, array in arrays.items() if not base or name not in base["arrays"]}
        needed = [*also, base["step"]] if base else also
        retention = multihost.on_first(lambda: self._retention([*steps, step], newest, needed))

        def before_commit() -> None:
            check_claim()
            files = ((base and self._manifest(base["step"])) or {}).get("files", {})
            if base and checksums.of_files(self._path(base["step"]), list(files)) != files:
                self._verdicts.pop(base["step"], None)  # so that the next save looks into it

        self._saving = Save(self._path(step), changing, base, parts, retention, before_commit)

    def parts(self, step: int) -> str:
        """Returns the state of the user's parts, as `save` was given it."""
        return (self._shared_manifest(step) or {}).get("parts", "")

    def wait(self, only_if_ended: bool = False) -> None:
        """Waits for the save that is under way, if any, and raises if it has failed."""
        if (saving := self._saving) and not (only_if_ended and saving.is_running()):
            self._saving = None
            try:
                saving.wait()
            except NoRoom:
                # This gives the room back. Writes that are still under way make the folder anew, and must end first.
                for _ in range(3):
                    time.sleep(0.5)
                    self._tidied_steps()
                raise

    def _base_for(self, frozen: list[str], steps: list[int]) -> dict[str, Any] | None:
        """Returns the checkpoint that holds LoRA's frozen weights, unless it is corrupt."""
        if not frozen or not steps or not (last := self._shared_manifest(steps[-1])):
            return None
        base: dict[str, Any] = last["base"] or {"step": steps[-1], "seal": last["seal"]}
        base["arrays"] = frozen
        if not all(multihost.gather(base["step"] in self._verdicts)):  # one host may have seen it change
            self._verdicts.pop(base["step"], None)
        if damage := self._base_damage(base):
            _warn(f"{self._path(base['step'])} is damaged: {damage}. The next checkpoint holds every weight again")
        return None if damage else base

    def restore(self, step: int, like: Any) -> Any:
        """Returns the checkpoint, or the part of it that `like` has, with the shardings of `like`."""
        wanted = _by_name(like)
        if damage := self._damage(step, wanted):
            whole = next((n for n in reversed(multihost.on_first(self.steps)) if not self._damage(n, wanted)), None)
            advice = f"Name the newest whole one, {self._path(whole or 0)}, or resume the run"
            advice = "No other is whole" if whole is None else advice
            multihost.raise_together(UserError(f"{self._path(step)} is damaged: {damage}. {advice}"))
        base = (self._shared_manifest(step) or {}).get("base") or {"step": step, "arrays": ()}
        arrays = self._read(step, {name: leaf for name, leaf in wanted.items() if name not in base["arrays"]})
        arrays |= self._read(base["step"], {name: leaf for name, leaf in wanted.items() if name in base["arrays"]})
        return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])

    def holds(self, step: int, name: str) -> bool:
        """Returns whether the checkpoint, or its base, has the array or the model of this name, such as "reference"."""
        names = list(self._shapes(step))
        names += ((self._shared_manifest(step) or {}).get("base") or {}).get("arrays", [])
        return any(each.partition(".")[0] == name for each in names)

    def fits(self, step: int, like: Any) -> bool:
        """Returns whether the checkpoint itself has an array of the right shape for each leaf of `like`."""
        shapes = self._shapes(step)
        return all(shapes.get(name) == leaf.shape for name, leaf in _by_name(like).items())

    def _shapes(self, step: int) -> dict[str, tuple[int, ...]]:
        with closing(ocp.PyTreeCheckpointHandler()) as handler:
            arrays = handler.metadata(self._path(step) / "default").tree
        return {name: tuple(array.shape) for name, array in arrays.items()}

    def _read(self, step: int, wanted: dict[str, Any]) -> dict[str, jax.Array]:
        if not wanted:
            return {}
        folder = self._path(step)
        restore_args = ocp.checkpoint_utils.construct_restore_args(wanted)
        try:
            with ocp.PyTreeCheckpointer() as checkpointer:
                args = ocp.args.PyTreeRestore(wanted, restore_args=restore_args, partial_restore=True)
                arrays = checkpointer.restore(folder / "default", args=args)
            if missing := [name for name in wanted if not isinstance(arrays[name], jax.Array)]:
                raise KeyError(missing[0])
        except jax.errors.JaxRuntimeError:
            raise  # of a device or a host, and not of the files
        except Exception as error:
            advice = "if it is damaged, move it away to use the one before"
            raise UserError(f"cannot read {folder}; {advice}. {error!r:.300}") from error
        return {name: arrays[name] for name in wanted}

    def resume(self, on_damage: Callable[[], None] = lambda: None) -> int | None:
        """Returns the newest whole checkpoint, and sets aside those after it. None means that the run must begin."""
        steps = multihost.on_first(self.steps)
        damaged = {}
        whole = None
        bases: dict[int, dict[str, Any]] = {}  # as later ones knew them: another run's may be whole in itself
        for step in reversed(steps):
            if not (damage := self._base_damage(bases[step]) if step in bases else self._damage(step)):
                whole = step
                break
            if base := (self._shared_manifest(step) or {}).get("base"):
                bases[base["step"]] = base
            damaged[step] = f"{self._path(step)} is damaged: {damage}"
        if whole is None and any(steps):  # step 0 alone can be made again
            advice = "No checkpoint is whole: put back a copy of one, or choose another workdir"
            multihost.raise_together(UserError(f"{damaged[steps[-1]]}. {advice}"))

        def set_aside() -> None:
            if damaged:
                on_damage()
            if damaged and whole is None:  # else they would pass for those of a run whose checkpoints were deleted
                write_atomically(self._workdir / "metrics.jsonl", "")
            for step, message in damaged.items():
                names = (f"{step}.damaged" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
                name = next(name for name in names if not (self._folder / name).exists())
                with bucket_errors(self._folder):
                    self._path(step).rename(self._folder / name)
                progress.warn(f"{message}. It is set aside as {name}")

        multihost.on_first(set_aside)
        self._verdicts = {step: verdict for step, verdict in self._verdicts.items() if step not in damaged}
        return whole

    def _damage(self, step: int, wanted: Collection[str] | None = None) -> str | None:
        """Returns what is wrong with it, or with its base if that has any of the `wanted` arrays."""
        if damage := self._own_damage(step):
            return damage
        base = (self._shared_manifest(step) or {}).get("base")
        if not base or (wanted is not None and set(wanted).isdisjoint(base["arrays"])):
            return None
        damage = self._base_damage(base)
        return damage and f"it needs the frozen weights of {self._path(base['step'])}, and there {damage}"

    def _base_damage(self, base: dict[str, Any]) -> str | None:
        if (self._shared_manifest(base["step"]) or {}).get("seal") != base["seal"]:
            return f"{MANIFEST} is missing or has changed"
        return self._own_damage(base["step"])

    def _own_damage(self, step: int) -> str | None:
        if step not in self._verdicts:
            if manifest := self._shared_manifest(step):
                found = checksums.of_files_together(self._path(step), list(files := manifest["files"]))
                name = next((name for name in files if found[name] != files[name]), None)
                verdict = name and f"{name} {'does not match its checksum' if found[name] else 'is missing'}"
            else:
                is_run = (self._workdir / "run.json").exists()  # and not a warm start under way
                is_due = not is_run or multihost.on_first(lambda: step >= read_run(self._workdir)["checksums_from"])
                verdict = f"{MANIFEST} is missing or has changed" if is_due else None
            self._verdicts[step] = verdict
        return self._verdicts[step]

    def prune(self, newest: int, also: Iterable[int]) -> None:
        """Between two saves, deletes the checkpoints that `save` would."""
        steps = self.steps()
        infos: Any = [SimpleNamespace(step=step) for step in steps]
        kept = self._retention(steps, newest, also).should_preserve(infos, context=policies.PreservationContext())
        for step, is_kept in zip(steps, kept, strict=True):
            if not is_kept:
                self._path(step).rmtree()

    def _retention(self, steps: list[int], newest: int, also: Iterable[int]) -> policies.PreservationPolicy:
        """The first checkpoint stays because the run is measured against it, and a base while any other needs it."""
        bases = [base["step"] for step in steps if (base := (self._manifest(step) or {}).get("base"))]
        always = policies.CustomSteps([*steps[:1], *also, *bases])
        return policies.AnyPreservationPolicy([policies.LatestN(newest), always])

    def _tidied_steps(self) -> list[int]:
        """Removes what saves that were cut short have left, and returns `steps`."""
        steps = self.steps()
        for path in self._entries():
            if re.fullmatch(_UNFINISHED, path.name) and not (path.name.isdigit() and int(path.name) in steps):
                if is_remote(path):
                    path.rmtree()
                else:  # a failed save may still be writing there
                    shutil.rmtree(path, ignore_errors=True)
        return steps

    def _manifest(self, step: int) -> dict[str, Any] | None:
        with bucket_errors(path := self._path(step) / MANIFEST):
            return checksums.unsealed(path.read_bytes()) if path.exists() else None

    def _shared_manifest(self, step: int) -> dict[str, Any] | None:
        return multihost.on_first(lambda: self._manifest(step))

    def _entries(self) -> list[epath.Path]:
        with bucket_errors(self._folder):
            return list(self._folder.iterdir()) if self._folder.is_dir() else []

    def _path(self, step: int) -> epath.Path:
        return self._folder / str(step)


def _warn(message: str) -> None:
    if multihost.is_first():
        progress.warn(message)


def _frozen(names: Collection[str]) -> list[str]:
    """Returns the arrays that never change under LoRA: the reference, and all of the policy but its adapters."""
    adapters = {name for name in names if name.startswith("policy.weights.adapters.")}
    prefixes = ("reference.", "policy.weights.") if adapters else ()
    return [name for name in names if name.startswith(prefixes) and name not in adapters]


def _by_name(tree: Any) -> dict[str, Any]:
    """Returns the leaves by names like "policy.weights.layers.query", which depend on no library's classes."""
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = leaf_name(path).replace("/", ".")
        while name in named:  # two transformations in an optimiser's chain may each have a `count`
            name += "_"
        named[name] = leaf
    return named
