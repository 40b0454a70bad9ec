"""A run as it is asked for, and as it has ended."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime import progress
from mrsearch_jax.runtime.paths import as_path
from mrsearch_jax.workdir.formats import read_metrics, read_results

Fields = Mapping[str, Any]  # flat, such as {"gamma": 0.5, "agent.top_k": 2}


@dataclass(frozen=True)
class Run:
    config: str  # as --config takes it
    changes: Fields = field(default_factory=dict)
    eval_changes: Fields = field(default_factory=dict)  # for the final evaluation alone
    label: str = ""  # its arm, in plots and frames; by default, its config and what it changes apart from the seed


@dataclass(frozen=True)
class Result:
    run: Run
    workdir: str
    evaluation: str  # the folder of results.json

    @functools.cached_property
    def datasets(self) -> dict[str, dict[str, Any]]:
        return read_results(self.evaluation)["datasets"]

    @functools.cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl; none if the run has no steps."""
        return whole_rows(self.workdir)

    def rollouts(self, step: int) -> list[dict[str, Any]]:
        """Returns the trajectories that a training step logged, as they are stored."""
        path = as_path(self.workdir) / "trajectories" / f"{step:06d}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()]

    def score(self, name: str = "em") -> Any:
        """Returns a figure of the final evaluation, as the mean over the data sets that have it."""
        values = [scores[name] for scores in self.datasets.values() if name in scores]
        if not values:
            known = ", ".join(dict.fromkeys(each for scores in self.datasets.values() for each in scores))
            raise UserError(f"the evaluation in {self.evaluation} has no score {name!r}. It has {known}")
        return np.mean(values, axis=0).tolist()


def whole_rows(workdir: str) -> list[dict[str, Any]]:
    rows, is_cut = read_metrics(workdir)
    if is_cut:
        progress.warn(f"the last row of {workdir}/metrics.jsonl was cut short, and is left out")
    return rows
