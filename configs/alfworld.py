"""LaMer on ALFWorld with Qwen3-4B, at the paper's scale. Meant for a v6e-16.

pip install -e '.[alfworld]' && alfworld-download
mrsearch train --config=alfworld --workdir=runs/alfworld
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("minesweeper")
    config.env.update(name="alfworld", options="", harder="", catalogue="~/.cache/alfworld")
    config.env.update(memory="reflections", history_turns=15, whole_observations=15)
    config.env.prompt_play = config.env.prompt_play.replace("{history}", "{history}\nPossible now: {choices}\n")
    config.update(steps=150, questions_per_step=8)
    config.context_tokens = 4096 + 1024
    config.agent.max_turns = 10
    return config
