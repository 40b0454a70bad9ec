"""Finds settings that fit a machine, or else another machine. Arithmetic ranks them, and the compiler decides."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mrsearch_jax.config.fields import Config, flatten
from mrsearch_jax.config.loading import changed
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.perf.plan import Plan, largest_arrays
from mrsearch_jax.perf.slices import SLICES, Slice
from mrsearch_jax.sizing.memory import GIB, Estimate, expected_context, least_bytes, row_tokens

Measure = Callable[[Config, Slice], Plan]  # asks the compiler

_SLOTS = (128, 96, 64, 48, 32, 16, 8)
_ENOUGH_SLOTS = 32  # fewer leave the chips waiting for weights, so no machine is suggested for fewer
_ROW_TOKENS = 8192  # enough to keep the chips busy
_COMPILES = 3  # for the machine asked for, and as many again for the others


class Choice(NamedTuple):
    """A plan that fits, and the flags that turn the user's config into it."""

    plan: Plan
    flags: list[str]


class _Candidate(NamedTuple):
    config: Config
    likely_bytes: float
    least_bytes: int


def fit(config: Config, architecture: Architecture, machine: Slice, measure: Measure) -> Choice | None:
    """Returns the best settings that were found to fit.

    After the compiler has refused a candidate, it tries the best one that is clearly smaller, and at last the smallest.
    """
    candidates = _candidates(config, architecture, machine)
    smallest = min(candidates, key=lambda each: (each.likely_bytes, each.least_bytes), default=None)
    room: float = machine.hbm_bytes
    for tries_left in reversed(range(_COMPILES)):
        candidate = next((each for each in candidates if tries_left and each.likely_bytes <= room), smallest)
        if candidate is None:
            break
        plan = measure(candidate.config, machine)
        if plan.fits:
            return Choice(plan, _flags(config, candidate.config))
        if candidate is smallest:
            break
        room = 0.95 * candidate.likely_bytes * machine.hbm_bytes / plan.peak_bytes_per_chip
    return None


def other_machine(config: Config, architecture: Architecture, machine: Slice, measure: Measure) -> Choice | None:
    """Returns the smallest larger machine that fits, with the same chips if possible. For GPUs it names only GPUs."""
    wanted_slots = min(_ENOUGH_SLOTS, config.engine.slots or _ENOUGH_SLOTS)
    others = [
        each
        for each in SLICES
        if each.target.platform == machine.target.platform
        and (each.generation != machine.generation or each.chips > machine.chips)
    ]
    others.sort(key=lambda each: (each.generation != machine.generation, each.chips * each.hbm_bytes))

    def attempts() -> Iterator[tuple[Config, Slice]]:
        for other in others:
            for candidate in _candidates(config, architecture, other):
                if _has_slots(candidate.config, wanted_slots) and candidate.likely_bytes <= other.hbm_bytes:
                    yield candidate.config, other
                    break

    for settings, other in itertools.islice(attempts(), _COMPILES):
        if (plan := measure(settings, other)).fits:
            return Choice(plan, _flags(config, settings))
    return None


def _candidates(config: Config, architecture: Architecture, machine: Slice) -> list[_Candidate]:
    """Returns all that arithmetic does not rule out. The best have enough slots, most in all, and long rows."""
    rows = {0}
    if config.context_tokens < _ROW_TOKENS:
        rows.add(_ROW_TOKENS)
    if config.engine.split_rows:
        rows.add(config.context_tokens)
    found = []
    for model in (8, 4, 2, 1):
        data = machine.chips // model
        if machine.chips_per_host % model or not architecture.can_split(model) or config.questions_per_step % data:
            continue
        rollouts = config.questions_per_step * config.group_size // data
        for slots, row in itertools.product({min(slots, rollouts) for slots in _SLOTS}, rows):
            pool = slots * expected_context(config)
            engine = {"slots": slots, "cache_tokens": pool, "micro_batch_tokens": row, "remat": True}
            candidate = changed(config, {"mesh": {"data": data, "model": model}, "engine": engine})
            arrays = largest_arrays(candidate, architecture, machine)
            if least_bytes(arrays) <= machine.hbm_bytes:
                found.append(_Candidate(candidate, _likely_bytes(arrays), least_bytes(arrays)))

    def merit(candidate: _Candidate) -> tuple[bool, int, int, int]:
        settings = candidate.config
        all_slots = settings.mesh.data * settings.engine.slots
        return _has_slots(settings, _ENOUGH_SLOTS), all_slots, settings.mesh.model, row_tokens(settings)

    return sorted(found, key=merit, reverse=True)


def _likely_bytes(arrays: Estimate) -> float:
    """Returns a guess at the peak. The update holds most arrays twice, and the compiler needs room of its own."""
    doubled = {name: 2 * size for name, size in arrays["updating"].items()}
    return 1.1 * least_bytes(arrays | {"updating": doubled}) + GIB


def _has_slots(config: Config, wanted: int) -> bool:
    """Returns whether a shard has so many slots, or else one for each of its rollouts."""
    return config.engine.slots >= min(wanted, config.questions_per_step * config.group_size // config.mesh.data)


def _flags(before: Config, after: Config) -> list[str]:
    """Returns the flags that turn one config into the other. `mesh.data` may stay 0, which means the same."""
    old = dict(flatten(before.to_dict()))
    changes = [(name, value) for name, value in flatten(after.to_dict()) if value != old[name]]
    return [f"--config.{name}={value}" for name, value in changes if name != "mesh.data" or old[name]]
