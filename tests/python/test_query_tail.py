"""Queries that come as two tensors."""

import numpy as np
import pytest
from support import (
    FP16,
    assert_same_bits,
    check,
    is_hopper,
    operation_of,
    put,
    relaid,
    route_case,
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
