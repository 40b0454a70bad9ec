"""A run's metrics in Weights & Biases. The key, the team and the mode come from its own environment variables."""

import hashlib
from collections.abc import Mapping
from typing import Any

from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.paths import index_home
from mrsearch_jax.workdir.folder import Workdir

# Else it would upload every frame of the progress bars, and ask the cloud's metadata server about the machine.
_METRICS_ALONE: dict[str, Any] = {"console": "off", "x_disable_stats": True, "x_disable_machine_info": True}


class Tracker:
    def __init__(self, config: Mapping[str, Any], workdir: Workdir | None) -> None:
        """Every start in one workdir adds to one run there. A copy of the workdir is another."""
        try:
            import wandb
        except ImportError as error:
            raise UserError("config.wandb_project needs Weights & Biases: pip install 'mrsearch-jax[wandb]'") from error
        place: dict[str, Any] = {}
        if workdir:
            run_id = hashlib.sha256(f"{workdir.read()['id']} {workdir.path}".encode(errors="replace")).hexdigest()[:16]
            place = {"name": workdir.path.name, "dir": index_home(workdir.path), "id": run_id, "resume": "allow"}
        try:
            self._run = wandb.init(
                project=config["wandb_project"],
                config=dict(config),
                reinit="create_new",  # a trainer and its forks are open at once
                settings=wandb.Settings(**_METRICS_ALONE),
                **place,
            )
        except (wandb.Error, ValueError) as error:
            raise UserError(f"Weights & Biases cannot log to {config['wandb_project']!r}: {error}") from error
        self.is_resumed = bool(self._run.resumed)
        # Its own counter drops a step that comes again, as those after the last checkpoint do.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._run.log({**metrics, "step": step})

    def close(self) -> None:
        self._run.finish()
