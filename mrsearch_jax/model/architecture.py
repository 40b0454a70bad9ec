"""The shape of a decoder, read from a Hugging Face config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mrsearch_jax.errors import UserError
from mrsearch_jax.model.rope_scaling import KINDS, RopeScaling, read_scaling


@dataclass(frozen=True)
class Architecture:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int  # rows of the embedding
    known_tokens: int  # rows that the tokenizer can spell; the spare ones get no probability
    qkv_bias: bool
    qk_norm: bool
    tied_head: bool
    rope_theta: float
    norm_epsilon: float
    rope_scaling: RopeScaling | None = None

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any], known_tokens: int) -> "Architecture":
        check_supported(config)
        if known_tokens > config["vocab_size"]:
            raise UserError(f"the tokenizer has {known_tokens} tokens, but vocab_size is {config['vocab_size']}")
        head_width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        return cls(
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            heads=config["num_attention_heads"],
            kv_heads=config["num_key_value_heads"],
            head_width=head_width,
            vocabulary=config["vocab_size"],
            known_tokens=known_tokens,
            qkv_bias=config["model_type"] == "qwen2",
            qk_norm=config["model_type"] == "qwen3",
            tied_head=config["tie_word_embeddings"],
            rope_theta=float(config["rope_parameters"]["rope_theta"]),
            norm_epsilon=config["rms_norm_eps"],
            rope_scaling=read_scaling(config["rope_parameters"], head_width, config["max_position_embeddings"]),
        )


def check_supported(config: Mapping[str, Any]) -> None:
    """Raises `UserError` for a model that the decoder would compute wrongly. It takes a config.json of any age."""
    if config.get("model_type") not in ("qwen2", "qwen3", "llama"):
        raise UserError(f"model_type {config.get('model_type')!r} is not supported: only qwen2, qwen3 and llama are")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if (kind := rope.get("rope_type", rope.get("type"))) not in (None, "default", *KINDS):
        raise UserError(f"RoPE type {kind!r} is not supported: only default, {' and '.join(KINDS)} are")
    settings = {
        "partial_rotary_factor": (rope.get("partial_rotary_factor", config.get("partial_rotary_factor")), 1),
        "hidden_act": (config.get("hidden_act"), "silu"),
    }
    for name in ("rope_interleaved", "use_sliding_window", "mlp_bias", "quantization_config"):
        settings[name] = (config.get(name), False)
    if config["model_type"] != "qwen2":
        settings["attention_bias"] = (config.get("attention_bias"), False)
    for name, (value, supported) in settings.items():
        if value not in (None, supported):
            raise UserError(f"{name} {value!r} is not supported: only {supported!r} is")
