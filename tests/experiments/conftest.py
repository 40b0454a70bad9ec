import json
from pathlib import Path

import pytest

from mrsearch_jax import UserError, load_config
from mrsearch_jax.config.code import Code, users_values
from mrsearch_jax.config.fields import freeze
from mrsearch_jax.config.saving import as_json
from mrsearch_jax.experiments import jobs


class Mrsearch:
    """Stands in for training and evaluation. It scores a run by its gamma and seed."""

    def __init__(self):
        self.calls, self.fail_at = [], None

    def __call__(self, job, verbose):
        self.calls.append(job)
        if len(self.calls) == self.fail_at:
            raise UserError("no route")
        config = load_config(job.config, job.changes)
        names = ["world"] if config.model.startswith(("tiny", "/")) else config.data.eval.split(",")
        score = {"em": 0.1 + 0.5 * config.gamma + 0.02 * config.seed}
        datasets = {name.removeprefix("tfds:mrsearch_").removesuffix(":test"): score for name in names}
        (folder := Path(job.folder)).mkdir(parents=True, exist_ok=True)
        if job.command == "train":
            run = {"format": 5, "config": as_json(config), "inputs": {}, "finished": config.steps}
            frozen = freeze(config)
            (folder / "run.json").write_text(json.dumps(run | Code.of(frozen, users_values(frozen)).record()))
        else:
            results = {"format": 1, "datasets": datasets, "settings": {"retrieval": "bm25"}}
            (folder / "results.json").write_text(json.dumps(results))


@pytest.fixture
def mrsearch(monkeypatch):
    monkeypatch.setattr(jobs, "_here", stand_in := Mrsearch())
    return stand_in
