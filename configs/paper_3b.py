"""`paper_7b` with Qwen2.5-3B. Meant for v5e-16, v6e-16 or one H100 (docs/hardware.md).

mrsearch train --config=paper_3b --workdir=gs://BUCKET/paper_3b --config.search=http://HOST:8000/retrieve

`paper_3b:qwen3_5` trains Qwen3.5-4B-Base in its place, which needs more than one H100.
"""

from ml_collections import ConfigDict

from mrsearch_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("paper_7b")  # which says where the paper and its code differ, and which we follow
    config.model = "Qwen/Qwen2.5-3B"
    return config
