"""A deep-research agent: Qwen3-4B thinks, searches and opens documents in 32,768 tokens. For v6e-32.

mrsearch train --config=long_context --workdir=gs://BUCKET/long --config.data.train=questions.jsonl \
    --config.data.corpus=browsecomp-plus-corpus --config.data.eval=browsecomp_plus_decrypted.jsonl
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "Qwen/Qwen3-4B"
    config.update(questions_per_step=64, group_size=8, episodes=2, context_tokens=32768)
    config.chat.thinking = True
    config.agent.update(calls="native", tools="search,open", unseen_passages=True)
    config.agent.update(max_turns=8, turn_tokens=2048, top_k=5, snippet_tokens=256, observation_tokens=1536)
    config.eval_sampling.update(temperature=0.6, top_p=0.95, top_k=20)  # Qwen3 repeats itself if it thinks greedily
    config.engine.update(page_tokens=128, prefill_tokens=0)
    config.engine.update(skip_blocks=True, mixed_passes=True, cache_kernel="ragged")
    return config
