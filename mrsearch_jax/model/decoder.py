"""Qwen2.5 in Flax. Without the attention biases it is Llama; with normed queries and keys in their place, Qwen3."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.kernels import Backend, Target, choose_backend
from mrsearch_jax.model.lora import Adapters, replaced
from mrsearch_jax.model.matmul import SAVED, Dense, dense, matmul_transposed
from mrsearch_jax.model.sharding import (
    by_shard,
    check_mesh,
    for_compute,
    gather_whole,
    on_own_rows,
    one_head_per_device,
    with_shardings,
)

# (q_BTHE, k_BTKE, v_BTKE, scale) -> out_BTHE. A layer does not know whether this goes over rows or over the cache.
Attend = Callable[[jax.Array, jax.Array, jax.Array, float], jax.Array]
Rotation = tuple[jax.Array, jax.Array]  # RoPE's cosines and sines

_NEVER = -1e9  # the logit of a spare row; finite, so that p * log p is 0 and not NaN


def _random(rngs: nnx.Rngs, *shape: int, fan_in: int) -> nnx.Param:
    return nnx.Param(jax.random.normal(rngs.params(), shape) * 0.5 * fan_in**-0.5)


class Layers(nnx.Module):
    """Every layer's weights, stacked on a leading axis. Calling it runs one layer, so slice it first."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        a = architecture
        L = a.layers
        D = a.width
        F = a.mlp_width
        HE = a.heads * a.head_width
        KE = a.kv_heads * a.head_width
        self.attention_norm = nnx.Param(jnp.ones((L, D)))
        self.query = _random(rngs, L, D, HE, fan_in=D)
        self.key = _random(rngs, L, D, KE, fan_in=D)
        self.value = _random(rngs, L, D, KE, fan_in=D)
        if a.qkv_bias:
            self.query_bias = nnx.Param(jnp.zeros((L, HE)))
            self.key_bias = nnx.Param(jnp.zeros((L, KE)))
            self.value_bias = nnx.Param(jnp.zeros((L, KE)))
        if a.qk_norm:
            self.query_norm = nnx.Param(jnp.ones((L, a.head_width)))
            self.key_norm = nnx.Param(jnp.ones((L, a.head_width)))
        self.attention_out = _random(rngs, L, HE, D, fan_in=HE * 2 * L)
        self.mlp_norm = nnx.Param(jnp.ones((L, D)))
        self.gate = _random(rngs, L, D, F, fan_in=D)
        self.up = _random(rngs, L, D, F, fan_in=D)
        self.down = _random(rngs, L, F, D, fan_in=F * 2 * L)

    def __call__(
        self, x_BTD: jax.Array, rotation: Rotation, attend: Attend, adapters: Adapters | None, dense: Dense = dense
    ) -> jax.Array:
        a = self.architecture

        def project(name: str, x: jax.Array) -> jax.Array:
            y = dense(x, getattr(self, name)[...])
            if adapters is not None:
                y += adapters(name, x, dense)
            return checkpoint_name(y, SAVED)

        with jax.named_scope("attention"):
            h_BTD = rms_norm(x_BTD, self.attention_norm[...], a.norm_epsilon)
            q, k, v = (project(name, h_BTD) for name in ("query", "key", "value"))
            if a.qkv_bias:
                q += self.query_bias[...]
                k += self.key_bias[...]
                v += self.value_bias[...]
            q, k, v = (y.reshape(*y.shape[:2], -1, a.head_width) for y in (q, k, v))
            if a.qk_norm:
                q = rms_norm(q, self.query_norm[...], a.norm_epsilon)
                k = rms_norm(k, self.key_norm[...], a.norm_epsilon)
            q = rotate(q, rotation)
            k = rotate(k, rotation)
            out_BTHE = attend(q, one_head_per_device(k), one_head_per_device(v), a.head_width**-0.5)
            x_BTD = by_shard(x_BTD + project("attention_out", out_BTHE.reshape(*x_BTD.shape[:2], -1)))
        with jax.named_scope("mlp"):
            h_BTD = rms_norm(x_BTD, self.mlp_norm[...], a.norm_epsilon)
            h_BTF = jax.nn.silu(project("gate", h_BTD)) * project("up", h_BTD)
            return by_shard(x_BTD + project("down", h_BTF))


