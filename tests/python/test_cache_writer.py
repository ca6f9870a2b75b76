"""What docs/cache-formats.md promises of `write_cache`, byte for byte, so that all back ends agree."""

import ml_dtypes
import numpy as np
import pytest
from support import BF16, E4M3, FORMATS, FP16, FP32, assert_exactly, fetch, info_of, normal, poisoned, put

import foveal
from foveal import reference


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


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize("kv_format", FORMATS)
@pytest.mark.sampled_on_model(2)
def test_scales_and_codes_of_awkward_values(device, rng, kv_format, dtype):
    form = FORMATS[kv_format]
    with np.errstate(over="ignore"):
        rows = awkward_rows(rng, form.width).astype(dtype)
    shape, slots = (len(rows) // 4, 4, form.token_bytes), np.arange(len(rows))
    expected = reference.write_cache(poisoned(shape, np.uint8), rows, slots, kv_format=kv_format)
    assert_exactly(
        after_writing(device, shape, np.uint8, rows, slots, kv_format=kv_format), expected, "bytes"
    )


def test_quotients_are_rounded_as_by_division(device):
    """Every bf16 number, under scales that put many of them at or beside a tie between two codes."""
    rows = np.arange(0x7F81, dtype=np.uint16)[-0x7F80:].view(BF16).reshape(-1, 1, 128)
    scales = np.array([1, 3, 1 / 3, 7 / 448, 1.75, np.nextafter(FP32.type(2), 0), 2.0**-100, 2.0**100], FP32)
    rows = np.concatenate([rows, -rows]).repeat(len(scales), axis=1)
    shape, slots = (len(rows), 1, *rows.shape[1:]), np.arange(len(rows))
    expected = reference.write_cache(poisoned(shape, E4M3), rows, slots, scale=scales)
    cache = after_writing(device, shape, E4M3, rows, slots, scale=put(scales, device))
    assert_exactly(cache.view(np.uint8), expected.view(np.uint8), "bytes")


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


@pytest.mark.parametrize("kv_format", ["v32_fp8", "v4_fp8"])
def test_a_long_prompts_packed_rows_with_repeated_and_missing_slots(device, rng, kv_format):
    """So many that a block takes its rows in several rounds."""
    form, tokens = FORMATS[kv_format], 150 * info_of(device).processors + 300
    rows, slots = normal(rng, (997, form.width))[np.arange(tokens) % 997], rng.integers(-9, tokens, tokens)
    shape = (tokens // 16, 16, form.token_bytes)
    expected = reference.write_cache(poisoned(shape, np.uint8), rows, slots, kv_format=kv_format)
    assert np.array_equal(after_writing(device, shape, np.uint8, rows, slots, kv_format=kv_format), expected)


# A cache's last axes and type, its rows' last axes, and its options.
SEVERAL = {
    "keys and values": [((2, 64), BF16, (2, 64), {})] * 2,
    "e4m3": [
        ((2, 48), E4M3, (2, 48), {"scale": 0.3}),
        ((2, 32), E4M3, (2, 32), {"scale": np.array([2, 0.1], FP32)}),
    ],
    "latent and indexer": [
        ((656,), np.uint8, (576,), {"kv_format": "v32_fp8"}),
        ((132,), np.uint8, (128,), {"kv_format": "index_fp8"}),
    ],
    "more than one launch takes": [
        ((584,), np.uint8, (512,), {"kv_format": "v4_fp8"}),
        ((3, 5), FP32, (3, 5), {}),
        ((1, 21), E4M3, (1, 21), {}),
        ((40,), FP16, (40,), {}),
    ],
}


@pytest.mark.memcheck
@pytest.mark.parametrize("tokens", [(1,), (3, 20)], ids=str)
@pytest.mark.parametrize("kind", SEVERAL)
def test_several_caches(device, rng, kind, tokens):
    """Each has another number of slots, so that some tokens are outside only some of them."""
    caches = [poisoned((9 - index, 4, *row), dtype) for index, (row, dtype, _, _) in enumerate(SEVERAL[kind])]
    rows = [normal(rng, (*tokens, *row)) for _, _, row, _ in SEVERAL[kind]]
    options = {name: [each.get(name) for *_, each in SEVERAL[kind]] for name in ("kv_format", "scale")}
    slots = rng.integers(-2, 38, tokens) if len(tokens) > 1 else np.array([5])
    expected = reference.write_cache(caches, rows, slots, **options)
    placed = put(caches, device)
    foveal.write_cache(placed, put(rows, device), put(slots, device), **put(options, device))
    for cache, right in zip(placed, expected, strict=True):
        assert_exactly(fetch(cache).view(np.uint8), right.view(np.uint8), "bytes")


def test_keys_and_values_in_the_same_rows_with_one_scale(device, rng):
    both, rows = put(poisoned((3, 4, 2, 64), E4M3), device), normal(rng, (12, 2, 64))
    slots, placed = rng.permutation(12), put(rows, device)
    expected = reference.write_cache(fetch(both), rows, slots, scale=0.5)
    caches, halves = ((each[..., :32], each[..., 32:]) for each in (both, placed))
    foveal.write_cache(caches, halves, put(slots, device), scale=0.5)
    assert_exactly(fetch(both).view(np.uint8), expected.view(np.uint8), "bytes")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c, r: ([], []), ValueError, "cache: got 0 caches"),
        (lambda c, r: (c, r[:1]), ValueError, "rows: got a list of 1; expected 2"),
        (lambda c, r: (c, r[0]), TypeError, "rows: got a tensor; expected a list"),
        (lambda c, r: (c[0], r), TypeError, "rows: got a list; expected a tensor"),
        (lambda c, r: ([c[0], c[0]], r), ValueError, "cache: got memory that overlaps cache"),
        (lambda c, r: (c, [r[0], c[0]]), ValueError, "cache: got memory that overlaps rows"),
        (lambda c, r: (c, [r[0], r[1][:, :8]]), ValueError, "rows: got shape"),
    ],
)
def test_a_bad_list_writes_no_cache(change, error, message):
    caches, rows = [np.zeros((2, 16), BF16) for _ in "kv"], [np.ones((2, 16), BF16)] * 2
    with pytest.raises(error, match=message):
        foveal.write_cache(*change(caches, rows), np.arange(2))
    with pytest.raises(ValueError, match="scale: got a list of 3; expected 2"):
        foveal.write_cache(caches, rows, np.arange(2), scale=(None,) * 3)
    assert not np.any(caches)
