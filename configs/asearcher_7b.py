"""The paper's long-horizon run: Qwen2.5-7B on ASearcher. Meant for v5p-32 (docs/tpu.md).

mrsearch train --config=asearcher_7b --workdir=gs://BUCKET/asearcher_7b --config.search=http://HOST:8000/retrieve
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("paper_7b")  # which says where the paper and its code differ, and which we follow
    config.data.update(train="tfds:mrsearch_asearcher:train", eval="tfds:mrsearch_asearcher:test")
    config.update(questions_per_step=64, context_tokens=16384)
    config.agent.max_turns = 5  # as the code: the answer is one of them; the paper speaks of 5 searches
    return config