Layer = tuple[Layers, Adapters | None]  # one layer of each


class Head(nnx.Module):
    """Turns hidden states into log-probabilities. The sampler and the trainer share it, so they cannot disagree."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs, platform: str) -> None:
        self.architecture = architecture
        self.platform = platform
        self.final_norm = nnx.Param(jnp.ones(architecture.width))
        self.unembedding = _random(rngs, architecture.vocabulary, architecture.width, fan_in=architecture.width)

    @jax.named_scope("head")
    def logits(self, x_BTD: jax.Array) -> jax.Array:
        h_BTD = rms_norm(x_BTD, self.final_norm[...], self.architecture.norm_epsilon)
        return matmul_transposed(h_BTD, self.unembedding[...], self.platform)

    def __call__(self, x_BTD: jax.Array, temperature: jax.typing.ArrayLike) -> jax.Array:
        known_V = jnp.arange(self.architecture.vocabulary) < self.architecture.known_tokens
        return jax.nn.log_softmax(jnp.where(known_V, self.logits(x_BTD) / temperature, _NEVER))


class Decoder(nnx.Module):
    """Holds float32 master weights, and computes in `dtype`. It is a pytree, so JAX's own transforms take it."""

    def __init__(self, architecture: Architecture, dtype: str, rngs: nnx.Rngs, backend: Backend | None = None) -> None:
        self.architecture = architecture
        self.dtype = dtype
        self.backend = backend or Backend()
        self.layers = Layers(architecture, rngs)
        self.head = Head(architecture, rngs, self.backend.platform)
        self.adapters: Adapters | None = nnx.data(None)
        self.gathered: Layer | None = nnx.data(None)  # see `with_gathered`
        if not architecture.tied_head:
            self.embedding = _random(rngs, architecture.vocabulary, architecture.width, fan_in=architecture.width)

    def precision(self) -> contextlib.AbstractContextManager:
        """Returns the context in which to trace the model. Without it, accelerators round a float32 matmul's inputs."""
        is_rounded = self.dtype == "float32" and self.backend.platform != "cpu"
        return jax.default_matmul_precision("highest") if is_rounded else contextlib.nullcontext()

    def embed(self, tokens_BT: jax.Array, split: bool = False) -> jax.Array:
        """Returns the tokens' embeddings. With `split`, each device has a row of its own."""
        table = self.head.unembedding if self.architecture.tied_head else self.embedding
        if split:  # in float32, since a token's gradients add up in the table
            return on_own_rows(
                lambda whole, ids: whole["embedding"][ids].astype(self.dtype),
                {"embedding": table[...]},
                jnp.float32,
                tokens_BT,
            )
        return by_shard(table[...][tokens_BT].astype(self.dtype))

    def __call__(self, tokens_BT: jax.Array, positions_BT: jax.Array, remat: bool = False) -> jax.Array:
        """Returns the last hidden states of packed rows. The `attention` package says how positions lay a row out."""
        attention = self.backend.attention
        split = self.backend.splits(len(tokens_BT))
        rotation = rotation_at(positions_BT, self.architecture)
        plan = attention.plan_rows(positions_BT)

        def run_layer(layer: Layer, x_BTD: jax.Array, rotation: Rotation, plan: Any) -> jax.Array:
            weights, adapters = layer
            return weights(x_BTD, rotation, functools.partial(attention.over_rows, plan), adapters)

        def scanned_layer(x_BTD: jax.Array, inputs: tuple[Layer, Layer | None]) -> tuple[jax.Array, None]:
            layer, gathered = inputs
            if split:
                return on_own_rows(run_layer, layer, self.dtype, x_BTD, rotation, plan, gathered=gathered), None
            return run_layer(for_compute(layer, self.dtype), x_BTD, rotation, plan), None

        # Even without remat, save only what is costly to compute again.
        costly = jax.checkpoint_policies.save_only_these_names(SAVED)
        scanned_layer = jax.checkpoint(scanned_layer, prevent_cse=False, policy=None if remat else costly)
        stacked = (self.layers, self.adapters)
        return jax.lax.scan(scanned_layer, self.embed(tokens_BT, split), (stacked, self.gathered))[0]

    def values(self, tokens_BT: jax.Array, positions_BT: jax.Array, remat: bool = False) -> jax.Array:
        """Returns the critic's value for each token, [B, T]."""
        hidden_BTD = self(tokens_BT, positions_BT, remat)
        if self.backend.splits(len(tokens_BT)):
            return on_own_rows(Head.logits, self.head, self.dtype, hidden_BTD)[..., 0]
        return for_compute(self.head, self.dtype).logits(hidden_BTD)[..., 0]

    def with_adapters(self, rank: int, alpha: float, rngs: nnx.Rngs) -> "Decoder":
        return replaced(self, adapters=Adapters(self.layers, rank, alpha, rngs))

    def merged(self) -> "Decoder":
        """Returns the same model with its adapters added into its weights."""
        if self.adapters is None:
            return self
        return replaced(self, layers=self.adapters.added_to(self.layers), adapters=None)

    def with_gathered(self) -> "Decoder":
        """Returns the model with its layers all-gathered on every device, so that no micro-batch gathers them again."""
        return replaced(self, gathered=gather_whole((self.layers, self.adapters), self.dtype))

    @property
    def trainable(self) -> "Trainable":
        return replaced(self, gathered=None) if self.adapters is None else self.adapters

    def with_trainable(self, part: "Trainable") -> "Decoder":
        return replaced(part, gathered=self.gathered) if isinstance(part, Decoder) else replaced(self, adapters=part)


