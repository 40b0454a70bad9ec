import gc
import os
import shutil
import signal
from importlib.metadata import version
from pathlib import Path

import filelock
import pytest

# Before JAX starts: four CPU devices, enough threads for callbacks among them, and no cloud look-ups.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", PJRT_NPROC="16", TPU_SKIP_MDS_QUERY="1")
# Whatever reaches for a bucket by mistake finds a closed port on loopback.
os.environ.update(NO_GCE_CHECK="true", STORAGE_EMULATOR_HOST="http://127.0.0.1:9")
os.environ.update(TENSORSTORE_GCS_HTTP_URL="http://127.0.0.1:9", GCE_METADATA_ROOT="127.0.0.1:9")
os.environ["MRSEARCH_SIGNING_KEY"] = "of the tests"  # so that none is made in the user's home
# The models are tiny, so compiling is most of the time.
_XLA_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_opt_preset=fast_compile",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",  # the test workers keep every core busy
    "--xla_cpu_multi_thread_eigen=false",
]
if version("jaxlib").startswith("0.10."):  # 0.12 aborts on this one
    _XLA_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(_XLA_FLAGS))
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored
gc.set_threshold(50_000, 20, 100)  # tracing makes millions of objects that live long


def pytest_collection_modifyitems(items):
    """The long files go first, so that both workers end together."""
    rank = {"train": -3, "step": -3, "tasks": -3, "experiments": -2, "perf": -2, "search": -1, "export": -1}
    items.sort(key=lambda item: rank.get(item.path.parent.name, 0))


@pytest.fixture(scope="session")
def unavailable():
    """Skips a test for want of something, except in CI, which must have everything."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture
def optimised(monkeypatch):
    """Compiles steps to faster code, for a test that runs long enough to repay that."""
    monkeypatch.setattr("mrsearch_jax.model.kernels.Backend.compiler_options", {"xla_backend_optimization_level": 1})


@pytest.fixture(scope="session")
def real_data(unavailable):
    path = Path(os.environ.get("MRSEARCH_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not path.is_dir():
        unavailable("real questions and passages are absent: set MRSEARCH_TEST_DATA to their folder")
    return path


@pytest.fixture(scope="session")
def small_runs(tmp_path_factory):
    """A `finished` run on one device, and copies from after its `warm` start and `step_2`. Test workers share them."""
    from whole_runs import before_each_step, train_command

    from mrsearch_jax.cli import main

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "small_runs"

    def copy(step):
        if name := {1: "warm", 3: "step_2"}.get(step):
            shutil.copytree(folder / "finished", folder / name)

    with filelock.FileLock(folder.with_suffix(".lock")), pytest.MonkeyPatch.context() as patch:
        if not (folder / "finished/checkpoints/5").exists():
            before_each_step(patch, copy)
            assert main(train_command(folder / "finished")) == 0
    return folder


@pytest.fixture(scope="session")
def warm_config(small_runs):
    """Makes the small run's config, or an example's, with `changes`. It starts from the small run's warm start."""
    from whole_runs import CONFIG

    from mrsearch_jax import load_config

    def make(changes=None, name=CONFIG):
        small = load_config(CONFIG)
        sizes = {field: small[field] for field in ("questions_per_step", "episodes", "mesh", "engine")}
        sizes["data"] = {name: value for name, value in small.data.items() if name != "curriculum"}
        start = {"model": str(small_runs / "warm"), "warm_start.steps": 0}
        return load_config(
            name,
            {**{k: v.to_dict() if hasattr(v, "to_dict") else v for k, v in sizes.items()}, **start, **(changes or {})},
        )

    return make
