"""Small calls on Hopper, which take one launch, and e4m3 codes in the few-rows kernels."""

import numpy as np
import pytest
from support import (
    BF16,
    FP16,
    assert_close,
    assert_exactly,
    assert_same_bits,
    check,
    dense_case,
    expected_of,
    info_of,
    offsets,
    operation_of,
    put,
    run,
    sparse_case,
)

import foveal

CLUSTERED = "sm90/few_rows_clustered"
LATENT = {"latent": True, "kv_heads": 1}


def kernel_of(device, case):
    return foveal.kernel_name(operation_of(case), **put(case, device))


def check_clustered(device, case):
    assert kernel_of(device, case) == CLUSTERED
    check(device, case)
    return foveal.plan(**put(case, device)).items


@pytest.mark.parametrize("rows", [16, 32])
@pytest.mark.parametrize(
    "cache",
    [
        *({"dim": dim, "e4m3": e4m3} for dim in (64, 128, 256) for e4m3 in (False, True)),
        *({"dim": 96, "dtype": FP16, "e4m3": e4m3} for e4m3 in (False, True)),
        *({"dim": 576, **LATENT, "e4m3": e4m3} for e4m3 in (False, True)),
        *({"dim": 576, **LATENT, "e4m3": e4m3, "softcap": 9.0} for e4m3 in (False, True)),
        {"dim": 512, **LATENT},
        *({"kv_format": name} for name in ("v32_fp8", "v4_fp8", "v41_fp4")),
    ],
    ids=lambda cache: "-".join(map(str, cache.values())),
)
def test_every_variant(hopper, cache, rows):
    if rows == 32 and cache.get("e4m3"):
        rows = 4  # Codes have no wide tiles.
    # Tiles of 32 rows are taken where those of 16 wouldn't all run at once.
    twins = 2 if cache.get("dim", 512) <= 128 and hopper == "cuda" else 1
    requests = 1 if rows <= 16 else twins * info_of(hopper).processors // 2 + 1
    keys = [140] if rows <= 16 else [1 + 37 * i % 40 for i in range(requests)]
    if "kv_format" in cache:
        case = sparse_case(tokens=requests, heads=rows - 3, count=max(keys), **cache)
    else:
        case = dense_case(keys=keys, heads=rows - 3, layout="padded", **{"kv_heads": 1} | cache)
    items = check_clustered(hopper, case)
    assert (max(len(item.rows) for item in items) > 16) == (rows == 32)
    assert len({item.keys for item in items if item.request == 0}) == (3 if rows <= 16 else 1)


@pytest.mark.parametrize("blocks", [1, 2, 3, 5, 6, 16, 45])
@pytest.mark.parametrize("route", ["sparse", "gqa"])
def test_any_number_of_pieces(hopper, route, blocks):
    keys = 64 * blocks - 9
    if route == "sparse":
        case = sparse_case(tokens=1, heads=11, count=keys, kv_format="v32_fp8", with_sink=True)
    else:
        case = dense_case(keys=[keys], heads=5, kv_heads=1, layout="padded", with_sink=True)
    pieces = {item.keys for item in check_clustered(hopper, case)}
    assert sorted(key for piece in pieces for key in piece) == list(range(keys))
    assert len(pieces) >= min(blocks, 4)


def in_a_wide_table(case):
    return case | {"page_table": np.pad(case["page_table"], [(0, 0), (0, 200)], constant_values=-1)}


@pytest.mark.parametrize("keys", [0, 70, 3000, 4100])
@pytest.mark.parametrize(
    "shape", [{"dim": 64}, {"dim": 120}, {"dim": 256}, {"dim": 576, **LATENT}], ids=lambda shape: shape["dim"]
)
def test_further_clusters_join_in_for_one_long_request(hopper, shape, keys):
    options = {"heads": 13, "kv_heads": 1, "page_size": 64, "with_sink": True} | shape
    case = in_a_wide_table(dense_case(queries=[1], keys=[keys], **options))
    pieces = {item.keys for item in check_clustered(hopper, case)}
    assert sorted(key for piece in pieces for key in piece) == list(range(keys))
    has_room = info_of(hopper).processors >= 32
    assert (foveal.workspace_size(foveal.attention, **put(case, hopper)) > 0) == has_room
    if keys != 3000:  # There it depends on the card's clusters.
        assert (len(pieces) > 16) == (has_room and keys == 4100)


