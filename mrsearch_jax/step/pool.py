"""The size of the cache's pool of pages, where the config leaves it open."""

import math
from collections.abc import Mapping

import jax.numpy as jnp

from mrsearch_jax.config.fields import Config
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.shapes import parameter_count

_STATE_BYTES = 28  # a parameter, at most: the policy and a critic, each with Adam's moments, and a reference
_SHARE = 0.4  # of the memory that is then free
_CONTEXTS_PER_SLOT = 3  # more would lie unused, unless a search took many seconds


def with_pool(
    config: Config, a: Architecture, mesh: Mapping[str, int], chip_bytes: int, index_numbers: int = 0
) -> Config:
    """Returns `config` with a pool of one context for each slot, or of more where a chip's memory has the room.

    Rollouts that wait for a tool keep their pages, so a larger pool lets others fill the slots meanwhile.
    """
    if config.engine.cache_tokens or not chip_bytes:
        return config
    size, model, slots = 4 if config.dtype == "float32" else 2, mesh["model"], config.engine.slots
    index = index_numbers * jnp.dtype(config.search_options.device_dtype).itemsize
    free = (
        chip_bytes
        - (_STATE_BYTES * parameter_count(a) + index) / (mesh["data"] * model)
        - size * parameter_count(a) / model
    )
    context_bytes = size * 2 * a.layers * max(a.kv_heads // model, 1) * a.head_width * config.context_tokens
    rollouts = config.questions_per_step * config.group_size // mesh["data"]
    contexts = min(math.floor(_SHARE * free / context_bytes), _CONTEXTS_PER_SLOT * slots, rollouts)
    return config.with_values({"engine.cache_tokens": contexts * config.context_tokens}) if contexts > slots else config
