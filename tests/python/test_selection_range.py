"""Choosing tokens at the ends of each type: infinities, NaN, and sums that leave fp32's range."""

import ml_dtypes
import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    FP16,
    FP32,
    assert_exactly,
    index_case,
    ints,
    is_hopper,
    pack,
    paginate,
    run,
    types_of,
)
from support.checks import describe

import foveal
from foveal import reference

INF, NAN = np.inf, np.nan
TINY = 2.0**-126

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_scores(device, expected, q, k, weights, **options):
    """The last query's, which sees every key. The reference must agree."""
    expected = np.array(expected, FP32)
    np.testing.assert_equal(reference.index_scores(q, k, weights, **options)[-1].astype(FP32), expected)
    np.testing.assert_equal(run(device, foveal.index_scores, q, k, weights, **options)[-1], expected)


def ones(queries, keys, heads, dim, dtype):
    return np.ones((queries, heads, dim), dtype), np.ones((keys, dim), dtype), np.ones((queries, heads), FP32)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("heads", "dim"), [(8, 128), (48, 128), (64, 128), (1, 48), (100, 20), (200, 128)])
def test_an_infinite_key_has_an_infinite_score(device, heads, dim, dtype):
    q, k, weights = ones(3, 200, heads, dim, dtype)
    k[[5, 130, 199, 77], [0, dim - 1, 3, 1]] = INF, INF, -INF, NAN
    expected = np.full(200, heads * dim, FP32)
    expected[[5, 130, 199, 77]] = INF, INF, 0, NAN
    assert_scores(device, expected, q, k, weights)
    assert_scores(device, -expected, q, k, -weights)
    assert_exactly(run(device, foveal.select_tokens, q, k, weights, 3), [0, 5, 130])


@pytest.mark.parametrize("poison", [INF, NAN])
@pytest.mark.parametrize("name", ["q", "weights"])
@pytest.mark.parametrize("heads", [8, 48])
def test_a_query_that_is_not_finite_stays_in_its_row(device, heads, name, poison):
    q, k, weights = ones(5, 70, heads, 32, BF16)
    {"q": q, "weights": weights}[name][2].flat[3] = poison
    expected = np.where(np.tri(5, 70, 65), [[heads * 32]] * 2 + [[poison]] + [[heads * 32]] * 2, -INF)
    np.testing.assert_equal(run(device, foveal.index_scores, q, k, weights), expected)


@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_scales_of_zero_and_either_sign(device, dtype):
    q, k, weights = ones(1, 4, 8, 16, dtype)
    k[3] = -1
    k_scale = np.array([0, -2, 2.0**127, 2.0**127], FP32)
    assert_scores(device, [0, -256, INF, 0], q, k, weights, k_scale=k_scale)
    assert_scores(device, [0] * 4, q, k, weights, k_scale=0.0)


@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_scales_that_are_not_finite_are_refused_or_follow_the_formula(device, dtype):
    q, k, weights = ones(1, 4, 8, 16, dtype)
    k[3] = -1
    k_scale = np.array([INF, -INF, NAN, INF], FP32)
    if device == "cpu":
        with pytest.raises(ValueError, match="k_scale"):
            foveal.index_scores(q, k, weights, k_scale=k_scale)
    else:
        assert_scores(device, [INF, -INF, NAN, NAN], q, k, weights, k_scale=k_scale)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("q_type", [E4M3, BF16, FP16], ids=str)
def test_the_nan_of_e4m3(device, q_type, code):
    q, k, weights = ones(1, 3, 8, 16, E4M3)
    k.view(np.uint8)[1, 9] = code
    assert_scores(device, [128, NAN, 128], q.astype(q_type), k, weights)


def test_products_beyond_fp32(device):
    """They cancel, or a small weight brings them back, or the first of them is negative."""
    q, k, weights = np.zeros((1, 2, 128), BF16), np.zeros((4, 128), BF16), np.array([[3, -1]], FP32)
    q[..., [0, 127]] = 2.0**100
    k[:, [0, 127]] = np.array([[1, -1], [1, 1], [-1, 2], [-1, -1]]) * 2.0**100
    assert_scores(device, [0, INF, INF, 0], q, k, weights)
    assert_scores(device, [0, 2.0**122, 2.0**121, 0], q, k, weights * FP32.type(2.0**-80))


