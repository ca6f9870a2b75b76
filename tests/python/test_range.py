"""Every kernel at the ends of each type, on huge and tiny scores, and over very long sums."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from support import (
    BF16,
    E4M3,
    FORMATS,
    FP16,
    FP32,
    LATENT_FORMATS,
    assert_exactly,
    assert_lse,
    dense_case,
    expected_of,
    fetch,
    filled,
    for_all,
    ints,
    normal,
    operation_of,
    put,
    route_case,
    run,
    types_of,
)

import foveal
from foveal import reference
from foveal.reference._accuracy import L2_LIMITS

# Queries, heads and row width of a call that reaches each kernel. Rows of 576 are latent.
SHAPES = {
    "decode": (1, 4, 128),
    "prefill": (9, 8, 128),
    "latent-few": (1, 16, 576),
    "latent-many": (1, 40, 576),
    "sparse-few": (1, 16, 576),
    "sparse-many": (1, 40, 576),
    "odd": (2, 3, 44),
}
every_kernel = pytest.mark.parametrize("kernel", SHAPES)
both_types = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
PAGE = 16


def largest(dtype):
    return float(ml_dtypes.finfo(dtype).max)


def attend(device, kernel, dtype, factors, values, query=1.0, scale=1.0, **options):
    """Key j scores `query * factors[j] * scale`, and its value is `values[j]` in every column.

    Returns the result and the right one. Equal pages are stored once, so long calls take little memory.
    """
    queries, heads, width = SHAPES[kernel]
    pairs = np.stack(np.broadcast_arrays(factors, values), axis=-1).astype(dtype).astype(float)
    pages, table = np.unique(pairs.reshape(-1, 2 * PAGE), axis=0, return_inverse=True)
    pages, table = pages.reshape(-1, PAGE, 1, 2), table.reshape(1, -1).astype(np.int32)
    q, v = np.zeros((1, queries, heads, width), dtype), pages[..., 1:].repeat(width, -1).astype(dtype)
    k = v.copy() if width == 576 else np.zeros_like(v)
    q[..., -1], k[..., -1] = query, pages[..., 0]
    if kernel.startswith("sparse"):
        case = {"kv": k, "indices": (table[..., None] * PAGE + np.arange(PAGE)).reshape(1, 1, -1)}
    else:
        case = {
            "k": k,
            "v": None if width == 576 else v,
            "page_table": table,
            "seqlens_k": ints([len(pairs)]),
        }
    out, lse = run(device, operation_of(case), q, **case, scale=scale, **options)[:2]

    scores = pairs[:, 0] * float(q[0, 0, 0, -1]) * scale
    weights = np.exp(scores - scores.max())
    assert_lse(lse, scores.max() + np.log(weights.sum()))
    return out.astype(float), weights @ pairs[:, 1] / weights.sum()


def assert_nearest(out, right, dtype, slack=1e-4):
    """`right` rounded to `dtype`, but for `slack` of it."""
    info = ml_dtypes.finfo(dtype)
    step = max(2.0 ** np.floor(np.log2(abs(right))) * float(info.eps), float(info.smallest_subnormal))
    assert np.abs(out - right).max() <= step / 2 + slack * abs(right), (np.unique(out), right)


def affordable(device, keys):
    """The host model adds without the tensor cores' error, so it needs only the legs of a long sum."""
    return keys if device in ("cpu", "cuda") else 2**14 + 2 * PAGE


@every_kernel
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(FP16, 30000), (FP16, 65504), (BF16, 30000), (BF16, 1e10), (BF16, largest(BF16))],
    ids=str,
)
@pytest.mark.parametrize(("sign", "splits"), [(1, 1), (-1, 1), (1, 2), (-1, 2)])
@pytest.mark.sampled_on_model(3)
def test_huge_scores(device, kernel, dtype, size, sign, splits):
    """Key 3 leads by far, also where every score is beyond fp32."""
    factors = np.full(144, 0.0 if sign > 0 else -size)
    factors[3] = size if sign > 0 else -size / 2
    out, _ = attend(device, kernel, dtype, factors, np.arange(144), size, 11.3, splits=splits)
    assert_exactly(out, 3)


