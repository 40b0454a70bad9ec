"""Replay: each update trains on fresh groups, and again on older ones that taught something. Run `python replay.py`."""

import collections
import random

from mrsearch_jax import Trainer, load_config


def teaches(group):
    """A group whose rewards all agree has no advantage anywhere."""
    return any(call.advantage for trajectory in group for call in trajectory.turns())


def train(trainer, steps):
    memory = collections.deque(maxlen=32)
    rng = random.Random(trainer.config.seed)
    for _ in range(steps):
        groups = trainer.rollout()
        fresh = [group for group in groups if teaches(group)]
        # Old groups fill the places of the useless ones. PPO's clip keeps them from pulling the policy far.
        old = rng.sample(memory, min(len(groups) - len(fresh), len(memory)))
        row = trainer.update(fresh + old or groups)
        memory.extend(fresh)
        print(f"step {row['step']}: {len(fresh)} fresh groups and {len(old)} old, {row['clip_share']:.1%} clipped")


if __name__ == "__main__":
    with Trainer(load_config("demo")) as trainer:
        train(trainer, trainer.config.steps)
        print(f"held-out exact match: {trainer.evaluate()['eval/em']:.1%}")
