"""Queries that come as two tensors."""

import numpy as np
import pytest
from support import (
    BF16,
    FP16,
    assert_same_bits,
    check,
    is_hopper,
    normal,
    operation_of,
    put,
    relaid,
    route_case,
    run,
    sparse_case,
)

import foveal

FP8 = {"e4m3": True, "e4m3_q": True}
# One for each way in which a kernel fetches latent queries.
LATENT_CASES = {
    "clustered": ("sparse-few", {}),
    "clustered-codes": ("latent-few", {"e4m3": True, "queries": 1}),
    "few": ("latent-few", {"splits": 2}),
    "few-packed": ("sparse-few", {"splits": 1, "kv_format": "v32_fp8", "heads": 5}),
    "many": ("latent-many", {"splits": 1, "queries": [1, 3, 2]}),
    "many-fp16": ("sparse-many", {"splits": 1, "heads": 70, "dtype": FP16}),
    "many-packed": ("sparse-packed-many", {"splits": 1}),
    "pairs": ("sparse-packed-many", {"splits": 1, "heads": 128}),
    "fp8": ("sparse-many", {"heads": 100, **FP8}),
}


def split(case, columns=512, layout="head_major"):
    """By default as vLLM has them: the first part is a product for each head."""
    return case | {"q": relaid(case["q"][..., :columns], layout), "q_tail": case["q"][..., columns:].copy()}


@pytest.mark.on_blackwell
@pytest.mark.parametrize("name", LATENT_CASES)
def test_latent_halves_give_the_bits_of_the_whole(device, name):
    route, changes = LATENT_CASES[name]
    case = route_case(route, **changes)
    assert_same_bits(check(device, split(case)), check(device, case))
    if device != "cpu" and is_hopper(device):
        sizes = {
            foveal.workspace_size(operation_of(case), **put(each, device)) for each in (case, split(case))
        }
        assert len(sizes) == 1, "the halves were joined in the workspace"


@pytest.mark.parametrize("route", ["sparse-odd", "latent-few", "decode", "prefill"])
@pytest.mark.parametrize(("columns", "layout"), [(1, "contiguous"), (40, "strided_last"), (512, "odd_rows")])
def test_any_other_split_is_joined(device, route, columns, layout):
    case = route_case(route)
    assert_same_bits(check(device, split(case, columns, layout)), check(device, case))


def test_e4m3_halves_are_widened_together(device):
    check(device, split(route_case("latent-few", e4m3_q=True)))


@pytest.mark.parametrize("splits", [None, 1])
@pytest.mark.parametrize("heads", [16, 64])
def test_a_row_that_is_repaired_keeps_its_tail(device, heads, splits):
    case = sparse_case(tokens=1, heads=heads, count=20, splits=splits)
    case["q"][0, 3, 512:] *= 2.0**100
    check(device, split(case))


def test_a_plan_for_whole_queries_serves_their_halves(device):
    case = route_case("latent-many", splits=2)
    check(device, split(case) | {"plan": foveal.plan(**put(case, device))})


def test_shared_lists_read_the_halves(hopper):
    processors = max(each.processors for each in foveal.devices() if each.kind == "cuda")
    case = sparse_case(tokens=4, count=512, invalid=0, slots=1024)
    case["indices"][:] = np.flatnonzero(np.arange(1024) % 4)[:512]
    check(hopper, split(case), times=4 * processors)


def added(case, start=0, width=64):
    tail = normal(np.random.default_rng(1), (*case["q"].shape[:-1], width), case["q"].dtype)
    return case | {"q": relaid(case["q"], "head_major"), "q_tail": tail, "tail_start": start}


def summed(case):
    q, start = case["q"].copy(), case["tail_start"]
    q[..., start : start + case["q_tail"].shape[-1]] += case["q_tail"]
    return case | {"q": q, "q_tail": None, "tail_start": None}


