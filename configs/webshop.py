"""LaMer on WebShop's 1,000 products with Qwen3-4B, at the paper's scale. Meant for a v6e-16.

mrsearch train --config=webshop --workdir=runs/webshop --config.env.catalogue=items_shuffle_1000.json
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("minesweeper")
    config.env.update(name="webshop", options="", harder="")
    config.env.update(history_turns=5, whole_observations=1, cut_characters=600)
    config.update(steps=150, questions_per_step=8)
    config.context_tokens = 8192 + 1024
    config.agent.max_turns = 12
    return config
