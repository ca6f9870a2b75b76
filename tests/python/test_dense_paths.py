"""The paths of Hopper's dense kernel: head sizes, soft caps, and e4m3 caches that are staged or expanded."""

import numpy as np
import pytest
from support import (
    BF16,
    FP16,
    as_crowded,
    assert_close,
    assert_same_bits,
    check,
    dense_case,
    expected_of,
    ints,
    put,
    run,
)

import foveal

both_types = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)


def check_dense(hopper, case, **options):
    assert foveal.kernel_name(foveal.attention, **put(case, hopper)) == "sm90/dense"
    return check(hopper, case, **options)


@both_types
@pytest.mark.parametrize(
    ("dim", "v_dim"),
    [(40, 56), (72, 72), (80, 80), (88, 24), (96, 96), (104, 120), (512, 512), (320, 64), (64, 400)],
)
def test_head_sizes(hopper, dim, v_dim, dtype):
    shape = {"keys": [270, 40], "heads": 2, "kv_heads": 1, "dim": dim, "v_dim": v_dim, "dtype": dtype}
    check_dense(hopper, dense_case(**shape, queries=[70, 9], layout="ragged", causal=True, splits=1))
    check_dense(hopper, dense_case(**shape, queries=20, e4m3=dim % 16 == 0, splits=2, with_sink=True))


def test_a_pair_of_blocks_takes_many_uneven_tiles(hopper):
    case = dense_case(queries=[70, 1, 0, 20], keys=[140, 70, 5, 0], heads=2, kv_heads=1, dim=512, causal=True)
    check_dense(hopper, case, times=as_crowded(hopper, 41))


@both_types
@pytest.mark.parametrize(
    "options", [{"matrix": "tree", "softcap": 30}, {"matrix": "bias", "dropout": 0.2, "splits": 2}], ids=str
)
def test_a_pair_of_blocks_takes_every_option(hopper, options, dtype):
    shape = {"queries": 35, "keys": [110, 40], "heads": 2, "kv_heads": 1, "dim": 512, "dtype": dtype}
    check_dense(hopper, dense_case(**shape, **options))


@pytest.mark.parametrize("dim", [64, 128])
def test_a_last_block_that_is_scored_by_half(hopper, dim):
    """Only a worker with several tiles does that. The same rows have the same bits in a small call."""
    case = dense_case(queries=[70], keys=[150], heads=1, kv_heads=1, dim=dim, causal=True, splits=1)
    alone, crowded = (check_dense(hopper, case, times=times) for times in (1, as_crowded(hopper, 600)))
    assert_same_bits([part[:70] for part in crowded], alone)


def test_a_pair_of_blocks_folds_legs(hopper):
    check_dense(hopper, dense_case(keys=[8200], heads=40, kv_heads=1, dim=272, dtype=FP16, splits=1))


def test_a_pair_of_blocks_repairs_rows(hopper):
    case = dense_case(queries=2, keys=[5], heads=1, kv_heads=1, dim=512, causal=True, layout="full")
    expected = expected_of(case)
    case["v"][0, -1, 0, [3, 300]] = np.nan
    out, lse = run(hopper, foveal.attention, **case)
    assert_close((out[:, :1], lse[:, :1]), [part[:, :1] for part in expected])
    assert np.flatnonzero(np.isnan(out[0, 1, 0])).tolist() == [3, 300]


@both_types
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize(("softcap", "scale"), [(64, 1e-4), (50, None), (30, 0.3), (2, None), (65, None)])
def test_soft_caps_on_small_and_large_scores(hopper, softcap, scale, dim, dtype):
    shape = {"queries": 40, "keys": [270, 1], "heads": 2, "kv_heads": 1, "dim": dim, "dtype": dtype}
    check_dense(hopper, dense_case(**shape, causal=True, softcap=softcap, scale=scale))


def test_an_invariant_capped_row_does_not_depend_on_its_neighbours(hopper):
    case = dense_case(queries=40, keys=[270], heads=1, kv_heads=1, softcap=50, batch_invariant=True)
    quiet = check_dense(hopper, case)
    case["q"][:, 1::2] *= 64
    loud = check_dense(hopper, case)
    assert_same_bits([part[:, ::2] for part in loud], [part[:, ::2] for part in quiet])


