"""Qwen2 and Qwen2.5: Llama's block, with biases on the queries, the keys and the values."""

from dataclasses import dataclass
from typing import ClassVar, Self

import jax

from mrsearch_jax.model.architecture import Architecture, Period, Settings
from mrsearch_jax.model.layers import AttentionBlock, Pass, Weight

# layers, width, MLP width, heads, key heads, head width, vocabulary, known tokens, tied head
_SIZES = {
    "0.5B": (24, 896, 4864, 14, 2, 64, 151_936, 151_665, True),
    "1.5B": (28, 1536, 8960, 12, 2, 128, 151_936, 151_665, True),
    "3B": (36, 2048, 11008, 16, 2, 128, 151_936, 151_665, True),
    "7B": (28, 3584, 18944, 28, 4, 128, 152_064, 151_665, False),
    "14B": (48, 5120, 13824, 40, 8, 128, 152_064, 151_665, False),
    "32B": (64, 5120, 27648, 40, 8, 128, 152_064, 151_665, False),
}


class Qwen2Block(AttentionBlock):
    @classmethod
    def mixing_weights(cls, a: Architecture) -> dict[str, Weight]:
        return super().mixing_weights(a) | {
            "query_bias": Weight("self_attn.q_proj.bias", (a.heads * a.head_width,)),
            "key_bias": Weight("self_attn.k_proj.bias", (a.kv_heads * a.head_width,)),
            "value_bias": Weight("self_attn.v_proj.bias", (a.kv_heads * a.head_width,)),
        }

    def projections(self, h_BTD: jax.Array, run: Pass) -> list[jax.Array]:
        q, k, v = super().projections(h_BTD, run)
        return [q + self["query_bias"], k + self["key_bias"], v + self["value_bias"]]


@dataclass(frozen=True)
class Qwen2(Architecture):
    period: Period = (Qwen2Block,)

    model_types = ("qwen2",)
    # It has its biases whatever the config says.
    fixed_settings: ClassVar[Settings] = {
        name: value for name, value in Architecture.fixed_settings.items() if name != "attention_bias"
    }

    @classmethod
    def published(cls) -> dict[str, Self]:
        return {f"Qwen/Qwen2.5-{size}{end}": cls(*shape) for size, shape in _SIZES.items() for end in ("", "-Instruct")}
