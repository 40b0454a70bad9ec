"""A small model laid out as Qwen2.5 base is published, in files of transformers 4's time, with the real vocabulary."""

import base64
import functools
import hashlib
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

ISOLATED = Path(sys.prefix, "isolated")  # what requirements-isolated.txt lists
_SHA256 = "b2b1b8dfb5cc5f024bafc373121c6aba3f66f9a5a0269e243470a1de16a33186"
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MARKERS = [f"{name}_{side}" for name in ("im", "object_ref", "box", "quad", "vision") for side in ("start", "end")]
SPECIAL = [f"<|{name}|>" for name in ("endoftext", *_MARKERS, "vision_pad", "image_pad", "video_pad")]
UNMARKED = ["<tool_call>", "</tool_call>", *(f"<|fim_{name}|>" for name in ("prefix", "middle", "suffix", "pad"))]
UNMARKED += ["<|repo_name|>", "<|file_sep|>"]
END_OF_TEXT, IM_END = 151643, 151645
# What the published template writes for a conversation without tools.
_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def _tokenizer_json():
    data = (ISOLATED / "dashscope/resources/qwen.tiktoken").read_bytes()
    assert hashlib.sha256(data).hexdigest() == _SHA256
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - set(shown)))}
    ranks = {
        base64.b64decode(token).decode("latin-1").translate(letters): int(rank)
        for token, rank in map(bytes.split, data.splitlines())
    }
    merges = []
    for token in ranks:  # a token's merge is the two parts that the earlier merges leave
        parts = list(token)
        while len(parts) > 2:
            order = [ranks.get(pair, len(ranks)) for pair in map(str.__add__, parts, parts[1:])]
            first = order.index(min(order))
            parts[first : first + 2] = [parts[first] + parts[first + 1]]
        if len(parts) == 2:
            merges.append(tuple(parts))
    tokenizer = Tokenizer(models.BPE(ranks, merges))
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_SPLIT), "isolated"), to_bytes])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in SPECIAL])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in UNMARKED])
    return tokenizer.to_str()


def save_qwen(folder, unavailable):
    if not ISOLATED.is_dir():
        unavailable(f"{ISOLATED} is absent: `make test` installs it")
    flags = dict.fromkeys(("lstrip", "normalized", "rstrip", "single_word"), False)
    added = enumerate(SPECIAL + UNMARKED, END_OF_TEXT)
    ends = {"bos_token_id": END_OF_TEXT, "eos_token_id": END_OF_TEXT}
    files = {
        "generation_config.json": ends | {"do_sample": False, "max_new_tokens": 2048},
        "tokenizer_config.json": {
            "added_tokens_decoder": {i: {"content": text, "special": text in SPECIAL, **flags} for i, text in added},
            **{"add_bos_token": False, "add_prefix_space": False, "additional_special_tokens": SPECIAL[1:]},
            **{"bos_token": None, "unk_token": None, "eos_token": SPECIAL[0], "pad_token": SPECIAL[0]},
            **{"chat_template": _TEMPLATE, "model_max_length": 131072, "tokenizer_class": "Qwen2Tokenizer"},
        },
        "config.json": {
            **{"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "transformers_version": "4.40.1", **ends},
            **{"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1},
            **{"num_hidden_layers": 1, "vocab_size": 151936, "tie_word_embeddings": True, "torch_dtype": "bfloat16"},
            **{"rope_theta": 1e6, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "hidden_act": "silu"},
            **{"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 36, "use_mrope": False},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "tokenizer.json").write_text(_tokenizer_json(), encoding="utf-8")

    layer = {"input_layernorm.weight": (16,), "post_attention_layernorm.weight": (16,)}
    layer |= {"mlp.gate_proj.weight": (32, 16), "mlp.up_proj.weight": (32, 16), "mlp.down_proj.weight": (16, 32)}
    layer |= {"self_attn.o_proj.weight": (16, 16)}
    for name, rows in (("q", 16), ("k", 8), ("v", 8)):
        layer |= {f"self_attn.{name}_proj.weight": (rows, 16), f"self_attn.{name}_proj.bias": (rows,)}
    shapes = {"embed_tokens.weight": (151936, 16), "norm.weight": (16,)}
    shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    weights = {f"model.{name}": ("norm" in name) + 0.3 * torch.randn(shape) for name, shape in shapes.items()}
    save_file({name: w.bfloat16() for name, w in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
