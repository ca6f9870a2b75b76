"""Bad input raises before anything is written, with a message that names the argument."""

import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    FP16,
    FP32,
    INT_MAX,
    ROUTES,
    STALE_PAGE,
    assert_close,
    assert_exactly,
    assert_same_bits,
    dense_case,
    expected_of,
    fetch,
    index_case,
    ints,
    operation_of,
    put,
    relaid,
    route_case,
    run,
    sparse_case,
)

import foveal


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


def huge(*shape, dtype=BF16):
    """Takes no memory."""
    return np.broadcast_to(np.zeros(shape[-1], dtype), shape)


def sevens(*shape, dtype=BF16):
    return np.full(shape, 7, dtype)


def good_call(operation):
    """Its `out` (for `write_cache`, its cache) is full of sevens."""
    keys = {"k": zeros(4, 8, 2, 16), "page_table": ints([[0, 1], [2, 3]]), "seqlens_k": ints([9, 16])}
    indexer = {"q": zeros(2, 3, 4, 16), **keys, "k": zeros(4, 8, 16), "weights": zeros(2, 3, 4, dtype=FP32)}
    return {
        "sparse_attention": {
            "q": zeros(3, 4, 576),
            "kv": zeros(2, 8, 576),
            "indices": zeros(3, 5, dtype=np.int32),
            "out": sevens(3, 4, 512),
        },
        "attention": {"q": zeros(2, 3, 4, 16), **keys, "v": zeros(4, 8, 2, 16), "out": sevens(2, 3, 4, 16)},
        "merge": {"outs": zeros(2, 3, 4, 8), "lses": zeros(2, 3, 4, dtype=FP32), "out": sevens(3, 4, 8)},
        "write_cache": {"cache": sevens(2, 8, 16), "rows": zeros(3, 16), "slots": ints([0, 1, 2])},
        "read_cache": {"cache": zeros(2, 8, 16), "slots": ints([0, 1, 2]), "out": sevens(3, 16)},
        "index_scores": indexer | {"out": sevens(2, 3, 16, dtype=FP32)},
        "select_tokens": indexer | {"count": 4, "out": sevens(2, 3, 4, dtype=np.int32)},
        "top_k": {"scores": zeros(3, 9, dtype=FP32), "count": 4, "out": sevens(3, 4, dtype=np.int32)},
    }[operation]


E4M3_CACHE = {"k": zeros(4, 8, 2, 16, dtype=E4M3), "v": zeros(4, 8, 2, 16, dtype=E4M3)}
UNPAGED = {"page_table": None, "seqlens_k": None}

