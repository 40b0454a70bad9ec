"""Every implementation of attention against the obvious one. A CPU interprets the kernels."""

import functools
import math
import mmap
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mrsearch_jax.model.attention import PagePlan, tpu
from mrsearch_jax.model.attention.gpu import for_gpu
from mrsearch_jax.model.attention.plain import PlainAttention
from mrsearch_jax.model.attention.tpu import PagedAttention, RaggedAttention, SplashAttention
from mrsearch_jax.model.sharding import make_mesh
from mrsearch_jax.perf.kernel_checks import interpreting

H100 = (9, 0)
L4 = (8, 9)
SCALE = 0.17  # not the usual one, which an implementation must not assume
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}  # of the largest value

# Each sequence is given as its first position, which is also the number of tokens that it shares, and its length.
FORESTS = [[(0, 300), (100, 200), (150, 151), (1, 112)], [(0, 128), (128, 256), (128, 257), (0, 64), (63, 126)]]
SEGMENTS = [[(0, 128), (0, 256), (0, 256)], [(0, 100), (0, 1), (0, 200), (0, 256), *[(0, 1)] * 83]]
EXTREMES = [[(0, 512)], [(0, 1)] * 512]


def assert_close(actual, expected, dtype):
    expected = np.float32(expected)
    np.testing.assert_allclose(np.float32(actual), expected, atol=TOLERANCES[dtype] * abs(expected).max())


def positions_of(rows):
    return np.array([np.concatenate([np.arange(*sequence) for sequence in row]) for row in rows], np.int32)


def visible(positions):
    mask = np.zeros((*positions.shape, positions.shape[1]), bool)
    for row, depths in enumerate(positions):
        path = []
        for place, depth in enumerate(depths):
            path = [*path[:depth], place]
            mask[row, place, path] = True
    return mask


def obvious_attention(mask, q, k, v):
    return jax.nn.dot_product_attention(*map(jnp.float32, (q, k, v)), mask=mask[:, None], scale=SCALE)


def over_rows(attention, positions, q, k, v):
    return attention.over_rows(attention.plan_rows(positions), q, k, v, SCALE)


def gpu_case(card, width, dtype, *rest):
    return pytest.param(for_gpu(card, width, dtype, True), width, dtype, *rest, id=f"gpu {card} {width} {dtype}")


@pytest.mark.parametrize(
    ("attention", "width", "dtype", "rows"),
    [
        (PlainAttention(), 8, "float32", EXTREMES),
        (PlainAttention(), 24, "float32", FORESTS),
        (PlainAttention(), 8, "float32", [[(0, 900), (300, 600), (10, 346)], [(0, 255), (0, 1281)]]),
        (PlainAttention("gpu"), 8, "float32", [[(0, 700), (300, 624)], [(0, 512), (0, 512)]]),
        (SplashAttention(longest_segment=256, interpret=True), 256, "float32", SEGMENTS),
        (SplashAttention(longest_segment=256, skip_blocks=True, interpret=True), 128, "float32", SEGMENTS),
        gpu_case(H100, 64, "float32", FORESTS),
        gpu_case(H100, 128, "bfloat16", FORESTS),
        gpu_case(H100, 256, "bfloat16", EXTREMES),
        gpu_case(L4, 128, "bfloat16", SEGMENTS),
    ],
)
def test_rows_have_the_obvious_values_and_gradients(attention, width, dtype, rows):
    positions = positions_of(rows)
    rng = np.random.default_rng(0)
    *qkv, d_out = (jnp.asarray(rng.normal(size=(*positions.shape, heads, width)), dtype) for heads in (6, 2, 2, 6))

    @jax.jit(static_argnums=0)
    def with_gradients(function, rows, d_out, *qkv):
        out, backward = jax.vjp(functools.partial(function, rows), *qkv)
        return out, *backward(d_out.astype(out.dtype))

    with jax.set_mesh(make_mesh(2, 2)):
        ours = with_gradients(functools.partial(over_rows, attention), positions, d_out, *qkv)
    obvious = with_gradients(obvious_attention, visible(positions), d_out, *qkv)
    for actual, expected in zip(ours, obvious, strict=True):
        assert_close(actual, expected, dtype)


@pytest.mark.parametrize(
    ("attention", "skips"),
    [
        (PlainAttention(), True),
        (for_gpu(H100, 128, "bfloat16", True), True),
        (SplashAttention(skip_blocks=True, interpret=True), True),  # if this fails, JAX has changed its private tables
        (SplashAttention(interpret=True), False),
    ],
)
def test_the_blocks_of_other_sequences_are_really_skipped(attention, skips):
    """A block of NaNs would poison the result if it were computed and then masked."""
    positions = np.r_[:128, :256][None]
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 384, 1, 128)).astype(np.float32)
    v[:, :128] = np.nan
    with jax.set_mesh(make_mesh(1, 1)):
        out = jax.jit(functools.partial(over_rows, attention))(positions, q, k, v)
    assert np.isfinite(out[:, 128:]).all() == skips


def test_splash_attention_with_unknown_tables_is_left_as_it_is():
    changed = SimpleNamespace(fwd_mask_info=())
    assert tpu._skipping_other_segments(changed, np.arange(256), 128) is changed


