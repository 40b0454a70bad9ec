"""Small models, agents and runs that several test files share."""

import numpy as np
import torch
import transformers

from mrsearch_jax.config.fields import freeze
from mrsearch_jax.config.loading import make_config
from mrsearch_jax.engine.requests import Generate, UseTool
from mrsearch_jax.engine.stops import stop_table
from mrsearch_jax.pretrained.tiny import tiny_card
from mrsearch_jax.search import Hit
from mrsearch_jax.step.compiled_step import CompiledStep
from mrsearch_jax.step.parts import TracedParts
from mrsearch_jax.step.sampler import Sampler
from mrsearch_jax.workdir.models import Model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
torch.set_num_threads(1)  # the models are tiny, and idle threads spin against other test processes


# One delta net and one attention layer, each with several heads to a key head.
QWEN_3_5 = {"family": "qwen3_5_text", "head_dim": 16, "full_attention_interval": 2, "linear_key_head_dim": 8}
QWEN_3_5 |= {"linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}


def save_random_model(folder, family="qwen2", dtype=torch.float32, shard_size="1GB", vision=False, **changes):
    """Made and saved by transformers, with no bias at 0 and no norm at 1. With `vision`, it is nested in Qwen3.5's."""
    card = tiny_card([])
    shape = {
        "num_hidden_layers": 2,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 320,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "eos_token_id": card.tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | changes)
    if vision:
        nested = {"text_config": config.to_dict(), "vision_config": _VISION | {"out_hidden_size": config.hidden_size}}
        config = transformers.Qwen3_5Config(**nested, tie_word_embeddings=config.tie_word_embeddings)
    model = (transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM).from_config(
        config
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            adds_one = family.startswith("qwen3_5") and "linear_attn" not in name
            weight.normal_(1.0 if "norm" in name and not adds_one else 0.0, 0.2)
            # Some heads remember hundreds of tokens, and some a few. If they forgot faster still, the chunked and the
            # recurrent rule of transformers would differ from each other by 8e-5.
            if name.endswith("A_log"):
                weight += torch.linspace(-6, -1, len(weight))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    card.tokenizer.save_pretrained(folder)
    return str(folder)


def torch_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def make_config_for(folder, **fields):
    defaults = {"model": str(folder), "deterministic": True, "context_tokens": 256, "mesh": {"data": 1}}
    return freeze(make_config(defaults | fields))


def make_sampler(config, model, stops=()):
    """Every 16th token ends a turn, so that random models write turns of many lengths."""
    known = model.card.architecture.known_tokens
    table = stop_table([" "] * known, stops, range(0, known, 16))
    return Sampler(model.config, model.mesh, stops, table, is_recurrent=model.abstract.backend.is_recurrent)


def make_trainer(config):
    model = Model(config.model, config)
    parts = TracedParts(config, config.episodes * config.agent.max_turns)
    trainer = CompiledStep(make_sampler(config, model), model.abstract, parts)
    trainer.start_from(model.load())
    return trainer, model


def echo(arguments):
    return arguments


def toy_agent(prompt, rewards, seed, rebuild=False, tool=echo):
    """One or two turns an episode, with an observation after each. With `rebuild`, it forgets all but one episode."""
    rng = np.random.default_rng(seed)
    context, attempt = prompt, ()
    for episode, reward in enumerate(rewards):
        context = prompt + attempt if rebuild else context
        start = len(context)
        for turn in range(rng.integers(1, 3)):
            call = yield Generate(context, int(rng.choice([1, 9, 14])), episode=episode)
            call.anchor = str(turn)
            context += call.ids[: -1 if rng.random() < 0.3 else None]
            context += yield UseTool(tool, tuple(rng.integers(256, size=rng.integers(1, 20)).tolist()))
        call.reward = reward
        attempt = context[start:]


def toy_groups(rewards, **options):
    """Agents for rewards of shape [questions, G, N]. The first and last questions have the same prompt."""
    prompts = [tuple(np.random.default_rng(q).integers(256, size=20 + 7 * q).tolist()) for q in range(len(rewards))]
    prompts[-1] = prompts[0]
    return [
        [toy_agent(prompts[q], list(row), [q, g], **options) for g, row in enumerate(group)]
        for q, group in enumerate(rewards)
    ]


class Shelf:
    def __init__(self, title, *texts):
        self.hits = [Hit(str(index), title, text, 1.0) for index, text in enumerate(texts)]

    def search(self, queries, top_k):
        return [self.hits[:top_k] for _ in queries]
