"""A config whose rewards vary from the first step, so that a few seconds of training move the weights."""

from mrsearch_jax.config import load_config


def reward(prediction, golden_answers):
    """So brief a warm start never gives the right answer."""
    return sum(map(ord, prediction or "")) % 4 / 3


def get_config():
    config = load_config("demo")
    config.update(steps=5, eval_every=2, checkpoint_every=2, keep_checkpoints=2, questions_per_step=4, episodes=2)
    config.reward = f"{__file__}:reward"
    config.data.eval_limit = 10
    config.mesh.data = 1
    config.ppo.entropy_weight = 0.01  # a gradient from every sampled token, whatever its reward
    config.warm_start.update(steps=120, batch_size=4, learning_rate=1e-2)
    config.engine.update(slots=8, prefill_tokens=64, micro_batch_tokens=384)
    config.search_options.update(cache_size=0, patience=1.0)
    return config
