"""The mesh, the slots, the pool, the rows and remat, chosen from the devices wherever a config leaves them open."""

from typing import Any, NamedTuple

import jax

from mrsearch_jax.config.fields import Config
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.kernels import Target
from mrsearch_jax.runtime import multihost
from mrsearch_jax.sizing.memory import (
    GIB,
    STATES_PER_CONTEXT,
    Estimate,
    cached_token_bytes,
    estimate,
    expected_context,
    least_bytes,
    state_bytes,
)

CPU_SLOTS = 16
_ENOUGH_SLOTS = 64  # with fewer, a pass mostly waits for the weights
_MOST_SLOTS = 128
_CONTEXTS_PER_SLOT = 3  # the most in the pool, counting those of rollouts that wait for a tool. More would lie unused


class Hardware(NamedTuple):
    """The devices that a step runs on."""

    target: Target
    chips: int
    chips_per_host: int
    chip_bytes: int  # 0 on a CPU

    @classmethod
    def found(cls) -> "Hardware":
        """Returns the hardware of this job, with the memory of its smallest chip."""
        device = jax.local_devices()[0]
        own_bytes = (device.memory_stats() or {}).get("bytes_limit", 0)
        chip_bytes = min(multihost.gather(own_bytes)) if own_bytes else 0
        return cls(Target.of(device), jax.device_count(), jax.local_device_count(), chip_bytes)

    @property
    def usable_bytes(self) -> float:
        """The room for the arrays that `estimate` counts. The rest is left for the compiler's own.

        The share for a GPU is checked against its compiler. A TPU gets a wider margin.
        """
        share = 0.9 if self.target.platform == "gpu" else 0.78
        return share * self.chip_bytes - GIB


def sized(config: Config, a: Architecture, hardware: Hardware, index_numbers: int = 0, training: bool = True) -> Config:
    """Returns `config` with every size filled in. Those that it sets itself stay as they are."""
    fits = [_Fit(config, a, hardware, model, index_numbers, training) for model in _model_axes(config, a, hardware)]
    fits = [fit for fit in fits if fit.divides_batch] or fits
    # A longer tensor parallel axis leaves room for more slots, but its chips must all-reduce twice in every layer.
    for fit in fits:
        if fit.has_room and fit.has_enough_slots:
            return fit.config
    return max(fits, key=lambda fit: (fit.has_room, fit.all_slots, -fit.bytes)).config


def check_fits(config: Config, a: Architecture, hardware: Hardware, index_numbers: int = 0) -> None:
    """Raises `UserError` if a sized config cannot possibly train, which the compiler would take minutes to find."""
    needed = least_bytes(estimate(config, a, hardware.target, index_numbers))
    if 0 < hardware.chip_bytes < needed:
        remedy = "a smaller model" if config.lora.rank else "--config.lora.rank=32"
        raise UserError(
            f"a step needs at least {needed / GIB:.1f} GiB on each device, and they have "
            f"{hardware.chip_bytes / GIB:.1f}: try {remedy}, fewer engine.slots or context_tokens, or more devices"
        )


def _model_axes(config: Config, a: Architecture, hardware: Hardware) -> list[int]:
    """Returns the lengths that the "model" axis may have, shortest first."""
    if config.mesh.model or not hardware.chip_bytes:
        return [config.mesh.model or 1]
    most = max(min(hardware.chips_per_host, hardware.chips // (config.mesh.data or 1)), 1)
    return [size for size in range(1, most + 1) if hardware.chips_per_host % size == 0 and a.can_split(size)]


class _Fit:
    """The best sizes for one length of the "model" axis."""

    def __init__(
        self, config: Config, a: Architecture, hardware: Hardware, model: int, index_numbers: int, training: bool
    ) -> None:
        self._architecture = a
        self._hardware = hardware
        self._index_numbers = index_numbers
        self._training = training
        asked = config.engine
        data = config.mesh.data or max(hardware.chips // model, 1)
        self.config = config.with_values({"mesh.data": data, "mesh.model": model})
        rollouts = max(config.questions_per_step * config.group_size // data, 1) if training else _MOST_SLOTS

        if hardware.chip_bytes and not asked.micro_batch_tokens and not self._update_fits():
            self._set(micro_batch_tokens=config.context_tokens)
        if asked.remat is None:
            self._set(remat=False)
            self._set(remat=not (hardware.chip_bytes and self._update_fits()))
        if hardware.chip_bytes:
            self._choose_slots_and_pool(rollouts)
        slots = self.config.engine.slots or CPU_SLOTS
        self._set(slots=slots, prefill_tokens=asked.prefill_tokens or 2 * slots)

        self.divides_batch = not training or config.questions_per_step % data == 0
        self.bytes = least_bytes(self._estimate())
        self.has_room = self.bytes <= hardware.usable_bytes and self._update_fits()
        self.has_enough_slots = bool(asked.slots) or slots >= min(_ENOUGH_SLOTS, rollouts)
        self.all_slots = data * slots if self.has_room else 0

    def _set(self, **engine: Any) -> None:
        self.config = self.config.with_values({f"engine.{name}": value for name, value in engine.items()})

    def _estimate(self) -> Estimate:
        return estimate(self.config, self._architecture, self._hardware.target, self._index_numbers, self._training)

    def _choose_slots_and_pool(self, rollouts: int) -> None:
        config = self.config
        arrays = self._estimate()
        free_bytes = self._hardware.usable_bytes - sum(arrays["always"].values()) - arrays["sampling"]["weights"]
        if self._hardware.target.platform == "gpu":
            # XLA may prepare the update before it samples: it gathers the weights, and changes their shards' layout.
            free_bytes -= arrays["updating"].get("weights", 0)
            if config.mesh.data > 1:
                free_bytes -= arrays["always"]["weights"]
        expected = expected_context(config)
        model = (config, self._architecture, self._hardware.target)
        token_bytes = cached_token_bytes(*model) + STATES_PER_CONTEXT * state_bytes(*model) / expected
        free_tokens = int(free_bytes // token_bytes)

        slots = config.engine.slots
        if not slots:
            # With several rollouts to each slot, few slots stand idle while the longest rollouts end.
            wanted = min(rollouts, max(_ENOUGH_SLOTS, rollouts // 5), _MOST_SLOTS)
            slots = min(wanted, max((config.engine.cache_tokens or free_tokens) // expected, 1))
            if 8 < slots < rollouts:
                slots -= slots % 8
        useful_tokens = min(_CONTEXTS_PER_SLOT * slots, rollouts) * config.context_tokens
        pool_tokens = min(max(free_tokens, slots * expected), useful_tokens)
        whole_pages = pool_tokens - pool_tokens % config.engine.page_tokens
        self._set(slots=slots, cache_tokens=config.engine.cache_tokens or whole_pages)

    def _update_fits(self) -> bool:
        arrays = self._estimate()
        # Gradient accumulation holds a micro-batch's gradients beside their sum.
        updating = sum(arrays["updating"].values()) + arrays["updating"].get("gradients", 0)
        return sum(arrays["always"].values()) + updating <= self._hardware.usable_bytes
