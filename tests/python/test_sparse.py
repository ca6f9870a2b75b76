"""Sparse attention against the reference: shapes, lists, caches and options."""

import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    FP16,
    FP32,
    LATENT_FORMATS,
    assert_exactly,
    assert_same_bits,
    check,
    relaid,
    run,
    sparse_case,
)

import foveal

pytestmark = pytest.mark.on_blackwell
both_types = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
few_and_many_heads = pytest.mark.parametrize("heads", [16, 128])


@both_types
@pytest.mark.parametrize("dim", [576, 512])
@pytest.mark.parametrize("heads", [1, 8, 12, 16, 24, 32, 33, 64, 96, 128, 200])
def test_head_counts(device, heads, dim, dtype):
    check(device, sparse_case(heads=heads, dim=dim, dtype=dtype, with_sink=heads % 16 == 0, data_seed=heads))


@pytest.mark.parametrize("heads", [1, 7, 16, 128])
def test_fp32_on_the_cpu(heads):
    check("cpu", sparse_case(heads=heads, dtype=FP32, count=700, with_sink=True))


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(1, None), (7, 3), (64, None), (128, 64), (320, 256), (576, 576), (576, 64), (513, None), (1024, 1024)],
)
def test_row_and_value_widths(device, dim, value_dim):
    check(device, sparse_case(heads=20, dim=dim, value_dim=value_dim))


def test_the_most_heads(device):
    check(device, sparse_case(tokens=2, heads=1024, count=70))


@few_and_many_heads
@pytest.mark.parametrize("count", [0, 1, 63, 64, 65, 128, 129, 192, 2048])
def test_list_sizes(device, heads, count):
    check(device, sparse_case(tokens=2, heads=heads, count=count, invalid=0, splits=1))


@few_and_many_heads
@pytest.mark.parametrize("page_size", [None, 1, 2, 7, 256])
def test_page_sizes(device, heads, page_size):
    case = sparse_case(tokens=(2, 2), heads=heads, page_size=page_size, count=70)
    if page_size == 7:
        case["kv"] = case["kv"][:, :, None]
    check(device, case)


@few_and_many_heads
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_lengths(device, heads, index_type):
    lengths = [0, 1, 64, -5, 65, 150, 127, 129]
    check(device, sparse_case(tokens=(4, 2), heads=heads, lengths=lengths, index_type=index_type))


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("kv_format", [None, "v32_fp8"])
@pytest.mark.parametrize("heads", [16, 64, 128])
def test_runs_of_invalid_indices(device, heads, kv_format, splits):
    blocks = ["......", "x.....", ".....x", "..x...", "x.x.x.", ".x..xx", "xxx...", "...xxx"]
    case = sparse_case(tokens=9, heads=heads, count=384, invalid=0, kv_format=kv_format, splits=splits)
    for indices, pattern in zip(case["indices"], blocks, strict=False):
        indices[np.repeat([block == "." for block in pattern], 64)] = -1
    case["indices"][8, :-1] = -1
    check(device, case)


@pytest.mark.parametrize(("dim", "kv_format"), [(576, None), (576, "v32_fp8"), (512, None), (512, "v4_fp8")])
@few_and_many_heads
def test_holes_anywhere_in_both_lists(device, rng, heads, dim, kv_format):
    """Empty blocks then follow full ones at every point of a kernel's pipeline, and end some tiles."""
    tokens = 25
    case = sparse_case(
        tokens=tokens,
        heads=heads,
        dim=dim,
        count=600,
        kv_format=kv_format,
        lengths=[0, *rng.integers(0, 601, tokens - 1).tolist()],
        extra_count=130,
        extra_kv_format=kv_format,
        extra_lengths=[0, *rng.integers(0, 131, tokens - 1).tolist()],
        splits=1,
    )
    for indices in (*case["indices"], *case["extra_indices"]):
        for start in rng.integers(len(indices), size=rng.integers(4)):
            indices[start : start + rng.choice([48, 100, 200])] = -1
    check(device, case)


@few_and_many_heads
def test_a_repeated_index_counts_each_time(device, heads):
    case = sparse_case(tokens=1, heads=heads, count=1, invalid=0)
    _, once, _ = check(device, case)
    _, often, _ = check(device, case | {"indices": np.repeat(case["indices"], 100, axis=1)})
    np.testing.assert_allclose(often - once, np.log(100), atol=1e-3)


@few_and_many_heads
@pytest.mark.parametrize("scale", [0.0, -0.04, 0.135])
def test_scales(device, heads, scale):
    check(device, sparse_case(heads=heads, scale=scale))


