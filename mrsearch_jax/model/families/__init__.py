"""The families of models. To add one, write its file here, and list it below. smollm3.py is a short example."""

from mrsearch_jax.model.architecture import Architecture
from mrsearch_jax.model.families.llama import Llama
from mrsearch_jax.model.families.qwen2 import Qwen2
from mrsearch_jax.model.families.qwen3 import Qwen3
from mrsearch_jax.model.families.qwen3_5 import Qwen35
from mrsearch_jax.model.families.smollm3 import SmolLM3

FAMILIES: tuple[type[Architecture], ...] = (Qwen2, Qwen3, Qwen35, Llama, SmolLM3)
