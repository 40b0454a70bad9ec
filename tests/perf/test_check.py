"""`mrsearch check`: it passes on sound devices, and names what is made wrong."""

import os
import subprocess
import sys
import threading

import jax
import pytest
from servers import free_ports

from mrsearch_jax.cli import main
from mrsearch_jax.config import load_config
from mrsearch_jax.model.attention import gpu, tpu
from mrsearch_jax.model.attention.plain import PlainAttention
from mrsearch_jax.model.kernels import Target
from mrsearch_jax.perf.check import Check, Stuck, Trial, run_parts


def result_of(name, *flags):
    parts = Trial(load_config("paper_7b", ["--config.mesh.data=1", "--config.mesh.model=1", *flags]), None).parts()
    [result] = run_parts([part for part in parts if part.name == name], 300)
    return result


def skip_too_much(real):
    return lambda kernel, positions, size: real(kernel, positions * 0, size)


def miss_half_the_keys(real):
    return lambda self, pool, first, plan, *rest: real(
        self, pool, first, plan._replace(positions=plan.positions // 2), *rest
    )


def swap_keys_and_values(real):
    return lambda self, pool, *rest: real(self, pool[:, :, ::-1], *rest)


def halve_the_gradient(real):
    return lambda *arguments: real(*arguments) / 2


@pytest.fixture
def as_a_gpu(monkeypatch):
    """The CPU passes for an A100, and interprets its kernels."""
    monkeypatch.setattr(Target, "of", lambda _: Target("gpu", (8, 0), interpret=True))


@pytest.mark.parametrize(
    ("name", "owner", "function", "fault", "flag"),
    [
        ("block skipping", tpu, "_skipping_other_segments", skip_too_much, "skip_blocks=False"),
        ("paged attention", tpu.PagedAttention, "read", miss_half_the_keys, "kernels=False"),
        ("ragged attention", tpu.RaggedAttention, "read", swap_keys_and_values, "cache_kernel=paged"),
        ("flash attention", gpu, "_query_gradient", halve_the_gradient, "kernels=False"),
        ("paged attention", gpu.GpuAttention, "read", swap_keys_and_values, "kernels=False"),
    ],
)
def test_a_wrong_kernel_fails_by_name_with_the_flag_that_avoids_it(
    request, monkeypatch, name, owner, function, fault, flag
):
    if owner in (gpu, gpu.GpuAttention):
        request.getfixturevalue("as_a_gpu")
    monkeypatch.setattr(owner, function, fault(getattr(owner, function)))
    result = result_of(name)
    assert not result.passed and "differs from plain" in result.detail and result.detail.endswith(flag)
    parts = Trial(load_config("paper_7b", [f"--config.engine.{flag}"]), None).parts()
    assert name not in [part.name for part in parts]


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [True, False])
def test_a_gpu_passes_with_its_kernels_and_with_the_flag_that_avoids_them(as_a_gpu, kernels):
    fields = {"model": "Qwen/Qwen2.5-0.5B", "mesh.data": 1, "mesh.model": 1, "engine.kernels": kernels}
    checks = Trial(load_config("paper_7b", fields), None).parts()[3:-1]
    assert [check.name for check in checks] == ["flash attention", "paged attention"] * kernels + [
        "step",
        "log-probabilities",
    ]
    assert "cache_kernel" not in checks[-1].remedy and ("kernels=False" in checks[-1].remedy) == kernels
    assert not [result for result in run_parts(checks, 300) if not result.passed]


@pytest.mark.slow
def test_a_sampler_that_disagrees_with_the_trainer_fails_the_command(monkeypatch, capsys, tmp_path):
    read = PlainAttention.read
    monkeypatch.setattr(PlainAttention, "read", lambda *arguments: read(*arguments[:-1], arguments[-1] / 2))
    jax.clear_caches()
    flags = ["engine.kernels=False", "mesh.data=1", "mesh.model=1", "dtype=bfloat16"]
    assert main(["check", f"--workdir={tmp_path}", *(f"--config.{flag}" for flag in flags)]) == 1
    jax.clear_caches()  # of the wrong attention
    out, error = capsys.readouterr()
    assert [line.split()[0] for line in out.splitlines()[1:]] == ["ok", "ok", "ok", "ok", "FAILED", "ok"]
    assert "failed in log-probabilities" in error and "--config.engine.mixed_passes=False" in error
    assert not list(tmp_path.iterdir())


def test_a_part_that_hangs_is_named():
    release = threading.Event()
    with pytest.raises(Stuck, match=r"of callbacks did not end within 0\.1 s.*--flag"):
        list(run_parts([Check("callbacks", lambda: release.wait(60), "--flag")], 0.1))
    release.set()


@pytest.mark.parametrize("command", [["check"], ["train", "--config=demo", "--workdir=unused"]])
def test_a_tpu_without_the_cpu_beside_it_is_refused(monkeypatch, capsys, command):
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    assert main(command) == 1
    assert capsys.readouterr().err.endswith("set JAX_PLATFORMS=tpu,cpu\n")


@pytest.mark.long
def test_it_passes_on_two_hosts(tmp_path):
    job = {"JAX_NUM_CPU_DEVICES": "2", "MRSEARCH_COORDINATOR": f"127.0.0.1:{free_ports(1)[0]}", "MRSEARCH_HOSTS": "2"}
    command = [sys.executable, "-m", "mrsearch_jax", "check", f"--workdir={tmp_path}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    hosts = [subprocess.Popen(command, env=os.environ | job | {"MRSEARCH_HOST": host}, **pipes) for host in "01"]
    try:
        outputs = [host.communicate(timeout=600)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], outputs
    assert "4 x cpu on 2 host(s)" in outputs[0] and f"restored in {tmp_path}" in outputs[0]
    assert outputs[0].count("\nok ") == 10 and not list(tmp_path.iterdir())


def test_a_retriever_that_does_not_answer_fails_the_check():
    result = result_of("retriever", "--config.search=http://127.0.0.1:9/retrieve", "--config.search_options.patience=0")
    assert not result.passed and "127.0.0.1:9" in result.detail