# For each operation: the error, the arguments that change, and the words that the message must hold in order.
FAULTS = {
    "sparse_attention": [
        (ValueError, {"q": zeros(4, 576)}, "q 576 expected"),
        (TypeError, {"q": zeros(3, 4, 576, dtype=np.int32)}, "q int32 expected bfloat16"),
        (TypeError, {"q": zeros(3, 4, 576, dtype=np.float64)}, "q float64 expected bfloat16"),
        (TypeError, {"q": None}, "q None expected"),
        (TypeError, {"indices": [[0] * 5] * 3}, "indices list expected"),
        (ValueError, {"q": huge(3, 1025, 576)}, "q 1025 expected 1024"),
        (ValueError, {"q": zeros(3, 4, 1025), "kv": zeros(8, 1025)}, "q 1025 expected 1024"),
        (ValueError, {"q": huge(2**31, 4, 576)}, "q 2147483648 expected"),
        (ValueError, {"kv": huge(2**25, 64, 576)}, "kv 33554432 expected"),
        (ValueError, {"kv": zeros(2, 8, 512)}, "kv 512 expected 576"),
        (TypeError, {"kv": zeros(2, 8, 576, dtype=FP16)}, "kv float16 expected bfloat16"),
        (ValueError, {"kv": zeros(2, 8, 2, 576)}, "kv 2 expected"),
        (ValueError, {"kv": relaid(zeros(2, 8, 576), "strided_last")}, "kv strides expected"),
        (TypeError, {"kv": zeros(2, 8, 656, dtype=np.uint8)}, "kv uint8 kv_format"),
        (ValueError, {"kv_format": "fp7"}, "kv_format fp7 expected v32_fp8"),
        (TypeError, {"kv_format": "v32_fp8"}, "kv bfloat16 expected uint8"),
        (ValueError, {"kv": zeros(2, 8, 584, dtype=np.uint8), "kv_format": "v32_fp8"}, "kv 584 expected 656"),
        (ValueError, {"kv": zeros(2, 8, 584, dtype=np.uint8), "kv_format": "v4_fp8"}, "kv 512 expected 576"),
        (TypeError, {"indices": zeros(3, 5, dtype=FP32)}, "indices float32 expected int32"),
        (TypeError, {"indices": zeros(3, 5, dtype=np.int16)}, "indices int16 expected int32.or.int64$"),
        (TypeError, {"sink": np.zeros(4)}, "sink float64 expected.float32,.bfloat16.or.float16$"),
        (ValueError, {"kv_format": "plain"}, "kv_format plain expected.v32_fp8"),
        (ValueError, {"indices": zeros(2, 5, dtype=np.int32)}, "indices 2 expected 3"),
        (ValueError, {"lengths": ints([1, 1])}, "lengths 2 expected 3"),
        (ValueError, {"sink": zeros(5, dtype=FP32)}, "sink 5 expected 4"),
        (ValueError, {"base": "10"}, "base 10 expected"),
        (ValueError, {"value_dim": 577}, "value_dim 577 expected 576"),
        (ValueError, {"value_dim": 0}, "value_dim 0 expected"),
        (ValueError, {"scale": float("nan")}, "scale nan expected"),
        (TypeError, {"scale": "1"}, "scale str expected"),
        (ValueError, {"splits": 0}, "splits 0 expected"),
        (ValueError, {"splits": 1025}, "splits 1025 expected 1024"),
        (ValueError, {"splits": 2**70}, "splits expected"),
        (TypeError, {"splits": 1.5}, "splits float expected"),
        (ValueError, {"extra_kv": zeros(8, 576)}, "extra_indices expected"),
        (ValueError, {"extra_indices": zeros(3, 5, dtype=np.int32)}, "extra_kv expected"),
        (
            ValueError,
            {"extra_kv": zeros(8, 64), "extra_indices": ints([[0]] * 3)},
            "extra_kv 64 expected 576",
        ),
        (TypeError, {"plan": "auto"}, "plan str expected"),
        (ValueError, {"out": sevens(3, 4, 576)}, "out 576 expected 512"),
        (TypeError, {"out": sevens(3, 4, 512, dtype=FP16)}, "out float16 expected bfloat16"),
        (ValueError, {"out": relaid(sevens(3, 4, 512), "strided_last")}, "out strides expected"),
        (TypeError, {"workspace": zeros(2**20, dtype=FP32)}, "workspace float32 expected uint8"),
    ],
    "attention": [
        (ValueError, {"q": zeros(6, 4, 16)}, "q expected cu_seqlens_q"),
        (ValueError, {"q": zeros(2, 3, 3, 16)}, "q 3 expected 2"),
        (TypeError, {"mask": np.zeros((2, 3, 1, 9))}, "mask float64 expected.bool"),
        (TypeError, {"mask": np.ones((2, 3, 1, 9), np.int16)}, "mask int16 expected.bool"),
        (TypeError, {"causal_flags": np.ones(2, np.int16)}, "causal_flags int16 expected.bool"),
        (ValueError, {"k": zeros(4, 8, 2, 8)}, "k 8 expected 16"),
        (ValueError, {"v": zeros(4, 8, 1, 16)}, "v 1 expected"),
        (TypeError, {"v": zeros(4, 8, 2, 16, dtype=FP16)}, "v float16 expected bfloat16"),
        (ValueError, {"v": relaid(zeros(4, 8, 2, 16), "strided_last")}, "v strides expected"),
        (ValueError, UNPAGED, "k 4 expected 2"),
        (ValueError, {"seqlens_k": None}, "seqlens_k expected"),
        (ValueError, {"seqlens_k": ints([1, 2, 3])}, "seqlens_k 3 expected 2"),
        (TypeError, {"seqlens_k": zeros(2, dtype=FP32)}, "seqlens_k float32 expected int32"),
        (ValueError, {"page_table": ints([[0, 1]])}, "page_table 1 expected 2"),
        (ValueError, {"cu_seqlens_q": ints([0, 3, 6])}, "q expected cu_seqlens_q"),
        (ValueError, {"cu_seqlens_k": ints([0, 3, 6])}, "cu_seqlens_k page_table"),
        (ValueError, {"q_offset": ints([1, 2, 3])}, "q_offset 3 expected 2"),
        (TypeError, {"q_offset": [1, 2]}, "q_offset list expected integer tensor"),
        (TypeError, {"v": zeros(4, 8, 2, 16, dtype=np.int8)}, "v int8 expected bfloat16$"),
        (ValueError, {"window": (-2, 0)}, "window -2 expected"),
        ((TypeError, ValueError), {"window": 5}, "window expected"),
        ((TypeError, ValueError), {"window": (1, 2, 3)}, "window expected"),
        (ValueError, {"softcap": -1.0}, "softcap -1 expected"),
        (ValueError, {"alibi_slopes": zeros(3, dtype=FP32)}, "alibi_slopes 3 expected 4"),
        (ValueError, {"dropout": 1.0}, "dropout 1 expected"),
        (ValueError, {"dropout": -0.1}, "dropout -0.1 expected"),
        (ValueError, {"dropout": 0.5, "seed": np.array([1, 2])}, "seed 2 expected"),
        (ValueError, {"k_scale": 2.0}, "k_scale bfloat16 expected e4m3"),
        (ValueError, E4M3_CACHE | {"v_scale": zeros(3, dtype=FP32)}, "v_scale 3 expected 2"),
        (ValueError, E4M3_CACHE | {"k_scale": -1.0}, "k_scale -1 expected"),
        (ValueError, {"value_dim": 8}, "value_dim 8 expected 16"),
        (ValueError, {"splits": 2, "split_size": 8}, "splits split_size"),
        (ValueError, {"split_size": 0}, "split_size 0 expected"),
    ],
    "merge": [
        (ValueError, {"outs": [], "lses": []}, "outs 0 expected"),
        (ValueError, {"lses": zeros(3, 3, 4, dtype=FP32)}, "lses 3 expected 2"),
        (ValueError, {"lses": zeros(2, 4, 3, dtype=FP32)}, "lses expected"),
        (TypeError, {"lses": zeros(2, 3, 4)}, "lses bfloat16 expected float32"),
        (ValueError, {"outs": [zeros(3, 4, 8), zeros(3, 4, 9)]}, "outs 9 expected 8"),
        (ValueError, {"sums": zeros(1, 3, 4, dtype=FP32)}, "sums 1 expected 2"),
        (TypeError, {"base": 2}, "base int expected string"),
        (TypeError, {"outs": [zeros(3, 4, 8), np.zeros((3, 4, 8))]}, "outs float64 expected bfloat16$"),
        (ValueError, {"base": "10"}, "base 10 expected"),
        (ValueError, {"sink": zeros(3, dtype=FP32)}, "sink 3 expected 4"),
    ],
    "write_cache": [
        (ValueError, {"rows": zeros(3, 8)}, "rows 8 expected 16"),
        (ValueError, {"rows": zeros(2, 16)}, "rows 2 expected 3"),
        (TypeError, {"slots": zeros(3, dtype=FP32)}, "slots float32 expected"),
        (ValueError, {"scale": 2.0}, "scale expected e4m3"),
        (TypeError, {"kv_format": "v41_fp4"}, "cache bfloat16 expected uint8"),
    ],
    "read_cache": [
        (ValueError, {"cache": zeros(16)}, "cache 16 expected"),
        (ValueError, {"cache": zeros(8, 584, dtype=np.uint8), "kv_format": "v4_fp8"}, "cache expected page"),
        (ValueError, {"out": sevens(3, 8)}, "out 8 expected 16"),
    ],
    "index_scores": [
        (ValueError, {"weights": zeros(2, 3, 5, dtype=FP32)}, "weights 5 expected 4"),
        (ValueError, {"k": zeros(4, 8, 8)}, "k 8 expected 16"),
        (ValueError, {"k": zeros(4, 8, 2, 16)}, "k 2 expected"),
        (ValueError, {"k_scale": zeros(32, dtype=FP32)}, "k_scale 32 expected"),
        (ValueError, {"kv_format": "v32_fp8"}, "kv_format v32_fp8 expected index_fp8"),
        (ValueError, {"lengths": ints([1, 2])}, "lengths 2 expected 3"),
    ],
    "select_tokens": [
        (ValueError, {"count": -1}, "count -1 expected"),
        (ValueError, {"count": 2**31}, "count 2147483648 expected"),
        (TypeError, {"out": sevens(2, 3, 4, dtype=np.int64)}, "out int64 expected int32"),
    ],
    "top_k": [
        (ValueError, {"count": -1}, "count -1 expected"),
        (TypeError, {"count": 2.0}, "count float expected"),
        (TypeError, {"scores": zeros(3, 9, dtype=np.int32)}, "scores int32 expected"),
        (ValueError, {"lengths": ints([1])}, "lengths 1 expected 3"),
    ],
}

