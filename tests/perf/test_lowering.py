"""The real step, lowered for a TPU or a GPU from CPU devices. It finds what only those would refuse."""

from types import SimpleNamespace

import jax
import pytest
from jax._src.interpreters.mlir import ModuleContext

from mrsearch_jax.config import load_config
from mrsearch_jax.model.kernels import Backend, Target
from mrsearch_jax.perf.plan import architecture_of, lowered_step, sized_for
from mrsearch_jax.perf.slices import find_slice


@pytest.fixture
def lowered(monkeypatch):
    """Returns the text of a config's step, with the sizes and the kernels of a machine, on the CPU's devices."""
    # Lowering a callback registers it with the chip's runtime, and that is all that it asks of one.
    runtime = SimpleNamespace(make_python_callback_from_host_send_and_recv=lambda *_: None)
    monkeypatch.setattr(ModuleContext, "get_backend", lambda _, optional=False: None if optional else runtime)

    def lower(config, where):
        machine = find_slice(where)
        monkeypatch.setattr(Target, "of", lambda _: machine.target)
        architecture = architecture_of(config)
        platform = "cuda" if machine.target.platform == "gpu" else "tpu"
        return lowered_step(sized_for(config, architecture, machine), architecture, jax.devices(), platform).as_text()

    return lower


# The three games differ only in sizes, and take the paths that the paper's configs are a flag away from.
OTHERS = ["paper_7b --config.search_options.on_devices=true", "paper_3b:ppo", "asearcher_7b", "minesweeper"]
OTHERS += ["kaggle", "colab", "long_context", "alfworld"]  # the second has heads 64 wide
OTHERS += ["paper_3b:qwen3_5"]


@pytest.mark.parametrize("case", ["paper_7b", *(pytest.param(case, marks=pytest.mark.slow) for case in OTHERS)])
def test_the_step_lowers_for_a_tpu_with_its_kernels_and_callbacks(case, lowered):
    name, *flags = case.split()
    mesh = [] if name == "colab" else ["--config.mesh.data=2", "--config.mesh.model=2"]
    config = load_config(name, [*mesh, *flags])
    text = lowered(config, {"kaggle": "v5e-8", "colab": "v5e-1"}.get(name, "v5p-8"))
    for part in ("paged_attention", "splash_mha_fwd", "splash_mha_dkv", "stablehlo.send", "stablehlo.recv"):
        assert part in text, part
    assert ("ragged_paged_attention" in text) == (config.engine.cache_kernel == "ragged")
    if config.search_options.on_devices:  # all of wiki-18 is an argument, in 164 chunks
        assert "164x128256x768" in text


@pytest.mark.parametrize(("where", "dtype"), [("v5p-8", "float32"), ("t4", "auto"), ("t4", "bfloat16")])
def test_float32_means_float32_matmuls(where, dtype, lowered):
    """In sampling, in the update and in its gradients. A TPU's default is bfloat16, and a GPU's is TF32."""
    config = load_config("paper_3b", {"model": "tiny", "dtype": dtype, "mesh.data": 1, "mesh.model": 1})
    matmuls = [line for line in lowered(config, where).splitlines() if "stablehlo.dot_general" in line]
    assert len(matmuls) > 20 and {"HIGHEST" in line for line in matmuls} == {dtype != "bfloat16"}


def test_xla_knows_the_compiler_options_of_a_gpu():
    options = Backend("gpu", deterministic=True).compiler_options
    assert "xla_gpu_deterministic_ops" in options and jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