@pytest.mark.parametrize("keys", [[9000, 70, 0], [0, 0], [3000, 3100, 2900], [1, 5000], [190, 130]], ids=str)
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize(
    "shape",
    [{"dim": 128, "kv_heads": 1}, {"dim": 256, "kv_heads": 2}, {"dim": 576, **LATENT}],
    ids=lambda shape: shape["dim"],
)
def test_a_few_requests_share_the_clusters_by_their_lengths(hopper, shape, is_ragged, keys):
    queries = [1] * len(keys) if is_ragged else 1
    case = dense_case(queries=queries, keys=keys, heads=12, page_size=64, with_sink=True, **shape)
    case["page_table"] = np.pad(case["page_table"], [(0, 0), (0, 1000)], constant_values=-1)
    if info_of(hopper).processors < 32:
        pytest.skip("needs room for several clusters")
    items = check_clustered(hopper, case)
    pieces = [{item.keys for item in items if item.request == request} for request in range(len(keys))]
    for own, size in zip(pieces, keys, strict=True):
        assert sorted(key for piece in own for key in piece) == list(range(size))
        assert (len(own) > 3) == (size > 2000)


@pytest.mark.parametrize("shape", [{"dim": 64}, {"dim": 128, "e4m3": True}], ids=lambda shape: shape["dim"])
def test_a_long_request_among_many_is_not_left_to_one_block(hopper, shape):
    keys = [20_000] + [9] * (info_of(hopper).processors - 1)
    case = dense_case(keys=keys, heads=4, kv_heads=1, page_size=64, **shape)
    assert max(len(item.keys) for item in foveal.plan(**put(case, hopper)).items) < 5000


@pytest.mark.parametrize("filling", [0, 1, 0xFF])
def test_further_clusters_take_any_workspace_and_leave_it_fit_for_the_next_call(hopper, filling):
    case = in_a_wide_table(dense_case(keys=[4100], heads=4, kv_heads=1, dim=256, page_size=64))
    case["q"][0, 0, 1] *= BF16.type(1e30)  # A row to repair.
    first, case = check(hopper, case), put(case, hopper)
    workspace = put(np.full(foveal.workspace_size(foveal.attention, **case), filling, np.uint8), hopper)
    for _ in range(2):
        assert_same_bits(foveal.attention(**case, workspace=workspace), first)


@pytest.mark.parametrize("valid", [2048, 700, 0])
def test_further_clusters_share_a_list(hopper, valid):
    case = sparse_case(tokens=1, heads=16, count=2048, kv_format="v32_fp8", with_sink=True)
    case["indices"][:, valid:] = -1
    check_clustered(hopper, case)
    workspace = foveal.workspace_size(foveal.sparse_attention, **put(case, hopper))
    assert (workspace > 0) == (info_of(hopper).processors >= 32)


def test_many_heads_are_cut_into_tiles(hopper):
    items = check_clustered(hopper, sparse_case(tokens=1, heads=70, count=100, kv_format="v4_fp8"))
    assert {row for item in items for row in item.rows} == set(range(70))


@pytest.mark.parametrize("count", [200, 1700])
@pytest.mark.parametrize("valid", [0, 1, 130])
def test_lists_with_an_invalid_tail(hopper, count, valid):
    case = sparse_case(tokens=1, heads=8, count=count, index_type=np.int64)
    case["indices"][:, valid:] = -1
    check_clustered(hopper, case)


@pytest.mark.parametrize("lengths", [None, ([70, 0], [0, 900]), ([3, 100], [65, 0])])
def test_two_lists(hopper, lengths):
    main, extra = lengths or (None, None)
    lists = {"count": 100, "extra_count": 900, "lengths": main, "extra_lengths": extra}
    case = sparse_case(tokens=2, heads=4, kv_format="v4_fp8", extra_kv_format="v4_fp8", **lists)
    case["extra_indices"][0, 500:] = -1
    check_clustered(hopper, case)


@pytest.mark.parametrize("queries", [[1, 1, 1], [0, 3, 0], [9, 0, 1]])
def test_ragged_queries(hopper, queries):
    case = dense_case(queries=queries, keys=[90, 120, 0], heads=2, kv_heads=1, causal=True, softcap=20)
    check_clustered(hopper, case)


def test_ragged_padding_sees_no_keys(hopper):
    case = dense_case(queries=[2, 2], keys=[100, 60], heads=4, kv_heads=2, causal=True, with_sink=True)
    case["cu_seqlens_q"] = offsets([1, 1]) + 1
    check_clustered(hopper, case)
    out, lse = run(hopper, foveal.attention, **case)
    assert_exactly(out[[0, 3]], 0)
    assert_exactly(lse[[0, 3]], -np.inf)


