"""The shape of a decoder. Each file in families/ defines a subclass, which says what its layers are."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax

from mrsearch_jax.errors import UserError
from mrsearch_jax.model.delta_net import DeltaNet
from mrsearch_jax.model.layers import AttentionBlock, Block, Weight, rms_norm
from mrsearch_jax.model.rope_scaling import KINDS, RopeScaling, read_scaling

Settings = Mapping[str, Any]  # a Hugging Face config, as a dict
Period = tuple[type[Block], ...]


@dataclass(frozen=True)
class Architecture:
    """A decoder whose layers repeat a `period` of blocks. A family overrides whatever it does not share with Llama."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int  # rows of the embedding
    known_tokens: int  # rows that the tokenizer can spell; the spare ones get no probability
    tied_head: bool
    rope_theta: float = 1e6
    norm_epsilon: float = 1e-6
    rope_scaling: RopeScaling | None = None
    rotated_share: float = 1.0  # of a head's channels, those that RoPE turns
    period: Period = (AttentionBlock,)
    delta_net: DeltaNet | None = None  # the shape of the recurrent blocks, if there are any

    model_types: ClassVar[tuple[str, ...]]  # the family's names in config.json
    # The settings of config.json for which the blocks compute only one value.
    fixed_settings: ClassVar[Settings] = {
        "hidden_act": "silu",
        "partial_rotary_factor": 1,
        "rope_interleaved": False,
        "use_sliding_window": False,
        "attention_bias": False,
        "mlp_bias": False,
        "quantization_config": False,
    }
    untrained_modules: ClassVar[tuple[str, ...]] = ()  # parts of a model's folder that are no part of the decoder
    is_known_to_transformers_4: ClassVar[bool] = True
    norm_start: ClassVar[float] = 1.0  # the weight with which `norm` scales by 1

    def norm(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        return rms_norm(x, self.norm_epsilon).astype(x.dtype) * weight

    # Reading a config.

    @classmethod
    def published(cls) -> dict[str, Self]:
        """Returns the shapes of well-known models by their hub ids. A run reads the model's own files instead."""
        return {}

    @classmethod
    def check_settings(cls, config: Settings) -> None:
        """Raises `UserError` for a model that the blocks would compute wrongly. It takes a config.json of any age."""
        config = _of_text_model(config)
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        kind = rope.get("rope_type", rope.get("type"))
        if kind not in (None, "default", *KINDS):
            raise UserError(f"RoPE type {kind!r} is not supported: only default, {' and '.join(KINDS)} are")
        for name, supported in cls.fixed_settings.items():
            value = rope.get(name, config.get(name))
            if value not in (None, supported):
                raise UserError(f"{name} {value!r} is not supported: only {supported!r} is")

    @classmethod
    def from_hugging_face(cls, config: Settings, known_tokens: int = 0) -> Self:
        """Returns the shape in a config that transformers has completed. Without `known_tokens`, every row counts."""
        config = _of_text_model(config)
        if known_tokens > config["vocab_size"]:
            raise UserError(f"the tokenizer has {known_tokens} tokens, but vocab_size is {config['vocab_size']}")
        head_width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        rope = config["rope_parameters"]
        rotated_share = rope.get("partial_rotary_factor") or 1.0
        scaling = None
        if rope["rope_type"] in KINDS:
            scaling = read_scaling(rope, int(rotated_share * head_width), config["max_position_embeddings"])
        return cls(
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            heads=config["num_attention_heads"],
            kv_heads=config["num_key_value_heads"],
            head_width=head_width,
            vocabulary=config["vocab_size"],
            known_tokens=known_tokens or config["vocab_size"],
            tied_head=config["tie_word_embeddings"],
            rope_theta=float(rope["rope_theta"]),
            norm_epsilon=config["rms_norm_eps"],
            rope_scaling=scaling,
            rotated_share=rotated_share,
            **cls.own_fields(config),
        )

    @classmethod
    def own_fields(cls, config: Settings) -> dict[str, Any]:
        """Returns the fields that the family reads from a config in its own way, such as `period`."""
        return {}

    # What follows from the shape.

    @property
    def periods(self) -> int:
        return self.layers // len(self.period)

    @property
    def recurrent_layers(self) -> int:
        return self.periods * sum(block.is_recurrent for block in self.period)

    @property
    def attention_layers(self) -> int:
        return self.layers - self.recurrent_layers

    def can_split(self, devices: int) -> bool:
        """Returns whether tensor parallelism can split the heads over so many devices."""
        if self.delta_net and self.delta_net.key_heads % devices:
            return False
        return self.heads % devices == 0 and (self.kv_heads % devices == 0 or devices % self.kv_heads == 0)

    def period_weights(self) -> Iterator[Weight]:
        for block in self.period:
            yield from block.weights(self).values()

    @property
    def matrix_parameters(self) -> int:
        """The number of weights in the matrices of all layers."""
        return self.periods * sum(math.prod(weight.shape) for weight in self.period_weights() if weight.is_matrix)

    def adapter_parameters(self, rank: int) -> int:
        """Returns the number of weights in LoRA adapters of that rank."""
        return rank * self.periods * sum(sum(weight.shape) for weight in self.period_weights() if weight.is_matrix)

    @property
    def parameters(self) -> int:
        of_layers = self.periods * sum(math.prod(weight.shape) for weight in self.period_weights())
        embeddings = (1 if self.tied_head else 2) * self.vocabulary * self.width
        return of_layers + self.width + embeddings

    @property
    def forward_operations(self) -> tuple[int, int]:
        """The FLOPs of one token's matmuls with weights: in the layers, and in the head."""
        return 2 * self.matrix_parameters, 2 * self.width * self.vocabulary


def shortest_period(layers: Sequence[type[Block]]) -> Period:
    """Returns the shortest run of blocks that, repeated, gives all these layers."""
    periods = (tuple(layers[:length]) for length in range(1, len(layers) + 1))
    return next(period for period in periods if period * (len(layers) // len(period)) == tuple(layers))


def _of_text_model(config: Settings) -> Settings:
    """Returns the config with the text model's settings at its top. A vision-language model nests them."""
    return {**config, **(config.get("text_config") or {})}
