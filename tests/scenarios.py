"""What one host does in test_hosts.py: `python scenarios.py NAME FOLDER`. Starts are slow, so each does much."""

import json
import os
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from jax.experimental import multihost_utils

from mrsearch_jax import Trainer
from mrsearch_jax.cli import main
from mrsearch_jax.config import load_config
from mrsearch_jax.config.fields import freeze
from mrsearch_jax.data.mixture import Mixture
from mrsearch_jax.errors import UserError
from mrsearch_jax.evaluate import scoring
from mrsearch_jax.runtime import job
from mrsearch_jax.tasks.search import SearchTask
from mrsearch_jax.train import opening
from mrsearch_jax.workdir import lease
from mrsearch_jax.workdir.folder import Workdir
from mrsearch_jax.workdir.models import Model

CONFIG = str(Path(__file__).with_name("small_run.py"))
FIELDS = ("mesh.data=0", "engine.prefill_tokens=256", "eval_every=0", "checkpoint_every=100", "logged_trajectories=20")
FLAGS = [f"--config.{field}" for field in FIELDS]
IN_BUCKET = "gs://runs/a run"
HOST = int(os.environ.get("MRSEARCH_HOST", 0))


def train_command(workdir, *fields):
    return ["train", f"--config={CONFIG}", f"--workdir={workdir}", *FLAGS, *(f"--config.{field}" for field in fields)]


def config(*fields):
    return load_config(CONFIG, [*FLAGS, *(f"--config.{field}" for field in fields)])


def before_each_search(action):
    """Calls `action(step, queries)`. The step is 0 until training begins."""
    steps = [0]

    def indices(*arguments, real=Mixture.batch):
        steps.append(arguments[-1])
        return real(*arguments)

    def search(agent, queries, rollouts, real=SearchTask._search):
        action(steps[-1], queries)
        return real(agent, queries, rollouts)

    Mixture.batch, SearchTask._search = indices, search


@contextmanager
def refused(cause):
    try:
        yield
    except UserError as error:
        assert cause in str(error), error
    else:
        raise AssertionError(f"not refused: {cause}")


def warm_started():
    """The weights after three supervised updates."""
    with Trainer(config("warm_start.steps=3", "warm_start.batch_size=7", "mesh.data=0")) as trainer:
        return multihost_utils.process_allgather(trainer._compiled_step.models["policy"].layers.down[...], tiled=True)


def slow_then_faulty(folder):
    delays = [3]

    def action(step, queries):
        if step == 1:
            with (folder / f"searches-{HOST}.jsonl").open("a") as file:
                file.writelines(json.dumps(query) + "\n" for query in queries)
            time.sleep(delays.pop() if HOST == 1 and delays else 0)
        if step == 2 and HOST == 1:
            raise ConnectionResetError("the index went away")

    before_each_search(action)
    return main(train_command(folder / "run"))


def stuck_in_a_search(folder):
    def action(step, _):
        if step == 3 and HOST == 0:
            (folder / "stuck").touch()
            threading.Event().wait()

    before_each_search(action)
    return main(train_command(IN_BUCKET, "mesh.model=2"))


def refusals_evaluation_and_a_save(folder):
    def command():
        with refused("config.seed (0 on host 0, 1 on host 1)"):
            Trainer(config(f"seed={HOST}"), IN_BUCKET)
        with refused("differ in training questions"):
            Trainer(config("data.train=world:" + ["train", "test"][HOST]), IN_BUCKET)
        with refused("leaves some of the 2 hosts out"):
            scoring.evaluate(config("mesh.data=2"), IN_BUCKET, "gs://runs/out")
        with refused("must divide the number of devices of one host"):
            scoring.evaluate(config("mesh.model=4"), IN_BUCKET, "gs://runs/out")
        sys.modules[Workdir.__module__]._SHARING_SECONDS = 0.2
        with refused("host 1 does not see the files of host 0"), Workdir(folder / f"own-{HOST}").claim():
            pass

        np.save(folder / f"warm-{HOST}.npy", warm_started())
        scoring._WAVES = 1
        scoring.evaluate(config("engine.slots=4"), f"{IN_BUCKET}/checkpoints/0", "gs://runs/out", limit=21)

        workdir = Workdir(IN_BUCKET)
        with workdir.claim():
            policy = Model(IN_BUCKET, freeze(config())).load()
            workdir.save(3, {"policy": {"weights": policy}}, keep=1)

    job.HEARTBEAT_SECONDS = 15
    job.run(command, find_hosts=False)


def fault_outside_the_step(folder):
    return main(train_command(folder / "never", *[f"data.train={folder}/absent.jsonl"] * HOST))


def nothing_left_to_do(folder):
    return main(train_command(folder / "done"))


def alone_to_the_end(folder):
    lease.LEASE_SECONDS = 3
    command = train_command(IN_BUCKET, "data.eval=", "mesh.data=1", "keep_checkpoints=1")
    assert main(command) == 0
    assert main(["export", IN_BUCKET, str(folder / "exported")]) == 0
    opening.Model = None  # a finished run needs no model
    return main(command)


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]](Path(sys.argv[2])))