@both_types
def test_a_huge_score_in_every_column(device, dtype):
    q, k = filled(30000, (1, 256, 1, 128), dtype), filled(0, (1, 256, 1, 128), dtype)
    k[0, 3] = 30000
    assert_exactly(run(device, foveal.attention, q, k, filled([range(256)], k.shape, dtype))[0], 3)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_part_with_a_score_beyond_fp32_is_not_merged_as_empty(device, sign):
    q, k = filled(1e20, (1, 1, 1, 128)), filled(0 if sign > 0 else -1e20, (1, 8, 1, 128))
    k[0, 3], v = sign * 0.5e20, filled([range(8)], k.shape)
    parts = [run(device, foveal.attention, q, k[:, :4], v[:, :4])]
    parts.append(run(device, foveal.attention, q, k[:, 4:], v[:, 4:], causal=True, q_offset=4 * sign))
    assert_exactly(run(device, foveal.merge, *map(list, zip(*parts, strict=True)))[0], 3)


@every_kernel
@pytest.mark.parametrize(("dtype", "lead"), [(FP16, 12), (FP16, 17.5), (FP16, 20), (BF16, 17.5)], ids=str)
@pytest.mark.sampled_on_model(4)
def test_a_long_tail_of_small_weights(device, kernel, dtype, lead):
    first = np.arange(affordable(device, 2**18)) == 0
    out, right = attend(device, kernel, dtype, lead * first, 1 - first, splits=1)
    assert_nearest(out, right, dtype, slack=L2_LIMITS[dtype.name])
    assert (lead, len(first)) != (17.5, 2**18) or abs(right - 0.00654) < 1e-5


@every_kernel
@both_types
@pytest.mark.sampled_on_model(4)
def test_a_long_tail_beside_a_dominant_value(device, kernel, dtype):
    first = np.arange(affordable(device, 2**20)) == 0
    out, right = attend(device, kernel, dtype, first - 1.0, 2 * first - 1, scale=17.5, splits=1)
    assert_nearest(out, right, dtype, slack=L2_LIMITS[dtype.name] / 2)


@every_kernel
@both_types
@pytest.mark.parametrize("options", [{"splits": 1}, {"splits": 2}, {"batch_invariant": True}], ids=str)
@pytest.mark.sampled_on_model(4)
def test_the_mean_of_a_million_values(device, rng, kernel, dtype, options):
    values = np.resize(rng.uniform(1, 1.5, 1024), affordable(device, 2**20))
    out, right = attend(device, kernel, dtype, 0, values, **options)
    assert_nearest(out, right, dtype, slack=L2_LIMITS[dtype.name] / 5)


@pytest.mark.parametrize("offset", [0, 20, -100])
@pytest.mark.parametrize(("queries", "dim"), [(256, 128), (70, 64), (1, 128), (40, 44)])
def test_a_dominant_score_of_any_sign(device, rng, queries, dim, offset):
    """Against the first key's maximum, the dominant weight lies halfway between two bf16 numbers."""
    q, k = filled(0, (1, queries, 4, dim)), filled(0, (1, 512, 1, dim))
    q[..., :3], k[..., 0], k[..., 2] = 1, -50, offset
    k[0, 0, 0, 0], k[0, 400, 0, :2] = -20, (-16.5, -0.0304)
    v = normal(rng, k.shape)
    result = run(device, foveal.attention, q, k, v, scale=1.0, splits=1)
    assert reference.accuracy(result, reference.attention(q, k, v, scale=1.0)).ok


