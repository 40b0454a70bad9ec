"""A world in which exploring pays exactly when gamma > P / (1 - P). No download; measured in docs/results.md.

mrsearch train --config=fork --workdir=runs/fork --config.gamma=0.45 --config.options.rumour=0.15
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("demo")
    config.world = "fork"  # tasks/fork.py has the derivation
    config.options.rumour = 1 / 3  # P
    config.update(episodes=2, context_tokens=64, steps=60, eval_every=0, checkpoint_every=1000, keep_checkpoints=1)
    config.agent.update(max_turns=2, top_k=1)
    config.eval_sampling.temperature = 1.0  # greedy decoding would hide how far the policy has leaned
    config.warm_start.steps = 400
    config.engine.micro_batch_tokens = 384
    return config