def test_a_window_bounds_a_long_request(hopper):
    case = dense_case(keys=[3000, 20], heads=4, kv_heads=1, dim=64, causal=True)
    case["page_table"] = np.pad(case["page_table"], [(0, 0), (0, 8000)], constant_values=-1)
    assert kernel_of(hopper, case) == "sm90/few_rows"
    check_clustered(hopper, case | {"window": (127, 0)})


@pytest.mark.parametrize("option", [{"splits": 2}, {"batch_invariant": True}], ids=str)
def test_the_callers_cuts_take_a_plan(hopper, option):
    case = sparse_case(tokens=1, heads=8, count=300)
    assert (kernel_of(hopper, case), kernel_of(hopper, case | option)) == (CLUSTERED, "sm90/few_rows")


def test_a_short_list_needs_no_workspace_and_repeats_its_bits(hopper):
    case = put(sparse_case(tokens=1, heads=16, count=700, kv_format="v32_fp8"), hopper)
    assert foveal.workspace_size(foveal.sparse_attention, **case) == 0
    assert_same_bits(foveal.sparse_attention(**case), foveal.sparse_attention(**case))


def test_a_merged_row_is_repaired(hopper):
    case = dense_case(keys=[200], heads=3, kv_heads=1, dim=256, layout="padded")
    case["q"][0, 0, 1] *= BF16.type(1e30)
    check_clustered(hopper, case)


@pytest.mark.parametrize("splits", [None, 1])
@pytest.mark.parametrize("size", [1e-30, 1e-6, 1, 1e6, 1e30])
def test_codes_under_queries_beyond_fp16(hopper, size, splits):
    case = dense_case(keys=[150], heads=4, kv_heads=1, e4m3=True, scale=0.09 / size, splits=splits)
    case["q"] *= BF16.type(size)
    check(hopper, case)


@pytest.mark.parametrize("splits", [None, 1])
def test_codes_under_one_huge_element_of_a_query(hopper, splits):
    case = dense_case(keys=[100], heads=4, kv_heads=1, e4m3=True, layout="padded", splits=splits)
    case["k"][0, :100, :, 5] = 0
    case["q"][0, 0, 1:3, 5] = [3e3, 1e20]
    check(hopper, case)


def check_query_codes(device, out_type=BF16, **shape):
    """They are exact in the products, so the result has 16-bit accuracy."""
    case = dense_case(e4m3=True, e4m3_q=True, q_scale=0.75, k_scale=1.5, **shape)
    assert "few_rows" in kernel_of(device, case)
    assert_close(check(device, case, out_type=out_type), expected_of(case))
    sizes = [
        foveal.workspace_size(foveal.attention, **put(case | queries, device))
        for queries in ({}, {"q": case["q"].astype(BF16), "q_scale": None})
    ]
    assert sizes[0] == sizes[1], "the queries are copied"


@pytest.mark.memcheck
@pytest.mark.parametrize("splits", [None, 2])
@pytest.mark.parametrize("dim", [48, 64, 112, 128, 144, 256])
def test_e4m3_queries_are_read_where_they_lie(hopper, dim, splits):
    out_type = BF16 if dim % 64 == 0 else FP16
    check_query_codes(hopper, out_type, dim=dim, heads=13, kv_heads=1, keys=[330, 0], splits=splits)


@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 9.0, "dim": 256},
        {"chunk": 100},
        {"matrix": "tree"},
        {"window": (70, 0), "with_sink": True},
        {"queries": [1, 0, 3] * 15, "keys": [70, 5, 3] * 15, "splits": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_e4m3_queries_with_options(hopper, options):
    check_query_codes(hopper, **{"queries": 3, "causal": True} | options)


@pytest.mark.parametrize("heads", [13, 29])
@pytest.mark.parametrize("mask", [{"window": (70, 0)}, {"chunk": 100}], ids=["window", "chunk"])
@pytest.mark.parametrize(
    "cache",
    [
        {"dim": 96},
        {"dim": 128, "softcap": 9},
        {"dim": 192, "v_dim": 128},
        {"dim": 256, "softcap": 9},
        {"dim": 256, "softcap": 9, "e4m3": True},
    ],
    ids=lambda cache: "-".join(map(str, cache.values())),
)
def test_planned_variants_with_and_without_bounds(hopper, cache, mask, heads):
    case = dense_case(keys=[170], heads=heads, kv_heads=1, splits=2, **cache, **mask)
    assert kernel_of(hopper, case) == "sm90/few_rows"
    check(hopper, case)


@pytest.mark.parametrize("heads", [16, 32])
def test_planned_latent_rows_with_a_soft_cap(hopper, heads):
    check(hopper, dense_case(keys=[130], heads=heads, dim=576, **LATENT, softcap=9, splits=2))
