"""The one launch in which `flash_attn_with_kvcache` turns its new rows and stores them."""

import numpy as np
import pytest
from support import BF16, E4M3, FP16, FP32, assert_same_bits, fetch, ints, normal, offsets, put, relaid

from foveal import _core

pytestmark = pytest.mark.memcheck

COUNTS, LENGTHS, PAGE = [3, 0, 9, 1], [14, 2, 0, 7], 4


def appended(device, caches, **arguments):
    """The value cache, the key cache, the queries, the lengths and the cache rows."""
    caches = put([cache.copy() for cache in caches], device)
    results = _core.append(tuple(caches), put(arguments, device))
    return fetch((*caches, *results))


def turned(rows, cos, sin, positions, interleaved, dtype):
    rows, pairs = rows.astype(FP32), cos.shape[1]
    halves = (np.s_[0 : 2 * pairs : 2], np.s_[1 : 2 * pairs : 2])
    first, second = halves if interleaved else (np.s_[:pairs], np.s_[pairs : 2 * pairs])
    cos, sin = (table[positions, None].astype(FP32) for table in (cos, sin))
    x, y = rows[..., first].copy(), rows[..., second].copy()
    rows[..., first], rows[..., second] = x * cos - y * sin, x * sin + y * cos
    return rows.astype(dtype)


def eighths(rng, shape, dtype):
    """Their products and sums are exact, whether or not a device fuses them."""
    return (rng.integers(-15, 16, shape) / 8).astype(dtype)


def ragged_call(rng, dim=32, pairs=8, dtype=BF16):
    """Odd head sizes also get tables of two types."""
    is_odd = dim % 16 != 0
    v_dim = dim + (3 if is_odd else 16)
    tokens = sum(COUNTS)
    caches = [normal(rng, (21, PAGE, 2, width), dtype) for width in (v_dim, dim)]
    return caches, {
        "q": eighths(rng, (tokens, 6, dim), dtype),
        "k": eighths(rng, (tokens, 2, dim), dtype),
        "v": eighths(rng, (tokens, 2, v_dim), dtype),
        "cu_seqlens_q": offsets(COUNTS),
        "cu_seqlens_k_new": offsets(COUNTS, np.int64),
        "cache_seqlens": ints(LENGTHS),
        "page_table": ints(1 + rng.permutation(20).reshape(4, 5)),
        "rotary_cos": eighths(rng, (17, pairs), BF16 if is_odd else dtype),
        "rotary_sin": eighths(rng, (17, pairs), FP32 if is_odd else dtype),
        "queries_advance": True,
    }


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dim", "pairs", "dtype", "layout"),
    [
        (128, 64, BF16, "contiguous"),
        (96, 16, FP16, "head_major"),
        (96, 12, FP16, "contiguous"),
        (64, 32, BF16, "odd_rows"),
        (43, 21, BF16, "odd_rows"),
        (43, 3, FP32, "contiguous"),
        (72, 20, E4M3, "contiguous"),
    ],
)
def test_every_byte_lands_where_it_belongs(device, rng, interleaved, dim, pairs, dtype, layout):
    caches, call = ragged_call(rng, dim, pairs, dtype)
    call |= {name: relaid(call[name], layout) for name in "qkv"}
    query_type = BF16 if dtype == E4M3 else dtype
    result = appended(device, caches, **call, rotary_interleaved=interleaved, query_type=np.dtype(query_type))

    request = np.repeat(np.arange(4), COUNTS)
    position = np.concatenate([np.arange(n) + first for n, first in zip(COUNTS, LENGTHS, strict=True)])
    place = call["page_table"][request, position // PAGE], position % PAGE
    tables = call["rotary_cos"], call["rotary_sin"], position, interleaved
    caches[0][place], caches[1][place] = call["v"], turned(call["k"], *tables, dtype)
    lengths = ints(LENGTHS) + ints(COUNTS)
    expected = (*caches, turned(call["q"], *tables, query_type), lengths, ints(range(4)))
    assert_same_bits(result, expected)


@pytest.mark.parametrize(
    "fault",
    [
        {"cache_seqlens": ints([14, 2, 0, 20]), "rotary_seqlens": ints(LENGTHS)},
        {"rotary_seqlens": ints([14, 2, 0, 17])},
        {"rotary_seqlens": ints([14, 2, 0, 2**32], np.int64)},
        {"cache_batch_idx": ints([0, 1, 2, 4])},
        {"cu_seqlens_k_new": ints([0, 3, 3, 12, 14])},
    ],
)
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_unchecked_a_fault_spoils_only_its_request(gpu, rng, fault, dtype):
    caches, call = ragged_call(rng, dtype=dtype)
    *stored, q, lengths, rows = appended(gpu, caches, **call | fault)
    *expected, good_q, _, _ = appended(gpu, caches, **call | {"cache_seqlens": ints([14, 2, 0, -1])})
    assert_same_bits((*stored, q[:12]), (*expected, good_q[:12]))
    assert np.isnan(q[12:].astype(FP32)).all()
    assert 0 < lengths[3] <= 20, "its queries must see a key"
    assert 0 <= rows[3] < 4


def test_no_request_gains_a_key_that_was_not_stored(gpu, rng):
    caches, call = ragged_call(rng)
    call["cu_seqlens_k_new"][2] = 100  # The search for the last request's token now ends at the second.
    q = appended(gpu, caches, **call)[2]
    assert np.isnan(q[3:].astype(FP32)).all()
    assert not np.isnan(q[:3].astype(FP32)).any()


def test_a_page_that_does_not_exist_gets_nothing(gpu, rng):
    caches, call = ragged_call(rng)
    call["page_table"][:] = [[-1], [0], [21], [2**31 - 1]]
    assert_same_bits(appended(gpu, caches, **call)[:2], tuple(caches))