RAGGED = UNPAGED | {"q": zeros(6, 4, 16), "k": zeros(9, 2, 16), "v": zeros(9, 2, 16), "out": sevens(6, 4, 16)}
RAGGED |= {"cu_seqlens_q": ints([0, 3, 6]), "cu_seqlens_k": ints([0, 4, 9])}

# Faults in the tensors' values, which a GPU looks for only when it is asked to.
BAD_VALUES = [
    ("attention", {"seqlens_k": ints([9, 17])}, "seqlens_k 17 request 1"),
    ("attention", {"seqlens_k": ints([9, 2**32 + 1], np.int64)}, "seqlens_k 4294967297 request 1"),
    ("attention", {"page_table": ints([[0, 1], [2, 4]])}, "page_table 4 request 1"),
    ("attention", {"page_table": ints([[0, -1], [2, 3]])}, "page_table -1 request 0"),
    ("attention", RAGGED | {"cu_seqlens_q": ints([0, 4, 3])}, "cu_seqlens_q request 1"),
    ("attention", RAGGED | {"cu_seqlens_q": ints([0, 3, 7])}, "cu_seqlens_q 7 request 1"),
    ("attention", RAGGED | {"cu_seqlens_k": ints([5, 4, 9])}, "cu_seqlens_k request 0"),
    ("sparse_attention", {"lengths": ints([5, 5, 6])}, "lengths 6 request 2"),
    ("index_scores", {"seqlens_k": ints([17, 1])}, "seqlens_k 17 request 0"),
    ("select_tokens", {"page_table": ints([[0, 1], [9, 3]])}, "page_table 9 request 1"),
    ("top_k", {"lengths": ints([9, 10, 9])}, "lengths 10 request 1"),
]


