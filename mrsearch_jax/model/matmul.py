"""Matrix multiplications, in the forms that XLA runs fastest."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

Dense = Callable[[jax.Array, jax.Array], jax.Array]  # (x, weight) -> x @ weight

# The checkpoint name of what a layer saves without remat: the outputs of its matmuls and of attention.
SAVED = "costly"

_FEW_ROWS = 32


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
