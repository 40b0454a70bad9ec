"""An ESTIMATE of the time of paper_7b's step, from operation counts and bandwidths. Nothing here was timed.

python benchmarks/tpu_estimate.py     # prints the table of docs/performance.md
"""

from typing import NamedTuple

from mrsearch_jax.config import load_config
from mrsearch_jax.model.shapes import SHIPPED, forward_operations, parameter_count
from mrsearch_jax.perf.slices import find_slice


class Chip(NamedTuple):
    """Per second, from Cloud TPU's documentation. A link's bytes are for one direction."""

    operations: float
    memory_bytes: float
    link_bytes: float


CHIPS = {"v5p-32": Chip(459e12, 2765e9, 100e9), "v6e-32": Chip(918e12, 1638e9, 100e9)}
# Assumed: nine turns of 150 tokens, six searches of 450, and a prompt and reflection requests of 350 in all.
SAMPLED, GIVEN = 1350, 3050
EFFICIENCY = 0.5  # assumed too: the share of the peaks above that a run reaches


def seconds_at_peak(name: str) -> dict[str, float]:
    """No rollout is dropped, no slot idles, nothing pads, and no transfer overlaps with arithmetic."""
    config, chip = load_config("paper_7b"), CHIPS[name]
    a, model, length = SHIPPED[config.model], config.mesh.model, SAMPLED + GIVEN
    data = find_slice(name).chips // model
    rollouts = config.questions_per_step * config.group_size / data  # of a data shard

    def ring(size: float, chips: int) -> float:
        """One all-gather or reduce-scatter, in one direction."""
        return size * (chips - 1) / chips / chip.link_bytes

    layers, head = (count / model / chip.operations for count in forward_operations(a))
    attention = 4 * a.layers * a.heads * a.head_width * length / 2 / model / chip.operations
    sums = 2 * a.layers * 2 * ring(2 * a.width, model)  # a layer all-reduces a token's activations twice
    weight_bytes = 2 * parameter_count(a) / model
    cache_bytes = 4 * a.layers * max(a.kv_heads // model, 1) * a.head_width * length / 2
    weights = max(weight_bytes / config.engine.slots / chip.memory_bytes, layers + head)
    rows = rollouts * length / config.context_tokens
    # With remat, training is four passes' arithmetic and three passes' sums. A row gathers the weights twice,
    # and scatters their gradients once.
    training = length * (4 * (layers + attention) + 3 * sums) + SAMPLED * 3 * head
    return {
        "Prefill": rollouts * GIVEN * (layers + attention + sums),
        "Decoding": rollouts * SAMPLED * (weights + cache_bytes / chip.memory_bytes + sums),
        "Updating": rollouts * training + rows * 3 * ring(weight_bytes, data),
    }


if __name__ == "__main__":
    print(f"| Estimated seconds | Prefill | Decoding | Updating | Step, at peak | Step, at {EFFICIENCY:.0%} of it |")
    print("|---" * 6 + "|")
    for name in CHIPS:
        phases = list(seconds_at_peak(name).values())
        print(f"| {name} |", *(f"{x:.0f} |" for x in (*phases, sum(phases), sum(phases) / EFFICIENCY)))
