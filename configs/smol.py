"""SmolLM2-135M-Instruct on your own files, sized for a laptop's CPU.

mrsearch train --config=smol --workdir=runs/smol --config.data.corpus=corpus.jsonl \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.steps = 10
    config.eval_every = 0
    config.checkpoint_every = 5
    config.data.eval_limit = 100
    config.questions_per_step = 8
    config.group_size = 4
    config.episodes = 2
    config.reward = "f1"  # so small a model seldom matches exactly, and a group of equal rewards teaches nothing
    config.context_tokens = 768
    config.agent.update(max_turns=2, turn_tokens=40, top_k=2, observation_tokens=256)
    config.prompts.update(
        question="Look it up with <search>query</search>, then reply with <answer>a few words</answer>.\n{question}",
        reflection="Check that, searching again if need be, and answer once more.",
    )
    config.sampling.temperature = 0.8
    config.warm_start.update(steps=40, batch_size=4, learning_rate=2e-4)
    config.optimizer.learning_rate = 1e-5
    config.engine.update(micro_batch_tokens=1024, remat=False)
    return config
