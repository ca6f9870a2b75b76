"""Dense attention with separate values: sizes, input forms, masks and score options."""

import numpy as np
import pytest
from support import (
    BF16,
    FP16,
    FP32,
    assert_exactly,
    assert_same_bits,
    check,
    dense_case,
    expected_of,
    ints,
    offsets,
    relaid,
    run,
)

import foveal

decode_and_prefill = pytest.mark.parametrize("queries", [2, 70])
TUNED_SIZES = [(64, 64), (128, 128), (192, 128), (256, 256)]


@decode_and_prefill
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("layout", ["paged", "padded"])
@pytest.mark.parametrize(("dim", "v_dim"), TUNED_SIZES)
def test_tuned_head_sizes(device, dim, v_dim, layout, dtype, queries):
    shape = {"queries": queries, "keys": [401, 37], "heads": 8, "dim": dim, "v_dim": v_dim, "dtype": dtype}
    check(device, dense_case(**shape, layout=layout, causal=True, splits=1))


@decode_and_prefill
@pytest.mark.parametrize(
    "dim", [(8, 8), (40, 40), (80, 80), (96, 64), (160, 160), (192, 192), (248, 8)], ids=str
)
def test_smaller_multiples_of_eight(device, dim, queries):
    for layout in ("paged", "ragged"):
        check(
            device, dense_case(queries=queries, heads=4, dim=dim[0], v_dim=dim[1], layout=layout, causal=True)
        )


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    "dim", [(1, 1), (3, 2), (100, 100), (320, 320), (512, 512), (576, 512), (1024, 1024)], ids=str
)
def test_other_head_sizes(device, dim, queries):
    check(device, dense_case(queries=queries, keys=[100, 9], heads=4, dim=dim[0], v_dim=dim[1], causal=True))


@decode_and_prefill
@pytest.mark.parametrize("dim", [5, 64, 192])
def test_fp32_on_the_cpu(dim, queries):
    check("cpu", dense_case(queries=queries, keys=[700, 37], dim=dim, dtype=FP32, causal=True))


@pytest.mark.parametrize("queries", [1, 4, 27])
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 3), (9, 3), (14, 2), (32, 1), (33, 1), (160, 1)])
def test_groups_of_heads(device, heads, kv_heads, queries):
    check(
        device,
        dense_case(queries=queries, keys=[140, 20], heads=heads, kv_heads=kv_heads, dim=64, causal=True),
    )


@pytest.mark.parametrize("kv_heads", [1, 1024])
def test_the_most_heads(device, kv_heads):
    check(device, dense_case(keys=[9], heads=1024, kv_heads=kv_heads, dim=64, page_size=2))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [127, 128, 129, 513])
def test_square_prefill(device, length, causal):
    check(device, dense_case(queries=length, keys=[length], heads=2, layout="full", causal=causal))


@decode_and_prefill
@pytest.mark.parametrize("page_size", [1, 3, 8, 64, 100, 256])
def test_page_sizes(device, page_size, queries):
    check(
        device, dense_case(queries=queries, keys=[300, 65], heads=4, page_size=page_size, index_type=np.int64)
    )


@pytest.mark.parametrize("queries", [[1, 2, 0, 1, 3], [1, 140, 0, 33, 1]], ids=["decode", "mixed"])
@pytest.mark.parametrize("layout", ["paged", "padded", "ragged"])
def test_ragged_queries(device, layout, queries):
    check(device, dense_case(queries=queries, keys=[260, 150, 20, 20, 0], layout=layout, causal=True))


@decode_and_prefill
def test_ragged_keys_with_lengths(device, queries):
    case = dense_case(queries=queries, keys=[150, 37], layout="padded", causal=True)
    flat = {name: case[name].reshape(-1, 2, 128) for name in "kv"}
    check(device, case | flat | {"cu_seqlens_k": offsets([153, 153])})


