"""SmolLM2-135M-Instruct on your own files, sized for a laptop's CPU.

mrsearch train --config=smol --workdir=runs/smol --config.data.corpus=corpus.jsonl \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.steps = 12
    config.eval_every = 0
    config.checkpoint_every = 10
    config.deterministic = True
    config.data.eval_limit = 100
    config.questions_per_step = 8
    config.group_size = 6
    config.episodes = 2
    config.reward = "f1"  # so small a model seldom matches exactly, and a group of equal rewards teaches nothing
    config.context_tokens = 512
    config.agent.update(max_turns=2, turn_tokens=64, top_k=1, observation_tokens=120, unseen_passages=True)
    config.chat.system = "Answer briefly."  # shorter than the model's own, which every rollout would read
    config.prompts.update(
        question="Look it up with <search>query</search>, then reply with <answer>a few words</answer>.\n{question}",
        reflection="Search again, and answer.",
    )
    config.sampling.temperature = 0.8
    config.warm_start.update(steps=150, batch_size=4, learning_rate=2e-4, teacher="second_look")
    config.optimizer.update(learning_rate=1.5e-5, schedule="linear", warmup_steps=3)
    config.credit.invalid_penalty = 0.1  # or the tags can decay, unseen in the groups where nobody is right
    config.ppo.mini_batches = 1
    config.engine.update(slots=32, prefill_tokens=32, micro_batch_tokens=768, remat=False)
    return config
