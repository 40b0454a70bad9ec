"""Rotary scaling, which stretches a model to contexts longer than those it was first trained on.

Both kinds leave the fast rotations alone, slow the slow ones by `factor`, and blend between the two.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mrsearch_jax.errors import UserError

KINDS = ("llama3", "yarn")


@dataclass(frozen=True)
class RopeScaling:
    frequency_factors: tuple[float, ...]  # one for each pair of channels that RoPE turns
    gain: float  # multiplies both queries and keys


def read_scaling(rope: Mapping[str, Any], channels: int, context: int) -> RopeScaling:
    """Returns the scaling, from the `rope_parameters` and `max_position_embeddings` of a transformers config."""
    original = rope["original_max_position_embeddings"]
    factor = context / original if rope["factor"] is None else rope["factor"]
    if not factor >= 1:
        raise UserError(f"the factor of {rope['rope_type']} scaling must be at least 1, not {factor}")
    blend = _llama3_blend if rope["rope_type"] == "llama3" else _yarn_blend
    slowed = blend(rope, channels, original / math.tau).clip(0, 1)
    gain = _yarn_gain(rope, factor) if rope["rope_type"] == "yarn" else 1.0
    return RopeScaling(tuple((1 - slowed + slowed / factor).tolist()), gain)


def _llama3_blend(rope: Mapping[str, Any], channels: int, most_turns: float) -> np.ndarray:
    """Returns how far each pair is slowed. That is linear in the turns that it makes over the original context."""
    turns = most_turns * rope["rope_theta"] ** (-np.arange(0, channels, 2) / channels)
    return (rope["high_freq_factor"] - turns) / max(rope["high_freq_factor"] - rope["low_freq_factor"], 1e-9)


def _yarn_blend(rope: Mapping[str, Any], channels: int, most_turns: float) -> np.ndarray:
    """Returns how far each pair is slowed. That is linear in the pair's index (Peng et al. 2023)."""
    turns = (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    first, last = (channels / 2 * math.log(most_turns / count, rope["rope_theta"]) for count in turns)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, channels - 1)
    return (np.arange(channels // 2) - first) / (last - first or 1e-3)


def _yarn_gain(rope: Mapping[str, Any], factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    above = rope.get("mscale")
    below = rope.get("mscale_all_dim")
    growth = math.log(factor) / 10
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
