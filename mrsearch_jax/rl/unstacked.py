"""Shows an optimiser each layer's weights by themselves. The decoder stacks them, which would mislead one like Muon."""

import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from mrsearch_jax.model.sharding import leaf_name


class _Node(tuple):
    def tree_flatten(self) -> tuple[tuple, int]:
        return tuple(self), len(self)

    @classmethod
    def tree_unflatten(cls, _: int, children: Any) -> Self:
        return cls(children)


@jax.tree_util.register_pytree_node_class
class _Layers(_Node):
    """One tree for each layer."""


@jax.tree_util.register_pytree_node_class
class _Stacked(_Node):
    """Holds one tree, whose arrays have a leading axis of layers. It adds nothing to their stored names."""


def on_unstacked_weights(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Returns `optimizer`, working on a matrix or a vector for each layer. Its state is stored stacked."""

    def init(weights: Any) -> Any:
        return _stack_state(optimizer.init(_unstack(weights)))

    def update(grads: Any, state: Any, weights: Any) -> tuple[Any, Any]:
        layers = _unstack(weights)
        like = jax.eval_shape(optimizer.init, layers)
        updates, state = optimizer.update(_unstack(grads), _unstack_state(state, like), layers)
        return _map_layers(_join, updates), _stack_state(state)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def _unstack(weights: Any) -> Any:
    def split(path: tuple, weight: nnx.Variable) -> Any:
        is_stacked = leaf_name(path).partition("/")[0] not in ("head", "embedding")
        return _split(weight, weight.shape[0]) if is_stacked else weight

    return jax.tree.map_with_path(split, weights, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _split(tree: Any, layers: int) -> _Layers:
    return _Layers(jax.tree.map(operator.itemgetter(layer), tree) for layer in range(layers))


def _join(layers: _Layers) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)


def _map_layers(function: Any, tree: Any, *others: Any) -> Any:
    def on_node(node: Any, *beside: Any) -> Any:
        return function(node, *beside) if isinstance(node, _Layers) else (beside or (node,))[0]

    return jax.tree.map(on_node, tree, *others, is_leaf=lambda node: isinstance(node, _Layers))


def _stack_state(state: Any) -> Any:
    def stack(layers: _Layers) -> Any:
        if len({jax.tree.structure(layer) for layer in layers}) > 1:  # a mask has left some layers out
            return layers
        return _Stacked([_join(layers)])

    return _map_layers(stack, state)


def _unstack_state(state: Any, like: Any) -> Any:
    def unstack(layers: _Layers, stored: Any) -> _Layers:
        return stored if isinstance(stored, _Layers) else _split(stored[0], len(layers))

    return _map_layers(unstack, like, state)
