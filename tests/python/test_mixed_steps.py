"""Ragged steps, whose requests may go to different kernels, and calls that need no planner."""

import numpy as np
import pytest
from support import (
    BF16,
    FP16,
    assert_close,
    assert_same_bits,
    check,
    dense_case,
    expected_of,
    fetch,
    info_of,
    ints,
    offsets,
    operation_of,
    put,
    route_case,
    sparse_case,
)

import foveal

# Each request's queries and keys. All have the same shapes, so only the planner can tell them apart.
STEPS = {
    "speculative": ([2] * 49 + [1], [130, 70, 4, 2, 9] * 10),
    "a prompt among short decodes": ([1] * 5 + [50] + [1] * 44, [2] * 5 + [300] + [1] * 44),
    "a prompt among long decodes": ([1] * 49 + [50], [300, 9, 2, 70, 1, 5, 8] * 7 + [50]),
    "chunks alone": ([0, 60, 0, 39] + [0] * 46, [0, 300, 5, 39] + [0] * 46),
}
every_kind = pytest.mark.parametrize("route", ["decode", "latent-few"])


def step_case(route, step, **options):
    queries, keys = STEPS[step]
    changes = {"heads": 4} if route == "latent-few" else {"heads": 4, "kv_heads": 1, "dim": 64}
    case = route_case(route, keys=keys, queries=queries, causal=True, **changes, **options)
    table = case["page_table"]
    return case | {"page_table": np.pad(table, [(0, 0), (0, 32 - table.shape[1])], constant_values=-1)}


def tallest_tile(plan):
    return max(len(item.rows) for item in plan.items)


@every_kind
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.sampled_on_model(2)
def test_any_mix_gets_the_right_result_and_tiles(gpu, route, step):
    case = step_case(route, step)
    check(gpu, case)
    rows = 4 * max(STEPS[step][0])
    assert tallest_tile(foveal.plan(**put(case, gpu))) >= min(rows, 32)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.sampled_on_model(2)
def test_any_mix_of_e4m3_queries(hopper, step):
    check(hopper, step_case("decode", step, e4m3=True, e4m3_q=True, q_scale=0.75))


def e4m3_step(decodes, tokens, keys, group, **options):
    """Two long decodes among short ones, and a chunk."""
    lengths = {"queries": [1] * decodes + [tokens], "keys": [3] * (decodes - 2) + [5000, 900, keys]}
    return dense_case(**lengths, heads=2 * group, kv_heads=2, e4m3=True, e4m3_q=True, causal=True, **options)


def enough_for_two_kernels(device):
    return 2 * info_of(device).processors + 80


def check_thin_decodes(device, case, decodes):
    """Only the thin kernel gives them 16-bit accuracy."""
    result = check(device, case, schedule="auto")
    assert_close([part[:decodes] for part in result], [part[:decodes] for part in expected_of(case)])


@pytest.mark.parametrize(("group", "softcap"), [(1, None), (16, None), (2, 2.0)])
def test_e4m3_decodes_beside_a_prompt_get_thin_tiles(hopper, group, softcap):
    decodes = enough_for_two_kernels(hopper)
    case = e4m3_step(decodes, 70, 2500, group, softcap=softcap)
    plan = foveal.plan(**put(case, hopper))
    assert plan.kernel == ("sm90/dense_fp8" if group == 16 else "sm90/few_rows")
    assert tallest_tile(plan) >= 70
    split = {item.request for item in plan.items if item.keys.start > 0}
    assert decodes - 2 in split
    assert decodes in split or group > 1  # Then both kernels feed the merge.
    check_thin_decodes(hopper, case, decodes)


def test_e4m3_decodes_get_thin_tiles_though_the_tokens_divide_evenly(hopper):
    decodes = max(enough_for_two_kernels(hopper), 256)
    check_thin_decodes(hopper, e4m3_step(decodes, decodes + 2, decodes + 2, group=9), decodes)