@every_kernel
@pytest.mark.parametrize("offset", [0, 20, -100])
def test_a_dominant_score_in_every_kernel(device, kernel, offset):
    """Against the first key's maximum, the dominant weight is about 0.4% from a bf16 number."""
    factors = np.full(512, offset - 28.0)
    factors[0], factors[400] = offset - 4, offset
    values = np.where(np.arange(512) == 400, 1.9921875, 0)
    out, right = attend(device, kernel, BF16, factors, values, scale=np.log(32 * 1.0038) / 4, splits=1)
    assert_nearest(out, right, BF16, slack=L2_LIMITS["bfloat16"] / 5)


@every_kernel
@both_types
@pytest.mark.parametrize("splits", [1, 2])
def test_the_mean_of_the_largest_values(device, rng, kernel, dtype, splits):
    """Weights just above one half round up the most."""
    factors = np.where(np.arange(144) == 0, 0, -1)
    scale = -np.log(0.5 + 1.2 * float(ml_dtypes.finfo(dtype).eps) / 4)
    out, _ = attend(device, kernel, dtype, factors, largest(dtype), scale=scale, splits=splits)
    assert_exactly(out, largest(dtype))


@both_types
def test_merging_the_largest_values(device, dtype):
    outs, lses = [filled(largest(dtype), (2, 3, 40), dtype)] * 4, [np.zeros((2, 3), FP32)] * 4
    assert_exactly(run(device, foveal.merge, outs, lses)[0], largest(dtype))


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("column", [5, 511])
@pytest.mark.parametrize("kv_format", [name for name in LATENT_FORMATS if not FORMATS[name].is_fp4])
def test_the_end_of_fp16_comes_back_from_a_packed_cache(device, kv_format, column, heads):
    form = FORMATS[kv_format]
    rows, slots = np.ones((2, form.width), FP16), put(ints([0, 1]), device)
    rows[0, column] = 65504
    cache = put(np.zeros((1, 2, form.token_bytes), np.uint8), device)
    foveal.write_cache(cache, put(rows, device), slots, kv_format=kv_format)
    assert fetch(foveal.read_cache(cache, slots, kv_format=kv_format, dtype=FP16))[0, column] == 65504

    q, indices = put([np.zeros((1, heads, form.width), FP16), ints([[0, 1]])], device)
    out = fetch(foveal.sparse_attention(q, cache, indices, kv_format=kv_format)[0]).astype(float)
    np.testing.assert_allclose(out, np.broadcast_to(rows.astype(float).mean(0)[:512], out.shape), rtol=0.08)


@pytest.mark.parametrize("queries", [1, 40])
def test_the_end_of_fp16_comes_back_from_an_e4m3_cache(device, queries):
    q, cache = np.zeros((1, queries, 2, 64), FP16), filled(256, (1, 3, 1, 64), E4M3)
    assert_exactly(run(device, foveal.attention, q, cache, cache, v_scale=256.0)[0], 65504)
    assert_exactly(run(device, foveal.read_cache, cache, ints([1]), scale=256.0, dtype=FP16), 65504)


@both_types
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("spoiled", ["k", "v"])
def test_e4m3s_nan_is_read_as_nan(device, rng, dtype, queries, spoiled):
    cache = {name: normal(rng, (1, 100, 1, 64), E4M3) for name in "kv"}
    cache[spoiled].view(np.uint8)[0, 77, 0, 9] = 0xFF
    out, _ = run(device, foveal.attention, normal(rng, (1, queries, 2, 64), dtype), **cache)
    assert_exactly(np.isnan(out.astype(FP32)), (np.arange(64) == 9) | (spoiled == "k"))


@both_types
@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("kv_format", [None, *(name for name in LATENT_FORMATS if not FORMATS[name].is_fp4)])
def test_e4m3s_nan_in_a_latent_row(device, dtype, heads, kv_format):
    case = dense_case(
        keys=[5],
        heads=heads,
        kv_heads=1,
        dim=576,
        latent=True,
        dtype=dtype,
        kv_format=kv_format,
        e4m3=not kv_format,
    )
    assert not np.isnan(run(device, foveal.attention, **case)[0].astype(FP32)).any()
    first_page = case["k"].view(np.uint8)[case["page_table"][0, 0]]
    first_page.flat[9] = 0x7F
    assert np.isnan(run(device, foveal.attention, **case)[0].astype(FP32)).all()


