"""What the process's environment must hold before JAX starts."""

import os
import re
import sys
from pathlib import Path

from mrsearch_jax.errors import UserError

GPU_MEMORY_SHARE = 0.9

_DEVICES = Path("/dev")


def has_tpu() -> bool:
    return any(_DEVICES.glob("accel[0-9]*")) or any(_DEVICES.glob("vfio/[0-9]*"))


def has_gpu() -> bool:
    return any(_DEVICES.glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def may_have_other_hosts() -> bool:
    """Returns whether JAX should look for them. It would take Kaggle's one address, "local", for a host to wait for."""
    addresses = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES", "")
    is_alone = addresses != "" and "," not in addresses
    return has_tpu() and os.environ.get("JAX_PLATFORMS") != "cpu" and not is_alone


def check_accelerator_is_used(platform: str, asked_for: str | None) -> None:
    """Refuses to train on the CPU beside an idle accelerator, unless `asked_for`, JAX's list of platforms, says so."""
    if platform == "cpu" and not asked_for and (has_tpu() or has_gpu()):
        device = "a TPU" if has_tpu() else "an NVIDIA GPU"
        extra = "tpu" if has_tpu() else "cuda"
        older = "" if has_tpu() else ". A driver older than 580, or a card older than the T4, needs `cuda12` instead"
        raise UserError(
            f"this machine seems to have {device}, but JAX sees only the CPU. Install the `{extra}` extra, "
            f"as in pip install '.[{extra}]', or set JAX_PLATFORMS=cpu to train on the CPU{older}"
        )


def check_platforms(platforms: str | None) -> None:
    """Refuses a list of platforms without the CPU, on which JAX runs callbacks. The devices would wait for ever."""
    if platforms and "cpu" not in platforms.split(","):
        raise UserError(
            f"JAX_PLATFORMS={platforms} leaves no CPU for the step's callbacks: set JAX_PLATFORMS={platforms},cpu"
        )


def prepare_jax() -> None:
    """Sets the environment variables that JAX reads when it starts, unless the user has set them."""
    check_platforms(os.environ.get("JAX_PLATFORMS"))
    # On a machine without TPU chips, libtpu would ask a cloud metadata server about them, or complain.
    if not has_tpu():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v6e-4")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    # JAX would take only three quarters of the card. It has two names for this setting, and refuses to get both.
    if has_gpu() and not any(map(os.environ.get, ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"))):
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(GPU_MEMORY_SHARE)
    # Several CPU devices need more threads than a small machine has cores, or callbacks deadlock.
    flag = re.search(r"device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    if os.environ.get("JAX_NUM_CPU_DEVICES", flag[1] if flag else "1") != "1":
        os.environ.setdefault("PJRT_NPROC", str(max(16, os.cpu_count() or 0)))
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that PyTorch is absent
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
