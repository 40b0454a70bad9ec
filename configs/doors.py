"""A world in which N episodes can be right N times in 6 at best. No download; measured in docs/results.md.

mrsearch train --config=doors --workdir=runs/doors --config.episodes=3 --config.eval_episodes=6
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("fork")
    config.world = "doors"  # tasks/doors.py has the derivation
    del config.options.rumour
    config.agent.memory = "last"  # so that a sixth episode looks like a second, and can be played without practice
    config.warm_start.episodes = 3  # one warm start for every N
    config.steps = 40
    return config
