"""The shapes of well-known models, and of any other from its config.json alone."""

import json

from mrsearch_jax.errors import UserError
from mrsearch_jax.model.architecture import Architecture, check_supported
from mrsearch_jax.runtime import hub
from mrsearch_jax.runtime.paths import expand_home

# layers, width, MLP width, heads, key heads, head width, vocabulary, tied head
_QWEN_2_5 = {
    "0.5B": (24, 896, 4864, 14, 2, 64, 151_936, True),
    "1.5B": (28, 1536, 8960, 12, 2, 128, 151_936, True),
    "3B": (36, 2048, 11008, 16, 2, 128, 151_936, True),
    "7B": (28, 3584, 18944, 28, 4, 128, 152_064, False),
    "14B": (48, 5120, 13824, 40, 8, 128, 152_064, False),
    "32B": (64, 5120, 27648, 40, 8, 128, 152_064, False),
}
_QWEN_3_4B = (36, 2560, 9728, 32, 8, 128, 151_936, True)


def _qwen(shape: tuple, qwen3: bool) -> Architecture:
    *sizes, tied = shape
    return Architecture(  # type: ignore[misc]
        *sizes,
        known_tokens=151_669 if qwen3 else 151_665,
        qkv_bias=not qwen3,
        qk_norm=qwen3,
        tied_head=tied,
        rope_theta=1e6,
        norm_epsilon=1e-6,
    )


# Good for sizes only: a run reads the model's own files.
SHIPPED = {
    **{
        f"Qwen/Qwen2.5-{size}{end}": _qwen(shape, False)
        for size, shape in _QWEN_2_5.items()
        for end in ("", "-Instruct")
    },
    **{f"Qwen/Qwen3-4B{end}": _qwen(_QWEN_3_4B, True) for end in ("", "-Base", "-Instruct-2507", "-Thinking-2507")},
    "HuggingFaceTB/SmolLM2-135M-Instruct": Architecture(
        30, 576, 1536, 9, 3, 64, 49152, 49152, False, False, True, 1e5, 1e-5
    ),
}


def read_shapes(model: str) -> Architecture:
    """Returns the shapes of a folder, a shipped model or a hub id. It reads no tokenizer, so spare rows may count."""
    folder = expand_home(model)
    if model in SHIPPED and not folder.is_dir():
        return SHIPPED[model]
    from transformers import AutoConfig

    if not folder.is_dir():
        folder = hub.download(model, ["config.json"])
    try:
        check_supported(json.loads((folder / "config.json").read_bytes()))
        config = AutoConfig.from_pretrained(folder).to_dict()
        return Architecture.from_hugging_face(config, config["vocab_size"])
    except Exception as error:  # transformers raises many kinds
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot read the config.json of model {model!r}: {reason}") from error


def layer_matrices(a: Architecture) -> list[tuple[int, int]]:
    """Returns the two sizes of each matrix in a layer."""
    queries = a.heads * a.head_width
    keys = a.kv_heads * a.head_width
    return [(a.width, queries)] * 2 + [(a.width, keys)] * 2 + [(a.width, a.mlp_width)] * 3


def matrix_parameters(a: Architecture) -> int:
    """Returns the number of weights in the matrices of all layers."""
    return a.layers * sum(rows * columns for rows, columns in layer_matrices(a))


def adapter_parameters(a: Architecture, rank: int) -> int:
    """Returns the number of weights in LoRA adapters of that rank."""
    return rank * a.layers * sum(rows + columns for rows, columns in layer_matrices(a))


def parameter_count(a: Architecture) -> int:
    vectors = 2 * a.width + a.qkv_bias * (a.heads + 2 * a.kv_heads) * a.head_width + a.qk_norm * 2 * a.head_width
    embeddings = (1 if a.tied_head else 2) * a.vocabulary * a.width
    return matrix_parameters(a) + a.layers * vectors + a.width + embeddings


def forward_operations(a: Architecture) -> tuple[int, int]:
    """Returns the FLOPs of one token's matmuls with weights: in the layers, and in the head."""
    return 2 * matrix_parameters(a), 2 * a.width * a.vocabulary