# One for each way in which a kernel adds a tail.
ADDING_CASES = {
    "clustered": ("latent-few", {"heads": 5}),
    "clustered-wide": ("latent-many", {}),
    "few": ("latent-few", {"splits": 2, "queries": 1, "page_size": 1}),
    "few-wide": ("latent-few", {"splits": 1, "heads": 13, "dtype": FP16}),
    "few-legs": ("latent-few", {"split_size": 1, "queries": 1, "keys": (1100,)}),
    "few-packed": ("latent-few", {"splits": 1, "kv_format": "v4_fp8"}),
    "many": ("latent-many", {"splits": 1, "queries": [1, 3, 2], "heads": 40}),
    "many-fp16": ("latent-many", {"splits": 2, "dtype": FP16}),
    "many-codes": ("latent-many", {"splits": 1, "e4m3": True}),
}


@pytest.mark.on_blackwell
@pytest.mark.parametrize("name", ADDING_CASES)
def test_an_added_tail_gives_the_bits_of_the_sum(device, name):
    route, changes = ADDING_CASES[name]
    case = added(route_case(route, dim=512, **changes))
    assert_same_bits(check(device, case), check(device, summed(case)))
    if device != "cpu" and is_hopper(device):
        sizes = {
            foveal.workspace_size(foveal.attention, **put(each, device)) for each in (case, summed(case))
        }
        assert len(sizes) == 1, "the parts were added in the workspace"


@pytest.mark.parametrize(
    ("route", "start", "width"), [("latent-few", 0, 64), ("decode", 121, 7), ("prefill", 0, 128)]
)
def test_any_other_tail_is_added_in_the_workspace(device, route, start, width):
    case = added(route_case(route), start, width)
    assert_same_bits(check(device, case), check(device, summed(case)))


def test_e4m3_parts_are_widened_before_they_are_added(device):
    case = added(route_case("latent-many", dim=512, **FP8))
    wide = case | {name: case[name].astype(BF16) for name in ("q", "q_tail")}
    assert_same_bits(run(device, foveal.attention, **case), check(device, summed(wide)))


@pytest.mark.parametrize("splits", [None, 1])
@pytest.mark.parametrize("heads", [16, 64])
def test_a_row_that_is_repaired_keeps_its_added_tail(device, heads, splits):
    case = added(route_case("latent-few", keys=(20,), dim=512, queries=1, heads=heads, splits=splits))
    case["q_tail"][0, 0, 3] *= 2.0**100
    check(device, case)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tail_start": 65}, "tail_start: got 65; expected 0 to 64"),
        ({"tail_start": -1}, "tail_start: got -1"),
        ({"q_tail": None}, "q_tail: got none"),
    ],
)
def test_bad_added_tails(change, message):
    with pytest.raises(ValueError, match=message):
        foveal.attention(**added(route_case("decode")) | change)


def test_traced_code_knows_the_width_of_the_result(torch):
    q, tail, kv = (torch.randn(*shape).bfloat16() for shape in ((2, 4, 96), (2, 4, 32), (9, 128)))
    indices = torch.arange(6).view(2, 3)

    def attend(q, tail):
        return foveal.sparse_attention(q, kv, indices, q_tail=tail)[0].flatten()

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(q, tail), attend(torch.cat([q, tail], -1), None))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda tail: tail.astype(FP16), TypeError, "q_tail: got float16"),
        (lambda tail: tail[:2], ValueError, r"q_tail: got shape \[2, 16, 64\]; expected \[3, 16\]"),
        (lambda tail: tail[0], ValueError, "q_tail: got shape"),
        (lambda tail: tail[..., :32], ValueError, "expected 544, the head size of q and q_tail"),
    ],
)
def test_bad_tails(change, error, message):
    case = split(sparse_case())
    with pytest.raises(error, match=message):
        foveal.sparse_attention(**case | {"q_tail": change(case["q_tail"])})
