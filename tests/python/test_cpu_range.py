"""The CPU kernels over each type's whole range. 4 heads make a narrow panel; 16 and 40, wide ones."""

import ml_dtypes
import numpy as np
import pytest
from support import (
    BF16,
    FORMATS,
    FP16,
    FP32,
    LATENT_FORMATS,
    assert_exactly,
    assert_lse,
    assert_same_bits,
    filled,
    normal,
)

import foveal
from foveal import reference

any_panel = pytest.mark.parametrize("heads", [4, 16, 40])
wide_types = pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
all_types = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)


def scaled(array, exponent):
    return np.ldexp(array.astype(float), exponent).astype(array.dtype)


def assert_right(q, k, v, **options):
    """The promised accuracy, but for the spacing of subnormals, and with no floor under small results."""
    out, lse = foveal.attention(q, k, v, **options)
    expected, expected_lse = reference.attention(q, k, v, **options)
    spacing = float(ml_dtypes.finfo(out.dtype).smallest_subnormal)
    error = np.maximum(np.abs(out.astype(float) - expected) - spacing, 0)
    limit = {BF16: 3e-3, FP16: 5e-4, FP32: 1e-5}[out.dtype]
    assert np.linalg.norm(error) <= limit * np.linalg.norm(expected)
    assert_lse(lse, expected_lse)


def random_call(rng, heads, dtype, keys=300):
    return [normal(rng, shape, dtype) for shape in [(1, 1, heads, 64), (1, keys, 1, 64), (1, keys, 1, 64)]]


@any_panel
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_lone_key_gives_back_every_value(rng, heads, dtype):
    v = rng.permutation(1 << 16).astype(np.uint16).view(dtype).reshape(-1, 1, 1, 64)
    out, _ = foveal.attention(filled(0, (len(v), 1, heads, 64), dtype), np.zeros_like(v), v)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(out.astype(FP32), np.broadcast_to(v.astype(FP32), out.shape))


@any_panel
@wide_types
@pytest.mark.parametrize("exponent", [-130, -124, -110, -70, -50, 100, 125])
@pytest.mark.parametrize("splits", [1, 3])
def test_values_of_any_size(rng, heads, dtype, exponent, splits):
    q, k, v = random_call(rng, heads, dtype)
    assert_right(q, k, scaled(np.abs(v), exponent), splits=splits)


@any_panel
def test_tiny_values_outlast_later_blocks_of_zeros(rng, heads):
    v = filled(0, (1, 512, 1, 64))
    v[0, 130] = 2.0**-120
    out, _ = foveal.attention(filled(0, (1, 1, heads, 64)), np.zeros_like(v), v, splits=1)
    assert_exactly(out, 2.0**-129)


@any_panel
@pytest.mark.parametrize("splits", [1, 3])
def test_the_mean_of_the_largest_fp32_values(rng, heads, splits):
    q, k, v = random_call(rng, heads, FP32)
    assert_right(q, k, np.full_like(v, np.finfo(FP32).max), splits=splits)


def test_merging_the_largest_fp32_values(rng):
    outs = [filled(np.finfo(FP32).max, (20, 3, 41), FP32)] * 4
    np.testing.assert_allclose(foveal.merge(outs, list(normal(rng, (4, 20, 3), FP32)))[0], outs[0], rtol=1e-6)


@any_panel
@pytest.mark.parametrize("size", [30000, 1e38, -1e38])
def test_huge_fp32_scores(heads, size):
    k = filled([np.where(np.arange(256) == 3, max(size, size / 2), min(size, 0))], (1, 256, 1, 128), FP32)
    assert_right(filled(abs(size), (1, 2, heads, 128), FP32), k, filled([range(256)], k.shape, FP32))


@any_panel
@wide_types
@pytest.mark.parametrize(
    ("of_q", "of_k"), [(-127, 124), (124, -127), (-60, 60), (-64, -60), (64, 60), (100, 20), (-126, 10)]
)
def test_ordinary_scores_from_extreme_factors(rng, heads, dtype, of_q, of_k):
    q, k, v = random_call(rng, heads, dtype)
    assert_right(scaled(q, of_q), scaled(k, of_k), v, scale=2.0 ** (-3 - of_q - of_k))


