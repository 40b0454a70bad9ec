"""Qwen3: Llama's block, with a norm on each head of the queries and the keys."""

from dataclasses import dataclass
from typing import Self

import jax

from mrsearch_jax.model.architecture import Architecture, Period
from mrsearch_jax.model.layers import AttentionBlock, Rotation, Weight


class Qwen3Block(AttentionBlock):
    @classmethod
    def mixing_weights(cls, a: Architecture) -> dict[str, Weight]:
        return super().mixing_weights(a) | {
            "query_norm": Weight("self_attn.q_norm.weight", (a.head_width,), a.norm_start),
            "key_norm": Weight("self_attn.k_norm.weight", (a.head_width,), a.norm_start),
        }

    def prepare_heads(self, q_BTHE: jax.Array, k_BTKE: jax.Array, rotation: Rotation) -> tuple[jax.Array, jax.Array]:
        norm = self.architecture.norm
        return super().prepare_heads(norm(q_BTHE, self["query_norm"]), norm(k_BTKE, self["key_norm"]), rotation)


@dataclass(frozen=True)
class Qwen3(Architecture):
    period: Period = (Qwen3Block,)

    model_types = ("qwen3",)

    @classmethod
    def published(cls) -> dict[str, Self]:
        shape = cls(36, 2560, 9728, 32, 8, 128, 151_936, 151_669, tied_head=True)
        return {f"Qwen/Qwen3-4B{end}": shape for end in ("", "-Base", "-Instruct-2507", "-Thinking-2507")}
