"""The decoder in Flax: an embedding, a scan over periods of blocks, and a head. families/ defines the blocks."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from mrsearch_jax.errors import UserError
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.kernels import Backend, Target, choose_backend
from mrsearch_jax.model.layers import SAVED, Block, Pass, Rotation, dense, matmul_transposed, random_weight, replaced
from mrsearch_jax.model.lora import Adapters
from mrsearch_jax.model.sharding import by_shard, for_compute, gather_whole, on_own_rows, with_shardings

Layer = tuple[Block, Adapters | None]

_NEVER = -1e9  # the logit of a spare row; finite, so that p * log p is 0 and not NaN


class Head(nnx.Module):
    """Turns hidden states into log-probabilities. The sampler and the trainer share it, so they cannot disagree."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs, platform: str) -> None:
        self.architecture = architecture
        self.platform = platform
        self.final_norm = nnx.Param(jnp.full(architecture.width, architecture.norm_start, jnp.float32))
        self.unembedding = random_weight(rngs, (architecture.vocabulary, architecture.width), architecture.width)

    @jax.named_scope("head")
    def logits(self, x_BTD: jax.Array) -> jax.Array:
        h_BTD = self.architecture.norm(x_BTD, self.final_norm[...])
        return matmul_transposed(h_BTD, self.unembedding[...], self.platform)

    def __call__(self, x_BTD: jax.Array, temperature: jax.typing.ArrayLike) -> jax.Array:
        known_V = jnp.arange(self.architecture.vocabulary) < self.architecture.known_tokens
        return jax.nn.log_softmax(jnp.where(known_V, self.logits(x_BTD) / temperature, _NEVER))


class Decoder(nnx.Module):
    """Holds float32 master weights, and computes in `dtype`. It is a pytree, so JAX's own transforms take it."""

    def __init__(self, architecture: Architecture, dtype: str, rngs: nnx.Rngs, backend: Backend | None = None) -> None:
        self.architecture = architecture
        self.dtype = dtype
        self.backend = backend or Backend(is_recurrent=architecture.delta_net is not None)
        self.layers = as_period([block(architecture, rngs) for block in architecture.period])
        self.head = Head(architecture, rngs, self.backend.platform)
        self.adapters: Any = nnx.data(None)  # laid out as `layers` is
        self.gathered: list[Layer] | None = nnx.data(None)  # see `with_gathered`
        if not architecture.tied_head:
            self.embedding = random_weight(rngs, (architecture.vocabulary, architecture.width), architecture.width)

    @property
    def period(self) -> list[Layer]:
        """Each block of the period, with its adapters. Their arrays have a leading axis of periods."""
        blocks = members_of(self.layers)
        adapters = [None] * len(blocks) if self.adapters is None else members_of(self.adapters)
        return list(zip(blocks, adapters, strict=True))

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
        delta_net = self.architecture.delta_net
        split = self.backend.splits(len(tokens_BT))
        rotation = rotation_at(positions_BT, self.architecture)
        attention_plan = attention.plan_rows(positions_BT)

        def run_layer(layer: Layer, x_BTD: jax.Array, rotation: Rotation, plan: Any) -> jax.Array:
            block, adapters = layer
            over_rows = delta_net.over_rows if delta_net and block.is_recurrent else attention.over_rows
            return block(x_BTD, Pass(rotation, functools.partial(over_rows, plan), adapters, dense))

        # Even without remat, save only what is costly to compute again. A scan keeps XLA from computing its layers
        # again all at once, but within a period that takes a barrier.
        policy = None if remat else jax.checkpoint_policies.save_only_these_names(SAVED)

        @functools.partial(jax.checkpoint, prevent_cse=len(self.period) > 1, policy=policy)
        def sharded_layer(x_BTD: jax.Array, layer: Layer, gathered: Layer | None) -> jax.Array:
            plan = positions_BT if layer[0].is_recurrent else attention_plan
            if split:
                return on_own_rows(run_layer, layer, self.dtype, x_BTD, rotation, plan, gathered=gathered)
            return run_layer(for_compute(layer, self.dtype), x_BTD, rotation, plan)

        def run_period(x_BTD: jax.Array, period: tuple[list[Layer], list[Layer] | None]) -> tuple[jax.Array, None]:
            layers, gathered = period
            for place, layer in enumerate(layers):
                x_BTD = sharded_layer(x_BTD, layer, gathered[place] if gathered else None)
            return x_BTD, None

        return jax.lax.scan(run_period, self.embed(tokens_BT, split), (self.period, self.gathered))[0]

    def values(self, tokens_BT: jax.Array, positions_BT: jax.Array, remat: bool = False) -> jax.Array:
        """Returns the critic's value for each token, [B, T]."""
        hidden_BTD = self(tokens_BT, positions_BT, remat)
        if self.backend.splits(len(tokens_BT)):
            return on_own_rows(Head.logits, self.head, self.dtype, hidden_BTD)[..., 0]
        return for_compute(self.head, self.dtype).logits(hidden_BTD)[..., 0]

    def with_adapters(self, rank: int, alpha: float, rngs: nnx.Rngs) -> "Decoder":
        return replaced(self, adapters=as_period([Adapters(block, rank, alpha, rngs) for block, _ in self.period]))

    def merged(self) -> "Decoder":
        """Returns the same model with its adapters added into its weights."""
        if self.adapters is None:
            return self
        blocks = [adapters.added_to(block) for block, adapters in self.period if adapters is not None]
        return replaced(self, layers=as_period(blocks), adapters=None)

    def with_gathered(self) -> "Decoder":
        """Returns the model with its layers all-gathered on every device, so that no micro-batch gathers them again."""
        return replaced(self, gathered=gather_whole(self.period, self.dtype))

    @property
    def trainable(self) -> "Trainable":
        return replaced(self, gathered=None) if self.adapters is None else self.adapters

    def with_trainable(self, part: "Trainable") -> "Decoder":
        return replaced(part, gathered=self.gathered) if isinstance(part, Decoder) else replaced(self, adapters=part)


