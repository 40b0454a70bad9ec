"""Llama, and the models that share its architecture, such as SmolLM2. Its block is `AttentionBlock` as it stands."""

from dataclasses import dataclass
from typing import Self

from mrsearch_jax.model.architecture import Architecture


@dataclass(frozen=True)
class Llama(Architecture):
    model_types = ("llama",)

    @classmethod
    def published(cls) -> dict[str, Self]:
        smol = cls(30, 576, 1536, 9, 3, 64, 49_152, 49_152, tied_head=True, rope_theta=1e5, norm_epsilon=1e-5)
        return {"HuggingFaceTB/SmolLM2-135M-Instruct": smol}
