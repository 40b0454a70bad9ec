"""Runs `mrsearch ARGUMENTS`, and keeps what it compiles in FOLDER/step.hlo. Beside it goes a program with every fault.

python keep_programs.py FOLDER ARGUMENTS
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from mrsearch_jax.cli import main
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.perf.slices import find_slice

folder, compile_lowered = Path(sys.argv[1]), jax.stages.Lowered.compile


def compile_and_keep(lowered, *options):
    compiled = compile_lowered(lowered, *options)
    (folder / "step.hlo").write_text(compiled.as_text())
    return compiled


def wasteful(weights, cache, x, count):
    @jax.named_scope("decode")
    def step(index, state):
        whole = jax.lax.with_sharding_constraint(state[0] + 1, NamedSharding(mesh, P()))
        return jax.lax.with_sharding_constraint(whole[::-1], sharded), state[1][::-1]

    return jax.lax.fori_loop(0, count, step, (weights, cache)), x[:, None] * x, x[:, None] * x[:640]


jax.stages.Lowered.compile = compile_and_keep
assert main(sys.argv[2:]) == 0
mesh = make_mesh(4, 1, find_slice("v5p-8").devices)
sharded, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
arguments = [((2**17, 512), jnp.bfloat16, sharded), ((2**20, 128), jnp.bfloat16, whole), ((1024,), jnp.float32, whole)]
shapes = [jax.ShapeDtypeStruct(shape, kind, sharding=place) for shape, kind, place in [*arguments, ((), int, whole)]]
(folder / "wasteful.hlo").write_text(compile_lowered(jax.jit(wasteful).lower(*shapes)).as_text())
