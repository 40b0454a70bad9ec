"""SmolLM2-135M-Instruct with a short warm start, so that RL does most of the teaching. Measured in docs/results.md.

mrsearch train --config=smol_rl --workdir=runs/smol_rl --config.data.corpus=corpus.jsonl \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("smol")
    config.update(steps=32, group_size=8, context_tokens=384)
    config.agent.update(turn_tokens=32, unseen_passages=False)
    config.prompts.reflection = "Check, and answer again."
    config.warm_start.update(steps=16, batch_size=3, teacher="search_once")
    config.optimizer.learning_rate = 2.5e-5
    return config