def assert_refused(device, name, error, change, words):
    operation, call = getattr(foveal, name), put(good_call(name) | change, device)
    with pytest.raises(error, match="^" + ".*".join(words.split())):
        operation(**call)
    assert_exactly(call.get("out", call.get("cache")), 7, "what a refused call must not write")


def assert_works(device, name):
    call = put(good_call(name), device)
    getattr(foveal, name)(**call)
    assert not (fetch(call.get("out", call.get("cache"))) == 7).all()


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        pytest.param(name, fault, id=f"{name}: {fault[2]}")
        for name, faults in FAULTS.items()
        for fault in faults
    ],
)
def test_wrong_shapes_types_and_options(device, name, fault):
    assert_refused(device, name, *fault)
    assert_works(device, name)


@pytest.mark.parametrize(("name", "change", "words"), BAD_VALUES, ids=[words for *_, words in BAD_VALUES])
def test_bad_lengths_pages_and_offsets_name_their_request(device, monkeypatch, name, change, words):
    if device != "cpu":
        monkeypatch.setenv("FOVEAL_CHECK", "1")
    assert_refused(device, name, ValueError, change, words)
    assert_works(device, name)


def test_an_output_that_overlaps_an_input(device):
    call = put(good_call("attention"), device)
    with pytest.raises(ValueError, match=r"out.*overlaps q"):
        foveal.attention(**call | {"out": call["q"]})