def obvious_reading(q_THE, k_TKE, v_TKE, positions_T):
    mask = np.arange(len(k_TKE)) <= positions_T[:, None]
    return jax.nn.dot_product_attention(*map(np.float32, (q_THE, k_TKE, v_TKE)), mask=mask, scale=SCALE)


@pytest.mark.parametrize(
    ("attention", "width", "dtype", "group", "kv_heads", "page_tokens"),
    [
        (PlainAttention(), 16, "float32", 2, 2, 16),
        (PlainAttention("gpu"), 16, "float32", 2, 2, 64),
        # The paged kernel lays groups of 7 and of 8 out differently. Heads of 64 are stored in pairs.
        (PagedAttention(cache_block=512, interpret=True), 128, "bfloat16", 7, 1, 128),
        (PagedAttention(cache_block=512, interpret=True), 256, "bfloat16", 8, 1, 128),
        (PagedAttention(kv_heads=3, interpret=True), 64, "bfloat16", 2, 3, 128),
        (RaggedAttention(kv_heads=2, cache_block=512, interpret=True), 64, "bfloat16", 2, 2, 64),
        (RaggedAttention(cache_block=512, interpret=True), 256, "bfloat16", 2, 1, 64),
        gpu_case(H100, 64, "float32", 7, 2, 4),
        gpu_case(H100, 128, "bfloat16", 8, 2, 128),
        gpu_case(L4, 256, "bfloat16", 1, 3, 16),
    ],
)
def test_a_mixed_pass_over_pages_has_the_obvious_values(attention, width, dtype, group, kv_heads, page_tokens):
    """Three sequences of ragged lengths share their first page, in the second layer of a pool.

    One pass prefills the end of each, in a tile that is short, and decodes the token after that, beside idle places.
    """
    rng = np.random.default_rng(0)
    lengths = [640, 513, 140]
    pages = 3 * 640 // page_tokens
    tables = rng.permutation(pages).reshape(3, -1).astype(np.int32)
    tables[:, 0] = tables[0, 0]
    q, k, v = (rng.normal(size=(3, 640, heads, width)).astype(dtype) for heads in (group * kv_heads, *[kv_heads] * 2))
    k[:, :page_tokens] = k[0, :page_tokens]
    v[:, :page_tokens] = v[0, :page_tokens]

    def tiles(*runs, size):
        """Returns the sequence and the positions of each tile. None is an idle one."""
        runs = [run or (0, 0, 0) for run in runs]
        positions = [np.r_[start:end, [-1] * (size - end + start)] for _, start, end in runs]
        return np.array([run[0] for run in runs]), np.array(positions, np.int32)

    cached = tiles((0, 0, 628), (1, page_tokens, 501), (2, page_tokens, 128), size=640)
    prefilled = tiles((0, 628, 639), None, (1, 501, 512), (2, 128, 139), size=16)
    decoded = tiles(None, *((n, length - 1, length) for n, length in enumerate(lengths)), size=1)

    def plan(owners, positions):
        return jax.jit(attention.plan_pages, static_argnums=2)(positions[None], tables[owners][None], page_tokens)

    def tokens_of(x, *groups):
        return np.concatenate([x[owners[:, None], positions].reshape(-1, *x.shape[2:]) for owners, positions in groups])

    def run(plans, qkv, places, old_k, old_v):
        pool = attention.new_pool(2 * pages, page_tokens, kv_heads, width, dtype)
        pool = attention.write(pool, pages, places, old_k, old_v)
        return attention.over_pages(plans, pool, pages, *qkv, SCALE)[0][0]

    with jax.set_mesh(make_mesh(1, 1)), interpreting(attention):
        qkv = [tokens_of(x, prefilled, decoded)[None] for x in (q, k, v)]
        old = (plan(*cached).writes[0], tokens_of(k, cached), tokens_of(v, cached))
        out = np.float32(jax.jit(run)([plan(*prefilled), plan(*decoded)], qkv, *old))
    expected = np.stack([obvious_reading(q[n], k[n], v[n], np.arange(640)) for n in range(3)])
    is_real = np.concatenate([prefilled[1].ravel(), decoded[1].ravel()]) >= 0
    assert np.isfinite(out).all()
    assert_close(out[is_real], tokens_of(expected, prefilled, decoded)[is_real], dtype)


def test_the_gpu_kernel_reads_pages_whose_offsets_pass_2_to_the_31():
    """The pool has 4.3 GB, of which only a few pages are ever touched. In bfloat16, a CPU would copy all of it."""
    shape = (2**16 + 8, 128, 2, 128)
    pool = np.frombuffer(mmap.mmap(-1, 2 * math.prod(shape)), np.float16).reshape(shape)
    table = np.int32([2**16 + 7, 3, 2**16 - 1, 2**16])
    rng = np.random.default_rng(0)
    pool[table] = rng.normal(size=(4, *shape[1:]))
    q = rng.normal(size=(1, 8, 128)).astype(np.float16)
    plan = PagePlan(np.int32([[500]]), table[None], None, None)
    read = jax.jit(for_gpu(H100, 128, "bfloat16", True).read, static_argnums=4)
    out = read(jax.dlpack.from_dlpack(pool), 0, plan, q, SCALE)
    tokens = pool[table].reshape(-1, 2, 128)
    assert_close(out, obvious_reading(q, tokens[:, :1], tokens[:, 1:], plan.positions[0]), "bfloat16")
