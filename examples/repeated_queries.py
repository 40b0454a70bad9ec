"""A reward that sees the whole trajectory, and charges for each query that the rollout has made before."""

from mrsearch_jax import load_config
from mrsearch_jax.rewards import exact_match, normalize_answer


def reward(question, trajectory, options):
    *earlier, episode = trajectory.episodes  # the last one is being scored
    asked = {normalize_answer(call.argument) for each in earlier for call in each.turns if call.action == "search"}
    repeats = 0
    for call in episode.turns:
        if call.action == "search":
            repeats += normalize_answer(call.argument) in asked
            asked.add(normalize_answer(call.argument))
    # The reward is the sum, and each part is logged.
    return {"right": exact_match(episode.answer, question.golden_answers), "repeats": -options.repeat_cost * repeats}


def get_config():
    config = load_config("demo")
    config.reward = reward
    config.options.repeat_cost = 0.25
    return config