Trainable = Decoder | Adapters | nnx.Dict


def as_period(members: Sequence[Any]) -> Any:
    """Returns a module with one member for each block of a period.

    Checkpoints name a weight by its path: "layers/query" in a period of one block, or else "layers/block_3/query".
    """
    return members[0] if len(members) == 1 else nnx.Dict({f"block_{place}": each for place, each in enumerate(members)})


def members_of(period: Any) -> list[Any]:
    """Undoes `as_period`."""
    return [period[f"block_{place}"] for place in range(len(period))] if isinstance(period, nnx.Dict) else [period]


def abstract_decoder(architecture: Architecture, mesh: Mesh, config: Mapping[str, Any]) -> Decoder:
    """Returns a decoder of shapes and shardings, with no memory behind it. The mesh's devices decide its kernels."""
    model_axis = mesh.shape["model"]
    if not architecture.can_split(model_axis):
        heads = f"{architecture.heads} query heads with {architecture.kv_heads} key heads"
        if architecture.delta_net:
            heads += f", and a delta net's {architecture.delta_net.key_heads} key heads"
        raise UserError(f"config.mesh.model = {model_axis} cannot split {heads}")
    target = Target.of(mesh.devices.flat[0])
    dtype = target.compute_dtype(config["dtype"])
    backend = choose_backend(target, architecture, model_axis, config)
    return with_shardings(jax.eval_shape(lambda: Decoder(architecture, dtype, nnx.Rngs(0), backend)), mesh)


def make_critic(policy: Decoder) -> Decoder:
    """Returns a copy of the policy's layers under a head with one output, which starts at 0."""
    architecture = dataclasses.replace(policy.architecture, vocabulary=1, known_tokens=1, tied_head=False)
    critic = Decoder(architecture, policy.dtype, nnx.Rngs(0), policy.backend)
    critic.head.unembedding[...] *= 0
    critic.head.final_norm[...] = policy.head.final_norm[...]
    table = policy.head.unembedding if policy.architecture.tied_head else policy.embedding
    return jax.tree.map(jnp.copy, replaced(critic, layers=policy.layers, embedding=table))


def rotation_at(positions_BT: jax.Array, architecture: Architecture) -> Rotation:
    """Returns RoPE's cosines and sines. They are in float32, because bfloat16 cannot tell positions apart past 256."""
    channels = int(architecture.rotated_share * architecture.head_width)
    exponents = jnp.arange(0, channels, 2, dtype=jnp.float32) / channels
    frequencies = 1 / architecture.rope_theta**exponents
    gain = 1.0
    if scaling := architecture.rope_scaling:
        frequencies *= jnp.array(scaling.frequency_factors)
        gain = scaling.gain
    angles = positions_BT[..., None, None].astype(jnp.float32) * frequencies
    rotation = gain * jnp.cos(angles), gain * jnp.sin(angles)
    return jax.lax.optimization_barrier(rotation)  # so that XLA does not compute them again in every layer
