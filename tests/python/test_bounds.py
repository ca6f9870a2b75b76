"""`chunk`, `key_starts`, `causal_flags` and `total_keys`."""

import numpy as np
import pytest
from support import (
    DENSE_ROUTES,
    FP16,
    FP32,
    ROUTES,
    STALE_PAGE,
    assert_close,
    assert_exactly,
    assert_lse,
    check,
    dense_case,
    expected_of,
    ints,
    is_hopper,
    means,
    put,
    route_case,
    run,
)

import foveal

BOUNDS = {
    "chunks": {"chunk": 50, "key_starts": ints([7, 0, 70])},
    "flags": {"causal_flags": np.array([True, False, True])},
    "shard": {"total_keys": ints([449, 110, 190]), "rank": 1, "ranks": 3, "causal": True},
}


def test_chunks_count_from_a_requests_start(device):
    assert_exactly(means(device, 4, chunk=3)[0], [[4], [4], [6.5], [6.5]])
    assert_exactly(means(device, 4, chunk=3, causal=True)[0], [[3.5], [4], [6], [6.5]])
    assert_exactly(means(device, 4, chunk=2, key_starts=ints([5]))[0], [[0], [5.5], [5.5], [7]])


@pytest.mark.parametrize(("q_offset", "mean"), [(-1, 0), (2**30 - 1, 3.5), (2**30, 0), (2**50, 0)])
def test_the_longest_chunk(device, q_offset, mean):
    assert_exactly(means(device, 1, chunk=2**30, q_offset=q_offset)[0], mean)


@pytest.mark.parametrize(("start", "mean"), [(-(2**40), 3.5), (6, 6.5), (8, 0), (2**32 + 1, 0)])
def test_starts_are_clamped(device, start, mean):
    assert_exactly(means(device, 1, key_starts=ints([start], np.int64))[0], mean)


@pytest.mark.parametrize("flag", [np.bool_(True), np.uint8(2), np.int32(256), np.int64(2**40)])
def test_any_bit_of_a_flag_makes_its_request_causal(device, flag):
    assert_exactly(means(device, 2, causal_flags=np.array([flag]))[0], [[3], [3.5]])
    assert_exactly(means(device, 2, causal_flags=np.zeros(1, flag.dtype))[0], 3.5)


def test_a_shards_causal_edge_moves_one_key_for_every_ranks_queries(device):
    shard = {"keys": 3, "total_keys": ints([8]), "rank": 1, "ranks": 3}  # It holds keys 1, 4 and 7.
    out, lse = means(device, 8, **shard, causal=True)
    assert_exactly(out[:, 0], [0, 0, 0, 0, 0.5, 0.5, 0.5, 1])
    assert_lse(lse[:2], [[-np.inf], [0]])
    assert_exactly(means(device, 8, **shard)[0], 1)


def test_all_shards_merge_into_the_whole(device):
    case = dense_case(queries=9, keys=(200, 200), layout="full", causal=True)
    parts = [
        run(
            device,
            foveal.attention,
            **case | {name: case[name][:, rank::3] for name in "kv"},
            total_keys=ints([200, 200]),
            rank=rank,
            ranks=3,
        )
        for rank in range(3)
    ]
    outs, lses = zip(*parts, strict=True)
    out, lse = foveal.merge([each.astype(FP32) for each in outs], lses)
    assert_close((out.astype(outs[0].dtype), lse), expected_of(case))


@pytest.mark.on_blackwell
@pytest.mark.parametrize("splits", [None, 2])
@pytest.mark.parametrize("bounds", BOUNDS)
@pytest.mark.parametrize("route", DENSE_ROUTES)
def test_bounds_keep_a_call_on_hoppers_kernels(device, route, bounds, splits):
    case = route_case(route, causal=False, splits=splits) | BOUNDS[bounds]
    check(device, case)
    if device != "cpu" and is_hopper(device) and ROUTES[route][0] != "sm80":
        assert foveal.kernel_name(foveal.attention, **put(case, device)) == ROUTES[route][0]


@pytest.mark.parametrize(
    ("changes", "kernel"),
    [({"dtype": FP16}, "sm90/latent"), ({"e4m3": True}, "sm90/few_rows"), ({"dim": 512}, "sm90/few_rows")],
    ids=["fp16", "e4m3", "512"],
)
def test_shards_of_other_latent_rows(hopper, changes, kernel):
    case = route_case("latent-many", causal=False, **changes) | BOUNDS["shard"]
    check(hopper, case)
    assert foveal.kernel_name(foveal.attention, **put(case, hopper)) == kernel


@pytest.mark.parametrize("queries", [1, 70])
def test_padding_may_hold_nan_and_lack_its_pages(device, queries, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    case = dense_case(queries=queries, keys=(400,), causal=True, key_starts=ints([21]))
    expected = expected_of(case)
    for name in "kv":
        case[name][case["page_table"][0, 1], :5] = np.nan
    case["page_table"][0, 0] = STALE_PAGE
    check(device, case, expected=expected)
    with pytest.raises(ValueError, match=r"page_table: .* at entry 0 of request 0"):
        run(device, foveal.attention, **case | {"key_starts": ints([15])})


@pytest.mark.parametrize("queries", [1, 70])
def test_a_plan_serves_other_bounds(device, queries):
    case = dense_case(queries=queries, keys=(900, 300), splits=3)
    plan = foveal.plan(**put(case | {"key_starts": ints([800, 0]), "chunk": 40}, device))
    check(device, case | {"key_starts": ints([3, 200]), "plan": plan})


SHARD = BOUNDS["shard"]


def test_a_plan_knows_whether_its_shard_is_causal():
    case = dense_case() | SHARD
    plan = foveal.plan(**case | {"causal": False})
    with pytest.raises(ValueError, match="causal with total_keys = 0"):
        foveal.attention(**case | {"causal": True}, plan=plan)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"chunk": 0}, ValueError, "chunk: got 0"),
        ({"key_starts": ints([1])}, ValueError, r"key_starts: got shape \[1\]; expected \[3\]"),
        ({"causal_flags": np.ones(3, FP32)}, TypeError, "causal_flags: got float32"),
        ({"causal_flags": np.ones(2, bool)}, ValueError, "causal_flags: got shape"),
        ({"rank": 1}, ValueError, "total_keys: got none"),
        ({"ranks": 2}, ValueError, "total_keys: got none"),
        (SHARD | {"ranks": None}, ValueError, "ranks: got none"),
        (SHARD | {"rank": 3}, ValueError, "rank: got 3"),
        (SHARD | {"total_keys": ints([9])}, ValueError, "total_keys: got shape"),
        *(
            (SHARD | {name: value}, ValueError, f"{name}: got it together with total_keys")
            for name, value in {
                "q_offset": 0,
                "window": (4, None),
                "alibi_slopes": np.ones(8, FP32),
                "dropout": 0.5,
                **BOUNDS["chunks"],
                **BOUNDS["flags"],
            }.items()
        ),
    ],
)
def test_bad_bounds(options, error, message):
    with pytest.raises(error, match=message):
        foveal.attention(**dense_case() | options)