@few_and_many_heads
@pytest.mark.parametrize("splits", [1, 2])
def test_infinite_sinks(device, heads, splits):
    case = sparse_case(heads=heads, lengths=[150, 0, 3], splits=splits)
    plain = check(device, case)
    assert_same_bits(check(device, case | {"sink": np.full(heads, -np.inf, np.float32)}), plain)
    out, *statistics = check(device, case | {"sink": np.full(heads, np.inf, np.float32)})
    assert_exactly(out, 0)
    assert_same_bits(statistics, plain[1:])


@both_types
@pytest.mark.parametrize("heads", [8, 32, 64, 128])
@pytest.mark.parametrize("kv_format", LATENT_FORMATS)
def test_packed_formats(device, kv_format, heads, dtype):
    page_size = {8: 2, 32: 1, 64: 64, 128: 5}[heads]
    lengths = [300, 0, 65]
    case = sparse_case(
        heads=heads, dtype=dtype, kv_format=kv_format, page_size=page_size, count=300, lengths=lengths
    )
    check(device, case)


@few_and_many_heads
@pytest.mark.parametrize("layout", ["padded_pages", "odd_pages"])
@pytest.mark.parametrize("kv_format", [None, *LATENT_FORMATS])
def test_padded_pages(device, kv_format, layout, heads):
    case = sparse_case(tokens=2, heads=heads, kv_format=kv_format, page_size=2, count=70)
    kv = relaid(case["kv"], layout)[:, :, None]
    check(device, case | {"kv": kv.view(E4M3) if kv_format else kv})


@few_and_many_heads
def test_a_plain_e4m3_cache(device, heads):
    case = sparse_case(heads=heads, dtype=FP32)
    check(device, case | {"q": case["q"].astype(BF16), "kv": case["kv"].astype(E4M3)})


@pytest.mark.parametrize("heads", [16, 64, 128])
@pytest.mark.parametrize(
    ("kv_format", "extra_kv_format"),
    [
        (None, None),
        ("v4_fp8", "v4_fp8"),
        ("v41_fp8", "v41_fp4"),
        (None, "v41_fp4"),
        ("v4_fp8", None),
        ("v32_fp8", "v32_fp8"),
    ],
)
def test_a_second_cache(device, kv_format, extra_kv_format, heads):
    case = sparse_case(
        tokens=6,
        heads=heads,
        dim=512,
        count=100,
        lengths=[100, 0, 0, 64, 1, 70],
        kv_format=kv_format,
        extra_count=140,
        extra_lengths=[140, 0, 9, 64, 129, 0],
        extra_kv_format=extra_kv_format,
        with_sink=True,
    )
    check(device, case)
    check(device, case | {"splits": 1})


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
@pytest.mark.parametrize("heads", [16, 32, 64])
@pytest.mark.parametrize(
    ("kv_format", "extra_kv_format"),
    [("v32_fp8", "v32_fp8"), ("v4_fp8", "v4_fp8"), (None, "v4_fp8"), ("v41_fp4", "v41_fp8")],
)
def test_long_lists_into_packed_caches(device, kv_format, extra_kv_format, heads, index_type):
    case = sparse_case(
        tokens=5,
        heads=heads,
        dim=512,
        count=600,
        lengths=[600, 256, 257, 1, 449],
        kv_format=kv_format,
        extra_count=530,
        extra_lengths=[530, 512, 0, 321, 64],
        extra_kv_format=extra_kv_format,
        index_type=index_type,
        splits=1,
    )
    case["indices"][0, 300:] = case["extra_indices"][0, 3:] = case["extra_indices"][3] = -1
    check(device, case)


@few_and_many_heads
@pytest.mark.parametrize(("count", "extra_count"), [(0, 70), (70, 0), (128, 64)])
def test_a_second_cache_without_lengths(device, heads, count, extra_count):
    check(device, sparse_case(heads=heads, dim=512, count=count, extra_count=extra_count))


@few_and_many_heads
def test_one_list_for_every_token_is_a_zero_stride(device, heads):
    case = sparse_case(tokens=(2, 2), heads=heads)
    check(device, case | {"indices": np.broadcast_to(case["indices"][:1, :1], (2, 2, 150))})


def test_a_cache_without_slots(device):
    case = sparse_case()
    out, lse, max_logits = run(device, foveal.sparse_attention, case["q"], case["kv"][:0], case["indices"])
    assert_exactly(out, 0)
    assert_exactly(np.stack([lse, max_logits]), -np.inf)
