"""The loss of single tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Undeclared(Exception):
    """A loss has used something that the step computes only on request."""


class Signals(dict[str, jax.Array]):
    """A loss's token signals, by name."""

    def __missing__(self, name: str) -> jax.Array:
        raise Undeclared(f"this loss needs @declare(token_signals={[*self, name]})")


@dataclass(frozen=True)
class Batch:
    """What a loss sees of some tokens, each [B, T]. Where `trained` is false all is 0, and the loss is ignored."""

    trained: jax.Array
    targets: jax.Array  # the sampled ids
    old_log_probs: jax.Array  # of the policy that sampled; see `config.ppo.old_log_probs`
    advantages: jax.Array
    declared: Mapping[str, jax.Array]
    sampler_log_probs: jax.Array | None = None  # as the sampler itself computed them
    signals: Mapping[str, jax.Array] = field(default_factory=Signals)

    @property
    def reference_log_probs(self) -> jax.Array:
        return self._get("reference")

    @property
    def entropy(self) -> jax.Array:
        """The entropy of the policy's whole distribution at each token. It has a gradient."""
        return self._get("entropy")

    def sum_over_call(self, x_BT: jax.Array) -> jax.Array:
        """Returns, for each token, the sum of `x_BT` over the tokens of its call."""
        calls_BT = self._get("call_sums")
        runs_BT = (calls_BT != jnp.roll(calls_BT, 1, axis=1)).at[:, 0].set(False).cumsum(axis=1)
        x_BT = jnp.broadcast_to(x_BT, calls_BT.shape).astype(jnp.float32)
        return jax.vmap(lambda x, runs: jax.ops.segment_sum(x, runs, len(runs))[runs])(x_BT, runs_BT)

    def _get(self, need: str) -> jax.Array:
        if need not in self.declared:
            raise Undeclared(f"this loss needs @declare({need}=True)")
        return self.declared[need]


Loss = Callable[[Batch, jax.Array], tuple[jax.Array, dict[str, jax.Array]]]  # each token's loss, and named metrics


class Objective(NamedTuple):
    """A loss and what goes with it. A weight of None leaves its term out of the program."""

    loss: Loss
    temperature: ArrayLike = 1.0
    kl_weight: ArrayLike | None = None
    entropy_weight: ArrayLike | None = None
    entropy: bool = False  # the loss reads it
    call_sums: bool = False
    token_signals: tuple[str, ...] = ()


def cross_entropy(batch: Batch, log_probs: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    return -log_probs, {}


def clipped_surrogate(
    log_ratio: jax.Array, advantage: jax.Array, low: ArrayLike, high: ArrayLike, dual_clip: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Returns PPO's loss (MR-Search, equation 9) with the dual clip of Ye et al. 2020, and where a clip took hold.

    L = max(-A rho, -A clip(rho, 1 - low, 1 + high)), and at most -A * dual_clip where A < 0.
    """
    chex.assert_equal_shape([log_ratio, advantage])
    ratio = jnp.exp(jnp.clip(log_ratio, -20, 20))
    lowest = jnp.where(advantage < 0, 1 - low, 0)
    highest = jnp.where(advantage < 0, dual_clip, 1 + high)
    limited = jnp.where(ratio < lowest, lowest, jnp.where(ratio > highest, highest, ratio))
    return -advantage * limited, (limited != ratio) & (advantage != 0)


def truncated_importance(
    old_log_probs: jax.Array, sampler_log_probs: jax.Array, cap: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Returns the weights of truncated importance sampling (Ionides 2008), and where the cap took hold.

    w = min(p_old / p_sampler, cap) corrects for a sampler that computes the policy otherwise than the trainer does.
    """
    ratio = jnp.exp(jnp.minimum(old_log_probs - sampler_log_probs, 20))
    return jnp.minimum(ratio, cap), ratio > cap


def kl_estimate(log_prob: jax.Array, reference_log_prob: jax.Array) -> jax.Array:
    """Returns the k3 estimate of KL(policy || reference): e^d - d - 1 with d = log(reference / policy), at most 10."""
    difference = jnp.clip(reference_log_prob - log_prob, -20, 20)
    return jnp.minimum(jnp.expm1(difference) - difference, 10)


def value_loss(value: jax.Array, old_value: jax.Array, target: jax.Array, clip: ArrayLike) -> jax.Array:
    """L = max((V - R)^2, (clip(V, V_old - clip, V_old + clip) - R)^2) / 2"""
    near = jnp.clip(value, old_value - clip, old_value + clip)
    return jnp.maximum(jnp.square(value - target), jnp.square(near - target)) / 2


def entropy(log_probs: jax.Array) -> jax.Array:
    return -(jnp.exp(log_probs) * log_probs).sum(axis=-1)
