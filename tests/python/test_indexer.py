"""The lightning indexer: `index_scores`, and `select_tokens`, which also takes the top-k."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from support import (
    BF16,
    E4M3,
    FP16,
    FP32,
    as_crowded,
    assert_close,
    assert_exactly,
    fetch,
    for_all,
    index_case,
    ints,
    is_hopper,
    normal,
    poisoned,
    poisoned_workspace,
    put,
    relaid,
    repeated,
    run,
)
from support.checks import describe

import foveal
from foveal import reference

pytestmark = pytest.mark.on_blackwell
KINDS = ["index_fp8", E4M3, BF16, FP16]


def call(device, operation, case, expected):
    """Into a poisoned workspace and output. Returns the result, and a label for it."""
    arguments = put(case, device)
    workspace = poisoned_workspace(device, foveal.workspace_size(operation, **arguments))
    dtype = FP32 if operation is foveal.index_scores else np.int32
    out = put(np.full(expected.shape, 2**30, dtype), device)
    assert operation(**arguments, out=out, workspace=workspace) is out
    return fetch(out), f"{foveal.kernel_name(operation, **arguments)} {describe(case)}"


def check_exactly(device, case, count=50, slots=True, times=1):
    """For cases of whole numbers, whose scores and ties are the same on every back end."""
    for operation, options in [
        (foveal.index_scores, {}),
        (foveal.select_tokens, {"count": count, "slots": slots}),
    ]:
        expected = np.concatenate([getattr(reference, operation.__name__)(**case, **options)] * times)
        result, label = call(device, operation, repeated(case, times) | options, expected)
        try:
            assert_exactly(result, expected, operation.__name__)
        except AssertionError as error:
            raise AssertionError(f"{error} <- {label}") from None


def test_scores_by_hand(device):
    q = np.array([[[1, 0], [0, 1]]] * 2, BF16)
    k = np.array([[1, -2], [3, 4], [-5, 6]], BF16)
    weights, k_scale = np.array([[1, 10], [-1, 2]], FP32), np.array([1, 0.5, 2], FP32)
    expected = [[1, 21.5, -np.inf], [-1, 2.5, 24]]
    assert run(device, foveal.index_scores, q, k, weights, k_scale=k_scale).tolist() == expected
    assert reference.index_scores(q, k, weights, k_scale=k_scale).tolist() == expected
    assert run(device, foveal.select_tokens, q, k, weights, 1, k_scale=k_scale).tolist() == [[1], [2]]


@pytest.mark.parametrize("queries", [1, 21])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_random_scores_and_the_tokens_that_they_choose(device, kind, queries):
    case = index_case(kind=kind, queries=queries, keys=[1500, 70], with_k_scale=kind != "index_fp8")
    expected = reference.index_scores(**case)
    scores, label = call(device, foveal.index_scores, case, expected)
    seen = expected > -np.inf
    assert_exactly(scores[~seen], -np.inf, "hidden scores")
    # FP8 tensor cores keep about 14 bits of a sum.
    limit = 1e-3 if device == "cuda" and case["q"].dtype == E4M3 else 1e-5
    error = np.abs(scores[seen] - expected[seen]).max() / np.abs(expected[seen]).max()
    assert error <= limit, label
    best = reference.top_k(scores, 200, lengths=seen.sum(axis=-1))
    assert_exactly(run(device, foveal.select_tokens, **case, count=200, slots=False), best, "selection")


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("queries", [1, [9, 0, 2]], ids=str)
def test_types(device, kind, queries):
    check_exactly(device, index_case(kind=kind, queries=queries, keys=[300, 5, 70], whole_numbers=True))


@pytest.mark.parametrize(("q_type", "kind"), [(BF16, "index_fp8"), (FP16, E4M3), (E4M3, BF16)], ids=str)
def test_queries_and_keys_of_different_types(device, q_type, kind):
    case = index_case(kind=kind, q_type=q_type, whole_numbers=True)
    check_exactly(device, case | {"weights": case["weights"].astype(BF16)})


def test_fp32_on_the_cpu():
    check_exactly("cpu", index_case(kind=FP32, whole_numbers=True))


@pytest.mark.parametrize("queries", [1, 7])
@pytest.mark.parametrize("heads", [1, 5, 16, 32, 48, 64, 128, 200])
def test_head_counts(device, heads, queries):
    check_exactly(device, index_case(kind="index_fp8", heads=heads, queries=queries, whole_numbers=True))


@pytest.mark.parametrize("kind", [E4M3, BF16], ids=str)
@pytest.mark.parametrize("dim", [1, 20, 32, 64, 256, 1024])
def test_head_sizes(device, dim, kind):
    check_exactly(device, index_case(kind=kind, heads=16, dim=dim, whole_numbers=True))


@pytest.mark.parametrize("kind", ["index_fp8", BF16], ids=str)
@pytest.mark.parametrize("page_size", [1, 2, 7, 16, 256])
def test_page_sizes(device, page_size, kind):
    case = index_case(kind=kind, page_size=page_size, whole_numbers=True)
    check_exactly(device, case | {"k": relaid(case["k"], "padded_pages")})


@pytest.mark.parametrize("slots", [True, False])
@pytest.mark.parametrize("layout", ["flat", "ragged", "padded", "full", "paged"])
def test_forms(device, layout, slots):
    keys = {"flat": [400], "full": [130] * 3}.get(layout, [400, 0, 30])
    queries = [70] if layout == "flat" else [33, 2, 40]
    case = index_case(layout=layout, keys=keys, queries=queries, with_k_scale=True, whole_numbers=True)
    check_exactly(device, case, slots=slots)


@pytest.mark.parametrize("layout", ["full", "paged"])
def test_lengths_and_starts(device, layout):
    case = index_case(layout=layout, queries=4, keys=[600, 600], whole_numbers=True, k_scale=0.5)
    case["lengths"] = ints([[600, 0, -3, 51], [50, 257, 600, 400]])
    check_exactly(device, case)
    check_exactly(device, case | {"starts": ints([[0, 0, 0, 1], [49, 256, 301, 500]], np.int64)})


def test_workers_take_many_uneven_requests_in_a_row(device):
    keys = [900, 0, 64, 1, 300, 513, 40]
    case = index_case(kind="index_fp8", queries=[1, 1, 2, 0, 19, 3, 1], keys=keys, whole_numbers=True)
    check_exactly(device, case, count=64, times=as_crowded(device, 53))


def test_one_long_request(device):
    check_exactly(
        device, index_case(kind="index_fp8", queries=1, keys=[40_001], whole_numbers=True), count=2048
    )


@pytest.mark.parametrize(("queries", "keys"), [(0, [9]), (2, []), (2, [0, 0]), ([0, 0], [5, 5])], ids=str)
def test_empty_batches(device, queries, keys):
    for layout in ("paged", "full"):
        check_exactly(device, index_case(queries=queries, keys=keys, layout=layout, whole_numbers=True))


def test_a_query_with_few_keys_gets_them_all_whatever_its_scores(device):
    q, k, weights = poisoned((6, 64, 128), E4M3), poisoned((6, 128), E4M3), poisoned((6, 64), FP32)
    expected = np.where(np.tri(6, 8), np.arange(8), -1)
    assert_exactly(run(device, foveal.select_tokens, q, k, weights, 8), expected)


@pytest.mark.not_on_model
def test_100000_queries(device):
    k = np.array([[1] * 16, [3] * 16, [2] * 16], BF16)
    q, weights = np.ones((100_000, 1, 16), BF16), np.ones((100_000, 1), FP32)
    lengths = np.full(100_000, 3)
    assert_exactly(run(device, foveal.index_scores, q, k, weights, lengths=lengths), [16, 48, 32])
    assert_exactly(run(device, foveal.select_tokens, q, k, weights, 2, lengths=lengths), [1, 2])


@pytest.mark.parametrize("seed", range(3))
def test_drawn_calls(device, seed):
    @st.composite
    def calls(draw):
        keys = draw(st.lists(st.integers(0, 70) | st.integers(0, 700), min_size=1, max_size=4))
        each = st.lists(st.integers(0, 20), min_size=len(keys), max_size=len(keys))
        kind = draw(st.sampled_from(KINDS))
        is_packed = isinstance(kind, str)
        case = index_case(
            keys=keys,
            queries=draw(st.integers(1, 5) | each),
            kind=kind,
            heads=draw(st.sampled_from([64, 32, 16, 3])),
            dim=128 if is_packed else draw(st.sampled_from([128, 128, 64, 24])),
            layout="paged" if is_packed else draw(st.sampled_from(["paged", "padded", "ragged"])),
            page_size=draw(st.sampled_from([64, 1, 3, 16, 128])),
            index_type=draw(st.sampled_from([np.int32, np.int64])),
            with_k_scale=draw(st.booleans()),
            whole_numbers=True,
        )
        layout = draw(
            st.sampled_from(["contiguous", "head_major", "padded_rows", "odd_rows", "strided_last"])
        )
        case |= {name: relaid(case[name], layout) for name in ("q", "weights")}
        case["k"] = relaid(case["k"], draw(st.sampled_from(["contiguous", "padded_pages", "odd_pages"])))
        return case, draw(st.integers(1, 300)), draw(st.booleans())

    for_all(
        device,
        calls(),
        lambda drawn: check_exactly(device, *drawn),
        seed=seed,
        examples=40 if device == "cpu" else 10,
    )


def test_selected_slots_go_straight_into_sparse_attention(device, rng):
    case = index_case(kind="index_fp8", keys=[300, 20], whole_numbers=True)
    q, kv = normal(rng, (2, 2, 16, 576)), normal(rng, (*case["k"].shape[:2], 576))
    indices = foveal.select_tokens(**put(case, device), count=64)
    result = foveal.sparse_attention(*put([q, kv], device), indices)
    assert_close(result, reference.sparse_attention(q, kv, reference.select_tokens(**case, count=64)))


def test_the_tuned_shape_reaches_the_hopper_kernel(gpu, monkeypatch):
    if os.environ.get("FOVEAL_KERNELS") == "native":
        monkeypatch.delenv("FOVEAL_KERNELS")
    for case in (index_case(kind="index_fp8"), index_case(layout="ragged", with_k_scale=True)):
        name = foveal.kernel_name(foveal.select_tokens, **put(case, gpu), count=8)
        assert name.startswith("sm90/" if is_hopper(gpu) else "sm80/")


def memory_growth(device, action):
    """The most bytes in use during `action`, beyond those before it."""
    if device == "cuda":
        import torch

        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    before = resident("VmHWM")
    action()
    return resident("VmHWM") - before


@pytest.mark.not_on_model
def test_selecting_among_200000_keys_stays_within_the_declared_workspace(device, rng):
    queries, keys, count = 4096, 200_000, 2048
    heads, dim = (1, 2) if device == "cpu" else (64, 128)
    k_scale = (1 + rng.permutation(keys)).astype(FP32)
    case = {
        "q": np.full((queries, heads, dim), 0x38, np.uint8).view(E4M3),
        "k": np.full((keys, dim), 0x38, np.uint8).view(E4M3),
        "weights": np.ones((queries, heads), FP32),
        "k_scale": k_scale,
        "out": np.full((queries, count), -7, np.int32),
    }
    case = put(case, device) | {"count": count}
    size = foveal.workspace_size(foveal.select_tokens, **case)
    assert size <= queries * keys * 4 // 6
    memory = poisoned_workspace(device, size + 4096)
    assert memory_growth(device, lambda: foveal.select_tokens(**case, workspace=memory[:size])) < 2**24
    assert_exactly(memory[size:], 0xFF, "past the workspace")
    for query in (0, 1777, queries - 1):
        expected = reference.top_k(k_scale[: keys - queries + query + 1], count)
        assert_exactly(case["out"][query], expected, f"query_{query}")