@decode_and_prefill
def test_tokens_outside_every_request_are_empty(device, queries):
    case = dense_case(queries=[queries, 2 * queries], keys=[100, 100], layout="ragged")
    out, lse = check(device, case | {"cu_seqlens_q": ints([1, queries, 2 * queries])})
    assert_exactly(out[2 * queries :], 0)
    assert_exactly(lse[0], -np.inf)


@decode_and_prefill
@pytest.mark.parametrize("layout", ["paged", "padded", "ragged"])
@pytest.mark.parametrize("memory", ["head_major", "padded_rows", "odd_rows"])
def test_memory_layouts(device, memory, layout, queries):
    case = dense_case(queries=queries, keys=[150, 37], heads=4, layout=layout, causal=True)
    check(device, case | {name: relaid(case[name], memory) for name in "qkv"})


@decode_and_prefill
def test_zero_strides(device, queries):
    case = dense_case(queries=queries, keys=[150, 150], layout="full")
    shared = {"q": case["q"][:, :, :1], "k": case["k"][:1], "v": case["v"][:, :, :1]}
    check(device, case | {name: np.broadcast_to(part, case[name].shape) for name, part in shared.items()})


def test_negative_strides_on_the_cpu():
    case = dense_case(queries=5, keys=[150, 150], layout="full", causal=True)
    check(
        "cpu",
        case | {"q": case["q"][::-1, :, :, ::-1], "k": case["k"][:, ::-1], "v": case["v"][::-1, :, ::-1]},
    )


@decode_and_prefill
def test_queries_keys_and_values_from_one_projection(device, queries):
    case = dense_case(queries=queries, keys=[queries] * 2, layout="full", causal=True)
    q, k, v = np.split(np.concatenate([case[name] for name in "qkv"], axis=2), [8, 10], axis=2)
    check(device, case | {"q": q, "k": k, "v": v})


@decode_and_prefill
@pytest.mark.parametrize(
    ("dim", "v_dim", "dtype", "scales"),
    [
        (64, 64, BF16, ()),
        (128, 128, FP16, (2,)),
        (128, 128, BF16, (3, 2)),
        (192, 128, BF16, None),
        (256, 256, FP16, (2,)),
        (20, 20, BF16, (3, 2)),
    ],
    ids=str,
)
def test_e4m3_caches(device, rng, dim, v_dim, dtype, scales, queries):
    case = dense_case(queries=queries, heads=4, dim=dim, v_dim=v_dim, dtype=dtype, e4m3=True, causal=True)
    if scales is not None:
        for name in ("k_scale", "v_scale"):
            case[name] = rng.uniform(0.5, 1.5, scales).astype(np.float32) if scales else rng.uniform(0.5, 1.5)
    check(device, case)


@decode_and_prefill
@pytest.mark.parametrize("layout", ["paged", "padded"])
@pytest.mark.parametrize(
    ("window", "causal"),
    [
        ((0, 0), False),
        ((5, 0), True),
        ((127, 9), True),
        ((200, 3), False),
        ((None, 9), False),
        ((64, -1), False),
    ],
    ids=str,
)
def test_windows(device, window, causal, layout, queries):
    check(
        device,
        dense_case(queries=queries, keys=[470, 37], heads=4, layout=layout, window=window, causal=causal),
    )


@decode_and_prefill
@pytest.mark.parametrize("window", [(None, None), (-1, -1), (2**31 - 1, 2**31 - 1), (2**40, 2**62)], ids=str)
def test_a_window_wider_than_the_keys_hides_nothing(device, window, queries):
    case = dense_case(queries=queries, heads=4)
    check(device, case | {"window": window})


@decode_and_prefill
@pytest.mark.parametrize("q_offset", [0, -1, -500, 100, 2**33, [140, -3, 20]], ids=str)
def test_query_offsets(device, q_offset, queries):
    q_offset = ints(q_offset) if isinstance(q_offset, list) else q_offset
    for window in (None, (40, 0)):
        check(device, dense_case(queries=queries, heads=4, causal=True, window=window, q_offset=q_offset))


@decode_and_prefill
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("softcap", [0.5, 50.0, 1000.0])
def test_soft_caps(device, softcap, dtype, queries):
    check(device, dense_case(queries=queries, heads=4, dtype=dtype, causal=True, softcap=softcap))


