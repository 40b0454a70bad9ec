"""Takes one step of a config twice, with plain attention and with the GPU's kernels, which a CPU interprets.

    python benchmarks/gpu_kernels_on_a_cpu.py smol --config.model=RUN --config.warm_start.steps=0 \\
        --config.data.train=train.jsonl --config.data.corpus=corpus.jsonl

It takes two questions with two rollouts each, in float32, so that both paths sample the same tokens. It fails unless
their gradients' norms agree. An entropy term gives every call a gradient, even if its group has no advantage.
"""

import json
import sys
from unittest import mock

from mrsearch_jax import Trainer, load_config
from mrsearch_jax.model.attention.gpu import GpuAttention
from mrsearch_jax.model.kernels import Target

SMALL = ["questions_per_step=2", "group_size=2", "dtype=float32", "engine.slots=4", "deterministic=True"]
SMALL += ["ppo.entropy_weight=0.01"]
METRICS = ("tokens", "reward", "trained_row_tokens", "log_prob_gap", "log_prob_gap_max", "grad_norm")


def one_step(name: str, flags: list[str], target: Target) -> dict[str, float]:
    config = load_config(name, [*(f"--config.{field}" for field in SMALL), *flags])
    with (
        mock.patch.object(Target, "of", lambda _: target),
        mock.patch.object(GpuAttention, "kernel_call", autospec=True, side_effect=GpuAttention.kernel_call) as calls,
        Trainer(config) as trainer,
    ):
        row = trainer.step()
    kernels = sorted({call.kwargs["name"] for call in calls.call_args_list})
    print(json.dumps({"kernels": kernels} | {metric: row[metric] for metric in METRICS}), flush=True)
    assert bool(kernels) == target.interpret
    return row


if __name__ == "__main__":
    name, *flags = sys.argv[1:] or sys.exit(__doc__)
    plain = one_step(name, flags, Target())
    fused = one_step(name, flags, Target("gpu", (9, 0), interpret=True))
    if not (abs(fused["grad_norm"] / plain["grad_norm"] - 1) < 1e-3 and fused["log_prob_gap"] < 1e-4):
        sys.exit("The kernels disagree with plain attention.")
