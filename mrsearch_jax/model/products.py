"""Matrix products, in the forms that XLA runs fastest."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

Dense = Callable[[jax.Array, jax.Array], jax.Array]

_FEW_ROWS = 32


def product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """In the precision of `b`, accumulated in float32."""
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def inner_products(a_ME: jax.Array, b_NE: jax.Array, platform: str) -> jax.Array:
    """[..., M, N]. A CPU repacks a product's right side on every call, so there a few rows go on the right."""
    if platform != "cpu" or a_ME.shape[-2] > _FEW_ROWS:
        return product("...me,...ne->...mn", a_ME, b_NE)
    if b_NE.ndim == 2:
        swapped = product("ne,...me->n...m", b_NE, a_ME)
        return jnp.moveaxis(jax.lax.optimization_barrier(swapped), 0, -1)  # or XLA swaps the sides back
    return jax.lax.optimization_barrier(product("...ne,...me->...nm", b_NE, a_ME)).mT


def dense(x_BTD: jax.Array, weight_DF: jax.Array) -> jax.Array:
    """x @ W. For W's gradient, XLA transposes the left side by copying it. This puts the narrower one there."""
    return _widen(x_BTD, weight_DF) if weight_DF.shape[0] < weight_DF.shape[1] else x_BTD @ weight_DF


@jax.custom_vjp
def _widen(x_BTD: jax.Array, weight_DF: jax.Array) -> jax.Array:
    return x_BTD @ weight_DF


def _backward(saved: tuple[jax.Array, jax.Array], d_BTF: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_BTD, weight_DF = saved
    return jnp.einsum("btf,df->btd", d_BTF, weight_DF), jnp.einsum("btd,btf->df", x_BTD, d_BTF)


_widen.defvjp(lambda x_BTD, weight_DF: (x_BTD @ weight_DF, (x_BTD, weight_DF)), _backward)
