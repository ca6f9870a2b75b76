"""Packed rows under 128 heads, which the two blocks of a cluster gather and expand together."""

import numpy as np
import pytest
from support import BF16, assert_same_bits, check, info_of, put, run, sparse_case

import foveal

each_format = pytest.mark.parametrize("kv_format", ["v32_fp8", "v4_fp8"])


def check_pairs(device, case):
    """Neighbouring workers have the same keys, and a worker alone gives their heads the same bits."""
    case = case | {"splits": case.get("splits", 1)}
    assert foveal.kernel_name(foveal.sparse_attention, **put(case, device)) == "sm90/latent"
    work = [[], []]
    for item in foveal.plan(**put(case, device)).items:
        work[item.worker % 2].append((item.worker // 2, item.request, item.keys))
    assert work[0] == work[1]
    results = check(device, case)
    if case["splits"] > 1:
        return  # How the merge rounds depends on the call's size.
    alone = run(device, foveal.sparse_attention, **case | {"q": case["q"][:, 64:128]})
    assert_same_bits([each[:, 64:128] for each in results], alone)


@each_format
@pytest.mark.parametrize("count", [1, 24, 25, 48, 250])
def test_halves_that_are_full_or_not(hopper, kv_format, count):
    check_pairs(hopper, sparse_case(tokens=4, heads=128, count=count, kv_format=kv_format))


@each_format
@pytest.mark.parametrize("splits", [1, 3])
def test_two_lists_with_lengths_and_empty_blocks(hopper, kv_format, splits):
    lists = {"count": 200, "lengths": [200, 0, 7], "extra_count": 60, "extra_lengths": [60, 0, 50]}
    case = sparse_case(heads=256, kv_format=kv_format, extra_kv_format=kv_format, splits=splits, **lists)
    case["indices"][0, 20:150] = -1
    check_pairs(hopper, case)


def test_more_tiles_than_a_round_takes_and_a_repair(hopper):
    case = sparse_case(tokens=8 * info_of(hopper).processors + 1, heads=128, count=5, kv_format="v32_fp8")
    case["q"][1, 70] *= BF16.type(1e30)
    check_pairs(hopper, case)


@each_format
def test_an_even_deal_that_cuts_lists(hopper, kv_format):
    tokens = info_of(hopper).processors // 2 + 1
    case = sparse_case(tokens=tokens, heads=128, count=1000, slots=2048, kv_format=kv_format, with_sink=True)
    assert foveal.kernel_name(foveal.sparse_attention, **put(case, hopper)) == "sm90/latent"
    assert np.ptp([len(item.keys) for item in foveal.plan(**put(case, hopper)).items]) > 0
    check(hopper, case)
