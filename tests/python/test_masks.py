"""`seqlens_q`, `key_ranges`, `mask` and e4m3 queries: known answers, and what they refuse."""

import numpy as np
import pytest
from support import (
    BF16,
    DENSE_ROUTES,
    E4M3,
    FP16,
    FP32,
    ROUTES,
    STALE_PAGE,
    assert_exactly,
    assert_lse,
    check,
    dense_case,
    expected_of,
    filled,
    ints,
    is_hopper,
    means,
    put,
    route_case,
    run,
    sparse_case,
)

import foveal


def test_unused_queries_move_the_causal_edge_and_get_nothing(device):
    out, lse = means(device, 4, seqlens_q=ints([2]), causal=True)
    assert_exactly(out, [[3], [3.5], [0], [0]])
    assert_lse(lse, [[np.log(7)], [np.log(8)], [-np.inf], [-np.inf]])


def test_ranges_are_clamped_and_may_be_empty(device):
    ranges = ints([[[2, 5], [-(2**40), 2], [6, 2**40], [5, 3], [9, 20]]], np.int64)
    out, lse = means(device, 5, key_ranges=ranges)
    assert_exactly(out, [[3], [0.5], [6.5], [0], [0]])
    assert_lse(lse[3:], -np.inf)


def test_a_mask_lies_over_the_last_keys(device):
    mask = np.array([[[[False, False, True], [False, False, False]]]])
    assert_exactly(means(device, 1, mask=mask, seqlens_k=ints([6]))[0], [[2, 1]])
    assert_exactly(means(device, 1, mask=mask, seqlens_k=ints([2]))[0], [[1, 0]])


def test_a_bias_is_added_after_the_cap(device):
    bias = np.array([[[[-np.inf, 40, -np.inf, 40, 0]]]], FP32)
    out, lse = means(device, 1, keys=5, mask=bias, softcap=1.0)
    assert_exactly(out, 2)
    assert_lse(lse, 40 + np.log(2))


@pytest.mark.parametrize("splits", [1, 3])
def test_the_least_number_is_a_bias_like_any_other(device, splits):
    """transformers hides keys with it. A row that has nothing else sees all keys alike."""
    bias = np.full((1, 2, 1, 384), np.finfo(FP32).min)
    bias[0, 0, 0, [10, 20]] = 0
    out, lse = means(device, 2, keys=384, mask=bias, splits=splits)
    np.testing.assert_allclose(out.astype(float), [[15, 15], [191.5, 191.5]], rtol=4e-3)
    assert_lse(lse, [[np.log(2)], [np.finfo(FP32).min]])


@pytest.mark.parametrize("route", DENSE_ROUTES)
@pytest.mark.parametrize("masks", [{"ranges": "any"}, {"matrix": "tree"}], ids=["ranges", "tree"])
def test_masks_keep_a_call_on_hoppers_kernels(device, route, masks):
    case = route_case(route, **masks, causal=False)
    check(device, case)
    if device != "cpu" and is_hopper(device) and ROUTES[route][0] != "sm80":
        assert foveal.kernel_name(foveal.attention, **put(case, device)).startswith("sm90/")


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("queries", [4, 40])
@pytest.mark.parametrize("is_bias", [False, True])
def test_padding_that_only_a_mask_hides_may_hold_nan(device, is_bias, queries, splits):
    case = dense_case(queries=queries, keys=[150], heads=2, kv_heads=1, dim=64, layout="full", splits=splits)
    keeps = np.ones((1, queries, 1, 150), bool)
    keeps[:, -2:] = keeps[..., -2:] = False
    case["mask"] = np.where(keeps, 0, -np.inf).astype(FP32) if is_bias else keeps
    expected = expected_of(case)
    for name in "qkv":
        case[name][:, -2:] = np.nan
    out, _ = check(device, case, expected=expected)
    assert_exactly(out[:, -2:], 0)


def test_a_plan_serves_other_ranges_and_counts(device):
    first, second = (
        dense_case(queries=70, keys=(300, 200), ranges="documents", seqlens_q=ints(counts), data_seed=seed)
        for seed, counts in enumerate([(70, 3), (9, 70)])
    )
    plan = foveal.plan(**put(first, device))
    check(device, second | {"plan": plan})


