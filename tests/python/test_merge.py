"""`merge` in all its forms."""

import math

import numpy as np
import pytest
from support import (
    BF16,
    FP16,
    FP32,
    assert_close,
    assert_exactly,
    assert_same_bits,
    dense_case,
    expected_of,
    fetch,
    normal,
    poisoned,
    put,
    relaid,
    run,
)

import foveal
from foveal import reference


def parts(rng, shape, dtype=BF16):
    """A fifth of the rows are empty, by either mark, and hold NaN."""
    outs, lses = normal(rng, shape, dtype), normal(rng, shape[:-1], FP32, scale=3)
    empty = rng.random(lses.shape) < 0.2
    lses[empty], outs[empty] = rng.choice([-np.inf, np.inf], empty.sum()), np.nan
    return outs, lses


def check_merge(device, outs, lses, **options):
    result = run(device, foveal.merge, outs, lses, **options)
    assert result[0].dtype == outs[0].dtype
    assert_close(result, reference.merge(outs, lses, **options), "merge")
    return result


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(2, 5, 8, 128), (1, 3, 2, 64), (7, 2, 3, 4, 512), (3, 5, 7), (33, 2, 1, 1024), (2, 2, 2, 2, 3, 100)],
    ids=str,
)
def test_stacked_and_listed_parts(device, rng, shape, dtype):
    outs, lses = parts(rng, shape, dtype)
    assert_same_bits(check_merge(device, list(outs), list(lses)), check_merge(device, outs, lses))


def test_1024_parts(device, rng):
    check_merge(device, *parts(rng, (1024, 2, 4, 64)))


def test_100000_tokens(device, rng):
    check_merge(device, *parts(rng, (2, 100_000, 1, 4)))


def test_no_tokens(device, rng):
    out, lse = run(device, foveal.merge, *parts(rng, (2, 0, 4, 64)))
    assert (out.shape, lse.shape) == ((0, 4, 64), (0, 4))


@pytest.mark.parametrize("base", ["e", "2"])
@pytest.mark.parametrize("with_sink", [False, True])
@pytest.mark.parametrize("with_sums", [False, True])
def test_options(device, rng, with_sums, with_sink, base):
    outs, lses = parts(rng, (3, 20, 4, 64))
    sums = np.where(np.isinf(lses), 0, rng.uniform(1, 50, lses.shape)).astype(FP32) if with_sums else None
    sink = np.array([-np.inf, np.inf, 0.5, 6], FP32) if with_sink else None
    check_merge(device, outs, lses, sums=sums, sink=sink, base=base)


def test_maxima_and_sums_in_base_two_by_hand(device):
    outs = np.array([0, 10], FP32).reshape(2, 1, 1, 1)
    maxima, sums = (np.array(values, FP32).reshape(2, 1, 1) for values in ([0, 1], [2, 4]))
    out, lse = run(device, foveal.merge, outs, maxima, sums=sums, base="2", sink=np.log([10], dtype=FP32))
    assert (out.item(), lse.item()) == pytest.approx((4, math.log2(10)), rel=1e-6)


@pytest.mark.parametrize("shift", [-2000, 2000])
def test_large_statistics(device, rng, shift):
    outs, lses = parts(rng, (3, 20, 4, 64))
    check_merge(device, outs, lses + FP32.type(shift))


@pytest.mark.parametrize("layout", ["head_major", "padded_rows", "odd_rows"])
def test_strides(device, rng, layout):
    outs, lses = parts(rng, (3, 5, 4, 64))
    check_merge(device, [relaid(outs[0], layout), outs[1], relaid(outs[2], layout)], relaid(lses, layout))
    check_merge(device, relaid(outs, layout), relaid(lses, "strided_last"))


@pytest.mark.parametrize("layout", ["contiguous", "odd_rows"])
def test_fp32_parts_into_the_callers_bf16_tensor(device, rng, layout):
    outs, lses = parts(rng, (3, 5, 4, 64), FP32)
    out = put(relaid(poisoned((5, 4, 64), BF16), layout), device)
    result = foveal.merge(*put([outs, lses], device), out=out)
    assert result[0] is out
    assert_close(result, reference.merge(outs, lses))


def test_one_part_comes_back_unchanged(device, rng):
    outs, lses = normal(rng, (1, 9, 4, 64)), normal(rng, (1, 9, 4), FP32, scale=20)
    assert_exactly(check_merge(device, outs, lses)[0], outs[0])


def test_pieces_of_a_sequence_merge_to_the_whole(device):
    slopes = np.linspace(0, 0.2, 8, dtype=FP32)
    case = dense_case(queries=60, keys=[200], layout="full", dtype=FP16, causal=True, alibi_slopes=slopes)
    sink = np.arange(8, dtype=FP32)
    pieces = []
    for begin, end in [(0, 90), (90, 90), (90, 170), (170, 200)]:
        piece = case | {name: case[name][:, begin:end] for name in "kv"}
        pieces.append(foveal.attention(**put(piece, device), q_offset=140 - begin))
    outs, lses = zip(*pieces, strict=True)
    merged = foveal.merge(outs, lses, sink=put(sink, device))
    assert_close(fetch(merged), expected_of(case | {"sink": sink}))
