"""Which kernels each device gets, and the whole decoder through them."""

import importlib.util
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from mrsearch_jax import load_config
from mrsearch_jax.model.cache import CachedDecoder, Tiles
from mrsearch_jax.model.decoder import Decoder
from mrsearch_jax.model.families.qwen2 import Qwen2
from mrsearch_jax.model.kernels import Backend, Target, choose_backend
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.perf.kernel_checks import interpreting

TPU = Target("tpu", interpret=True)
T4 = Target("gpu", (7, 5))
H100 = Target("gpu", (9, 0), interpret=True)


def small_architecture(heads, kv_heads, head_width):
    return Qwen2(2, 32, 32, heads, kv_heads, head_width, 256, 256, tied_head=True, rope_theta=1e4)


def backend_for(target, architecture, model_axis=1, **fields):
    return choose_backend(target, architecture, model_axis, load_config("kaggle", {"engine.slots": 64} | fields))


@pytest.mark.parametrize(
    ("target", "heads", "fields", "chosen"),
    [
        (Target(), (2, 128), {}, "PlainAttention"),
        (T4, (2, 128), {}, "PlainAttention"),
        (Target("gpu"), (2, 128), {}, "PlainAttention"),  # not NVIDIA's
        *((H100, (2, width), {}, "GpuAttention") for width in (64, 128, 256)),
        (Target("gpu", (8, 0)), (2, 128), {"deterministic": True, "dtype": "float32"}, "GpuAttention"),
        (H100, (2, 96), {}, "PlainAttention"),
        (H100, (2, 128), {"engine.kernels": False}, "PlainAttention"),
        *((TPU, (2, width), {}, "PagedAttention") for width in (64, 128, 256)),
        (TPU, (2, 16), {}, "PlainAttention"),
        (TPU, (2, 128), {"dtype": "float32"}, "SplashAttention"),
        (TPU, (2, 128), {"engine.page_tokens": 8}, "SplashAttention"),
        (TPU, (2, 128), {"engine.slots": 4096}, "SplashAttention"),
        (TPU, (2, 128), {"engine.cache_kernel": "ragged"}, "RaggedAttention"),
        (TPU, (3, 128), {"engine.cache_kernel": "ragged"}, "PagedAttention"),
    ],
)
def test_each_device_gets_the_kernels_that_can_take_its_shapes(target, heads, fields, chosen):
    assert type(backend_for(target, small_architecture(6, *heads), **fields).attention).__name__ == chosen


def test_a_jax_without_triton_runs_plain_attention(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if "triton" in name else find_spec(name))
    assert type(backend_for(H100, small_architecture(2, 2, 128)).attention).__name__ == "PlainAttention"


@pytest.mark.parametrize(
    ("capability", "dtype"), [("7.0", "float32"), ("7.5", "float32"), ("8.0", "bfloat16"), ("10.0", "bfloat16")]
)
def test_auto_is_a_type_that_the_card_can_multiply_in(capability, dtype):
    target = Target.of(SimpleNamespace(platform="gpu", compute_capability=capability))
    assert (target.compute_dtype("auto"), target.compute_dtype("bfloat16")) == (dtype, "bfloat16")


def cached_states(decoder, tokens_BT):
    """Prefills all but the last two tokens. The next is decoded in the same pass, and the last in a pass of its own."""
    B, T = tokens_BT.shape
    model = CachedDecoder(decoder)

    def tiles(positions):
        positions = np.broadcast_to(positions, (B, *np.shape(positions))).astype(np.int32)
        tokens = tokens_BT[np.arange(B)[:, None, None], positions]
        return Tiles(tokens, positions, np.tile(np.int32([2, 1]), (B, positions.shape[1], 1)))

    prompt = tiles(np.r_[: T - 2, [-1] * (50 - T)].reshape(3, 16))
    cache, first = model.one_pass(model.empty_cache(3, 16), prompt, tiles([[-1], [T - 2]]))
    _, second = model.one_pass(cache, tiles([[T - 1], [-1]]))
    return jnp.concatenate([first[:, 1], second[:, 0]], axis=1)


@pytest.mark.parametrize(
    ("target", "heads", "mesh", "fields"),
    [
        (TPU, (2, 1, 128), (2, 2), {"dtype": "float32"}),
        (TPU, (4, 2, 64), (1, 1), {}),
        (TPU, (4, 2, 128), (1, 1), {"engine.cache_kernel": "ragged"}),
        (H100, (4, 1, 64), (2, 2), {"dtype": "float32"}),
    ],
)
def test_sampling_matches_the_full_forward_pass(target, heads, mesh, fields):
    architecture = small_architecture(*heads)
    backend = backend_for(target, architecture, mesh[1], **fields)
    dtype = fields.get("dtype", "bfloat16")
    tokens = np.random.default_rng(0).integers(256, size=(mesh[0], 28))

    def decoder(backend):
        rng = np.random.default_rng(0)
        shapes = jax.eval_shape(lambda: Decoder(architecture, dtype, nnx.Rngs(0), backend))
        return jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape) * 0.2), shapes)

    with jax.set_mesh(make_mesh(*mesh)):
        full = jax.jit(lambda model: model(tokens, np.broadcast_to(np.arange(28), tokens.shape)))
        expected = np.float32(full(decoder(Backend())))[:, -2:]
        with interpreting(backend.attention):
            actual = np.float32(jax.jit(lambda model: cached_states(model, tokens))(decoder(backend)))
    np.testing.assert_allclose(actual, expected, atol=(1e-5 if dtype == "float32" else 3e-2) * abs(expected).max())


@pytest.mark.parametrize("target", [T4, H100], ids=["plain", "kernels"])
@pytest.mark.parametrize("rank", [0, 8])
def test_without_remat_a_layer_saves_no_scores_and_no_adapter_outputs(target, rank):
    architecture = Qwen2(3, 128, 512, 4, 2, 64, 64, 64, tied_head=True, rope_theta=1e4)
    ids = np.zeros((1, 4096), np.int32)

    def pullback():
        model = Decoder(architecture, "bfloat16", nnx.Rngs(0), backend_for(target, architecture))
        model = model.with_adapters(rank, 1.0, nnx.Rngs(0)) if rank else model
        return jax.vjp(lambda part: model.with_trainable(part)(ids, ids, remat=False), model.trainable)[1]

    with jax.set_mesh(make_mesh(1, 1)):
        saved = sum(x.size for x in jax.tree.leaves(jax.eval_shape(pullback)) if x.shape[:1] == (3,))
    # The layer's input, and the outputs of q, k, v, attention, its projection, gate and up. Scores would add 4 x 4,096.
    needed = 128 + 256 + 128 + 128 + 256 + 128 + 512 + 512
    assert needed <= saved / (3 * 4096) < 1.1 * needed