Trainable = Decoder | Adapters


def abstract_decoder(architecture: Architecture, mesh: Mesh, config: Mapping[str, Any]) -> Decoder:
    """Returns a decoder of shapes and shardings, with no memory behind it. The mesh's devices decide its kernels."""
    check_mesh(architecture, mesh)
    target = Target.of(mesh.devices.flat[0])
    dtype = target.compute_dtype(config["dtype"])
    backend = choose_backend(target, architecture, mesh.shape["model"], config)
    return with_shardings(jax.eval_shape(lambda: Decoder(architecture, dtype, nnx.Rngs(0), backend)), mesh)


def make_critic(policy: Decoder) -> Decoder:
    """Returns a copy of the policy's layers under a head with one output, which starts at 0."""
    architecture = dataclasses.replace(policy.architecture, vocabulary=1, known_tokens=1, tied_head=False)
    critic = Decoder(architecture, policy.dtype, nnx.Rngs(0), policy.backend)
    critic.head.unembedding[...] *= 0
    critic.head.final_norm[...] = policy.head.final_norm[...]
    table = policy.head.unembedding if policy.architecture.tied_head else policy.embedding
    return jax.tree.map(jnp.copy, replaced(critic, layers=policy.layers, embedding=table))


def rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)).astype(x.dtype) * scale


def rotation_at(positions_BT: jax.Array, architecture: Architecture) -> Rotation:
    """Returns RoPE's cosines and sines. They are in float32, because bfloat16 cannot tell positions apart past 256."""
    exponents = jnp.arange(0, architecture.head_width, 2, dtype=jnp.float32) / architecture.head_width
    frequencies = 1 / architecture.rope_theta**exponents
    gain = 1.0
    if scaling := architecture.rope_scaling:
        frequencies *= jnp.array(scaling.frequency_factors)
        gain = scaling.gain
    angles = positions_BT[..., None, None].astype(jnp.float32) * frequencies
    rotation = gain * jnp.cos(angles), gain * jnp.sin(angles)
    return jax.lax.optimization_barrier(rotation)  # so that XLA does not compute them again in every layer


def rotate(x_BTHE: jax.Array, rotation: Rotation) -> jax.Array:
    cos, sin = rotation
    first, second = jnp.split(x_BTHE, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x_BTHE.dtype)
