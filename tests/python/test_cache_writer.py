"""What docs/cache-formats.md promises of `write_cache`, byte for byte, so that all back ends agree."""

import ml_dtypes
import numpy as np
import pytest
from support import BF16, E4M3, FORMATS, FP32, assert_exactly, fetch, normal, pack, paginate, poisoned, put

import foveal


def after_writing(device, shape, dtype, rows, slots, **options):
    cache = put(poisoned(shape, dtype), device)
    foveal.write_cache(cache, put(rows, device), put(slots, device), **options)
    return fetch(cache)


def awkward_rows(rng, width):
    """Every magnitude of fp32, and groups that hold zeros, infinities and NaN."""
    rows = rng.standard_normal((280, width)) * 2.0 ** np.arange(-155, 125)[:, None]
    rows[:4] = 0
    rows[1] = -0.0
    rows[2] = np.finfo(FP32).max
    rows[3, ::2] = np.inf
    rows[150:160, 1::37], rows[155:165, 5::41], rows[152:158, 9::43] = np.inf, -np.inf, np.nan
    return rows.astype(FP32)


def documented_bytes(kv_format, rows):
    form = FORMATS[kv_format]
    groups = rows[:, : form.codes].reshape(len(rows), form.scales, -1)
    largest = np.where(np.isfinite(groups), np.abs(groups), 0).max(axis=-1)
    if form.is_fp4:
        scales = np.clip(largest / 6, 2.0**-9, 448).astype(E4M3)
        stored = scales.view(np.uint8)
        quotients = np.where(np.isnan(groups), 0, groups / scales.astype(FP32)[..., None])
        codes = np.clip(quotients, -6, 6).astype(ml_dtypes.float4_e2m1fn)
    else:
        stored = scales = np.minimum(np.maximum(largest, FP32.type(1e-4)) / 448, FP32.type(2.0**119))
        if form.scale_type == "e8m0":
            powers = np.ceil(np.log2(scales.astype(float)))
            stored, scales = powers.astype(int) + 127, (2.0**powers).astype(FP32)
        codes = np.clip(groups / scales[..., None], -448, 448).astype(E4M3)
    tokens = pack(kv_format, codes.view(np.uint8).reshape(len(rows), -1), stored, rows[:, -64:].astype(BF16))
    if kv_format == "v4_fp8":
        tokens[:, -1] = 0
    return tokens


@pytest.mark.parametrize("kv_format", FORMATS)
def test_scales_and_codes_of_awkward_values(device, rng, kv_format):
    form = FORMATS[kv_format]
    rows = awkward_rows(rng, form.width)
    with np.errstate(over="ignore", invalid="ignore"):
        expected = paginate(documented_bytes(kv_format, rows), 4, kv_format)
    cache = after_writing(device, expected.shape, np.uint8, rows, np.arange(len(rows)), kv_format=kv_format)
    assert_exactly(cache, expected, "bytes")


@pytest.mark.parametrize("kv_format", FORMATS)
def test_huge_values_read_back_finite(device, kv_format):
    form = FORMATS[kv_format]
    rows, slots = np.full((1, form.width), ml_dtypes.finfo(BF16).max, BF16), np.zeros(1, np.int32)
    cache = after_writing(device, (1, 1, form.token_bytes), np.uint8, rows, slots, kv_format=kv_format)
    back = fetch(foveal.read_cache(put(cache, device), put(slots, device), kv_format=kv_format))
    assert_exactly(back[:, : form.codes], 2688 if form.is_fp4 else 448 * 2.0**119, "elements")


@pytest.mark.parametrize(("tokens", "distinct"), [(50, 7), (9000, 1), (60000, 40000)])
@pytest.mark.parametrize("kv_format", [None, "index_fp8"])
def test_a_repeated_slot_gets_its_last_row(device, rng, tokens, distinct, kv_format):
    rows = normal(rng, (997, 128))[np.arange(tokens) % 997]
    slots = rng.integers(0, distinct, tokens)
    last = tokens - 1 - np.unique(slots[::-1], return_index=True)[1]
    shape, dtype = ((distinct, 1, 132), np.uint8) if kv_format else ((distinct, 1, 128), BF16)
    cache = after_writing(device, shape, dtype, rows, slots, kv_format=kv_format)
    expected = after_writing(device, shape, dtype, rows[last], slots[last], kv_format=kv_format)
    assert np.array_equal(cache.view(np.uint8), expected.view(np.uint8))
