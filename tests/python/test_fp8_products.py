"""Hopper's kernels for e4m3 queries over an e4m3 cache, whose two products are in FP8."""

import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    FP16,
    as_crowded,
    assert_close,
    assert_same_bits,
    check,
    dense_case,
    expected_of,
    ints,
    operation_of,
    put,
    run,
    sparse_case,
)

import foveal

FP8 = {"e4m3": True, "e4m3_q": True}
LATENT = {"latent": True, "kv_heads": 1, "causal": True}
SHAPES = {
    "sparse": {"heads": 64},
    "sparse-512": {"heads": 72, "dim": 512},
    "latent": LATENT | {"heads": 40, "queries": 2, "dim": 576, "page_size": 64},
    "d64": {"dim": 64, "queries": 21, "causal": True},
    "d128": {"dim": 128, "queries": 37, "causal": True},
    "d256": {"dim": 256, "queries": 19, "causal": True},
    "d128-capped": {"dim": 128, "queries": 37, "causal": True, "softcap": 1.5},
    "d256-capped": {"dim": 256, "queries": 19, "causal": True, "softcap": 2.0},
}
every_shape = pytest.mark.parametrize("shape", SHAPES)
every_schedule = pytest.mark.parametrize("shape", ["sparse", "latent", "d128", "d256"])


def case_of(shape, keys, **changes):
    if shape.startswith("sparse"):
        lists = {"tokens": len(keys), "lengths": keys, "count": max(keys) + 2}
        return sparse_case(**FP8 | SHAPES[shape] | lists | changes)
    return dense_case(**FP8 | SHAPES[shape] | {"keys": keys} | changes)


def check_fp8(device, case, **options):
    assert foveal.kernel_name(operation_of(case), **put(case, device)).endswith("_fp8")
    return check(device, case, **options)


@pytest.mark.memcheck
@pytest.mark.parametrize(("splits", "out_type"), [(1, BF16), (1, FP16), (2, FP16)], ids=str)
@every_shape
def test_a_small_call(hopper, shape, splits, out_type):
    scales = {"kv_scale": 1.5} if shape.startswith("sparse") else {"k_scale": 1.5}
    case = case_of(shape, [330, 0, 7], with_sink=True, splits=splits, q_scale=0.75, **scales)
    check_fp8(hopper, case, out_type=out_type)


@every_schedule
def test_workers_take_many_uneven_items_in_a_row(hopper, shape):
    keys = [200, 0, 64, 1, 129, 330, 5]
    changes = (
        {}
        if shape == "sparse"
        else {"queries": [1, 1, 2, 1, 3, 0, 1] if shape == "latent" else [1, 9, 40, 1, 17, 0, 2]}
    )
    case = case_of(shape, keys, splits=1, **changes)
    if shape == "sparse":
        case["indices"][0, :128] = case["indices"][5, 64:] = -1
    check_fp8(hopper, case, times=as_crowded(hopper, 61))


@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        ("sparse", {"page_size": None, "index_type": np.int64}),
        ("latent", {"page_size": 3, "window": (70, 0)}),
        ("latent", {"layout": "padded", "causal": False}),
        ("d64", {"dim": 48, "layout": "ragged", "queries": [30, 1, 50]}),
        ("d128", {"page_size": 1}),
        ("d128", {"dim": 96, "page_size": 8, "window": (150, 0)}),
        ("d128", {"layout": "padded", "causal": False}),
        ("d128-capped", {"dim": 48, "window": (150, 0)}),
        ("d256-capped", {"dim": 144, "page_size": 1}),
        ("d256", {"dim": 192, "v_dim": 128, "layout": "ragged", "queries": [30, 1, 50]}),
    ],
    ids=str,
)
def test_each_row_sees_just_its_keys(hopper, shape, changes):
    """Equal weights are exact in e4m3, so one key too many or too few stands out."""
    case = case_of(shape, [300, 2, 131], **changes)
    check_fp8(hopper, case)
    case["q"] = np.zeros_like(case["q"])
    assert_close(run(hopper, operation_of(case), **case), expected_of(case))


@pytest.mark.parametrize("out_type", [BF16, FP16], ids=str)
@pytest.mark.parametrize("shape", ["latent", "d128", "d256"])
def test_a_worker_folds_the_pieces_that_it_takes(hopper, shape, out_type):
    case = case_of(shape, [300], split_size=128, queries=1 if shape == "latent" else 9)
    alone = check_fp8(hopper, case, out_type=out_type)
    among = check_fp8(hopper, case, out_type=out_type, times=as_crowded(hopper, 400), schedule="per_head")
    assert_same_bits([part[:1] for part in among], alone)


def test_an_invariant_capped_row_does_not_depend_on_its_neighbours(hopper):
    case = case_of("d128", [270], queries=40, heads=1, kv_heads=1, softcap=50, batch_invariant=True)
    quiet = check_fp8(hopper, case)
    case["q"][:, 1::2] = np.sign(case["q"][:, 1::2].astype(np.float32)) * 64
    loud = check_fp8(hopper, case)
    assert_same_bits([part[:, ::2] for part in loud], [part[:, ::2] for part in quiet])


def test_a_prompt_may_be_cut_into_chunks_anywhere(hopper):
    case = case_of("d128", [300], queries=100, batch_invariant=True)
    whole = check_fp8(hopper, case)
    chunk = run(hopper, foveal.attention, **case | {"q": case["q"][:, 13:50], "seqlens_k": ints([250])})
    assert_same_bits(chunk, [part[:, 13:50] for part in whole])


