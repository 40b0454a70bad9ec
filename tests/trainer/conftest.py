import os
import shutil

import filelock
import pytest


@pytest.fixture(scope="session")
def small_runs(tmp_path_factory):
    """A `finished` run on one device, and copies from after its `warm` start and `step_2`. Test workers share them."""
    from trainer.whole_runs import before_each_step, train_command

    from mrsearch_jax.cli import main

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "small_runs"

    def copy(step):
        if name := {1: "warm", 3: "step_2"}.get(step):
            shutil.copytree(folder / "finished", folder / name)

    with filelock.FileLock(folder.with_suffix(".lock")), pytest.MonkeyPatch.context() as patch:
        if not (folder / "finished/curve.png").exists():
            before_each_step(patch, copy)
            assert main(train_command(folder / "finished")) == 0
    return folder


@pytest.fixture(scope="session")
def warm_config(small_runs):
    """Makes the small run's config, or an example's, with `changes`. It starts from the small run's warm start."""
    from trainer.whole_runs import CONFIG

    from mrsearch_jax import load_config

    def make(changes=None, name=CONFIG):
        small = load_config(CONFIG)
        sizes = {field: small[field] for field in ("questions_per_step", "episodes", "mesh", "engine", "data")}
        start = {"model": str(small_runs / "warm"), "warm_start.steps": 0}
        return load_config(
            name,
            {**{k: v.to_dict() if hasattr(v, "to_dict") else v for k, v in sizes.items()}, **start, **(changes or {})},
        )

    return make
