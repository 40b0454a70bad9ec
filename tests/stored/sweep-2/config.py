from mrsearch_jax.config import default_config


def get_config():
    config = default_config()
    config.update(model="start", steps=1, questions_per_step=2, group_size=2, episodes=2, context_tokens=128)
    config.update(deterministic=True, logged_trajectories=1, keep_best="eval/em")
    config.data.update(train="questions.jsonl", eval="questions.jsonl", corpus="corpus.jsonl")
    config.agent.update(max_turns=1, turn_tokens=4)
    config.prompts.update(question="{question}", reflection="?", invalid="!")
    config.lora.update(rank=2, alpha=4.0)
    config.ppo.entropy_weight = 1.0
    config.optimizer.learning_rate = 0.05
    config.mesh.data = 1
    return config
