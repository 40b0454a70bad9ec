"""A reward for what an episode's passages are worth: how much likelier they make the gold answer to the policy."""

from mrsearch_jax import declare, load_config
from mrsearch_jax.rewards import exact_match


@declare(scores=["policy"])
def reward(play, question, trajectory, options):
    chat, episode = play.chat, trajectory.episodes[-1]
    passages = "".join(f" {hit.text}" for call in episode.turns for hit in call.hits)
    gold = chat.encode(f" {question.golden_answers[0]}")
    log_probs = []
    for shown in (passages, ""):
        observation = chat.encode(play.fill(play.prompts.observation, passages=shown))
        context = play.opening() + observation + chat.encode("<answer>")
        log_probs.append(sum((yield from play.score(context, gold))))
    gain = log_probs[0] - log_probs[1]
    episode.turns[-1].signals["nats"] = gain  # logged, but not added to the reward
    return {"right": exact_match(episode.answer, question.golden_answers), "gain": options.gain_weight * gain}


def get_config():
    config = load_config("demo")
    config.reward = reward
    config.options.gain_weight = 0.05
    return config