@wide_types
def test_a_row_in_fp64_honours_every_option(rng, dtype):
    q, k, v = (normal(rng, shape, dtype) for shape in [(2, 9, 6, 40), (2, 70, 2, 40), (2, 70, 2, 40)])
    options = {"window": (50, 2), "softcap": 2.0, "dropout": 0.3, "seed": 5}
    options |= {"alibi_slopes": np.linspace(0, 0.1, 6, dtype=FP32), "sink": normal(rng, 6, FP32)}
    assert_right(q, k, scaled(np.abs(v), 125), **options)


@any_panel
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_long_tail_of_equal_weights_is_not_rounded(heads, dtype):
    """The tail's weight lies halfway between two bf16 numbers."""
    keys, weight = 1 << 18, 2.0**-26 * (1 + 2.0**-8)
    k, v = filled(0, (1, keys, 1, 16), dtype), filled(1, (1, keys, 1, 16), dtype)
    k[0, 0, 0, 0], v[0, 0] = 1, 0
    assert_right(filled(1, (1, 1, heads, 16), dtype), k, v, scale=-np.log(weight), splits=1)


def test_a_head_of_tiny_values_changes_no_other_heads_bits(rng):
    q, k, v = normal(rng, (1, 1, 32, 64)), normal(rng, (1, 300, 2, 64)), normal(rng, (1, 300, 2, 64))
    before = foveal.attention(q, k, v, batch_invariant=True)
    v[0, 7, 0] = 1e-39
    after = foveal.attention(q, k, v, batch_invariant=True)
    assert_same_bits([each[:, :, 16:] for each in after], [each[:, :, 16:] for each in before])


@pytest.mark.parametrize("heads", [1, 3, 8, 9, 20, 48])
@all_types
def test_padded_heads_leave_an_infinite_score_infinite(heads, dtype):
    q, k = filled(1, (1, heads, 128), dtype), filled(1, (70, 128), dtype)
    k[33, 5] = np.inf
    scores = foveal.index_scores(q, k, np.ones((1, heads), FP32))
    assert_exactly(scores, np.where(np.arange(70) == 33, np.inf, 128 * heads))


@any_panel
@pytest.mark.parametrize(("of_q", "of_k"), [(-130, 120), (120, -130), (-66, -66), (0, -128)])
def test_index_scores_of_subnormals(rng, heads, of_q, of_k):
    q, k = (rng.integers(-1, 2, shape).astype(BF16) for shape in [(3, heads, 64), (200, 64)])
    q, k, weights = scaled(q, of_q), scaled(k, of_k), np.full((3, heads), 2.0**40, FP32)
    assert_exactly(foveal.index_scores(q, k, weights), reference.index_scores(q, k, weights))


def test_a_tiny_key_or_query_changes_no_other_scores_bits(rng):
    q, k, weights = normal(rng, (3, 32, 64)), normal(rng, (200, 64)), normal(rng, (3, 32), FP32)
    before = foveal.index_scores(q, k, weights)
    q[0, 0, 0] = k[0, 0] = 1e-39
    assert_same_bits([foveal.index_scores(q, k, weights)[1:, 1:]], [before[1:, 1:]])


@any_panel
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("kv_format", LATENT_FORMATS)
def test_packed_rows_of_any_bytes(rng, heads, dtype, kv_format):
    """Every scale and code, NaN among them. Each token lists one row, and gets it back."""
    cache = rng.integers(0, 256, (64, 2, FORMATS[kv_format].token_bytes), np.uint8)
    cache[:48] = np.where(cache[:48] & 0x7F == 0x7F, 1, cache[:48])
    slots = np.arange(128, dtype=np.int32)
    with np.errstate(all="ignore"):
        rows = reference.read_cache(cache, slots, kv_format=kv_format, dtype=dtype)
    read = foveal.read_cache(cache, slots, kv_format=kv_format, dtype=dtype)
    np.testing.assert_array_equal(read.astype(float), rows)
    q = filled(0, (128, heads, rows.shape[-1]), dtype)
    out = foveal.sparse_attention(q, cache, slots[:, None], kv_format=kv_format)[0]
    expected = np.where(np.isfinite(rows).all(-1, keepdims=True), rows[:, :512], np.nan)
    np.testing.assert_array_equal(out.astype(float), np.broadcast_to(expected[:, None], out.shape))