@pytest.mark.parametrize(("name", "target"), [("top_k", "out"), ("write_cache", "cache")])
def test_a_read_only_array_is_not_written(name, target):
    call = good_call(name)
    call[target].flags.writeable = False
    with pytest.raises(ValueError, match=f"^{target}"):
        getattr(foveal, name)(**call)


def test_an_unknown_schedule(device):
    with pytest.raises(ValueError, match=r"schedule.*fastest.*persistent"):
        foveal.plan(**put(dense_case(), device), schedule="fastest")


@pytest.mark.gpu
def test_what_only_a_gpu_refuses():
    case = sparse_case()
    on_gpu = put(case, "cuda")
    with pytest.raises(ValueError, match=r"indices.*cpu.*expected.*cuda"):
        foveal.sparse_attention(**on_gpu | {"indices": on_gpu["indices"].cpu()})
    with pytest.raises(ValueError, match=r"plan.*cpu.*expected.*cuda"):
        foveal.sparse_attention(**on_gpu, plan=foveal.plan(**case))
    with pytest.raises(TypeError, match=r"q.*float32.*expected.*bfloat16"):
        run("cuda", foveal.sparse_attention, **sparse_case(dtype=FP32))


@pytest.mark.memcheck
@pytest.mark.parametrize("route", ROUTES)
def test_on_a_gpu_bad_values_spoil_only_their_request(gpu, monkeypatch, route):
    monkeypatch.delenv("FOVEAL_CHECK", raising=False)
    case = route_case(route, keys=[100, 100, 100, 100])
    expected = expected_of(case)
    case["lengths" if "indices" in case else "seqlens_k"][1] = INT_MAX
    if "page_table" in case:
        case["page_table"][2, :2] = STALE_PAGE, -1
    result = run(gpu, operation_of(case), **case)
    assert_close([part[::3] for part in result], [part[::3] for part in expected])


@pytest.mark.memcheck
@pytest.mark.parametrize("splits", [None, 2])
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_on_a_gpu_bad_offsets_spare_the_requests_before_them(gpu, monkeypatch, name, queries, splits):
    monkeypatch.delenv("FOVEAL_CHECK", raising=False)
    case = dense_case(queries=[queries] * 4, keys=[200] * 4, heads=4, dim=64, layout="ragged", splits=splits)
    expected = expected_of(case)
    case[name][2:] = INT_MAX, case[name][2], INT_MAX
    result = run(gpu, foveal.attention, **case)
    assert_close([part[:queries] for part in result], [part[:queries] for part in expected])


@pytest.mark.memcheck
def test_on_a_gpu_bad_values_spoil_only_their_requests_selection(gpu, monkeypatch):
    monkeypatch.delenv("FOVEAL_CHECK", raising=False)
    case = index_case(kind="index_fp8", keys=[300] * 4, count=16)
    expected = run(gpu, foveal.select_tokens, **case)
    case["seqlens_k"][1], case["page_table"][2, :2] = INT_MAX, (STALE_PAGE, -1)
    assert_same_bits([run(gpu, foveal.select_tokens, **case)[::3]], [expected[::3]])
