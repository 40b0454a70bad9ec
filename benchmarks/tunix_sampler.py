"""Generation by Tunix's sampler on a CPU, on a single-turn workload of `mrsearch bench`.

Tunix gets the least work that its settings allow: one batch, a cache of exactly the rollouts' length, no top-k or
top-p cut, and no log-probabilities. `sample` is the prefill and decoding of a second call, and `compile` is how much
longer the first call took.

    pip install -r benchmarks/requirements-tunix.txt     # in a virtual environment of its own
    python benchmarks/tunix_sampler.py [workload.json]     # the last line is JSON
"""

import json
import os
import resource
import sys
import time
from importlib.metadata import version
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", HF_HUB_DISABLE_TELEMETRY="1", NO_GCE_CHECK="true")  # read on import

import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from tunix.generate.sampler import CacheConfig, Sampler
from tunix.models.qwen2.model import ModelConfig, Qwen2
from tunix.models.qwen2.params import create_model_from_safe_tensors


class Numerals:
    """A tokenizer whose text is the token ids, and whose end and padding can never be sampled."""

    def encode(self, text: str) -> list[int]:
        return [int(word) for word in text.split()]

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))

    def bos_id(self) -> None:
        return None

    def eos_id(self) -> int:
        return -1

    def pad_id(self) -> int:
        return -2


def load(name: str, dtype: jnp.dtype) -> Qwen2:
    """A Llama checkpoint as a Qwen2 with zero biases, because Tunix's Llama 3 class ignores `rope_theta`."""
    folder = snapshot_download(name, allow_patterns=["config.json", "model*.safetensors"])
    card = json.loads(Path(folder, "config.json").read_text())
    config = ModelConfig(
        num_layers=card["num_hidden_layers"],
        vocab_size=card["vocab_size"],
        embed_dim=card["hidden_size"],
        hidden_dim=card["intermediate_size"],
        num_heads=card["num_attention_heads"],
        head_dim=card["hidden_size"] // card["num_attention_heads"],
        num_kv_heads=card["num_key_value_heads"],
        rope_theta=card["rope_theta"],
        norm_eps=card["rms_norm_eps"],
        use_tied_embedding=card["tie_word_embeddings"],
        dtype=dtype,
        param_dtype=dtype,
    )
    model = create_model_from_safe_tensors(folder, config, dtype=dtype, mode="original")  # allows missing tensors
    if card["model_type"] == "llama":
        for layer in model.layers:
            for bias in (layer.attn.q_bias, layer.attn.k_bias, layer.attn.v_bias):
                bias.set_value(jnp.zeros(bias.shape, dtype))
    return model


def main(path: Path) -> None:
    workload = json.loads(path.read_text())
    groups = workload["groups"]
    rollouts = [rollout for group in groups for rollout in group["rollouts"]]
    prompt, generate = groups[0]["prompt"], rollouts[0]["turns"][0]["generate"]
    if any(g["prompt"] != prompt for g in groups) or any(
        r["turns"] != [{"episode": 0, "generate": generate, "append": 0}] for r in rollouts
    ):
        sys.exit(f"{path} needs rollouts of one turn with equal lengths and nothing appended")

    model, tokenizer = load(workload["model"], jnp.dtype(workload["dtype"])), Numerals()
    config = model.config
    cache = CacheConfig(prompt + generate, config.num_layers, config.num_kv_heads, config.head_dim)
    sampler = Sampler(model, tokenizer, cache)
    questions = np.random.default_rng(0).integers(config.vocab_size, size=(len(groups), prompt))
    prompts = questions.repeat([len(group["rollouts"]) for group in groups], axis=0)
    texts = [tokenizer.decode(row) for row in prompts.tolist()]

    seconds = []
    for seed in range(2):
        start = time.perf_counter()
        # Without a top_p it would be greedy. It returns arrays on the host, so nothing is left running.
        output = sampler(texts, generate, max_prompt_length=prompt, temperature=1.0, top_p=1.0, seed=seed)
        seconds.append(time.perf_counter() - start)

    lengths = [len(row) for row in output.tokens]
    if not np.array_equal(output.padded_prompt_tokens, prompts) or lengths != [generate] * len(rollouts):
        sys.exit(f"Tunix read {output.padded_prompt_tokens.size} tokens and sampled {sum(lengths)}: not the workload")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result = {
        "versions": {name: version(name) for name in ("google-tunix", "flax", "jax")},
        "prompt_tokens": prompts.size,
        "sampled_tokens": sum(lengths),
        "sample": round(seconds[1], 2),
        "compile": round(seconds[0] - seconds[1], 2),
        "seconds_per_token": round(seconds[1] / sum(lengths), 5),
        "peak_gb": round(peak / 1e9, 2),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("single_turn.json"))
