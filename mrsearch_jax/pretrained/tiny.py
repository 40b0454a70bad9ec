"""A Qwen2.5-architecture model small enough to train from nothing in minutes."""

from collections.abc import Iterable
from typing import Any

from mrsearch_jax.pretrained.hugging_face import ModelCard

_CHAT_ML = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"  # so small a model can use no description
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_card(words: Iterable[str], **changes: Any) -> ModelCard:
    """Returns the tiny model's card. Its tokenizer has a token for every byte, and one for each of `words`."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Config, Qwen2Tokenizer

    vocabulary = {char: index for index, char in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template=_CHAT_ML)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_tokens(["user\n", "assistant\n", *words])
    shape = {
        "architectures": ["Qwen2ForCausalLM"],
        "num_hidden_layers": 3,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": -(-len(tokenizer) // 64) * 64,
        "tie_word_embeddings": True,
        "eos_token_id": tokenizer.eos_token_id,
    }
    return ModelCard(Qwen2Config(**shape | changes), tokenizer, {})
