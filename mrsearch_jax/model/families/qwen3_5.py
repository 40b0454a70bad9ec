"""Dense Qwen3.5. Three layers in four are gated delta nets, and the fourth is attention with a gate on its output.

The published models are vision-language models. Only their text model is loaded and trained.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from mrsearch_jax.errors import UserError
from mrsearch_jax.model.architecture import Architecture, Settings, shortest_period
from mrsearch_jax.model.delta_net import MOST_CONVOLVED, DeltaInputs, DeltaNet
from mrsearch_jax.model.families.qwen3 import Qwen3Block
from mrsearch_jax.model.layers import Block, Pass, Weight, rms_norm

# (layers, width, MLP width, heads, key heads, head width, vocabulary, known tokens, tied head), delta net's value heads
_SIZES = {
    "0.8B": ((24, 1024, 3584, 8, 2, 256, 248_320, 248_077, True), 16),
    "2B": ((24, 2048, 6144, 8, 2, 256, 248_320, 248_077, True), 16),
    "4B": ((32, 2560, 9216, 16, 4, 256, 248_320, 248_077, True), 32),
    "9B": ((32, 4096, 12288, 16, 4, 256, 248_320, 248_077, False), 32),
}


class GatedAttentionBlock(Qwen3Block):
    """In the matrix of queries, each head is followed by the gate of its output."""

    @classmethod
    def mixing_weights(cls, a: Architecture) -> dict[str, Weight]:
        with_gates = Weight.matrix("self_attn.q_proj.weight", a.width, 2 * a.heads * a.head_width)
        return super().mixing_weights(a) | {"query": with_gates}

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, run: Pass) -> jax.Array:
        B, T, _ = q.shape
        q_BTHE, gate_BTHE = jnp.split(q.reshape(B, T, -1, 2 * self.architecture.head_width), 2, axis=-1)
        return super().attend(q_BTHE, k, v, run) * jax.nn.sigmoid(gate_BTHE).reshape(B, T, -1)


class DeltaNetBlock(Block):
    is_recurrent = True

    @classmethod
    def mixing_weights(cls, a: Architecture) -> dict[str, Weight]:
        net = a.delta_net
        assert net
        values = net.value_heads * net.value_width
        rows = _rows_by_key_head(net)
        projection = Weight.matrix("linear_attn.in_proj_qkv.weight", a.width, net.channels)
        convolution = Weight("linear_attn.conv1d.weight", (net.convolved, net.channels), fan_in=net.convolved)
        return {
            "query_key_value": projection._replace(tensor_rows=rows),
            "convolution": convolution._replace(tensor_rows=rows, tensor_shape=(net.channels, 1, net.convolved)),
            "strength": Weight.matrix("linear_attn.in_proj_b.weight", a.width, net.value_heads),
            "decay": Weight.matrix("linear_attn.in_proj_a.weight", a.width, net.value_heads),
            "decay_bias": Weight("linear_attn.dt_bias", (net.value_heads,), start=-3.0),
            "log_decay_rate": Weight("linear_attn.A_log", (net.value_heads,)),
            "output_norm": Weight("linear_attn.norm.weight", (net.value_width,), start=1.0),
            "output_gate": Weight.matrix("linear_attn.in_proj_z.weight", a.width, values),
            "attention_out": Weight.matrix("linear_attn.out_proj.weight", values, a.width, summed=2 * a.layers),
        }

    def mix(self, h_BTD: jax.Array, run: Pass) -> jax.Array:
        def in_float32(name: str) -> jax.Array:
            return self.project(name, h_BTD, run).astype(jnp.float32)

        rate_H = jnp.exp(self["log_decay_rate"].astype(jnp.float32))
        inputs = DeltaInputs(
            query_key_value=self.project("query_key_value", h_BTD, run),
            log_decay=-rate_H * jax.nn.softplus(in_float32("decay") + self["decay_bias"]),
            strength=jax.nn.sigmoid(in_float32("strength")),
        )
        out_BTHE = run.across_tokens(inputs, self["convolution"])
        # Unlike the family's other norms, this one scales by its weight alone.
        out_BTHE = rms_norm(out_BTHE, self.architecture.norm_epsilon) * self["output_norm"]
        gate = jax.nn.silu(in_float32("output_gate"))
        return self.project("attention_out", (out_BTHE.reshape(gate.shape) * gate).astype(h_BTD.dtype), run)


def _rows_by_key_head(net: DeltaNet) -> np.ndarray:
    """Returns a tensor's rows in the order of `DeltaInputs`. It has all queries, then all keys, then all values."""
    keys = net.key_heads * net.key_width
    parts = np.split(np.arange(net.channels), [keys, 2 * keys])
    return np.concatenate([part.reshape(net.key_heads, -1) for part in parts], axis=1).ravel()


_BLOCKS = {"linear_attention": DeltaNetBlock, "full_attention": GatedAttentionBlock}


@dataclass(frozen=True)
class Qwen35(Architecture):
    model_types = ("qwen3_5", "qwen3_5_text")
    fixed_settings: ClassVar[Settings] = {
        **{name: value for name, value in Architecture.fixed_settings.items() if name != "partial_rotary_factor"},
        "attn_output_gate": True,
    }
    untrained_modules = ("model.visual", "mtp")  # the vision tower, and the head for multi-token prediction
    is_known_to_transformers_4 = False
    norm_start = 0.0

    def norm(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        return (rms_norm(x, self.norm_epsilon) * (1 + weight.astype(jnp.float32))).astype(x.dtype)

    @classmethod
    def own_fields(cls, config: Settings) -> dict[str, Any]:
        kinds = config["layer_types"]
        if set(kinds) != set(_BLOCKS):
            raise UserError(f"layer_types must have {' and '.join(_BLOCKS)}, and nothing else: {sorted(set(kinds))}")
        net = DeltaNet(
            key_heads=config["linear_num_key_heads"],
            value_heads=config["linear_num_value_heads"],
            key_width=config["linear_key_head_dim"],
            value_width=config["linear_value_head_dim"],
            convolved=config["linear_conv_kernel_dim"],
        )
        if not 2 <= net.convolved <= MOST_CONVOLVED:
            raise UserError(f"linear_conv_kernel_dim must be between 2 and {MOST_CONVOLVED}, not {net.convolved}")
        return {"period": shortest_period([_BLOCKS[kind] for kind in kinds]), "delta_net": net}

    @classmethod
    def published(cls) -> dict[str, Self]:
        period = (DeltaNetBlock, DeltaNetBlock, DeltaNetBlock, GatedAttentionBlock)
        shapes: dict[str, Self] = {}
        for size, (sizes, value_heads) in _SIZES.items():
            net = DeltaNet(key_heads=16, value_heads=value_heads, key_width=128, value_width=128, convolved=4)
            shape = cls(*sizes, rope_theta=1e7, rotated_share=0.25, period=period, delta_net=net)
            shapes |= {f"Qwen/Qwen3.5-{size}{end}": shape for end in ("", "-Base")}
        return shapes