def test_a_plan_cuts_where_the_range_is():
    case = dense_case(queries=1, keys=(4096,), key_ranges=ints([[[1024, 2048]]]))
    cuts = {item.keys.start for item in foveal.plan(**case).items} - {0}
    assert all(1024 <= cut < 2048 for cut in cuts)
    assert cuts or foveal.devices()[0].processors == 1


@pytest.mark.parametrize("hidden_by", ["key_ranges", "mask"])
def test_a_missing_page_raises_only_if_a_query_sees_it(device, hidden_by, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    case = dense_case(queries=2, keys=(48,))
    case["page_table"][0, 1] = STALE_PAGE

    def masks(end):
        ranges, keys = ints([[[0, end], [32, 48]]]), np.arange(48)
        matrix = (ranges[..., :1] <= keys) & (keys < ranges[..., 1:])
        return {hidden_by: ranges if hidden_by == "key_ranges" else matrix[:, :, None]}

    check(device, case | masks(16))
    with pytest.raises(ValueError, match=r"page_table: .* at entry 1 of request 0"):
        run(device, foveal.attention, **case | masks(17))


@pytest.mark.parametrize("cache_type", [BF16, FP16])
@pytest.mark.parametrize("out_type", [BF16, FP16])
def test_e4m3_queries_over_a_16_bit_cache(device, cache_type, out_type):
    check(device, dense_case(e4m3_q=True, q_scale=0.5, dtype=cache_type), out_type=out_type)


def test_e4m3_queries_give_bf16(device):
    q, kv = filled([2], (1, 16, 512), E4M3), filled([1, 3], (2, 512), E4M3)
    out, _, logits = run(
        device, foveal.sparse_attention, q, kv, ints([[1]]), scale=1.0, q_scale=0.25, kv_scale=0.5
    )
    assert out.dtype == BF16
    assert_exactly(out, 1.5)
    assert_lse(logits, 512 * 0.5 * 1.5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"seqlens_q": ints([1, 1])}, ValueError, r"seqlens_q: got shape \[2\]; expected \[3\]"),
        ({"seqlens_q": ints([1, 3, 1])}, ValueError, "seqlens_q: got length 3 for request 1"),
        ({"key_ranges": np.zeros((3, 2), np.int32)}, ValueError, r"key_ranges: .*expected \[3, 2, 2\]"),
        ({"key_ranges": np.zeros((3, 2, 2), FP32)}, TypeError, "key_ranges: got float32"),
        ({"mask": np.ones((3, 2, 2, 5), bool)}, ValueError, "mask: .*8 heads or 1"),
        ({"mask": np.ones((3, 2, 5), bool)}, ValueError, "mask: got shape"),
        ({"mask": np.ones((3, 2, 1, 5), FP16)}, TypeError, "mask: got float16"),
        ({"mask": np.ones((3, 2, 1, 5), np.uint8)}, TypeError, "mask: got uint8"),
        ({"q_scale": -2.0}, ValueError, "q_scale: got -2"),
        ({"e4m3_q": True, "q_scale": np.zeros(2, FP32)}, ValueError, "q_scale: got 0"),
        ({"e4m3_q": True, "out": np.zeros((3, 2, 8, 128), E4M3)}, TypeError, "out: .*bfloat16 or float16"),
    ],
)
def test_bad_dense_arguments(change, error, message):
    case = dense_case(queries=2, e4m3_q=change.get("e4m3_q", False))
    with pytest.raises(error, match=message):
        foveal.attention(**case | {name: value for name, value in change.items() if name != "e4m3_q"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kv_scale": 2.0}, "kv_scale: got a scale for a cache of bfloat16"),
        ({"e4m3": True, "kv_scale": np.ones(2, FP32)}, "kv_scale: .*expected one element"),
        ({"e4m3": True, "kv_scale": np.full(1, np.nan, FP32)}, "kv_scale: got -?nan"),
        ({"e4m3": True, "kv_scale": 2.0, "extra_count": 3, "extra_kv_format": "v32_fp8"}, "both caches"),
    ],
)
def test_bad_sparse_scales(arguments, message):
    with pytest.raises(ValueError, match=message):
        foveal.sparse_attention(**sparse_case(**arguments))