@pytest.mark.parametrize("shape", ["latent", "d128", "d256-capped"])
def test_nan_in_a_key_that_only_later_rows_see(hopper, shape):
    case = case_of(shape, [40], layout="padded", heads=20 if shape == "latent" else 8, queries=9)
    case["q"] = np.zeros_like(case["q"])
    expected = expected_of(case)
    case.get("v", case["k"])[0, 39] = np.nan
    out, lse = run(hopper, foveal.attention, **case)
    assert np.isnan(out[:, -1].astype(np.float32)).all()
    assert_close((out[:, :-1], lse[:, :-1]), [part[:, :-1] for part in expected])


@pytest.mark.parametrize("q_scale", [1e-30, 1e5, 1e7, 1e12, 1e30])
@pytest.mark.parametrize("shape", ["sparse", "d64", "d128-capped"])
def test_scores_beyond_fp32(hopper, shape, q_scale):
    changes = {"heads": 33} if shape == "sparse" else {"queries": 9, "heads": 4, "kv_heads": 1}
    check_fp8(hopper, case_of(shape, [3, 0], q_scale=q_scale, **changes))


@pytest.mark.parametrize("q_scale", [1, 30], ids=["far below the cap", "around it"])
@pytest.mark.parametrize("shape", ["d128", "d256"])
def test_a_models_soft_cap(hopper, shape, q_scale):
    check_fp8(hopper, case_of(shape, [330, 40], softcap=50.0, q_scale=q_scale))


@pytest.mark.parametrize("q_scale", [30, 450, 7000])
def test_large_scores_under_a_small_cap(hopper, q_scale):
    check_fp8(hopper, case_of("d128-capped", [130, 40], q_scale=q_scale))


def test_one_plan_serves_calls_with_and_without_a_cap(hopper):
    arguments = put(case_of("d64", [330, 40]), hopper)
    plan = foveal.plan(**arguments)
    assert foveal.plan(**arguments, softcap=50.0, out=plan).kernel == "sm90/dense_fp8"


def test_a_cap_too_large_for_the_quick_form_keeps_its_accuracy(hopper):
    case = case_of("d128", [330, 40], softcap=1e5)
    assert_close(run(hopper, foveal.attention, **case), expected_of(case))


@pytest.mark.parametrize("keys", [1, 3])
@every_shape
def test_few_keys_whose_scores_cancel(hopper, shape, keys):
    """Two large terms cancel. An FP8 product would lose the small ones beside them."""
    is_sparse = shape.startswith("sparse")
    case = case_of(
        shape, [keys, 2] if is_sparse else [90], **({} if is_sparse else {"window": (keys - 1, 0)})
    )
    case["q"][..., :2] = 256
    case["kv" if is_sparse else "k"][..., :2] = [256, -256]
    check_fp8(hopper, case)


def one_long_request(rng, dim, keys, first_score, first_value):
    """Values of one sign, whose short sums lose most, and a first key that is aligned with the queries.

    Returns the case and its result. The cache's pages repeat, so that both are cheap.
    """
    page, rows = 128, 40
    direction = rng.standard_normal(dim)
    q = (direction + 0.2 * rng.standard_normal((rows, dim))).astype(E4M3)
    k, v = (0.3 * rng.standard_normal((2, 5, page, 1, dim))).astype(np.float32)
    if dim == 576:
        # A latent row is both: its first half shifts the values, and its second decides the scores.
        q[:, :256], direction[:256] = 0, 0
        k[..., :256] += 1
        k[0, 0, 0, :256] = first_value
    v += 1
    v[0, 0] = first_value
    aligned = slice(256 if dim == 576 else 0, None)
    k[0, 0, 0, aligned] = (direction * first_score * dim**0.5 / (direction @ direction))[aligned]
    k, v = k.astype(E4M3), v.astype(E4M3)
    table = np.concatenate([[0], rng.integers(1, 5, keys // page - 1)])

    scores = q.astype(float) @ k.reshape(-1, dim).astype(float).T * dim**-0.5
    weights = np.exp(scores) * np.bincount(table, minlength=5).repeat(page)
    values = (k[..., :512] if dim == 576 else v).reshape(5 * page, -1).astype(float)
    result = weights @ values / weights.sum(1, keepdims=True), np.log(weights.sum(1))
    case = {"q": q[None, None], "k": k, "page_table": ints([table]), "seqlens_k": ints([keys])}
    return case | ({} if dim == 576 else {"v": v}), [part[None, None] for part in result]


@pytest.mark.parametrize("first_value", [0, 2])
@pytest.mark.parametrize("dim", [128, 256, 576])
def test_a_tail_far_below_a_dominant_first_key(hopper, rng, dim, first_value):
    case, expected = one_long_request(rng, dim, 1024, 8 if first_value else 9.5, first_value)
    check_fp8(hopper, case | {"splits": 1}, expected=expected)


@pytest.mark.not_on_model
@pytest.mark.parametrize("splits", [None, 1])
@pytest.mark.parametrize(("first_score", "first_value"), [(0, 1), (14, 0), (14, 2), (9, 2), (20, 2)])
@pytest.mark.parametrize("dim", [64, 128, 256, 576])
def test_a_million_keys(hopper, rng, dim, first_score, first_value, splits):
    case, expected = one_long_request(rng, dim, 1 << 20, first_score, first_value)
    check_fp8(hopper, case | {"splits": splits}, expected=expected)
