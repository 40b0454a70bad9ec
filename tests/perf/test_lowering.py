"""The real step, lowered for a TPU from CPU devices. It needs no libtpu, and finds what only a TPU would refuse."""

from types import SimpleNamespace

import jax
import pytest
from jax._src.interpreters.mlir import ModuleContext

from mrsearch_jax.config import load_config
from mrsearch_jax.model.kernels import Backend
from mrsearch_jax.perf.plan import abstract_step, architecture_of

# The three games differ only in sizes, and take the paths that the paper's configs are a flag away from.
OTHERS = ["paper_7b --config.search_options.on_devices=true", "paper_3b:ppo", "asearcher_7b", "minesweeper"]


@pytest.mark.parametrize("case", ["paper_7b", *(pytest.param(case, marks=pytest.mark.slow) for case in OTHERS)])
def test_the_step_lowers_for_a_tpu_with_its_kernels_and_callbacks(case, monkeypatch):
    monkeypatch.setattr(Backend, "of", lambda *_: Backend("tpu", kernels=True))
    # Lowering a callback registers it with the chip's runtime, and that is all that it asks of one.
    runtime = SimpleNamespace(make_python_callback_from_host_send_and_recv=lambda *_: None)
    monkeypatch.setattr(ModuleContext, "get_backend", lambda _, optional=False: None if optional else runtime)
    name, *flags = case.split()
    config = load_config(name, ["--config.mesh.data=2", "--config.mesh.model=2", *flags])
    step = abstract_step(config, architecture_of(config), SimpleNamespace(devices=jax.devices(), hbm_bytes=95 * 2**30))
    text = step.program.lower("tpu").as_text()
    for part in ("paged_attention", "splash_mha_fwd", "splash_mha_dkv", "stablehlo.send", "stablehlo.recv"):
        assert part in text, part
    if config.search_options.on_devices:  # all of wiki-18, as an argument
        assert step.sampler.index.rows == 21_015_324 and "x".join(map(str, step.sampler.index.vectors.shape)) in text
    assert ("ragged_paged_attention" in text) == (config.engine.cache_kernel == "ragged")


@pytest.mark.parametrize(("platform", "dtype"), [("tpu", "float32"), ("gpu", "float32"), ("gpu", "bfloat16")])
def test_float32_means_float32_products(platform, dtype, monkeypatch):
    """In sampling, in the update and in its gradients. A TPU's default is bfloat16, and a GPU's is TF32."""
    monkeypatch.setattr(Backend, "of", lambda *_: Backend(platform))
    config = load_config("paper_3b", {"dtype": dtype, "mesh.data": 1, "mesh.model": 1})
    step = abstract_step(config, architecture_of(config), SimpleNamespace(devices=jax.devices(), hbm_bytes=0))
    products = [line for line in step.program.lower().as_text().splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 20 and {"HIGHEST" in line for line in products} == {dtype == "float32"}