@pytest.mark.parametrize("dtype", [E4M3, FP16, BF16], ids=str)
@pytest.mark.parametrize("is_tensor", [False, True])
@pytest.mark.parametrize(("weight", "scale"), [(126, -120), (-140, 120), (100, 30), (-100, -55)])
def test_extreme_weights_and_scales(device, weight, scale, is_tensor, dtype):
    """As powers of two. The sums over heads are 2 ** 5 and 2 ** -9 times the weight."""
    q, k, _ = ones(1, 2, 3, 16, dtype)
    q[...], k[0], k[1] = 1 / 8, 256, 2.0**-6
    q[..., 1:] = 0
    weights = np.array([[1, 1, -1]], FP32) * FP32.type(2.0**weight)
    k_scale = np.full(2, 2.0**scale, FP32) if is_tensor else 2.0**scale
    assert_scores(device, 2.0 ** (weight + scale + np.array([5, -9])), q, k, weights, k_scale=k_scale)


@pytest.mark.parametrize("page_size", [7, 64])
@pytest.mark.parametrize("kind", ["index_fp8", BF16], ids=str)
def test_keys_of_a_missing_page_are_hidden_from_any_query(gpu, kind, page_size):
    case = index_case(kind=kind, queries=3, keys=[300], page_size=page_size, whole_numbers=True)
    case["q"][0, 0], case["weights"][0, 1] = NAN, INF
    expected = reference.index_scores(**case)
    expected[..., page_size : 2 * page_size] = -INF
    case["page_table"][0, 1] = -1
    np.testing.assert_equal(run(gpu, foveal.index_scores, **case), expected)


def drawn_numbers(rng, shape, dtype):
    """Near one magnitude anywhere in the type's range, or all over it; now and then with special values."""
    info = ml_dtypes.finfo(dtype)
    least, most = float(info.smallest_subnormal), float(info.max)
    ends = np.log2([least, most])
    centre = rng.choice([0, rng.uniform(*ends), rng.uniform(*ends), rng.choice(ends)])
    exponents = (centre + rng.choice([1, 1, 4, 300]) * rng.uniform(-1, 1, shape)).clip(*ends)
    numbers = (2.0**exponents * rng.choice(rng.choice([[-1, 1], [1, 1]]), shape)).clip(-most, most)
    specials = rng.choice([0, -0.0, least, most, -most, INF, -INF, NAN], 2)
    is_special = rng.random(shape) < rng.choice([0, 0, 3 / max(numbers.size, 1), 0.02])
    return np.where(is_special, rng.choice(specials, shape), numbers).astype(dtype)


