"""The step through XLA's real GPU compiler, which needs JAX's CUDA plugin but no GPU."""

import importlib.util
import json
import os

import jax
import jax.numpy as jnp
import pytest
from hlo import Program, gpu_writes
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from mrsearch_jax.cli import main
from mrsearch_jax.model.attention.gpu import for_gpu
from mrsearch_jax.perf import plan
from mrsearch_jax.perf.gpu_compiler import compile_for_gpus
from mrsearch_jax.perf.slices import find_slice

_HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (_HAS_PLUGIN or os.environ.get("MRSEARCH_TEST_CUDA")), reason="JAX has no CUDA plugin"),
]


@pytest.fixture
def planned(monkeypatch, capsys):
    """Runs `mrsearch plan`, requires that the step fits, and returns the report and the compiled program's text."""
    compile_step = plan.compiled_step
    compiled = []
    monkeypatch.setattr(plan, "compiled_step", lambda *given: compiled.append(compile_step(*given)) or compiled[-1])
    monkeypatch.setattr("mrsearch_jax.perf.price.price_config", lambda *_: {})

    def run(config, gpu, *flags):
        assert main(["plan", f"--config={config}", f"--gpu={gpu}", "--json", *flags]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["fits"], report["source"], len(compiled)) == (True, "compiler", 1)
        # A run chooses its sizes by arithmetic, which must leave room for what else lies on a real card.
        assert report["peak_bytes_per_chip"] < 0.95 * report["hbm_bytes_per_chip"]
        return report, compiled[0].as_text()

    return run


def test_paper_3b_on_an_h100_copies_no_weights_and_no_cache(planned):
    report, text = planned("paper_3b", "h100")
    assert report["slots"] >= 96
    step = Program(text)
    for scope in ("mixed", "decode"):
        writes = [each for each in gpu_writes(step, scope) if "151936" not in each[1]]  # all but the logits
        assert max(writes)[0] <= 25e6, max(writes)
        assert sum("gpu.triton" in line for _, _, line in writes) == 36 * (2 if scope == "mixed" else 1)
        print(f"In a {scope} pass, a layer writes {sum(size for size, _, _ in writes) / 36e6:.0f} MB")
    row = report["micro_batch_tokens"]
    assert any(row in shape for shape in step.shapes()) and f"{row},{row}" not in text


def test_paper_7b_fits_eight_h100s(planned):
    report, text = planned("paper_7b", "h100-8")
    assert report["slots"] >= 64 and "f32[28,3584,18944]" not in text  # no card holds all layers' master weights


def test_a_deterministic_step_on_an_a100_keeps_its_kernels(planned):
    _, text = planned("kaggle", "a100", "--config.deterministic=True")
    assert all(kernel in text for kernel in ("paged_attention", "rows_forward", "rows_key_gradient"))
    # XLA makes a loop of a scatter that it cannot do in any order.
    assert not [each for each in Program(text).everything if each.operation == "while" and "scatter" in each.text]


def test_colab_fits_a_t4_in_float32(planned):
    report, text = planned("colab", "t4")
    assert report["dtype"] == "float32" and "bf16" not in text


@pytest.mark.parametrize(("gpu", "width"), [("l4", 128), ("l4", 256), ("a100", 256), ("h100", 64), ("b200", 128)])
def test_the_kernels_fit_the_shared_memory_of_other_cards_and_widths(gpu, width, dtype="bfloat16"):
    machine = find_slice(gpu)
    attention = for_gpu(machine.target.capability, width, dtype)
    mesh = Mesh([machine.devices], ("data", "model"))

    def both(positions, q, kv, pool):
        out, backward = jax.vjp(lambda q, kv: attention.over_rows(attention.plan_rows(positions), q, kv, kv, 1), q, kv)
        # 32 slots decode, and 62 tiles are prefilled.
        tiles = (positions[:, :32].reshape(1, 32, 1), positions[:, 32:].reshape(1, 62, 16))
        plans = [attention.plan_pages(each, jnp.tile(each, 32), 16) for each in tiles]
        return backward(out), attention.over_pages(plans, pool, 0, q, kv, kv, 1)

    def like(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P()))

    pool = like(dtype, 2**31 // (16 * 4 * width) + 1, 16, 4, width)  # so that its offsets take 64 bits
    shapes = (like(jnp.int32, 1, 1024), like(dtype, 1, 1024, 16, width), like(dtype, 1, 1024, 2, width), pool)
    with jax.set_mesh(mesh):
        compiled = compile_for_gpus(lambda: jax.jit(both).trace(*shapes).lower(lowering_platforms=("cuda",)), {})
    assert compiled.as_text().count("gpu.triton") == 5
