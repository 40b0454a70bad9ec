"""What every family's layers are made of: blocks, their weights, and matmuls in the forms that XLA runs fastest."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from mrsearch_jax.model.sharding import by_shard, one_head_per_device

if TYPE_CHECKING:
    from mrsearch_jax.model.architecture import Architecture

Module = TypeVar("Module")
Dense = Callable[[jax.Array, jax.Array], jax.Array]  # (x, weight) -> x @ weight
Rotation = tuple[jax.Array, jax.Array]  # RoPE's cosines and sines

# The checkpoint name of what a layer saves without remat: the outputs of its matmuls and of attention.
SAVED = "costly"

_FEW_ROWS = 32


class Weight(NamedTuple):
    """One weight of a layer, and the tensor that holds its transpose in a Hugging Face folder."""

    tensor: str  # its name there, within the layer
    shape: tuple[int, ...]
    start: float = 0.0  # its value in a model that is trained from nothing...
    fan_in: int = 0  # ...unless this is set, which makes it random
    is_matrix: bool = False  # `Block.project` multiplies by it, and LoRA adapts it
    tensor_shape: tuple[int, ...] | None = None  # if the tensor has further axes of size 1
    tensor_rows: np.ndarray | None = None  # the tensor's row for each of our columns, if their order differs

    @classmethod
    def matrix(cls, tensor: str, inputs: int, outputs: int, summed: int = 1) -> "Weight":
        """Returns a matrix. It starts smaller if its output is `summed` with those of so many others."""
        return cls(tensor, (inputs, outputs), fan_in=inputs * summed, is_matrix=True)

    def as_tensor_rows(self, columns: np.ndarray) -> np.ndarray:
        """Returns the transpose of an array that has this weight's columns, with its rows in the tensor's order."""
        return columns.T if self.tensor_rows is None else columns.T[np.argsort(self.tensor_rows)]


class Pass(NamedTuple):
    """What a block is given beside its input. It does not know whether it runs over packed rows or over the cache."""

    rotation: Rotation
    # Attention takes (q_BTHE, k_BTKE, v_BTKE, scale). In a recurrent block, this takes `delta_net.DeltaInputs`.
    across_tokens: Callable[..., jax.Array]
    adapters: Any  # the layer's `lora.Adapters`, or None
    dense: Dense


class Block(nnx.Module):
    """A layer that mixes tokens and then runs a SwiGLU MLP. Each of the two has a norm before it and a residual.

    It holds the weights of one layer in every period, stacked on a leading axis. So slice it before calling it.
    """

    is_recurrent: ClassVar[bool] = False

    @classmethod
    def weights(cls, a: "Architecture") -> dict[str, Weight]:
        """Returns the weights by their names, which checkpoints store, and by which sharding.py places them."""
        return {
            "attention_norm": Weight("input_layernorm.weight", (a.width,), a.norm_start),
            **cls.mixing_weights(a),
            "mlp_norm": Weight("post_attention_layernorm.weight", (a.width,), a.norm_start),
            "gate": Weight.matrix("mlp.gate_proj.weight", a.width, a.mlp_width),
            "up": Weight.matrix("mlp.up_proj.weight", a.width, a.mlp_width),
            "down": Weight.matrix("mlp.down_proj.weight", a.mlp_width, a.width, summed=2 * a.layers),
        }

    @classmethod
    def mixing_weights(cls, a: "Architecture") -> dict[str, Weight]:
        raise NotImplementedError

    def __init__(self, architecture: "Architecture", rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        for name, weight in self.weights(architecture).items():
            shape = (architecture.periods, *weight.shape)
            if weight.fan_in:
                setattr(self, name, random_weight(rngs, shape, weight.fan_in))
            else:
                setattr(self, name, nnx.Param(jnp.full(shape, weight.start, jnp.float32)))

    def __getitem__(self, name: str) -> jax.Array:
        return getattr(self, name)[...]

    @property
    def matrices(self) -> list[str]:
        return [name for name, weight in self.weights(self.architecture).items() if weight.is_matrix]

    def __call__(self, x_BTD: jax.Array, run: Pass) -> jax.Array:
        norm = self.architecture.norm
        with jax.named_scope("delta_net" if self.is_recurrent else "attention"):
            x_BTD = by_shard(x_BTD + self.mix(norm(x_BTD, self["attention_norm"]), run))
        with jax.named_scope("mlp"):
            h_BTD = norm(x_BTD, self["mlp_norm"])
            h_BTF = jax.nn.silu(self.project("gate", h_BTD, run)) * self.project("up", h_BTD, run)
            return by_shard(x_BTD + self.project("down", h_BTF, run))

    def mix(self, h_BTD: jax.Array, run: Pass) -> jax.Array:
        """Returns what each token takes from those before it, [B, T, D]."""
        raise NotImplementedError

    def project(self, name: str, x: jax.Array, run: Pass) -> jax.Array:
        """Returns x times the matrix of that name, with what its adapter adds."""
        y = run.dense(x, self[name])
        if run.adapters is not None:
            y += run.adapters(name, x, run.dense)
        return checkpoint_name(y, SAVED)


class AttentionBlock(Block):
    """Llama's block: grouped-query attention with RoPE."""

    @classmethod
    def mixing_weights(cls, a: "Architecture") -> dict[str, Weight]:
        queries = a.heads * a.head_width
        keys = a.kv_heads * a.head_width
        return {
            "query": Weight.matrix("self_attn.q_proj.weight", a.width, queries),
            "key": Weight.matrix("self_attn.k_proj.weight", a.width, keys),
            "value": Weight.matrix("self_attn.v_proj.weight", a.width, keys),
            "attention_out": Weight.matrix("self_attn.o_proj.weight", queries, a.width, summed=2 * a.layers),
        }

    def mix(self, h_BTD: jax.Array, run: Pass) -> jax.Array:
        q, k, v = self.projections(h_BTD, run)
        return self.project("attention_out", self.attend(q, k, v, run), run)

    def projections(self, h_BTD: jax.Array, run: Pass) -> list[jax.Array]:
        """Returns the queries, the keys and the values, each with its heads side by side."""
        return [self.project(name, h_BTD, run) for name in ("query", "key", "value")]

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, run: Pass) -> jax.Array:
        """Returns attention's output, with its heads side by side."""
        B, T, *_ = q.shape
        E = self.architecture.head_width
        q, k, v = (x.reshape(B, T, -1, E) for x in (q, k, v))
        q, k = self.prepare_heads(q, k, run.rotation)
        return run.across_tokens(q, one_head_per_device(k), one_head_per_device(v), E**-0.5).reshape(B, T, -1)

    def prepare_heads(self, q_BTHE: jax.Array, k_BTKE: jax.Array, rotation: Rotation) -> tuple[jax.Array, jax.Array]:
        """Returns the queries and the keys as attention compares them."""
        return rotate(q_BTHE, rotation), rotate(k_BTKE, rotation)


