"""LaMer on a guessing game, where only credit across episodes can teach bisection. Measured in docs/results.md.

mrsearch train --config=guess --workdir=runs/guess
mrsearch train --config=guess --workdir=runs/guess-0 --config.gamma=0
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("minesweeper_desk")
    config.env.update(name="guess", options="", memory="history", eval_tasks=700)
    config.env.update(prompt_play="{observation}{memory}", prompt_turn=" {action}{observation}")
    config.update(steps=50, eval_every=25, checkpoint_every=50, context_tokens=40, gamma=1.0)
    config.update(questions_per_step=64, group_size=4)  # a group shares its secret, so luck averages out over groups
    config.agent.update(max_turns=1, turn_tokens=6, separate_reflection=False)
    config.eval_sampling.update(temperature=1.0, top_p=1.0, top_k=0)
    config.warm_start.update(steps=1000, batch_size=16)
    config.optimizer.update(learning_rate=1.5e-3, schedule="linear")
    config.ppo.mini_batch_calls = 1024
    config.engine.slots = 128
    return config
