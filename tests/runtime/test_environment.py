"""Machines with accelerators, as a folder of empty files in the place of /dev. Nothing looks for a real cluster."""

import jax
import pytest

from mrsearch_jax import Trainer, load_config
from mrsearch_jax.cli import main, runs
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import environment, job


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def with_device(name, **variables):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
        for variable in ("JAX_PLATFORMS", "TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(variable, raising=False)
        for variable, value in variables.items():
            monkeypatch.setenv(variable, value)

    monkeypatch.setattr(environment, "_DEVICES", tmp_path)
    return with_device


@pytest.mark.parametrize(
    ("variables", "looks"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local"}, False),  # Kaggle
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"JAX_PLATFORMS": "cpu"}, False),
        ({"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.2"}, True),
        ({}, True),  # a TPU VM, whose metadata lists the hosts
    ],
)
def test_a_lone_tpu_host_looks_for_no_cluster(variables, looks, machine, monkeypatch):
    machine("vfio/0", **variables)
    asked = []
    monkeypatch.setattr(job, "run", lambda _, find_hosts: asked.append(find_hosts))
    monkeypatch.setattr(runs, "prepare_jax", lambda: None)
    main(["train", "--config=demo", "--workdir=unused"])
    assert asked == [looks]


@pytest.mark.parametrize(("device", "extra"), [("accel0", "tpu"), ("vfio/0", "tpu"), ("nvidia0", "cuda")])
def test_training_beside_an_idle_accelerator_is_refused(device, extra, machine, monkeypatch):
    machine(device)
    environment.check_accelerator_is_used("cpu", "cpu")
    environment.check_accelerator_is_used("tpu" if extra == "tpu" else "gpu", None)
    jax.devices()  # so that JAX has chosen the CPU before it seems to have been asked for nothing
    values = jax.config.values | {"jax_platforms": None}
    monkeypatch.setattr(type(jax.config), "values", values)
    with pytest.raises(UserError, match=rf"sees only the CPU.*\[{extra}\].*JAX_PLATFORMS=cpu"):
        Trainer(load_config("demo"))


def test_a_hidden_gpu_counts_as_none(machine):
    machine("nvidia0")
    assert environment.has_gpu()
    machine("nvidia0", CUDA_VISIBLE_DEVICES="")
    assert not environment.has_gpu()
