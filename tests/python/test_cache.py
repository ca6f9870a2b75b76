"""Cache formats: against bytes built by hand from the documented layouts, and through `write_cache`."""

import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    FORMATS,
    FP16,
    FP32,
    INT_MAX,
    INT_MIN,
    LATENT_FORMATS,
    assert_exactly,
    cache_rows,
    fetch,
    ints,
    normal,
    pack,
    paginate,
    poisoned,
    put,
    relaid,
    run,
)

import foveal
from foveal import reference


def e4m3_value(code):
    exponent, mantissa = code >> 3 & 15, code & 7
    return (
        (1 - 2 * (code >> 7))
        * np.where(exponent == 0, mantissa / 8, (1 + mantissa / 8) / 2)
        * 2.0 ** (exponent - 6)
    )


def e2m1_value(code):
    return (1 - 2 * (code >> 3)) * np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[code & 7]


def by_hand(rng, kv_format, tokens, exponents):
    """Each token's bytes and its fp32 values: every code but NaN, and scales with these binary exponents."""
    layout = FORMATS[kv_format]
    groups = (tokens, layout.scales)
    if layout.is_fp4:
        codes, stored = rng.integers(0, 16, (tokens, 512)), rng.integers(0, 127, groups)
        values, scales = e2m1_value(codes), e4m3_value(stored)
    else:
        codes = rng.integers(0, 127, (tokens, layout.codes)) + 128 * rng.integers(
            0, 2, (tokens, layout.codes)
        )
        values, powers = e4m3_value(codes), rng.choice(exponents, groups)
        if layout.scale_type == "fp32":
            stored = scales = (rng.uniform(1, 2, groups) * 2.0**powers).astype(FP32)
        else:
            stored, scales = powers + 127, 2.0**powers
    tail = normal(rng, (tokens, 64))
    values = (values * np.repeat(scales, layout.codes // layout.scales, axis=1)).astype(FP32)
    return pack(kv_format, codes, stored, tail), np.hstack([values, tail.astype(FP32)])[:, : layout.width]


# Scales of 256 and more, and tiny ones, break decoders that fold a constant into the scale.
EXPONENTS = {BF16: [-100, -30, -9, -1, 0, 7, 8, 9, 20, 90], FP16: [-26, -18, -15, -9, -1, 0, 5]}
EXPONENTS[FP32] = EXPONENTS[BF16]


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    ("page_size", "layout"), [(64, "contiguous"), (2, "padded_pages"), (1, "contiguous"), (4, "odd_pages")]
)
@pytest.mark.parametrize("kv_format", FORMATS)
def test_reading_bytes_built_by_hand(device, rng, kv_format, page_size, layout, dtype):
    rows, values = by_hand(rng, kv_format, 128, EXPONENTS[dtype])
    cache, slots = relaid(paginate(rows, page_size, kv_format), layout), rng.permutation(128)
    options = {"kv_format": kv_format, "dtype": dtype}
    result = run(device, foveal.read_cache, cache, slots, **options)
    assert result.dtype == dtype
    assert_exactly(result, values[slots].astype(dtype))
    assert_exactly(reference.read_cache(cache, slots, **options), values[slots].astype(dtype), "reference")


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("kv_format", LATENT_FORMATS)
def test_attention_decodes_bytes_built_by_hand(device, rng, kv_format, heads, dtype):
    """With one key a token, the output is that key's value."""
    rows, values = by_hand(rng, kv_format, 16, EXPONENTS[dtype])
    cache = relaid(paginate(rows, 2, kv_format), "padded_pages")
    q, indices = np.zeros((16, heads, values.shape[1]), dtype), np.full((16, 16), -1, np.int32)
    np.fill_diagonal(indices, range(16))
    out, _, _ = run(device, foveal.sparse_attention, q, cache, indices, kv_format=kv_format)
    assert_exactly(out, values[:, None, :512].astype(dtype), "out")


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("kv_format", ["v32_fp8", "v4_fp8", "v41_fp8"])
def test_small_codes_under_a_scale_that_fp16_cannot_hold(device, kv_format, heads):
    layout = FORMATS[kv_format]
    codes = np.arange(layout.codes)[None] % 16
    scales = np.full((1, layout.scales), 2.0**17 if kv_format == "v32_fp8" else 127 + 17)
    cache = pack(kv_format, codes, scales, np.zeros((1, 64)))[None]
    q = np.zeros((1, heads, layout.width), FP16)
    out, _, _ = run(device, foveal.sparse_attention, q, cache, ints([[0]]), kv_format=kv_format)
    assert_exactly(out[..., : layout.codes], e4m3_value(codes) * 2.0**17, "out")


def written(device, cache, rows, slots, **options):
    """Returns the cache's new contents."""
    tensor = put(cache, device)
    foveal.write_cache(tensor, *put([rows, slots], device), **put(options, device))
    return fetch(tensor)


@pytest.mark.memcheck
@pytest.mark.parametrize("kv_format", FORMATS)
@pytest.mark.parametrize(
    ("page_size", "dtype", "layout"),
    [(16, BF16, "padded_pages"), (2, FP32, "odd_pages"), (1, FP16, "contiguous")],
    ids=str,
)
def test_written_rows_are_as_near_as_the_format_allows(device, rng, kv_format, page_size, dtype, layout):
    form = FORMATS[kv_format]
    shape = (64 // page_size, page_size, form.token_bytes)
    magnitudes = [0.5, 1, 20] if form.is_fp4 else [1e-3, 1, 3000]
    rows = normal(rng, (40, form.width), dtype, scale=rng.choice(magnitudes, (40, 1)))
    rows[7] = 0
    slots = rng.permutation(64)[:40].astype(np.int32)
    slots[[3, 5]] = -1, INT_MIN
    cache = written(device, relaid(poisoned(shape, np.uint8), layout), rows, slots, kv_format=kv_format)

    kept = slots >= 0
    values, stored = (
        rows[kept].astype(float),
        reference.read_cache(cache, slots[kept], kv_format=kv_format, dtype=FP32),
    )
    assert_exactly(stored[:, form.codes :], rows[kept, form.codes :].astype(BF16), "the bf16 elements")
    values, stored = (array[:, : form.codes].reshape(38, form.scales, -1) for array in (values, stored))
    peak = np.abs(values).max(axis=-1, keepdims=True)
    # Half a step of the code, or of its subnormals under a scale that may be twice the least one.
    allowed = peak / 5 if form.is_fp4 else np.maximum(np.abs(values) / 16, peak / 448 / 2**9)
    assert (np.abs(stored - values) <= allowed * 1.001).all()

    marks = np.zeros((64, form.token_bytes), bool)
    marks[slots[kept]] = True
    assert_exactly(cache[~paginate(marks, page_size, kv_format)], 0xFF, "other tokens' bytes")


@pytest.mark.parametrize("kv_format", FORMATS)
def test_the_writer_gives_the_documented_bytes(device, rng, kv_format):
    """Every group holds its largest code, times a power of two, so there is one right encoding."""
    form = FORMATS[kv_format]
    is_fp4 = form.is_fp4
    codes = rng.integers(1, 8 if is_fp4 else 127, (4, form.codes))
    codes[:, :: form.codes // form.scales] = 7 if is_fp4 else 126
    codes += rng.integers(0, 2, codes.shape) * (8 if is_fp4 else 128)
    powers, tail = rng.integers(-4, 5, (4, form.scales)), normal(rng, (4, 64))
    stored = {"fp32": 2.0**powers, "e8m0": powers + 127, "e4m3": (powers + 7) << 3}[form.scale_type]
    values = (e2m1_value if is_fp4 else e4m3_value)(codes) * np.repeat(
        2.0**powers, form.codes // form.scales, axis=1
    )
    rows = np.hstack([values.astype(BF16), tail])[:, : form.width]
    expected = pack(kv_format, codes, stored, tail)
    cache = written(
        device, np.zeros((2, 2, form.token_bytes), np.uint8), rows, np.arange(4), kv_format=kv_format
    )
    meaningful = np.ones(expected.shape, bool)
    meaningful[:, -1] = kv_format != "v4_fp8"
    meaningful = paginate(meaningful, 2, kv_format)
    assert_exactly(cache * meaningful, paginate(expected, 2, kv_format) * meaningful, "bytes")


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((48, 576), "contiguous"),
        ((6, 8, 7), "odd_rows"),
        ((3, 16, 4, 128), "head_major"),
        ((48, 1, 1, 64), "padded_rows"),
    ],
    ids=str,
)
def test_plain_caches(device, rng, shape, layout, dtype):
    row_shape = shape[1:] if len(shape) == 2 else shape[2:]
    slots, rows = rng.permutation(48)[:12].reshape(3, 4), normal(rng, (3, 4, *row_shape), dtype)
    slots[0, 1] = -1
    before = normal(rng, shape, dtype)
    expected = before.reshape(48, *row_shape).copy()
    expected[slots[slots >= 0]] = rows[slots >= 0]
    cache = written(device, relaid(before, layout), rows, slots)
    assert_exactly(cache, expected.reshape(shape), "cache")
    rows[0, 1] = 0
    result = run(device, foveal.read_cache, relaid(cache, layout), slots)
    assert result.dtype == dtype
    assert_exactly(result, rows, "rows")


@pytest.mark.parametrize("scale", [None, 0.25, np.array([0.5, 4], FP32)], ids=str)
def test_e4m3_caches_round_to_nearest_and_saturate(device, rng, scale):
    rows, slots = normal(rng, (16, 2, 128), scale=rng.choice([0.01, 1, 500], (16, 1, 1))), np.arange(16)
    cache = written(device, poisoned((4, 4, 2, 128), E4M3), rows, slots, scale=scale)
    factor = np.reshape(1 if scale is None else scale, (-1, 1))
    codes = np.clip(rows.astype(FP32) / factor, -448, 448).astype(FP32).astype(E4M3)
    assert_exactly(cache.reshape(rows.shape), codes, "codes")
    assert_exactly(run(device, foveal.read_cache, cache, slots, scale=scale), codes.astype(FP32) * factor)


def test_an_arbitrary_e4m3_scale(device, rng):
    cache, slots, scale = cache_rows(rng, (4, 4, 2, 40), E4M3), np.arange(16), np.array([0.3, 1.7], FP32)
    result = run(device, foveal.read_cache, cache, slots, scale=scale)
    assert_exactly(result, reference.read_cache(cache, slots, scale=scale))


@pytest.mark.memcheck
@pytest.mark.parametrize("kv_format", [None, *FORMATS])
def test_invalid_slots_read_as_zeros(device, kv_format):
    cache = (
        poisoned((2, 4, 1, FORMATS[kv_format].token_bytes), E4M3) if kv_format else poisoned((8, 64), BF16)
    )
    slots = ints([-1, 8, INT_MIN, INT_MAX, 2**32, -(2**32)], np.int64)
    assert_exactly(run(device, foveal.read_cache, cache, slots, kv_format=kv_format), 0)


def test_reading_into_the_callers_tensor(device, rng):
    cache, slots = cache_rows(rng, (2, 8, 512), "v41_fp8"), ints([[9, 1], [-1, 15]])
    out = put(relaid(poisoned((2, 2, 512), FP16), "odd_rows"), device)
    assert foveal.read_cache(*put([cache, slots], device), kv_format="v41_fp8", out=out) is out
    assert_exactly(out, reference.read_cache(cache, slots, kv_format="v41_fp8", dtype=FP16))


@pytest.mark.parametrize("tokens", [0, 100_000])
def test_no_tokens_and_very_many(device, rng, tokens):
    rows, slots = normal(rng, (tokens, 8)), rng.permutation(tokens)
    cache = written(device, poisoned((100_000, 8), BF16), rows, slots)
    assert_exactly(run(device, foveal.read_cache, cache, slots), rows)
