"""The real step, lowered for a TPU from CPU devices. It needs no libtpu, and finds what only a TPU would refuse."""

from types import SimpleNamespace

import jax
import pytest
from jax._src.interpreters.mlir import ModuleContext

from mrsearch_jax.config import load_config
from mrsearch_jax.model.kernels import Backend
from mrsearch_jax.perf.plan import abstract_step, architecture_of


@pytest.mark.parametrize("name", ["paper_7b", *(pytest.param(n, marks=pytest.mark.slow) for n in ["paper_3b:ppo"])])
def test_the_step_lowers_for_a_tpu_with_its_kernels_and_callbacks(name, monkeypatch):
    monkeypatch.setattr(Backend, "of", lambda *_: Backend("tpu", kernels=True))
    # Lowering a callback registers it with the chip's runtime, and that is all that it asks of one.
    runtime = SimpleNamespace(make_python_callback_from_host_send_and_recv=lambda *_: None)
    monkeypatch.setattr(ModuleContext, "get_backend", lambda _, optional=False: None if optional else runtime)
    config = load_config(name, ["--config.mesh.data=2", "--config.mesh.model=2"])
    step = abstract_step(config, architecture_of(config), SimpleNamespace(devices=jax.devices()))
    text = step.program.lower("tpu").as_text()
    for part in ("paged_attention", "splash_mha_fwd", "splash_mha_dkv", "stablehlo.send", "stablehlo.recv"):
        assert part in text, part
