"""LaMer on MineSweeper with Qwen3-4B, at the paper's scale. Meant for a v6e-16.

mrsearch train --config=minesweeper --workdir=runs/minesweeper
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "Qwen/Qwen3-4B"
    config.env.update(name="minesweeper", options="size=6,mines=3", harder="mines=4;mines=5")
    config.env.memory = "both"  # as in the paper's main table; the authors' scripts use "reflections"
    config.update(steps=300, questions_per_step=16, group_size=8, episodes=3, gamma=0.6, eval_every=5)
    config.context_tokens = 2048 + 1024  # a prompt and a response
    config.agent.update(max_turns=7, turn_tokens=1024)
    config.agent.update(separate_reflection=True, reveal_outcome=True, stop_on_success=True)
    config.credit.update(estimator="gigpo", invalid_penalty=0.5)
    config.ppo.update(mini_batch_calls=64, entropy_weight=0.001)
    config.eval_sampling.update(temperature=0.7, top_p=0.8, top_k=20)
    return config
