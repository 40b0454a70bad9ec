"""A run's policy as a Hugging Face folder."""

import tempfile
from pathlib import Path

import jax

from mrsearch_jax.config import default_config
from mrsearch_jax.errors import UserError
from mrsearch_jax.model.hugging_face import write_model
from mrsearch_jax.trainer.models import Model
from mrsearch_jax.workdir.folder import Workdir


def export(workdir: str, out: Path) -> None:
    if not Workdir.find_checkpoint(workdir):
        raise UserError(f"{workdir} is neither a run's workdir nor one of its checkpoints")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not empty: name a new folder")
    jax.config.update("jax_platforms", "cpu")  # so that one host of a slice can do it, also while the run has the chips
    model = Model(workdir, default_config())
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:  # so that half a model never has the final name
        write_model(Path(scratch, "model"), model.card, model.abstract, model.load_weight)
        Path(scratch, "model").replace(out)
