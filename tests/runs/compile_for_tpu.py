"""Compiles the real training step for a TPU slice, with no TPU, and prints what the compiler says of it."""

import json
import os
import re

os.environ.update(
    JAX_PLATFORMS="cpu",
    XLA_FLAGS="",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v6e-16",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
)

import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from mrsearch_jax.config import make_config
from mrsearch_jax.model.tiny import tiny_card
from mrsearch_jax.runs.sampler import Sampler
from mrsearch_jax.runs.step import TrainStep

# Two thin layers, with Qwen2.5's vocabulary and head width, and the paper's batch and context.
card = tiny_card([], num_hidden_layers=2, hidden_size=512, intermediate_size=512, vocab_size=151_936)
config = make_config({"questions_per_step": 512, "engine": {"slots": 32}})
devices = topologies.get_topology_desc("v6e:4x4", "tpu").devices
mesh = Mesh(np.reshape(devices, (4, 4)), ("data", "model"))
sampler = Sampler(config, mesh, (), np.zeros((17, 151_665), np.int32))
compiled = TrainStep(config, sampler, card.abstract_decoder("bfloat16", mesh), max_calls=9).compiled
shapes = {tuple(map(int, shape.split(","))) for shape in re.findall(r"\b(?:f32|bf16)\[([\d,]+)\]", compiled.as_text())}
report = {
    "hosts": len({device.process_index for device in devices}),
    "shapes": sorted(shapes),
    "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
}
print(json.dumps(report))
