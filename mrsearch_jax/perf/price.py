"""The price of a step: a roofline model over a replay of its work. It is an estimate, and not a timing.

Each operation takes as long as its arithmetic or its memory traffic does, whichever is longer, and nothing overlaps.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from mrsearch_jax.config import load_config
from mrsearch_jax.config.fields import AnyConfig, Config, freeze
from mrsearch_jax.engine.messages import TILE_TOKENS
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.kernels import choose_backend
from mrsearch_jax.perf.plan import architecture_of, index_shape, sized_for
from mrsearch_jax.perf.replay import Replay, Round, RowWork
from mrsearch_jax.perf.run_price import Capacity, run_hours, search_capacity
from mrsearch_jax.perf.slices import Slice
from mrsearch_jax.perf.steps import engine_layout
from mrsearch_jax.sizing.memory import (
    Lengths,
    cached_token_bytes,
    delta_net_bytes,
    number_bytes,
    row_tokens,
    state_bytes,
)

CALLBACK_SECONDS = 2e-3  # a guess, for each round of sampling
# In the microbenchmarks of Google's tpu-recipes, a large matmul reaches 90% of the peak, and a copy 83%.
_SHARE_OF_PEAK = 0.85
# The TPU's factor matches others' timings of our kernels: pull request 470 of vllm-project/tpu-inference for sampling,
# and 6330 of marin-community/marin for training. Scaled to paper_7b on v5p-32, those suggest 215 to 300 s a step.
_ATTENTION_SLOWDOWN = {"tpu": 3.5, "gpu": 2.0}
_RANGE = (0.9, 1.4)  # of the devices' seconds

Seconds = Counter[str]  # by kind of work: "matmuls", "attention", "collectives", "optimizer", "search" and "host"


def price(machine: Slice, config_name: str, flags: Sequence[str], search_seconds: float) -> dict[str, Any]:
    """Returns the price of a named config with its flags, for rollouts of the default lengths."""
    return price_config(load_config(config_name, flags), machine, Lengths(), search_seconds)


def price_config(
    config: AnyConfig, machine: Slice, lengths: Lengths, search_seconds: float, search_rate: float | None = None
) -> dict[str, Any]:
    """Returns the `priced_` keys of `plan --json`. Without a `search_rate`, the config's retriever decides it."""
    architecture = architecture_of(freeze(config))
    config = sized_for(config, architecture, machine)
    if config.mesh.data * config.mesh.model > machine.chips:
        raise UserError(f"config.mesh asks for more devices than the {machine.chips} of {machine.name}")
    if config.questions_per_step % config.mesh.data:
        raise UserError(f"config.questions_per_step must be a multiple of the {config.mesh.data} data shards")
    capacity = Capacity(search_rate, "as given") if search_rate else search_capacity(config, machine)
    roofline = Roofline(config, architecture, machine)
    replay = Replay(config, roofline.layout, lengths)
    parts = {"sample": replay.sample(roofline.round, search_seconds, capacity.rate), "update": roofline.update(replay)}

    def seconds_at(slowdown: float) -> dict[str, float]:
        """Returns the seconds if the devices are so much slower. Waiting for the retriever does not grow with that."""
        seconds = {name: slowdown * (part.total() - part["search"]) + part["search"] for name, part in parts.items()}
        return seconds | {"step": sum(seconds.values())}

    ends = [seconds_at(slowdown) for slowdown in _RANGE]
    return run_hours(config, architecture, machine, seconds_at(1)) | {
        "priced_seconds": _rounded(seconds_at(1)),
        "priced_seconds_by_part": {name: _rounded(dict(part.most_common())) for name, part in parts.items()},
        "priced_range": {
            "seconds": [round(float(end["step"]), 1) for end in ends],
            "hours": [run_hours(config, architecture, machine, end)["priced_hours"] for end in ends],
        },
        "priced_lengths": dataclasses.asdict(lengths),
        "priced_search": {
            "rate": capacity.rate if capacity.rate < math.inf else None,
            "assumption": capacity.assumption,
        },
    }


def _rounded(seconds: dict[str, Any]) -> dict[str, float]:
    return {name: round(float(value), 1) for name, value in seconds.items()}


