"""LaMer on Sokoban with Qwen3-4B, at the paper's scale. Meant for a v6e-16.

mrsearch train --config=sokoban --workdir=runs/sokoban
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("minesweeper")
    config.env.update(name="sokoban", options="size=6,boxes=2", harder="boxes=3;size=7,boxes=3")
    config.gamma = 0.9  # as in the authors' script; the paper reports 0.6 as the best
    return config
