"""Inputs that have broken attention libraries, each with its exact result.

Unless a test says otherwise q is 0, so that the softmax is uniform, and value row j is filled with j.
"""

import math
import mmap
from typing import NamedTuple

import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    FP16,
    INT_MAX,
    INT_MIN,
    LATENT_FORMATS,
    STALE_PAGE,
    assert_exactly,
    fetch,
    filled,
    ints,
    paginate,
    poisoned,
    poisoned_workspace,
    put,
    rows_of_ones,
    run,
)

import foveal


class Shape(NamedTuple):
    heads: int
    dim: int
    is_latent: bool

    def q(self, *tokens):
        return np.zeros((*tokens, self.heads, self.dim), BF16)

    def cache(self, values, dtype=BF16):
        """The arguments k and v, with one KV head and one of `values` a row."""
        rows = filled(values, (*np.shape(values), 1, self.dim), dtype)
        return {"k": rows} if self.is_latent else {"k": rows, "v": rows}


SHAPES = {
    "latent-few": Shape(8, 576, True),
    "latent-many": Shape(128, 576, True),
    "latent-odd": Shape(3, 21, True),
    "dense-few": Shape(4, 128, False),
    "dense-many": Shape(64, 128, False),
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
sparse_shapes = pytest.mark.parametrize("shape", list(SHAPES.values())[:3], ids=list(SHAPES)[:3])


def assert_result(result, out, lse):
    """`out` is exact but for its one rounding."""
    actual_out, actual_lse = fetch(tuple(result[:2]))
    assert_exactly(actual_out, np.asarray(out, np.float32).astype(actual_out.dtype), "out")
    np.testing.assert_allclose(actual_lse, np.broadcast_to(lse, actual_lse.shape), rtol=3e-6, atol=3e-6)


def paged(shape, length, page_size, table_width=None):
    values = np.arange(-(-length // page_size) * page_size, dtype=float)
    values[length:] = np.nan
    pages = values.reshape(-1, page_size)
    table = [*range(len(pages)), *[STALE_PAGE] * ((table_width or len(pages)) - len(pages))]
    return {
        "q": shape.q(1, 1),
        **shape.cache(pages),
        "page_table": ints([table]),
        "seqlens_k": ints([length]),
    }


def sparse(device, shape, values, indices, **options):
    kv = shape.cache([values])["k"]
    return run(device, foveal.sparse_attention, shape.q(1), kv, ints([indices]), **options)


@every_shape
def test_nan_in_the_last_pages_tail(device, shape):
    assert_result(run(device, foveal.attention, **paged(shape, 13, 4)), 6, math.log(13))


@every_shape
def test_garbage_in_unused_table_entries(device, shape):
    assert_result(run(device, foveal.attention, **paged(shape, 13, 4, table_width=99)), 6, math.log(13))


@sparse_shapes
def test_nan_in_slot_zero(device, shape):
    assert_result(sparse(device, shape, [np.nan, *range(1, 8)], [5, -1, 7, -1]), 6, math.log(2))


@sparse_shapes
def test_a_valid_index_past_the_length_points_at_nan(device, shape):
    result = sparse(device, shape, [0, 1, 2, np.nan], [0, 2, 3, 3], lengths=ints([2]))
    assert_result(result, 1, math.log(2))


@sparse_shapes
def test_the_extreme_indices(device, shape):
    result = sparse(device, shape, [np.nan, *range(1, 8)], [INT_MIN, 5, INT_MAX, 8, 7])
    assert_result(result, 6, math.log(2))
    assert_exactly(result[2], 0, "max_logits")


def untouched_memory(device, elements):
    """bf16 elements that cost a CPU nothing until they are written."""
    if device == "cpu":
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
        return np.frombuffer(mmap.mmap(-1, 2 * elements, flags), BF16)
    import torch

    if torch.cuda.mem_get_info()[0] < 2 * elements + 2**30:
        pytest.skip("needs 10 GB of free GPU memory")
    return torch.empty(elements, dtype=torch.bfloat16, device=device)


@pytest.mark.not_on_model
def test_offsets_beyond_32_bits(device):
    memory = untouched_memory(device, 2**32 + 2**20)
    memory[: 2**20] = 0  # Where an offset that wraps would lead.
    for name, shape in SHAPES.items():
        page = 2**32 // (64 * shape.dim) + 1
        cache = memory[: (page + 1) * 64 * shape.dim].reshape(page + 1, 64, 1, shape.dim)
        slots = put(ints([range(page * 64, page * 64 + 64)]), device)
        foveal.write_cache(cache, put(np.ones((64, 1, shape.dim), BF16), device), slots[0])
        assert_exactly(cache[page], 1, f"{name}: written")
        assert_exactly(foveal.read_cache(cache, slots[0]), 1, f"{name}: read")
        q, table, lengths = put([shape.q(1, 1), ints([[page]]), ints([64])], device)
        v = None if shape.is_latent else cache
        assert_exactly(foveal.attention(q, cache, v, page_table=table, seqlens_k=lengths)[0], 1, name)
        assert_exactly(foveal.sparse_attention(q[0], cache, slots)[0], 1, f"{name}: sparse")
        if not shape.is_latent:
            ones = put(np.ones((1, 1, 64, shape.dim), BF16), device)
            scores = foveal.index_scores(
                ones, cache[:, :, 0], ones[..., 0], page_table=table, seqlens_k=lengths
            )
            assert_exactly(scores, 64 * shape.dim, "index scores")

        # Two requests whose queries, and whose outputs, lie 2^32 elements apart.
        width = min(shape.dim, 512)
        q = far_apart(memory, (2, 1, shape.heads, shape.dim))
        out = far_apart(memory[2**19 :], (2, 1, shape.heads, width))
        q[0], q[1], out[0], out[1] = 0, 1, 7, 7
        small = put(shape.cache([[0, 1]] * 2), device)
        foveal.attention(q, **small, scale=10.0, out=out)
        assert_exactly(out[0], 0.5, f"{name}: near")
        assert_exactly(out[1], 1, f"{name}: far")


def far_apart(memory, shape):
    strides = (2**32, 0, shape[-1], 1)
    if isinstance(memory, np.ndarray):
        return np.ndarray(shape, BF16, memory.view(np.uint8), strides=[2 * stride for stride in strides])
    return memory.as_strided(shape, strides)


@every_shape
def test_32_requests_of_length_zero(device, shape):
    table, lengths = np.full((32, 3), STALE_PAGE, np.int32), np.zeros(32, np.int32)
    cache = shape.cache(np.full((2, 64), np.nan))
    result = run(device, foveal.attention, shape.q(32, 1), **cache, page_table=table, seqlens_k=lengths)
    assert_result(result, 0, -np.inf)


@every_shape
def test_three_causal_queries_and_one_key(device, shape):
    result = run(device, foveal.attention, shape.q(1, 3), **shape.cache([[4]]), causal=True)
    assert_result(result, np.reshape([0, 0, 4], (3, 1, 1)), [[-np.inf], [-np.inf], [0]])


@pytest.mark.parametrize("form", ["queries", "requests", "sparse"])
@pytest.mark.parametrize(
    ("shape", "count"),
    [(Shape(1, 576, True), 70_000), (Shape(1, 64, False), 70_000), (Shape(1, 4, True), 100_000)],
    ids=str,
)
@pytest.mark.not_on_model
def test_more_tokens_than_a_grid_axis_holds(device, shape, count, form):
    out = poisoned((count, 1, min(shape.dim, 512)), BF16)
    cache = shape.cache([[1, 1]])
    if form == "sparse":
        indices = np.zeros((count, 2), np.int32)
        out, lse, _ = run(device, foveal.sparse_attention, shape.q(count), cache["k"], indices, out=out)
    else:
        requests = count if form == "requests" else 1
        tokens = (requests, count // requests)
        batch = {"page_table": np.zeros((requests, 1), np.int32), "seqlens_k": np.full(requests, 2)}
        out = out.reshape(*tokens, 1, -1)
        out, lse = run(device, foveal.attention, shape.q(*tokens), **cache, **batch, out=out)
    assert (out.view(np.uint16) == 0x3F80).all()
    np.testing.assert_allclose(lse, math.log(2), rtol=3e-6)


@pytest.mark.parametrize("name", ["latent-few", "dense-few"])
def test_planning_8192_requests_of_length_4096(device, name):
    shape = SHAPES[name]
    q = np.broadcast_to(shape.q(1, 1), (8192, 1, shape.heads, shape.dim))
    batch = {"page_table": np.zeros((8192, 64), np.int32), "seqlens_k": np.full(8192, 4096, np.int32)}
    items = foveal.plan(**put({"q": q, **shape.cache(np.ones((1, 64))), **batch}, device)).items
    assert sum(len(item.rows) * len(item.keys) for item in items) == 8192 * 4096 * shape.heads


@every_shape
@pytest.mark.parametrize("queries", [1, 257])
def test_an_fp8_cache_under_a_window_longer_than_it(device, shape, queries):
    shape = shape._replace(heads=min(shape.heads, 8)) if queries > 1 else shape
    cache = shape.cache(np.ones((1, 257)), E4M3)
    assert_exactly(run(device, foveal.attention, shape.q(1, queries), **cache, window=(511, 0))[0], 1)


def test_merging_two_empty_parts(device):
    lses = np.full((2, 1, 1), -np.inf, np.float32)
    assert_result(run(device, foveal.merge, poisoned((2, 1, 1, 8), BF16), lses), 0, -np.inf)


def test_merging_two_parts(device):
    outs, lses = filled([0, 10], (2, 1, 1, 8)), filled(np.log([2, 8]), (2, 1, 1), np.float32)
    assert_result(run(device, foveal.merge, outs, lses), 8, math.log(10))


@pytest.mark.parametrize("heads", [4, 40])
@pytest.mark.parametrize("kind", [BF16, FP16, E4M3, *LATENT_FORMATS], ids=str)
@pytest.mark.not_on_model
def test_131072_keys_in_one_split(device, kind, heads):
    keys, kv_format = 131072, kind if isinstance(kind, str) else None
    rows = rows_of_ones(64, kind) if kv_format else np.ones((64, 512), kind)
    cache = paginate(rows[:, None], 64, kv_format)
    q = np.zeros((1, 1, heads, 576 if kv_format == "v32_fp8" else 512), FP16 if kind is FP16 else BF16)
    options = {"kv_format": kv_format, "splits": 1}
    indices = (np.arange(keys, dtype=np.int32) % 64).reshape(1, 1, keys)
    assert_result(run(device, foveal.sparse_attention, q, cache, indices, **options), 1, math.log(keys))
    options |= {"page_table": np.zeros((1, keys // 64), np.int32), "seqlens_k": ints([keys])}
    assert_result(run(device, foveal.attention, q, cache, **options), 1, math.log(keys))
    if kv_format is None:
        q, cache = q[..., :128], cache[..., :128]
        assert_result(run(device, foveal.attention, q, cache, cache, **options), 1, math.log(keys))


@every_shape
def test_a_window_of_four_keys(device, shape):
    cache = shape.cache([range(8)])
    result = run(device, foveal.attention, shape.q(1, 1), **cache, causal=True, window=(3, 0))
    assert_result(result, 5.5, math.log(4))


@every_shape
def test_alibi_whole_and_in_two_pieces(device, shape):
    def attend(values, **options):
        slopes = np.full(shape.heads, math.log(2), np.float32)
        cache = shape.cache([values])
        return run(
            device, foveal.attention, shape.q(1, 1), **cache, causal=True, alibi_slopes=slopes, **options
        )

    assert_result(attend([0, 1, 2]), 10 / 7, math.log(1.75))
    assert_result(attend([0, 1, 2], split_size=2), 10 / 7, math.log(1.75))
    outs, lses = zip(attend([0, 1], q_offset=2), attend([2], q_offset=0), strict=True)
    assert_result(run(device, foveal.merge, list(outs), list(lses)), 10 / 7, math.log(1.75))


@every_shape
def test_a_poisoned_workspace_and_one_a_byte_too_small(device, shape):
    case = put(paged(shape, 200, 16) | {"splits": 3}, device)
    size = foveal.workspace_size(foveal.attention, **case)
    memory = poisoned_workspace(device, size + 4096)
    assert_result(foveal.attention(**case, workspace=memory[:size]), 99.5, math.log(200))
    assert_exactly(memory[size:], 0xFF, "past the workspace")
    with pytest.raises(ValueError, match=f"workspace.*{size - 1}.*{size}"):
        foveal.attention(**case, workspace=memory[: size - 1])


@every_shape
def test_a_plan_for_length_64_runs_at_length_200(device, shape):
    case = put(paged(shape, 200, 16), device)
    plan = foveal.plan(**case | {"seqlens_k": put(ints([64]), device)})
    assert_result(foveal.attention(**case, plan=plan), 99.5, math.log(200))


@pytest.mark.gpu
@every_shape
def test_a_graph_captured_at_length_64_replays_at_length_200(torch, shape):
    case = put(paged(shape, 200, 16), "cuda")
    case["seqlens_k"].fill_(64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [foveal.attention(**case), foveal.attention(**case, plan=foveal.plan(**case))]
    for length in (64, 200):
        case["seqlens_k"].fill_(length)
        graph.replay()
        for result in results:
            assert_result(result, (length - 1) / 2, math.log(length))


@pytest.mark.gpu
@every_shape
def test_plans_and_runs_queued_on_a_stalled_stream(torch, shape):
    case = put(paged(shape, 8, 4), "cuda")
    plan, results = foveal.plan(**case), []
    foveal.attention(**case, plan=plan)  # Loading a kernel may wait for the device.
    case["seqlens_k"].fill_(8)
    torch.cuda._sleep(20_000_000)
    for length in (3, 5):
        case["seqlens_k"].fill_(length)
        foveal.plan(**case, out=plan)
        results.append(foveal.attention(**case, plan=plan))
    assert_result(results[0], 1, math.log(3))
    assert_result(results[1], 2, math.log(5))
