"""The largest arrays of a step on one chip, by arithmetic. They give a lower bound: only a compiler knows the peak."""

import math
from dataclasses import dataclass

import jax.numpy as jnp

from mrsearch_jax.config.fields import Config
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.attention import whole_blocks
from mrsearch_jax.model.delta_net import DeltaNet
from mrsearch_jax.model.kernels import Target

GIB = 2**30
STATES_PER_CONTEXT = 1.25  # more than one, since a rollout may be shorter than expected
_DELTA_NET_ARRAYS = 10  # that its backward pass holds at once, going by the GPU compiler

Estimate = dict[str, dict[str, int]]  # bytes that are there "always", while "sampling" and while "updating", by array


@dataclass(frozen=True)
class Lengths:
    """The mean lengths, in tokens, that sizing, the tuner and the price assume. Every episode takes all its turns."""

    prompt: int = 190
    turn: int = 150
    passages: int = 450  # what one search returns
    reflection: int = 80  # the request to reflect, between two episodes

    def sampled(self, config: Config) -> int:
        """Returns the tokens that a rollout samples, if its context has room."""
        return config.episodes * config.agent.max_turns * min(self.turn, config.agent.turn_tokens)

    def given(self, config: Config) -> int:
        """Returns the tokens that a rollout is given to read, if its context has room."""
        searches = config.episodes * (config.agent.max_turns - 1)
        passages = min(self.passages, config.agent.observation_tokens)
        return self.prompt + searches * passages + (config.episodes - 1) * self.reflection

    def final_context(self, config: Config) -> int:
        """Returns the length of a rollout's context when it ends."""
        return min(self.sampled(config) + self.given(config), config.context_tokens)


def expected_context(config: Config) -> int:
    """Returns the tokens of the pool that each slot is given. If rollouts grow longer, the scheduler admits fewer.

    It is at least half a context, which is what the scheduler expects until some rollouts have finished.
    """
    return max(Lengths().final_context(config), config.context_tokens // 2)


def pool_tokens(config: Config) -> int:
    """Returns the tokens that the KV cache holds. `config` must have its slots."""
    return max(config.engine.cache_tokens or config.engine.slots * config.context_tokens, config.context_tokens)


def parked_states(config: Config) -> int:
    """Returns how many recurrent states a shard keeps beside its slots', for the other rollouts that its pool holds."""
    slots = config.engine.slots
    return math.ceil(STATES_PER_CONTEXT * max(pool_tokens(config) / expected_context(config), slots)) - slots


def row_tokens(config: Config) -> int:
    """Returns the length of a training row. With `split_rows`, a longer row must pay for gathering all the weights."""
    contexts = 2 if config.engine.split_rows else 1
    return whole_blocks(config.engine.micro_batch_tokens or contexts * config.context_tokens)


def number_bytes(config: Config, target: Target) -> int:
    """Returns the size of one number in the type that the model computes in."""
    return jnp.dtype(target.compute_dtype(config.dtype)).itemsize


def cached_token_bytes(config: Config, a: Architecture, target: Target) -> int:
    """Returns the size of one token's keys and values on a chip, which has at least one key head."""
    width = max(a.kv_heads // config.mesh.model, 1) * a.head_width
    if target.platform == "tpu":  # its kernels store narrow heads in pairs
        width = -(-width // 128) * 128
    return number_bytes(config, target) * 2 * a.attention_layers * width


def state_bytes(config: Config, a: Architecture, target: Target) -> int:
    """Returns the size of one rollout's recurrent state on a chip, which is 0 if the model has none."""
    if not a.delta_net:
        return 0
    tail = number_bytes(config, target) * (a.delta_net.convolved - 1) * a.delta_net.channels
    return a.recurrent_layers * (4 * a.delta_net.state_numbers + tail) // config.mesh.model


def delta_net_bytes(net: DeltaNet) -> int:
    """Returns what a delta net holds for each token in training: its share of a chunk's state, and float32 arrays."""
    return 4 * (net.state_numbers // net.chunk_tokens + _DELTA_NET_ARRAYS * net.value_heads * net.value_width)


def estimate(
    config: Config, a: Architecture, target: Target, index_numbers: int = 0, training: bool = True
) -> Estimate:
    """Returns the largest arrays. `config` must have its sizes. `index_numbers` are an on-device index's."""
    chips = config.mesh.data * config.mesh.model
    parameters = a.parameters
    adapters = a.adapter_parameters(config.lora.rank)
    critic = 0
    if config.credit.estimator == "gae":
        critic = parameters if a.tied_head else parameters - a.vocabulary * a.width
    reference = parameters if config.ppo.kl_weight or config.reference_model else 0
    held = parameters + adapters + critic + reference if training else parameters
    trained = (adapters or parameters) + critic if training else 0

    always = {"weights": 4 * held // chips, "optimizer": 8 * trained // chips}
    if index_numbers:
        always["index"] = index_numbers * jnp.dtype(config.search_options.device_dtype).itemsize // chips
    sampling = {
        "weights": number_bytes(config, target) * parameters // config.mesh.model,
        "cache": pool_tokens(config) * cached_token_bytes(config, a, target),
    }
    if a.delta_net:
        sampling["states"] = (config.engine.slots + parked_states(config)) * state_bytes(config, a, target)
    updating = {"gradients": 4 * trained // chips} | _working_arrays(config, a, target) if training else {}
    return {"always": always, "sampling": sampling, "updating": updating}


def _working_arrays(config: Config, a: Architecture, target: Target) -> dict[str, int]:
    """Returns what one micro-batch needs beside its gradients."""
    engine = config.engine
    size = number_bytes(config, target)
    row = row_tokens(config)
    sharing = 1 if engine.split_rows else config.mesh.model  # the chips that share a row's layers
    saved = a.layers * a.width  # for each token
    if engine.remat is False:
        # Also the outputs of attention and of the matrices. The two that a layer adds to its input are whole on every
        # chip, and the second of those is the next layer's input.
        outputs = a.periods * sum(weight.shape[1] for weight in a.period_weights() if weight.is_matrix)
        of_attention = a.attention_layers * a.heads * a.head_width
        saved += a.layers * a.width + (outputs - 2 * a.layers * a.width + of_attention) // sharing
    layer = 3 * size * a.mlp_width + (delta_net_bytes(a.delta_net) if a.delta_net else 0)  # for each token
    arrays = {
        "activations": size * row * saved,
        "layer": row * layer // sharing,
        "logits": 4 * min(target.head_tokens, row) * a.vocabulary // sharing,
    }
    if engine.split_rows:  # a chip has all of the head, with its gradient
        arrays["head"] = (size + 4) * a.vocabulary * a.width
        if engine.remat is False:
            arrays["weights"] = size * a.matrix_parameters
    return arrays


def least_bytes(arrays: Estimate) -> int:
    """Returns a lower bound on the step's peak. The arrays of sampling and those of updating never exist together."""
    always, sampling, updating = (sum(arrays[phase].values()) for phase in ("always", "sampling", "updating"))
    return always + max(sampling, updating)