def test_a_plan_for_e4m3_queries_serves_either_type_of_result(hopper):
    arguments = put(e4m3_step(enough_for_two_kernels(hopper), 70, 70, group=4), hopper)
    arguments["plan"] = foveal.plan(**arguments, schedule="persistent")
    assert arguments["plan"].kernel == "sm90/few_rows"
    outs = [put(np.zeros(arguments["q"].shape, dtype), hopper) for dtype in (BF16, FP16)]
    # A call that planned again would need room for that.
    assert len({foveal.workspace_size(foveal.attention, **arguments, out=out) for out in outs}) == 1


@pytest.mark.parametrize("decodes", [1, 7, 47, 255])
@pytest.mark.parametrize("tokens", [100, 1793])
def test_a_prompt_never_gets_thin_tiles(gpu, decodes, tokens):
    case = dense_case(
        queries=[tokens] + [1] * decodes, keys=[tokens] + [1] * decodes, heads=4, kv_heads=1, dim=64
    )
    assert tallest_tile(foveal.plan(**put(case, gpu))) >= 64


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_plan_for_another_mix(gpu, batch_invariant):
    cases = [step_case("decode", step, batch_invariant=batch_invariant) for step in list(STEPS)[:3]]
    for before, now in zip(cases, [*cases[1:], cases[0]], strict=True):
        arguments = put(now, gpu)
        result = foveal.attention(**arguments, plan=foveal.plan(**put(before, gpu)))
        assert_close(result, expected_of(now))
        if batch_invariant:
            assert_same_bits(result, foveal.attention(**arguments))


def test_an_invariant_decode_has_the_same_bits_ragged_or_not(gpu):
    mixed = dense_case(queries=[40, 1, 1], keys=[40, 700, 9], causal=True, batch_invariant=True)
    decodes = {name: mixed[name][1:] for name in ("page_table", "seqlens_k")}
    uniform = mixed | decodes | {"q": mixed["q"][40:, None], "cu_seqlens_q": None}
    alone = fetch(foveal.attention(**put(uniform, gpu)))
    assert_same_bits([part[40:] for part in check(gpu, mixed)], [part[:, 0] for part in alone])


@pytest.mark.parametrize("options", [{}, {"splits": 2}], ids=str)
def test_an_invariant_request_has_the_same_bits_under_any_padding(gpu, options):
    options = options | {"causal": True, "batch_invariant": True}
    padded = dense_case(queries=40, keys=[700, 40], seqlens_q=ints([1, 40]), **options)
    first = {name: padded[name][:1] for name in ("page_table", "seqlens_k", "seqlens_q")}
    alone = check(gpu, padded | first | {"q": padded["q"][:1, :1]})
    assert_same_bits([part[:1, :1] for part in check(gpu, padded)], alone)


def test_with_the_callers_splits_a_last_token_has_its_bits_from_a_prompt(gpu):
    """An engine cuts a prompt into chunks wherever the other requests leave room."""
    whole = dense_case(queries=[40], keys=[300], causal=True, batch_invariant=True, splits=1)
    last = whole | {"q": whole["q"][39:], "cu_seqlens_q": offsets([1])}
    assert_same_bits([part[39:] for part in check(gpu, whole)], check(gpu, last))


def even_case(kind, tiles):
    if kind == "dense":
        return dense_case(keys=[700] * tiles, heads=40, kv_heads=1, dim=43, layout="full", window=(600, 0))
    return sparse_case(tokens=tiles, heads=kind, count=700, dim=512)


@pytest.mark.parametrize("kind", [8, 40, "dense"])
@pytest.mark.parametrize("per_processor", [0, 0.7, 1.2])
@pytest.mark.sampled_on_model(2)
def test_equal_tiles_are_dealt_without_a_planner(gpu, kind, per_processor):
    case = even_case(kind, max(int(per_processor * min(info_of(gpu).processors, 20)), 1))
    result = check(gpu, case, schedule="persistent")
    arguments = put(case, gpu)
    plan = foveal.plan(**arguments, schedule="persistent")
    assert np.prod(plan._memory.shape) == 1
    assert_same_bits(operation_of(case)(**arguments, plan=plan), result)
    covered = np.zeros((len(case["q"]), case["q"].shape[-2], 700), np.int8)
    for item in plan.items:
        covered[item.request, item.rows.start : item.rows.stop, item.keys.start : item.keys.stop] += 1
    assert (covered == (np.arange(700) >= (99 if kind == "dense" else 0))).all()