class Roofline:
    """The seconds that one chip takes for each piece of a step. `config` must have all its sizes."""

    def __init__(self, config: Config, architecture: Architecture, machine: Slice) -> None:
        chip = machine.chip
        self._config = config
        self._architecture = architecture
        self._backend = choose_backend(machine.target, architecture, config.mesh.model, config)
        self._number_bytes = number_bytes(config, machine.target)
        self._key_bytes = cached_token_bytes(config, architecture, machine.target)
        self._flops = _SHARE_OF_PEAK * (chip.float32_flops if self._number_bytes == 4 else chip.flops)
        self._memory_bandwidth = _SHARE_OF_PEAK * chip.memory_bandwidth
        self._link_bandwidth = _SHARE_OF_PEAK * chip.link_bandwidth
        self._attention_slowdown = _ATTENTION_SLOWDOWN[machine.target.platform]

        self._chips = config.mesh.data * config.mesh.model
        self._adapter_weights = architecture.adapter_parameters(config.lora.rank)
        self._layer_weights = architecture.matrix_parameters + self._adapter_weights
        self._head_weights = architecture.vocabulary * architecture.width
        # Of one query and one key.
        self._pair_flops = 4 * architecture.attention_layers * architecture.heads * architecture.head_width
        self._state_bytes = state_bytes(config, architecture, machine.target)
        rows, width = index_shape(config)
        self._index_bytes = rows * width * jnp.dtype(config.search_options.device_dtype).itemsize
        self.layout = dataclasses.replace(engine_layout(config, architecture), vector_width=min(width, 1))

    def _seconds(self, flops: float, bytes_read: float) -> float:
        return max(flops / self._flops, bytes_read / self._memory_bandwidth)

    def _matmuls(self, weights: float, tokens: float) -> float:
        """Returns the time to multiply tokens by the weights on one chip."""
        return self._seconds(2 * weights * tokens, weights * self._number_bytes)

    def _ring(self, numbers: float, chips: int) -> float:
        """Returns the time of an all-gather or a reduce-scatter of an array with so many numbers in all."""
        return numbers * self._number_bytes * (1 - 1 / chips) / self._link_bandwidth

    def _tensor_parallel(self, tokens: float) -> float:
        """Returns the time of one pass's all-reduces. A layer has two, and each goes twice round the ring."""
        a = self._architecture
        return 4 * a.layers * self._ring(tokens * a.width, self._config.mesh.model)

    def round(self, work: Round) -> Seconds:
        """Returns the seconds of one round of sampling. A pass costs the same however much of it is padding."""
        model = self._config.mesh.model
        slots = self.layout.slots
        prefilled = self.layout.tiles * TILE_TOKENS
        seconds: Any = Counter()
        seconds["host"] = CALLBACK_SECONDS
        kinds = {"prefill": (0, prefilled), "mixed": (slots, prefilled), "decode": (slots, 0)}
        for kind, (sampled, read) in kinds.items():
            passes = getattr(work, f"{kind}_passes")
            seconds["matmuls"] += passes * self._matmuls(self._layer_weights / model, sampled + read)
            seconds["matmuls"] += passes * self._matmuls(self._head_weights / model, sampled) if sampled else 0
            seconds["collectives"] += passes * self._tensor_parallel(sampled + read)
        for keys, queries in ((work.slot_keys, 1), (work.tile_keys, TILE_TOKENS)):
            one_key = self._seconds(queries * self._pair_flops / model, self._key_bytes)
            seconds["attention"] += self._attention_slowdown * keys * one_key
        if self._state_bytes:
            # Every slot's state is read twice and written once, even if it is idle. So is a tile's, and its copy.
            states = 3 * slots * (work.mixed_passes + work.decode_passes) + 6 * work.tiles
            seconds["attention"] += self._seconds(0, states * self._state_bytes)
        seconds["search"] += work.lookups * self._seconds(0, self._index_bytes / self._chips)
        return seconds

    def update(self, replay: Replay) -> Seconds:
        """Returns the seconds of all that follows sampling: the passes that score rows, and the updates."""
        config = self._config
        ppo = config.ppo
        rows_per_shard = config.mesh.model if config.engine.split_rows else 1
        has_critic = config.credit.estimator == "gae"
        is_rescored = ppo.old_log_probs == "trainer" or (ppo.old_log_probs == "auto" and self._number_bytes == 2)
        # A critic is priced as a second policy.
        learners = 2 if has_critic else 1
        references = 1 if ppo.kl_weight or config.reference_model else 0
        seconds: Seconds = Counter()
        for number, micro_batches in enumerate(replay.mini_batches(rows_per_shard, self._backend.shares_prefixes)):
            rescored = is_rescored and (number > 0 or ppo.epochs > 1)  # the first update is on-policy
            forward_only = has_critic + rescored + ppo.epochs * references
            for work in micro_batches:
                seconds.update(self._micro_batch(work, forward_only, ppo.epochs * learners))
        return seconds

    def _micro_batch(self, work: RowWork, forward_only: int, trained: int) -> dict[str, Any]:
        """Returns the seconds to run a micro-batch forward so many times, and to train on it so many times."""
        config = self._config
        engine = config.engine
        tokens = row_tokens(config)
        sharing = 1 if engine.split_rows else config.mesh.model  # the chips that share a row
        backward = 1 if config.lora.rank else 2  # LoRA needs no gradient of the matrices
        forwards = forward_only + trained * (2 if engine.remat else 1)
        chunk = self._backend.head_tokens
        head = math.ceil(work.trained / chunk) * self._matmuls(self._head_weights / sharing, chunk)
        layers = self._matmuls(self._layer_weights / sharing, tokens)
        # Attention's backward pass has seven matmuls, where its forward pass has two.
        attention = (forwards + 3.5 * trained) * self._seconds(work.pairs * self._pair_flops / sharing, 0)
        if net := self._architecture.delta_net:
            # It waits for memory: in each pass, a token writes and reads about as much as a layer holds for it. The
            # forward pass is always recomputed, and the backward pass counts twice.
            token_bytes = 2 * self._architecture.recurrent_layers * delta_net_bytes(net) / sharing
            recurrence = (forward_only + 4 * trained) * self._seconds(0, tokens * token_bytes)
        else:
            recurrence = 0

        # The weights are all-gathered for each pass, unless a chip keeps them all, and their gradients are scattered.
        gathers = 0 if engine.split_rows and not engine.remat else forward_only + 2 * trained
        learnt = self._adapter_weights or self._architecture.parameters
        moved = gathers * self._layer_weights + (forward_only + trained) * self._head_weights + trained * learnt
        collectives = self._ring(moved / sharing, self._chips // sharing)
        if sharing > 1:
            collectives += (forwards + trained) * self._tensor_parallel(tokens)
        return {
            "matmuls": (forwards + backward * trained) * layers + (forward_only + (1 + backward) * trained) * head,
            "attention": self._attention_slowdown * attention + recurrence,
            "collectives": collectives,
            # Gradient accumulation writes a float32 gradient, reads it beside the sum, and writes the sum.
            "optimizer": trained * self._seconds(0, 16 * learnt / self._chips),
        }
