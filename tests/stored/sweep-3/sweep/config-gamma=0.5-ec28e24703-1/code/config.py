from mrsearch_jax import declare
from mrsearch_jax.config import default_config


class Counting:
    """A reward that learns: it counts the episodes, and gives each token a signal."""

    def __init__(self):
        self.episodes = []

    def __call__(self, trajectory):
        self.episodes.append(trajectory.question.id)
        call = trajectory.episodes[-1].turns[-1]
        call.signals["id"] = list(call.ids)
        return 0.0

    def state_dict(self):
        return {"episodes": sorted(self.episodes)}

    def load_state_dict(self, state):
        self.episodes = list(state["episodes"])


@declare(token_signals=["id"])
def loss(batch, log_probs, config):
    return -log_probs * batch.signals["id"] / 100


def get_config():
    config = default_config()
    config.update(model="start", steps=1, questions_per_step=2, group_size=2, episodes=2, context_tokens=128)
    config.update(deterministic=True, logged_trajectories=1, reward=Counting())
    config.data.update(train="questions.jsonl", eval="questions.jsonl", corpus="corpus.jsonl")
    config.agent.update(max_turns=1, turn_tokens=4)
    config.prompts.update(question="{question}", reflection="?", invalid="!")
    config.lora.update(rank=2, alpha=4.0, store_base=False)
    config.ppo.loss = loss
    config.optimizer.learning_rate = 0.05
    config.mesh.data = 1
    return config