@pytest.mark.parametrize(("queries", "heads", "dim"), [(8, 2, 64), (40, 2, 128), (2, 32, 576), (8, 1, 44)])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("splits", [1, 2])
def test_a_value_reaches_only_the_queries_that_see_it(device, rng, queries, heads, dim, poison, splits):
    q, k = normal(rng, (1, queries, heads, dim)), normal(rng, (1, 200, 1, dim))
    v = None if dim == 576 else normal(rng, k.shape)
    expected, _ = reference.attention(q, k, v, causal=True)
    (k if v is None else v)[0, -1, 0, 5] = poison
    out, _ = run(device, foveal.attention, q, k, v, causal=True, splits=splits)
    np.testing.assert_allclose(out[:, :-1].astype(float), expected[:, :-1], rtol=2**-7, atol=2e-3)
    if v is not None:
        np.testing.assert_array_equal(out[0, -1, :, 5].astype(float), poison)


@pytest.mark.parametrize(("queries", "dim"), [(1, 128), (40, 128), (3, 44)])
@pytest.mark.parametrize("q_offset", [-(10**7), 10**7, 2**40])
@pytest.mark.parametrize("splits", [1, 2])
def test_alibi_far_from_every_key(device, queries, dim, q_offset, splits):
    slopes = np.array([0.5, 0.03, 1e-3, 1e-7], FP32)
    case = dense_case(queries=queries, keys=[200], heads=4, kv_heads=1, dim=dim, with_sink=q_offset == 10**7)
    case |= {"q_offset": q_offset, "alibi_slopes": slopes, "splits": splits}
    assert reference.accuracy(run(device, foveal.attention, **case), expected_of(case)).ok


def scaled(array, exponent):
    with np.errstate(over="ignore"):
        return np.ldexp(np.clip(array.astype(float), -3.9, 3.9), exponent).astype(array.dtype)


@st.composite
def calls_of_any_size(draw, types):
    """Queries, keys and values lie anywhere in their type's range, and scores are flat or peaked."""
    dtype, kernel = draw(st.sampled_from(types)), draw(st.sampled_from(list(SHAPES)))
    info, (queries, heads, width) = ml_dtypes.finfo(dtype), SHAPES[kernel]
    exponents = st.integers(info.minexp, info.maxexp - 2) | st.sampled_from([info.minexp, 0, info.maxexp - 2])
    of_q, of_k, of_v = (draw(exponents) for _ in range(3))
    keys = draw(st.lists(st.sampled_from([-1, 0, 1, 5, 70, 200]), min_size=1, max_size=3))
    case = dense_case(
        queries=queries,
        keys=keys,
        heads=heads,
        kv_heads=1,
        dim=width,
        latent=width == 576,
        dtype=dtype,
        layout="padded",
        causal=draw(st.booleans()),
        with_sink=draw(st.booleans()),
        splits=draw(st.sampled_from([None, 1, 2])),
        data_seed=draw(st.integers(0, 99)),
    )
    # The scale makes up for the sizes, as far as it can. Beyond that, scores are tiny or huge.
    sharpness = draw(st.sampled_from([0.1, 1, 8]))
    case["scale"] = sharpness * width**-0.5 * 2.0 ** np.clip(-of_q - of_k, -100, 100)
    if -100 - 24 < -of_q - of_k < -100:
        case["scale"] = 1.0  # Between the two, fp32's own rounding of a score would decide the result.
    for name, exponent in {"q": of_q, "k": of_k, "v": of_v}.items():
        if name in case:
            case[name] = scaled(case[name], exponent)
    if kernel.startswith("sparse"):
        del case["causal"]
        lengths, cache = case.pop("seqlens_k"), case.pop("k")
        slots = np.arange(cache.shape[0] * cache.shape[1]).reshape(len(keys), 1, cache.shape[1])
        case |= {"kv": cache, "indices": slots, "lengths": lengths[:, None]}
    return case