@both_types
@pytest.mark.parametrize(
    "options",
    [
        {"ranges": "documents", "dim": 64},
        {"ranges": "any", "dim": 272, "splits": 2},
        {"ranges": "spans", "batch_invariant": True, "softcap": 30},
        {"matrix": "tree"},
        {"matrix": "bool", "ranges": "any", "dim": 96},
    ],
    ids=str,
)
def test_masks_on_long_blocks(hopper, options, dtype):
    shape = {"queries": 70, "keys": [300, 80], "heads": 2, "kv_heads": 1, "dtype": dtype}
    check_dense(hopper, dense_case(**shape, **options))


@pytest.mark.parametrize(("dim", "page_size"), [(64, 32), (128, 256), (256, 64), (96, 24)])
def test_boxes_as_long_as_pages_allow(hopper, dim, page_size):
    check_dense(hopper, dense_case(queries=70, keys=[420], heads=2, kv_heads=1, dim=dim, page_size=page_size))


@pytest.mark.parametrize("e4m3", [False, True])
def test_staged_rows_of_small_pages(hopper, e4m3):
    check_dense(
        hopper,
        dense_case(queries=[50, 3], keys=[200, 70], heads=8, kv_heads=1, page_size=3, e4m3=e4m3, causal=True),
    )


# Requests of 384 rows and more are staged.
PROMPTS = {"queries": [3, 64, 1, 65], "keys": [140, 200, 70, 65], "heads": 6, "kv_heads": 1, "e4m3": True}


def workspace_size(hopper, case):
    return foveal.workspace_size(foveal.attention, **put(case, hopper))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": FP16, "layout": "ragged", "dim": 80},
        {"page_size": 8, "dim": 64, "window": (20, 0)},
        {"layout": "padded", "dim": 192, "v_dim": 128, "heads": 12, "kv_heads": 2, "splits": 2},
        {"dim": 272, "v_dim": 16, "batch_invariant": True},
    ],
    ids=str,
)
def test_staged_keys(hopper, changes):
    case = dense_case(**PROMPTS | changes, causal=True, k_scale=0.7, v_scale=1.3)
    narrow = {name: case[name].astype(case["q"].dtype) for name in "kv"}
    plain = {name: value for name, value in case.items() if not name.endswith("_scale")} | narrow
    assert workspace_size(hopper, case) > workspace_size(hopper, plain)
    check_dense(hopper, case)


def test_requests_that_share_pages_outgrow_the_room_for_staged_keys(hopper):
    check_dense(hopper, dense_case(**PROMPTS | {"queries": 64, "keys": [400]}, dim=64, causal=True), times=3)


def test_the_room_for_staged_keys_is_bounded(hopper):
    case = dense_case(**PROMPTS, causal=True)
    case["page_table"] = np.pad(case["page_table"], [(0, 0), (0, 100_000)])
    arguments = put(case, hopper)
    pages = np.broadcast_to(case["k"][:1], (1_000_000, *case["k"].shape[1:]))
    arguments |= put({"k": pages, "v": pages}, hopper)
    assert 256 << 20 < foveal.workspace_size(foveal.attention, **arguments) < 320 << 20
    assert foveal.workspace_size(foveal.attention, **arguments, batch_invariant=True) < 512 << 20


def test_staged_keys_pieces_and_a_grids_legs_fit_the_invariant_workspace(hopper):
    case = dense_case(queries=[1] * 4, keys=[16] * 4, heads=32, kv_heads=4, dim=512, e4m3=True, causal=True)
    pages = np.broadcast_to(case["k"][:1], (8192, *case["k"].shape[1:]))
    case |= {
        "q": np.broadcast_to(case["q"][:1], (512, 32, 512)),
        "cu_seqlens_q": np.arange(0, 513, 128),
        "k": pages,
        "v": pages,
        "page_table": np.zeros((4, 8192), np.int32),
        "batch_invariant": True,
    }
    arguments = put(case, hopper)
    plan = foveal.plan(**arguments, schedule="grid")
    assert 400 << 20 < foveal.workspace_size(foveal.attention, **arguments, plan=plan) <= 512 << 20


def test_a_page_that_is_out_of_range_is_not_staged(hopper):
    case = dense_case(**PROMPTS | {"queries": 64, "keys": [160]}, dim=64)
    table = case["page_table"]
    expected = expected_of(case | {"page_table": np.delete(table, 4, axis=1), "seqlens_k": ints([144])})
    table[0, 4] = -1
    check_dense(hopper, case, expected=expected)
