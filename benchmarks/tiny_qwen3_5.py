"""Trains the demo on a tiny Qwen3.5 from random weights, and fails unless it learns and a resumed run is the same.

    python benchmarks/tiny_qwen3_5.py FOLDER

The second run starts from a copy of the first as it was after half of its steps.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from transformers import Qwen3_5TextConfig

from mrsearch_jax import load_config
from mrsearch_jax.config.fields import freeze
from mrsearch_jax.model.decoder import abstract_decoder
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.pretrained.hugging_face import ModelCard, write_model
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.tasks import make_task
from mrsearch_jax.workdir.models import Model, random_weights
from mrsearch_jax.workdir.without_base import weights_digest

DEMO = freeze(load_config("demo"))
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")


def write_start(folder: Path) -> None:
    """Writes a model as wide as the demo's own, with three delta nets and an attention layer."""
    tiny = tiny_card(make_task(DEMO).vocabulary())
    config = Qwen3_5TextConfig(
        **{name: getattr(tiny.config, name) for name in (*SIZES, "tie_word_embeddings", "eos_token_id")},
        num_hidden_layers=4,
        head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
    )
    card = ModelCard(config, tiny.tokenizer, {})
    mesh = make_mesh(1, 1)
    write_model(folder, card, random_weights(abstract_decoder(card.architecture, mesh, DEMO), mesh, DEMO.seed))


def train(workdir: Path, steps: int) -> list[dict]:
    """Trains up to that step, and returns the run's metrics without their timings."""
    flags = [f"--workdir={workdir}", f"--config.model={workdir.parent / 'start'}", f"--config.steps={steps}"]
    subprocess.run([sys.executable, "-m", "mrsearch_jax", "train", "--config=demo", *flags], check=True)
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if "seconds" not in name} for row in rows]


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)).absolute()
    write_start(folder / "start")
    whole = train(folder / "whole", DEMO.steps)
    shutil.copytree(folder / "whole", folder / "resumed")
    shutil.rmtree(folder / f"resumed/checkpoints/{DEMO.steps}")
    resumed = train(folder / "resumed", DEMO.steps)

    digests = {weights_digest(Model(str(folder / run), DEMO).load()) for run in ("whole", "resumed")}
    is_same = whole == resumed and len(digests) == 1
    before = whole[0]["eval/em"]
    after = whole[-1]["eval/em"]
    print(f"EM was {100 * before:.1f} before RL and {100 * after:.1f} after. The resumed run is the same: {is_same}")
    sys.exit(0 if is_same and after - before >= 0.2 else "it must gain 20 points, and resume exactly")