@pytest.mark.parametrize("seed", range(4))
def test_calls_of_any_size(device, seed):
    def holds(case):
        out, lse, *_ = run(device, operation_of(case), **case)
        right, right_lse, *_ = expected_of(case)
        spacing = float(ml_dtypes.finfo(out.dtype).smallest_subnormal)
        error = np.maximum(np.abs(out.astype(float) - right) - spacing, 0)
        assert np.linalg.norm(error) <= L2_LIMITS[out.dtype.name] * np.linalg.norm(right)
        assert_lse(lse, right_lse)

    for_all(device, calls_of_any_size(types_of(device)), holds, seed=seed, examples=25)


@pytest.mark.parametrize("seed", range(2))
def test_drawn_long_tails(device, seed):
    """One key, anywhere, outweighs each of the others by far, and all of them together by any amount."""
    tails = st.fixed_dictionaries(
        {
            "kernel": st.sampled_from(list(SHAPES)),
            "dtype": st.sampled_from([BF16, FP16]),
            "keys": st.sampled_from([min(keys, affordable(device, keys)) for keys in (2**10, 2**13, 2**17)]),
            "place": st.floats(0, 0.999),
            "lead": st.floats(4, 18),
            "offset": st.sampled_from([0, 8, -16]),
            "value": st.sampled_from([0, 1, 100]),
            "splits": st.sampled_from([None, 1, 3]),
        }
    )

    def holds(tail):
        leads = np.arange(tail["keys"]) == int(tail["place"] * tail["keys"])
        factors, values = tail["offset"] + tail["lead"] * leads, np.where(leads, tail["value"], 1.5)
        out, right = attend(device, tail["kernel"], tail["dtype"], factors, values, splits=tail["splits"])
        assert_nearest(out, right, tail["dtype"], slack=L2_LIMITS[tail["dtype"].name])

    for_all(device, tails, holds, seed=seed, examples=12)


def test_a_huge_score_whose_terms_nearly_cancel(device):
    case = dense_case(queries=1, keys=[1], heads=1, kv_heads=1, dim=64, layout="padded")
    case["q"][:] = 2.0**20
    case["k"][:] = 0
    case["k"][..., :3] = [2.0**36, 2.0**12 * 1.5, -(2.0**36)]
    case["scale"] = 1.0
    assert_lse(run(device, foveal.attention, **case)[1], 2.0**32 * 1.5)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("scale", [30.0, -1e3, 1e5])
def test_on_the_cpu_large_scores_of_few_keys_may_cancel(dtype, scale):
    case = dense_case(queries=8, keys=[1, 2, 5, 16], heads=256, kv_heads=1, dim=128, dtype=dtype, scale=scale)
    assert_lse(run("cpu", foveal.attention, **case)[1], expected_of(case)[1])


@pytest.mark.parametrize("splits", [None, 2])
@pytest.mark.parametrize("route", ["sparse-few", "sparse-odd", "latent-few", "prefill", "dense-odd"])
def test_the_portable_kernel_redoes_few_keys_that_cancel(device, route, splits, monkeypatch):
    """The lists are long, and end in invalid indices."""
    monkeypatch.setenv("FOVEAL_KERNELS", "portable")
    if route.startswith("sparse"):
        case = route_case(route, splits=splits)
        case["indices"][:, 5:] = -1
    else:
        case = route_case(route, [1, 3, 16], splits=splits)
    keys = case["kv" if "kv" in case else "k"]
    case["q"][..., 0] = case["q"][..., -1] = 2.0**10
    keys[..., 0], keys[..., -1] = 2.0**10, -(2.0**10)
    assert_lse(run(device, operation_of(case), **case)[1], expected_of(case)[1])
