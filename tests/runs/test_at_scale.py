"""Faults that show only at the paper's sizes. Each runs in a process of its own, so that a hang can be ended."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from toys import save_random_model


def last_line(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


def test_the_step_compiles_for_a_multi_host_tpu_slice_without_full_logits_or_scores(unavailable):
    if not importlib.util.find_spec("libtpu"):
        unavailable("libtpu is not installed; it exists only for Linux on x86-64")
    report = last_line(Path(__file__).with_name("compile_for_tpu.py"))
    assert report["hosts"] == 4
    tokens, vocabulary = 8192, 151_936 // 4  # on one chip
    assert any(tokens in shape for shape in report["shapes"])
    assert any(vocabulary in shape for shape in report["shapes"])
    for shape in report["shapes"]:
        assert sum(size >= tokens for size in shape) < 2, shape
    assert report["temporary_bytes"] < tokens * vocabulary * 4


def test_a_paper_sized_exchange_among_several_devices_does_not_hang(tmp_path):
    """2,560 rollouts, rows of 8,192 tokens, and so many slots that each report to the host passes 100 KiB."""
    model = save_random_model(tmp_path / "model", num_hidden_layers=1, hidden_size=8, intermediate_size=8)
    turns = [{"episode": 0, "generate": 2, "append": 3}, {"episode": 1, "generate": 1, "append": 0}]
    rollouts = [{"rewards": [index % 2, 1], "turns": turns} for index in range(5)]
    workload = {"model": model, "dtype": "float32", "groups": [{"prompt": 4, "rollouts": rollouts}] * 512}
    (tmp_path / "workload.json").write_text(json.dumps(workload))
    flags = ("--config.context_tokens=8192", "--config.engine.slots=400", "--config.mesh.model=2")
    environment = {name: value for name, value in os.environ.items() if name != "PJRT_NPROC"}
    report = last_line("-m", "mrsearch_jax", "bench", tmp_path / "workload.json", *flags, env=environment)
    assert (report["sampled_tokens"], report["trained_row_tokens"]) == (2560 * 3, 2560 * 5)
    assert min(report["grad_norm"], report["step"], report["compile"]) > 0
