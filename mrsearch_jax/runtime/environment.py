"""What the process's environment must hold before JAX starts."""

import os
import re
import sys
from pathlib import Path

from mrsearch_jax.errors import UserError


def has_tpu() -> bool:
    return any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))


def check_platforms(platforms: str | None) -> None:
    """JAX runs a callback's Python on the CPU backend. Without one, the devices would wait for a reply for ever."""
    if platforms and "cpu" not in platforms.split(","):
        raise UserError(
            f"JAX_PLATFORMS={platforms} leaves no CPU for the step's callbacks: set JAX_PLATFORMS={platforms},cpu"
        )


def prepare_jax() -> None:
    check_platforms(os.environ.get("JAX_PLATFORMS"))
    # On a machine without TPU chips, libtpu would ask a cloud metadata server about them, or complain.
    if not has_tpu():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v6e-4")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    # Several CPU devices need more threads than a small machine has cores, or callbacks deadlock.
    flag = re.search(r"device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    if os.environ.get("JAX_NUM_CPU_DEVICES", flag[1] if flag else "1") != "1":
        os.environ.setdefault("PJRT_NPROC", str(max(16, os.cpu_count() or 0)))
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that PyTorch is absent
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
