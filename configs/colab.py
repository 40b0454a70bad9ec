"""`kaggle` with Qwen2.5-0.5B, sized for Colab's free v5e-1 or T4.

mrsearch train --config=colab --workdir=runs/colab --config.data.train=train.jsonl --config.data.corpus=corpus.jsonl
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("kaggle")
    config.model = "Qwen/Qwen2.5-0.5B-Instruct"
    config.questions_per_step = 32
    config.reward = "f1"  # so small a model seldom matches exactly, and a group of equal rewards teaches nothing
    config.lora.store_base = True
    config.warm_start.update(steps=40, learning_rate=2e-5)  # nor does it follow the protocol unaided
    config.optimizer.learning_rate = 5e-5
    return config
