"""A plan is only ever a matter of speed, and the invariant workspace is bounded."""

import numpy as np
import pytest
from hypothesis import strategies as st
from support import (
    BF16,
    FP16,
    ROUTES,
    assert_close,
    assert_same_bits,
    check,
    dense_case,
    expected_of,
    fetch,
    for_all,
    ints,
    offsets,
    operation_of,
    poisoned,
    put,
    repeated,
    route_case,
    run,
)

import foveal

every_route = pytest.mark.parametrize("route", ROUTES)
DENSE_ROUTES = ["latent-few", "latent-many", "decode", "prefill", "dense-odd"]
MIB = 2**20


def with_plan(device, case, plan):
    """Into a poisoned `out`, so that a row that is left as it was shows."""
    width = case["v"].shape[-1] if "v" in case else case.get("value_dim", 512)
    out = poisoned((*case["q"].shape[:-1], width), case["q"].dtype)
    return run(device, operation_of(case), **case, plan=plan, out=out)


def test_a_plan_for_other_query_offsets(device):
    case = dense_case(
        queries=[1, 1023],
        keys=[1024, 1024],
        heads=2,
        kv_heads=1,
        dim=64,
        layout="full",
    )
    plan = foveal.plan(**put(case, device))
    assert_close(with_plan(device, case, plan), expected_of(case))
    case["cu_seqlens_q"] = ints([0, 1023, 1024])
    assert_close(with_plan(device, case, plan), expected_of(case))


@st.composite
def steps(draw):
    """Two steps of the same shapes, with padding before, between and after the requests."""
    requests, tokens = draw(st.sampled_from([(1, 3), (3, 4), (3, 40), (9, 12)]))
    cuts = st.lists(st.integers(0, tokens), min_size=requests + 1, max_size=requests + 1).map(sorted)
    lengths = st.lists(st.sampled_from([-1, 0, 1, 70, 300, 600]), min_size=requests, max_size=requests)
    splitting = [{}, {"splits": 1}, {"splits": 3}, {"split_size": 100}, {"batch_invariant": True}]
    splitting += [{"batch_invariant": True} | each for each in splitting[2:4]]
    case = route_case(
        draw(st.sampled_from(DENSE_ROUTES)),
        keys=[600] * requests,
        queries=[tokens] + [0] * (requests - 1),
        layout="padded",
        **draw(st.sampled_from(splitting)),
    )
    for name in case.keys() & {"k", "v"}:
        case[name] = np.stack([np.roll(case[name][0, :600], shift, 0) for shift in range(requests)])
    schedule = draw(st.sampled_from(["auto", "grid", "persistent", "per_head"]))
    return schedule, *(
        case | {"cu_seqlens_q": ints(draw(cuts)), "seqlens_k": ints(draw(lengths))} for _ in range(2)
    )


@pytest.mark.parametrize("seed", range(3))
def test_any_stale_plan_gives_the_right_result(device, seed):
    def holds(drawn):
        schedule, before, now = drawn
        result = with_plan(device, now, foveal.plan(**put(before, device), schedule=schedule))
        assert_close(result, expected_of(now))
        if now.get("batch_invariant"):
            assert_same_bits(result, run(device, foveal.attention, **now))

    for_all(device, steps(), holds, seed=seed, examples=12)


@every_route
def test_invariant_bits_outlast_new_lengths(device, route):
    before, now = (route_case(route, keys=keys, batch_invariant=True) for keys in ([70, 4400], [4400, 600]))
    assert_same_bits(with_plan(device, now, foveal.plan(**put(before, device))), check(device, now))


@pytest.mark.gpu
@every_route
@pytest.mark.parametrize("splits", [None, 1, 2])
def test_a_plan_that_was_only_captured(torch, route, splits):
    case = route_case(route, keys=[300, 0, 70], splits=splits)
    arguments = put(case, "cuda")
    foveal.plan(**arguments)  # Leaves a plan's bytes in memory that may be handed out again.
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        plan = foveal.plan(**arguments)
    assert_close(with_plan("cuda", case, plan), expected_of(case))
    with pytest.raises(ValueError, match=r"plan.*captured"):
        _ = plan.items


def latent_decode(requests, heads, most_keys, queries=1):
    """Every page is the same one, and so is every query."""
    return {
        "q": np.broadcast_to(np.zeros(576, BF16), (requests, queries, heads, 576)),
        "k": np.zeros((1, 64, 1, 576), BF16),
        "page_table": np.broadcast_to(ints(0), (requests, most_keys // 64)),
        "seqlens_k": ints([64] * requests),
        "batch_invariant": True,
    }


@pytest.mark.parametrize("options", [{}, {"split_size": 64}, {"splits": 100}], ids=str)
@pytest.mark.parametrize(
    "shape", [(256, 128, 163840), (256, 16, 163840), (1024, 128, 2**20, 4), (1, 128, 2**24, 16)], ids=str
)
def test_the_invariant_workspace_is_bounded(device, shape, options):
    assert (
        foveal.workspace_size(foveal.attention, **put(latent_decode(*shape), device), **options) <= 512 * MIB
    )


@pytest.mark.not_on_model
@pytest.mark.parametrize("route", ["sparse-few", "latent-many"])
def test_requests_beyond_the_workspace_keep_their_bits(device, route):
    case = route_case(route, keys=[2500, 700], batch_invariant=True, dtype=FP16)
    case |= {"split_size": 20} if "k" in case else {"splits": 40}
    alone, times = check(device, case), 9 if "k" in case else 250
    arguments = put(repeated(case, times), device)
    plan = foveal.plan(**arguments)
    pieces = np.bincount([item.request for item in plan.items])
    assert pieces[0] > 10 * pieces[-2]
    among = fetch(operation_of(case)(**arguments, plan=plan))
    assert_same_bits(among, [np.concatenate([part] * times) for part in alone])


@pytest.mark.not_on_model
@pytest.mark.parametrize("queries", [1, 3])
def test_many_ragged_requests_with_a_split_size(device, queries):
    """The batch's total of keys is no request's."""
    case = dense_case(queries=[queries] * 3, keys=[1000] * 3, heads=2, kv_heads=1, dim=64, layout="ragged")
    expected = expected_of(case)
    case |= {name: np.concatenate([case[name][:3000]] * 100) for name in "kv"}
    check(
        device,
        case | {"cu_seqlens_k": offsets([1000] * 300), "split_size": 256},
        times=100,
        expected=expected,
    )
