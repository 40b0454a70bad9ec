"""SmolLM3: Llama's block, but every fourth layer has no position embedding (NoPE)."""

from dataclasses import dataclass
from typing import Any

import jax

from mrsearch_jax.model.architecture import Architecture, Settings, shortest_period
from mrsearch_jax.model.layers import AttentionBlock, Rotation


class NopeBlock(AttentionBlock):
    def prepare_heads(self, q_BTHE: jax.Array, k_BTKE: jax.Array, rotation: Rotation) -> tuple[jax.Array, jax.Array]:
        return q_BTHE, k_BTKE


@dataclass(frozen=True)
class SmolLM3(Architecture):
    model_types = ("smollm3",)

    @classmethod
    def own_fields(cls, config: Settings) -> dict[str, Any]:
        has_rope = config["no_rope_layers"][: config["num_hidden_layers"]]  # despite its name, 1 means RoPE
        return {"period": shortest_period([AttentionBlock if each else NopeBlock for each in has_rope])}
