"""The largest arrays of a step on one chip, by arithmetic. They give a lower bound: only a compiler knows the peak."""

from dataclasses import dataclass

import jax.numpy as jnp

from mrsearch_jax.config.fields import Config
from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.attention import whole_blocks
from mrsearch_jax.model.kernels import Target
from mrsearch_jax.model.shapes import adapter_parameters, matrix_parameters, parameter_count

GIB = 2**30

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
    return number_bytes(config, target) * 2 * a.layers * width


def estimate(
    config: Config, a: Architecture, target: Target, index_numbers: int = 0, training: bool = True
) -> Estimate:
    """Returns the largest arrays. `config` must have its sizes. `index_numbers` are an on-device index's."""
    engine = config.engine
    chips = config.mesh.data * config.mesh.model
    parameters = parameter_count(a)
    adapters = adapter_parameters(a, config.lora.rank)
    critic = 0
    if config.credit.estimator == "gae":
        critic = parameters if a.tied_head else parameters - a.vocabulary * a.width
    reference = parameters if config.ppo.kl_weight or config.reference_model else 0
    held = parameters + adapters + critic + reference if training else parameters
    trained = (adapters or parameters) + critic if training else 0

    always = {"weights": 4 * held // chips, "optimizer": 8 * trained // chips}
    if index_numbers:
        always["index"] = index_numbers * jnp.dtype(config.search_options.device_dtype).itemsize // chips
    pool_tokens = max(engine.cache_tokens or engine.slots * config.context_tokens, config.context_tokens)
    sampling = {
        "weights": number_bytes(config, target) * parameters // config.mesh.model,
        "cache": pool_tokens * cached_token_bytes(config, a, target),
    }
    updating = {"gradients": 4 * trained // chips} | _working_arrays(config, a, target) if training else {}
    return {"always": always, "sampling": sampling, "updating": updating}


def _working_arrays(config: Config, a: Architecture, target: Target) -> dict[str, int]:
    """Returns what one micro-batch needs beside its gradients."""
    engine = config.engine
    size = number_bytes(config, target)
    row = row_tokens(config)
    sharing = 1 if engine.split_rows else config.mesh.model  # the chips that share a row's layers
    saved = a.width  # for each token and layer
    if engine.remat is False:  # also queries, keys, values, attention's output, and the MLP's gate and up
        saved += a.width + (2 * (a.heads + a.kv_heads) * a.head_width + 2 * a.mlp_width) // sharing
    arrays = {
        "activations": size * a.layers * row * saved,
        "layer": 3 * size * row * a.mlp_width // sharing,
        "logits": 4 * min(target.head_tokens, row) * a.vocabulary // sharing,
    }
    if engine.split_rows:  # a chip has all of the head, with its gradient
        arrays["head"] = (size + 4) * a.vocabulary * a.width
        if engine.remat is False:
            arrays["weights"] = size * matrix_parameters(a)
    return arrays


def least_bytes(arrays: Estimate) -> int:
    """Returns a lower bound on the step's peak. The arrays of sampling and those of updating never exist together."""
    always, sampling, updating = (sum(arrays[phase].values()) for phase in ("always", "sampling", "updating"))
    return always + max(sampling, updating)
