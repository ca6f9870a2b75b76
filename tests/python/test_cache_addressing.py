"""`cache_batch_idx`, `key_count`, and `cu_seqlens_k` with a page table."""

import numpy as np
import pytest
from support import (
    DENSE_ROUTES,
    assert_close,
    assert_same_bits,
    check,
    dense_case,
    expected_of,
    ints,
    offsets,
    put,
    route_case,
    run,
)

import foveal

ROUTES = {route: (route, {}) for route in DENSE_ROUTES} | {
    "planned-decode": ("decode", {"splits": 2}),
    "planned-latent-few": ("latent-few", {"splits": 2}),
    "planned-latent-many": ("latent-many", {"splits": 2}),
    "staged-prefill": ("prefill", {"e4m3": True, "page_size": 5}),
    "fp8-prefill": ("prefill", {"e4m3": True, "e4m3_q": True}),
    "fp8-latent": ("latent-many", {"e4m3": True, "e4m3_q": True}),
}
on_each_route = pytest.mark.parametrize("name", ROUTES)


def case_of(name, **changes):
    route, own = ROUTES[name]
    return route_case(route, **own | changes)


def without_lengths(case):
    return {name: value for name, value in case.items() if name != "seqlens_k"}


def in_other_rows(case, rows, index_type=np.int32):
    """The same call, with each request in another row of a larger table or cache."""
    moved = {}
    for name in {"page_table"} & case.keys() or {"k", "v"} & case.keys():
        moved[name] = np.stack([case[name][0]] * (max(rows) + 2))
        moved[name].view(np.uint8)[:] = 0xFF
        moved[name][rows] = case[name]
    return case | moved | {"cache_batch_idx": ints(rows, index_type)}


@pytest.mark.on_blackwell
@on_each_route
@pytest.mark.parametrize(("layout", "index_type"), [("paged", np.int32), ("padded", np.int64)])
def test_requests_in_any_rows(device, name, layout, index_type):
    case = case_of(name, layout=layout)
    result = check(device, in_other_rows(case, [4, 0, 2], index_type))
    if layout == "paged" and "splits" in case:
        assert_same_bits(result, check(device, case))


@pytest.mark.parametrize("route", ["decode", "latent-many", "prefill"])
@pytest.mark.parametrize("layout", ["paged", "full"])
def test_a_negative_row_has_no_keys(device, route, layout):
    case = in_other_rows(route_case(route, keys=(70, 70, 70), layout=layout), [1, 0, 2])
    case["cache_batch_idx"][1] = -1
    if layout == "paged":
        case["seqlens_k"][1] = 9999  # Left by the row's last request.
    out, lse = check(device, case)
    assert not out[1].any()
    assert (lse[1] == -np.inf).all()


@pytest.mark.memcheck
@pytest.mark.parametrize("route", ["decode", "latent-many", "prefill"])
@pytest.mark.parametrize("layout", ["paged", "padded"])
@pytest.mark.parametrize("row", [4, 2**31 - 1, 2**32 + 1])
def test_a_row_beyond_the_cache_is_never_read(gpu, route, layout, row):
    case = in_other_rows(route_case(route, layout=layout), [1, 0, 2], np.int64)
    case["cache_batch_idx"][0] = row
    assert not check(gpu, case)[0][0].any()


@pytest.mark.on_blackwell
@on_each_route
def test_offsets_as_the_lengths_of_pages(device, name):
    case = case_of(name, keys=(150, 0, 64))
    summed = without_lengths(case) | {"cu_seqlens_k": offsets(case["seqlens_k"]) + 1000}
    assert_same_bits(check(device, summed), check(device, case))


@pytest.mark.on_blackwell
@on_each_route
@pytest.mark.parametrize("layout", ["paged", "padded"])
def test_one_number_for_all_lengths(device, name, layout):
    case = case_of(name, keys=(141, 141), layout=layout)
    result = check(device, without_lengths(case) | {"key_count": 141})
    assert_close(result, expected_of(case), fp8=case["q"].itemsize == 1)


@pytest.mark.parametrize("count", [0, -1])
def test_a_count_of_no_keys(device, count):
    assert not check(device, without_lengths(dense_case()) | {"key_count": count})[0].any()


def test_a_plan_serves_other_rows(device):
    case = in_other_rows(route_case("decode", splits=2), [4, 0, 2])
    plan = foveal.plan(**put(case | {"cache_batch_idx": ints([-1, 0, -1])}, device))
    check(device, case | {"plan": plan})


@on_each_route
@pytest.mark.parametrize("planned_rows", [[1, 0, 2], [1, -1, 2]])
@pytest.mark.parametrize("length", [70, 700])
def test_an_invariant_plan_serves_a_missing_row(device, name, planned_rows, length):
    case = case_of(name, keys=(length,) * 3, layout="padded", splits=None, batch_invariant=True)
    case = in_other_rows(case, [1, 0, 2])
    plan = foveal.plan(**put(case | {"cache_batch_idx": ints(planned_rows)}, device))
    out, lse = check(device, case | {"cache_batch_idx": ints([1, -1, 2]), "plan": plan})
    assert not out[1].any()
    assert (lse[1] == -np.inf).all()


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("paged", {"cache_batch_idx": ints([0, 3, 1])}, "cache_batch_idx: got 3 for request 1.*page_table"),
        ("padded", {"cache_batch_idx": ints([0, 1, 7])}, "cache_batch_idx: got 7 for request 2.*the cache"),
        ("padded", {"cache_batch_idx": ints([0])}, r"cache_batch_idx: got shape \[1\]; expected \[3\]"),
        ("ragged", {"cache_batch_idx": ints([0, 1, 2])}, "cache_batch_idx: got it together with ragged"),
        ("paged", {"key_count": 3}, "key_count: got it together with seqlens_k"),
        ("ragged", {"key_count": 3}, "key_count: got it together with"),
        ("padded", {"key_count": 154, "seqlens_k": None}, "key_count: got 154; expected at most 153"),
        ("paged", {"cu_seqlens_k": ints([0, 1, 2, 3])}, "cu_seqlens_k: got it together with"),
        (
            "paged",
            {"cu_seqlens_k": ints([0, 9, 8, 9]), "seqlens_k": None},
            "cu_seqlens_k: got offsets 9 to 8",
        ),
        ("paged", {"cu_seqlens_k": ints([0, 1, 2, 999]), "seqlens_k": None}, "cu_seqlens_k: got length 997"),
    ],
)
def test_bad_addressing(device, layout, change, message, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        run(device, foveal.attention, **dense_case(layout=layout) | change)
