"""Dense attention whose values are the start of its keys (`v=None`)."""

import numpy as np
import pytest
from support import BF16, FP16, FP32, LATENT_FORMATS, check, dense_case, relaid

pytestmark = pytest.mark.on_blackwell
few_and_many_heads = pytest.mark.parametrize("heads", [16, 128])


def latent_case(**changes):
    return dense_case(
        **{"latent": True, "dim": 576, "kv_heads": 1, "page_size": 64, "causal": True} | changes
    )


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("dim", [576, 512])
@pytest.mark.parametrize(
    ("heads", "queries"), [(1, 1), (8, 3), (16, 1), (16, 2), (16, 3), (20, 5), (64, 1), (128, 1), (128, 2)]
)
def test_heads_and_queries(device, heads, queries, dim, dtype):
    check(device, latent_case(heads=heads, queries=queries, keys=[257, 0, 64, 2], dim=dim, dtype=dtype))


def test_fp32_on_the_cpu():
    check("cpu", latent_case(heads=16, queries=2, dtype=FP32))


@few_and_many_heads
@pytest.mark.parametrize("page_size", [1, 2, 16, 48, 128, 200])
def test_page_sizes(device, heads, page_size):
    check(device, latent_case(heads=heads, keys=[333, 65], page_size=page_size, splits=1))


@few_and_many_heads
@pytest.mark.parametrize("layout", ["padded", "ragged", "full"])
def test_unpaged_caches(device, heads, layout):
    check(device, latent_case(heads=heads, keys=[130, 130 if layout == "full" else 7], layout=layout))


@pytest.mark.parametrize("kv_format", [None, "v32_fp8", "v41_fp4"])
@pytest.mark.parametrize("heads", [16, 128])
def test_several_kv_heads(device, heads, kv_format):
    check(device, latent_case(heads=heads, kv_heads=2, kv_format=kv_format))


@pytest.mark.parametrize(("heads", "dtype"), [(8, BF16), (16, FP16), (32, FP16), (64, BF16)], ids=str)
@pytest.mark.parametrize("kv_format", LATENT_FORMATS)
def test_packed_formats(device, kv_format, heads, dtype):
    page_size = 2 if dtype == FP16 else 64
    case = latent_case(heads=heads, queries=2, dtype=dtype, kv_format=kv_format, page_size=page_size)
    check(device, case)
    check(device, case | {"k": relaid(case["k"][:, :, 0], "padded_pages"), "splits": 1})


@few_and_many_heads
@pytest.mark.parametrize("v_scale", [None, 0.75])
def test_an_e4m3_cache(device, heads, v_scale):
    check(device, latent_case(heads=heads, e4m3=True, k_scale=1.3, v_scale=v_scale))


@pytest.mark.parametrize("kv_format", [None, "v4_fp8"])
def test_prefill_and_decode_in_one_call(device, kv_format):
    check(device, latent_case(heads=8, queries=[1, 70, 0, 2], keys=[200, 90, 30, 1], kv_format=kv_format))


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"window": (70, 0)},
        {"softcap": 2.0, "with_sink": True},
        {"alibi_slopes": 0.1, "q_offset": 100},
        {"dropout": 0.3, "seed": 5},
        {"value_dim": 128},
        {
            "window": (100, 2),
            "causal": False,
            "softcap": 5.0,
            "alibi_slopes": 0.02,
            "dropout": 0.1,
            "splits": 2,
        },
    ],
    ids="+".join,
)
def test_masks_and_score_options(device, heads, options):
    if "alibi_slopes" in options:
        options = options | {"alibi_slopes": np.linspace(0, options["alibi_slopes"], heads, dtype=np.float32)}
    check(device, latent_case(heads=heads, queries=3, keys=[300, 37], page_size=16, **options))
