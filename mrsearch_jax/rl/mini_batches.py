"""Which update each model call belongs to, and its weight there.

Both are fixed before any row is dropped, packed or dealt to a shard, so none of that can change the update.
"""

import jax
import jax.numpy as jnp


def assign_mini_batches(tokens_QGC: jax.Array, mini_batches: int, mini_batch_calls: int) -> jax.Array:
    """Question q goes to mini-batch q mod M, so that groups stay whole and every data shard has a part of each.

    With `mini_batch_calls`, single calls are dealt out in the same way, to as many mini-batches as they fill.
    """
    if not mini_batch_calls:
        return jnp.broadcast_to(jnp.arange(len(tokens_QGC))[:, None, None] % mini_batches, tokens_QGC.shape)
    calls_so_far = (tokens_QGC > 0).cumsum()
    count = jnp.maximum(-(-calls_so_far[-1] // mini_batch_calls), 1)
    return ((calls_so_far - 1) % count).reshape(tokens_QGC.shape)


def token_weights(tokens_QGC: jax.Array, member_QGC: jax.Array, average: str) -> jax.Array:
    """The weight of each token of a call in its mini-batch's loss; the weights of all its tokens add up to 1."""
    tokens_QG1 = jnp.where(member_QGC, tokens_QGC, 0).sum(axis=2, keepdims=True)
    denominator = tokens_QG1.sum() if average == "token" else tokens_QG1 * (tokens_QG1 > 0).sum()
    return member_QGC / jnp.maximum(denominator, 1)
