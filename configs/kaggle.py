"""Qwen2.5-3B with LoRA, sized for Kaggle's free v5e-8 or an A100. See notebooks/free_tpu.ipynb.

mrsearch train --config=kaggle --workdir=runs/kaggle --config.data.train=train.jsonl --config.data.corpus=corpus.jsonl

`kaggle:qwen3_5` trains Qwen3.5-4B in its place.
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "Qwen/Qwen2.5-3B-Instruct"
    config.update(steps=100, questions_per_step=64, group_size=5, episodes=3, context_tokens=4096)
    config.update(eval_every=20, checkpoint_every=5, keep_checkpoints=1)
    config.data.eval_limit = 256
    config.agent.update(turn_tokens=256, observation_tokens=480)
    config.lora.update(rank=32, store_base=False)  # Kaggle keeps 20 GB, and the frozen weights alone take 12
    config.optimizer.update(learning_rate=2e-5, warmup_steps=5)
    config.engine.update(page_tokens=64, prefill_tokens=256)
    return config