def random_weight(rngs: nnx.Rngs, shape: tuple[int, ...], fan_in: int) -> nnx.Param:
    return nnx.Param(jax.random.normal(rngs.params(), shape) * 0.5 * fan_in**-0.5)


def replaced(module: Module, **attributes: Any) -> Module:
    """Returns a copy of a module with other values for some attributes. It shares the arrays of the rest."""
    copy = jax.tree.map(lambda leaf: leaf, module)
    for name, value in attributes.items():
        setattr(copy, name, nnx.data(value))
    return copy


def rms_norm(x: jax.Array, epsilon: float) -> jax.Array:
    """Returns x divided by its root mean square, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)


def rotate(x_BTHE: jax.Array, rotation: Rotation) -> jax.Array:
    """Applies RoPE to as many of each head's first channels as `rotation` has angles for."""
    cos, sin = rotation
    half = cos.shape[-1]
    first, second, *rest = jnp.split(x_BTHE, [end for end in (half, 2 * half) if end < x_BTHE.shape[-1]], axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate([*turned, *rest], axis=-1).astype(x_BTHE.dtype)


def matmul(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns an einsum that multiplies in the type of `b` and accumulates in float32."""
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def matmul_transposed(a_ME: jax.Array, b_NE: jax.Array, platform: str) -> jax.Array:
    """Returns a @ b.T in float32, [..., M, N].

    A CPU repacks the right operand on every call. So there, an `a` with few rows goes on the right.
    """
    if platform != "cpu" or a_ME.shape[-2] > _FEW_ROWS:
        return matmul("...me,...ne->...mn", a_ME, b_NE)
    # The barriers keep XLA from swapping the operands back.
    if b_NE.ndim == 2:
        swapped = matmul("ne,...me->n...m", b_NE, a_ME)
        return jnp.moveaxis(jax.lax.optimization_barrier(swapped), 0, -1)
    return jax.lax.optimization_barrier(matmul("...ne,...me->...nm", b_NE, a_ME)).mT


def dense(x_BTD: jax.Array, weight_DF: jax.Array) -> jax.Array:
    """Returns x @ weight.

    For the weight's gradient, XLA copies the left operand in order to transpose it. This puts the narrower one there.
    """
    inputs, outputs = weight_DF.shape
    return _widening_dense(x_BTD, weight_DF) if inputs < outputs else x_BTD @ weight_DF


@jax.custom_vjp
def _widening_dense(x_BTD: jax.Array, weight_DF: jax.Array) -> jax.Array:
    return x_BTD @ weight_DF


def _forward(x_BTD: jax.Array, weight_DF: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return x_BTD @ weight_DF, (x_BTD, weight_DF)


def _backward(saved: tuple[jax.Array, jax.Array], grad_BTF: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_BTD, weight_DF = saved
    return jnp.einsum("btf,df->btd", grad_BTF, weight_DF), jnp.einsum("btd,btf->df", x_BTD, grad_BTF)


_widening_dense.defvjp(_forward, _backward)