@pytest.mark.parametrize("softcap", [1e-42, 3e38])
def test_soft_caps_at_the_ends_of_fp32(softcap):
    check("cpu", dense_case(softcap=softcap))


@decode_and_prefill
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(4,), (3, 4)], ids=str)
def test_alibi(device, rng, shape, causal, queries):
    slopes = rng.uniform(0, 0.5, shape).astype(np.float32)
    check(device, dense_case(queries=queries, heads=4, causal=causal, alibi_slopes=slopes))


@decode_and_prefill
def test_alibi_on_a_distant_piece_of_the_sequence(device, queries):
    slopes = np.array([0.5, 0.1, 0.01, 0.001], np.float32)
    check(device, dense_case(queries=queries, heads=4, causal=True, alibi_slopes=slopes, q_offset=3000))


@decode_and_prefill
@pytest.mark.parametrize("scale", [0.0, -0.1, 0.2])
def test_scales(device, scale, queries):
    check(device, dense_case(queries=queries, heads=4, causal=True, scale=scale))


@decode_and_prefill
@pytest.mark.parametrize("splits", [1, 3])
def test_sinks(device, splits, queries):
    case = dense_case(queries=queries, keys=[300, 0, 20], heads=4, causal=True, splits=splits)
    plain_out, plain_lse = check(device, case)
    out, lse = check(device, case | {"sink": np.array([-np.inf, np.inf, 2, 200], np.float32)})
    assert_same_bits([out[:, :, 0], lse], [plain_out[:, :, 0], plain_lse])
    assert_exactly(out[:, :, 1], 0)


@decode_and_prefill
@pytest.mark.parametrize(("dim", "v_dim"), [*TUNED_SIZES, (36, 36)])
def test_every_option_at_once(device, rng, dim, v_dim, queries):
    options = {"window": (200, 5), "softcap": 8.0, "dropout": 0.2, "seed": 9, "with_sink": True, "splits": 2}
    slopes = rng.uniform(0, 0.1, 4).astype(np.float32)
    case = dense_case(
        queries=queries, keys=[330, 37], heads=4, dim=dim, v_dim=v_dim, alibi_slopes=slopes, **options
    )
    check(device, case)


@pytest.mark.parametrize(
    ("queries", "keys"), [(0, [5, 5]), (3, []), (3, [0, 0]), ([], []), ([0, 0], [4, 4])], ids=str
)
@pytest.mark.parametrize("layout", ["paged", "full", "ragged"])
def test_empty_batches(device, layout, queries, keys):
    case = dense_case(queries=queries, keys=keys, layout=layout)
    out, lse = run(device, foveal.attention, **case)
    assert (out.shape, lse.shape) == (case["q"].shape, case["q"].shape[:-1])
    assert_exactly(out, 0)
    assert_exactly(lse, -np.inf)


@decode_and_prefill
@pytest.mark.parametrize("layout", ["paged", "padded"])
def test_a_negative_length_counts_as_zero(device, layout, queries):
    _, lse = check(device, dense_case(queries=queries, keys=[-1, 70, -(2**31)], heads=4, layout=layout))
    assert_exactly(lse[::2], -np.inf)


@decode_and_prefill
@pytest.mark.parametrize("page_size", [1, 3, 16])
@pytest.mark.parametrize(("dim", "v_dim"), TUNED_SIZES)
def test_on_a_gpu_a_page_that_is_out_of_range_gets_no_weight(gpu, dim, v_dim, page_size, queries):
    pages = 288 // page_size
    case = dense_case(queries=queries, keys=[288], dim=dim, v_dim=v_dim, page_size=page_size)
    table, is_kept = case["page_table"][:, :pages], np.random.default_rng(0).random(pages) < 0.7
    expected = expected_of(
        case | {"page_table": table[:, is_kept], "seqlens_k": ints([is_kept.sum() * page_size])}
    )
    check(gpu, case | {"page_table": np.where(is_kept, table, -1), "splits": 1}, expected=expected)
