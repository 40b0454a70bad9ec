"""A tiny model learns multi-hop search in a generated world. No download; measured in docs/results.md.

mrsearch train --config=demo --workdir=runs/demo
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "tiny"
    config.data.update(train="world:train", eval="world:test", corpus="world:corpus")
    config.deterministic = True
    config.steps = 40
    config.eval_every = 5
    config.checkpoint_every = 20
    config.questions_per_step = 16
    config.context_tokens = 256
    config.agent.update(turn_tokens=8, top_k=2, observation_tokens=32)
    # A model that starts from random weights cannot read instructions, so it gets none.
    config.prompts.update(
        question="{question}",
        reflection="?",
        invalid="!",
        observation="<information>{passages}</information>",
        passage=" {text}",
    )
    config.warm_start.update(steps=800, batch_size=16, learning_rate=5e-3)
    config.optimizer.learning_rate = 3e-4
    config.engine.update(slots=80, prefill_tokens=256, micro_batch_tokens=768, remat=False)
    return config