def drawn_case(rng, device):
    """A call for the reference, and the same one for Foveal, whose cache may be packed."""
    is_packed = rng.random() < 0.25
    wide = types_of(device)[rng.integers(len(types_of(device)))]
    q_type, k_type = [(E4M3, E4M3), (wide, E4M3), (wide, wide), (wide, wide), (E4M3, wide)][
        rng.integers(2 if is_packed else 5)
    ]
    layout = "paged" if is_packed else rng.choice(["paged", "padded", "ragged"])
    keys = rng.choice([0, -1, 1, 9, 40, 70, 150], rng.integers(1, 5)).tolist()
    case = index_case(
        keys=keys,
        queries=int(rng.integers(1, 4)) if rng.random() < 0.5 else rng.integers(0, 8, len(keys)).tolist(),
        heads=rng.choice([1, 3, 8, 32, 48, 64, 130]),
        dim=128 if is_packed else rng.choice([5, 16, 48, 128]),
        kind=k_type,
        q_type=q_type,
        layout=layout,
        page_size=rng.choice([3, 64]),
        with_k_scale=is_packed or rng.random() < 0.5,
    )
    tokens = case["q"].shape[:-2]
    if "cu_seqlens_q" in case:
        case["cu_seqlens_q"] += rng.integers(3)
        tokens = (case["cu_seqlens_q"][-1] + rng.integers(3),)
    case["q"] = drawn_numbers(rng, tokens + case["q"].shape[-2:], q_type)
    case["k"] = drawn_numbers(rng, case["k"].shape, k_type)
    case["weights"] = drawn_numbers(rng, case["q"].shape[:-1], [FP32, FP32, BF16, FP16][rng.integers(4)])
    if "k_scale" in case:
        case["k_scale"] = drawn_numbers(rng, case["k_scale"].shape, FP32)
        if device == "cpu" and not is_packed:  # There a tensor of scales is checked, and must be finite.
            case["k_scale"] = np.nan_to_num(case["k_scale"])
    elif rng.random() < 0.5:
        case["k_scale"] = float(FP32.type(rng.choice([-1, 1]) * 2 ** rng.uniform(-149, 127)))
    if not is_packed:
        return case, case
    case["k_scale"] = abs(case["k_scale"])
    rows = pack("index_fp8", case["k"].view(np.uint8).reshape(-1, 128), case["k_scale"].reshape(-1, 1))
    cache = paginate(rows, case["k"].shape[1], "index_fp8")
    return case, case | {"k": cache, "k_scale": None, "kv_format": "index_fp8"}


def rounding_bound(case, precision):
    """Each term may be off by `precision` of itself, and each step by fp32's least normal number."""
    names = case.keys() & {"q", "k", "weights", "k_scale"}
    sizes = {name: np.nan_to_num(abs(np.asarray(case[name], float)), posinf=0) for name in names}
    relative = reference.index_scores(**case | sizes)
    steps = {"q": np.ones(case["q"].shape), "k": np.ones(case["k"].shape), "weights": sizes["weights"] + 1}
    return precision * relative + TINY * (1 + reference.index_scores(**case | sizes | steps))


@pytest.mark.parametrize("seed", range(4))
def test_drawn_scores_and_selections(device, seed):
    for number in range(100 if device == "cpu" else 25):
        rng = np.random.default_rng([seed, number])
        plain, case = drawn_case(rng, device)
        label = f"draw {number}: {describe(case)}"
        scores, expected = run(device, foveal.index_scores, **case), reference.index_scores(**plain)

        # Hopper's FP8 instructions cut every term of a product off 13 bits below the largest.
        is_coarse = device != "cpu" and is_hopper(device) and plain["q"].dtype == plain["k"].dtype == E4M3
        precision = plain["q"].shape[-1] * 2.0**-13 if is_coarse else 1e-5
        bound = np.where(np.isfinite(expected), rounding_bound(plain, precision), 0)
        is_near = ((expected - bound).astype(FP32) <= scores) & (scores <= (expected + bound).astype(FP32))
        wrong = ~np.where(np.isnan(expected), np.isnan(scores), is_near)
        assert not wrong.any(), f"{scores[wrong][:4]}, expected {expected[wrong][:4]} <- {label}"

        count = int(rng.choice([1, 7, 50]))
        lengths = (rounding_bound(plain, 1) > 0).sum(axis=-1)
        chosen = run(device, foveal.select_tokens, **case, count=count, slots=False)
        assert_exactly(chosen, reference.top_k(scores, count, lengths=lengths), label)


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
def test_drawn_rows_of_top_k(device, dtype):
    for number in range(40 if device == "cpu" else 12):
        rng = np.random.default_rng(number)
        columns, count = rng.choice([3, 70, 1000, 7000, 60_000]), int(rng.choice([1, 5, 64, 2048]))
        scores = np.stack([drawn_numbers(rng, columns, dtype) for _ in range(4)])
        lengths = ints([columns, rng.integers(columns), rng.choice([0, -1]), columns])
        chosen = run(device, foveal.top_k, scores, count, lengths=lengths)
        assert_exactly(chosen, reference.top_k(scores, count, lengths=lengths), f"draw {number}")
