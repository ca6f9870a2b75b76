"""Every kernel: which calls reach it, long work lists, repeatability and batch invariance."""

import numpy as np
import pytest
from support import (
    BF16,
    FP16,
    LATENT_FORMATS,
    ROUTES,
    as_crowded,
    assert_close,
    assert_exactly,
    assert_same_bits,
    check,
    dense_case,
    expected_of,
    fetch,
    is_hopper,
    offsets,
    operation_of,
    poisoned,
    put,
    relaid,
    repeated,
    route_case,
    run,
    sparse_case,
)

import foveal

every_route = pytest.mark.parametrize("route", ROUTES)

# With a prime count, a worker meets these in ever different orders.
UNEVEN = [200, 0, 64, 1, 0, 0, 129, 330, 63, 128, 5]


def kernel_of(device, case):
    """Among the planned kernels: these calls are small enough to do without."""
    return foveal.kernel_name(operation_of(case), **put(case, device), splits=1)


@every_route
def test_the_kernel_that_a_call_takes(device, route):
    expected = "cpu/" if device == "cpu" else ROUTES[route][0] if is_hopper(device) else "sm80"
    name = kernel_of(device, route_case(route))
    assert name.startswith(expected)
    assert name in [kernel.name for kernel in foveal.kernels()]


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_tuned_shapes_reach_the_hopper_kernels(gpu, dtype):
    cases = []
    for rows, kernel in [(1, "few_rows"), (32, "few_rows"), (33, None), (128, None)]:
        common = {"dtype": dtype, "heads": rows}
        for cache in [{"dim": 576}, {"dim": 512}, *({"kv_format": name} for name in LATENT_FORMATS)]:
            cases.append((kernel or "latent", sparse_case(tokens=1, slots=16, **common, **cache)))
            cases.append(
                (kernel or "latent", dense_case(keys=[9], kv_heads=1, latent=True, **common, **cache))
            )
        for dim, v_dim in [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]:
            cases.append(
                (kernel or "dense", dense_case(keys=[9], kv_heads=1, dim=dim, v_dim=v_dim, **common))
            )
    wrong = [
        (case["q"].shape, case.get("kv_format"), name)
        for kernel, case in cases
        if not (name := kernel_of(gpu, case)).startswith(f"sm90/{kernel}" if is_hopper(gpu) else "sm80")
    ]
    assert not wrong


@every_route
def test_the_portable_kernel_can_be_forced(gpu, monkeypatch, route):
    monkeypatch.setenv("FOVEAL_KERNELS", "portable")
    case = route_case(route, keys=UNEVEN[:8])
    assert kernel_of(gpu, case).startswith("sm80")
    check(gpu, case)
    monkeypatch.setenv("FOVEAL_MAX_SHARED_KB", "99")
    check(gpu, case)


@pytest.mark.memcheck
@every_route
def test_a_small_call(device, route):
    case = route_case(route, keys=[130, 0, 7], with_sink=True)
    check(device, case | {"splits": 1})
    check(device, case | {"splits": 2})


@pytest.mark.memcheck
@pytest.mark.parametrize("route", ["sparse-few", "sparse-many", "latent-few", "latent-many"])
@pytest.mark.parametrize("kv_format", LATENT_FORMATS)
def test_a_small_call_on_a_packed_cache(device, kv_format, route):
    check(device, route_case(route, keys=[70, 3], kv_format=kv_format, page_size=2, dtype=FP16))


@pytest.mark.parametrize("splits", [None, 1])
@every_route
def test_workers_take_many_uneven_items_in_a_row(device, route, splits):
    case = route_case(route, keys=UNEVEN, splits=splits)
    if "indices" in case:
        case["indices"][0, :128] = case["indices"][7, 64:256] = case["indices"][9] = -1
    many_rows = case["q"][0].size > 30_000
    check(device, case, times=as_crowded(device, 31 if many_rows else 97))


@pytest.mark.parametrize("layout", ["paged", "ragged"])
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_workers_take_many_prefill_tiles_in_a_row(device, dim, v_dim, layout):
    queries, keys = [150, 1, 0, 40, 70, 2, 9], [400, 300, 5, 20, 70, 0, 129]
    times = as_crowded(device, 41)
    case = dense_case(queries=queries, keys=keys, heads=4, dim=dim, v_dim=v_dim, layout=layout, causal=True)
    expected = expected_of(case)
    if layout == "ragged":
        case |= {name: np.concatenate([case[name][: sum(keys)]] * times) for name in "kv"}
        case["cu_seqlens_k"] = offsets(keys * times)
    check(device, case, times=times, expected=expected)


@pytest.mark.parametrize("layout", ["head_major", "padded_rows", "odd_rows", "strided_last"])
@every_route
def test_strided_queries_and_outputs(device, route, layout):
    case = route_case(route, keys=[130, 7], splits=2 if layout == "odd_rows" else 1)
    expected = check(device, case | {"q": relaid(case["q"], layout)})
    if layout == "strided_last":
        return
    rows, width = expected[0].shape[:-1], expected[0].shape[-1]
    first, gap = {"head_major": (0, 0), "padded_rows": (8, 8), "odd_rows": (1, 2)}[layout]
    memory = put(relaid(poisoned((*rows, first + width + gap), BF16), layout), device)
    out = memory[..., first : first + width]
    result = operation_of(case)(**put(case, device), out=out)
    assert result[0] is out
    assert_close(result, expected_of(case))
    gaps = np.delete(fetch(memory).view(np.uint16), np.s_[first : first + width], axis=-1)
    assert_exactly(gaps, 0xFFFF, "gaps")


@every_route
@pytest.mark.sampled_on_model(3)
def test_the_same_call_gives_the_same_bits(device, route):
    copies = 7 if device in ("cpu", "cuda") else 2  # The host model has few multiprocessors to fill.
    case = put(repeated(route_case(route, keys=[1500, 3, 200]), copies), device)
    first, *others = [operation_of(case)(**case) for _ in range(4)]
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("splits", [4, 20, 60])
def test_the_order_of_a_plans_merges_changes_no_bits(gpu, splits):
    # The planner's threads list them as they come, and a merge's warps get unequal numbers of them.
    keys = [8000, 300, 2600] + [1100] * (45 if gpu == "cuda" else 1)
    case = put(dense_case(keys=keys, heads=36, kv_heads=1, dim=64, splits=splits), gpu)
    first, *others = [foveal.attention(**case) for _ in range(4)]
    for other in others:
        assert_same_bits(other, first)


def only_requests(case, chosen):
    names = case.keys() & {"q", "indices", "lengths", "page_table", "seqlens_k"}
    return case | {name: case[name][chosen] for name in names}


@every_route
@pytest.mark.sampled_on_model(3)
def test_a_request_alone_and_among_63_others(device, route):
    case = route_case(route, keys=[2500, 70, 0, 600, 9], batch_invariant=True)
    alone = check(device, only_requests(case, [0]))
    for place in (0, 37):
        chosen = np.insert(1 + np.arange(63) % 4, place, 0)
        among = run(device, operation_of(case), **only_requests(case, chosen))
        assert_same_bits([part[place : place + 1] for part in among], alone, f"at place {place}")


@every_route
def test_invariance_under_wider_tables_and_other_schedules(device, route):
    case = route_case(route, keys=[1300, 70], batch_invariant=True)
    first = check(device, case)
    name = "indices" if "indices" in case else "page_table"
    wider = put(case | {name: np.pad(case[name], [(0, 0), (0, 5000)], constant_values=-1)}, device)
    for schedule in ("grid", "persistent", "per_head"):
        result = operation_of(case)(**wider, plan=foveal.plan(**wider, schedule=schedule))
        assert_same_bits(result, first, schedule)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("route", ["decode", "latent-few"])
def test_invariance_in_a_batch_that_mixes_prefill_and_decode(device, route, queries):
    case = route_case(route, keys=[300, 2200, 90], queries=[50, queries, 1], batch_invariant=True)
    own = slice(50, 50 + queries)
    alone = only_requests(case, [1]) | {"q": case["q"][own], "cu_seqlens_q": offsets([queries])}
    among = run(device, foveal.attention, **case)
    assert_same_bits([part[own] for part in among], check(device, alone))


@every_route
def test_invariance_under_the_thread_count(torch, route):
    case = route_case(route, keys=[2500, 70], batch_invariant=True)
    before, results, workers = torch.get_num_threads(), [], []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            workers.append(len(foveal.plan(**case, schedule="persistent").loads))
            results.append(run("cpu", operation_of(case), **case))
    finally:
        torch.set_num_threads(before)
    assert workers[0] < workers[1] < workers[2]
    for result in results[1:]:
        assert_same_bits(result, results[0])


@every_route
@pytest.mark.parametrize("splits", [None, 2])
@pytest.mark.parametrize("keys", [[130, 0, 70], [0, 0]], ids=["some", "none"])
def test_statistics_with_heads_first_and_another_empty_lse(device, route, splits, keys):
    case, options = route_case(route, keys, splits=splits), {"heads_first": True, "empty_lse": np.inf}
    out, lse, *maxima = run(device, operation_of(case), **case)
    wanted = [np.where(lse == -np.inf, np.float32(np.inf), lse), *maxima]
    result = run(device, operation_of(case), **case, **options)
    assert_same_bits(result, [out, *(each.swapaxes(-2, -1) for each in wanted)])
    np.testing.assert_allclose(result[1], expected_of(case | options)[1], rtol=3e-5, atol=3e-5)


@every_route
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_16_bit_sinks(device, route, dtype):
    case = route_case(route, [130, 0, 70], with_sink=True)
    narrow = np.repeat(case["sink"].astype(dtype), 2)[::2]
    wide = run(device, operation_of(case), **case | {"sink": narrow.astype(np.float32)})
    assert_same_bits(run(device, operation_of(case), **case | {"sink": narrow}), wide)


@every_route
@pytest.mark.parametrize("splits", [None, 2])
def test_statistics_in_base_two_or_with_the_sink(device, route, splits):
    case = route_case(route, [130, 0, 70], splits=splits, with_sink=True, empty_lse=7.0)
    case["sink"][:2] = -np.inf, 300
    options = {"base": "2"} if "indices" in case else {"lse_with_sink": True}
    out, *statistics = run(device, operation_of(case), **case, **options)
    assert_same_bits([out], run(device, operation_of(case), **case)[:1])
    for statistic, right in zip(statistics, expected_of(case | options)[1:], strict=True):
        np.testing.assert_allclose(statistic, right, rtol=3e-5, atol=3e-5)


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("dtype", [BF16, np.float32], ids=str)
def test_the_sink_is_the_lse_of_a_call_without_keys(device, heads_first, dtype):
    q, k = np.ones((2, 3, 4, 64), BF16), np.ones((2, 0, 2, 64), BF16)
    options = {"sink": np.array([-np.inf, -2, 0.5, 300], dtype), "empty_lse": 7.0, "heads_first": heads_first}
    lse = run(device, foveal.attention, q=q, k=k, v=k, lse_with_sink=True, **options)[1]
    assert_exactly(lse.swapaxes(1, 2) if heads_first else lse, np.broadcast_to([7, -2, 0.5, 300], (2, 3, 4)))


def test_a_repaired_row_counts_its_sink_once(device):
    case = dense_case(keys=[40], scale=1e8, with_sink=True, lse_with_sink=True)
    case["sink"][0] = 1e12
    lse = run(device, foveal.attention, **case)[1]
    np.testing.assert_allclose(lse, expected_of(case)[1], rtol=3e-5)


def test_heads_first_with_ragged_padding_and_a_repaired_row(device):
    case = dense_case(queries=[3, 1, 2], heads_first=True, empty_lse=7.0, scale=1e8)
    case["cu_seqlens_q"][-1] -= 1
    lse = run(device, foveal.attention, **case)[1]
    assert lse.shape == (8, 6)
    assert_exactly(lse[:, -1], 7)
    np.testing.assert_allclose(lse, expected_of(case)[1], rtol=3e-5)


def test_a_call_without_work_fills_in_its_empty_lse(device):
    case = sparse_case(count=0, heads_first=True, empty_lse=np.inf)
    for statistic, right in zip(
        run(device, foveal.sparse_attention, **case), (0, np.inf, -np.inf), strict=True
    ):
        assert_exactly(statistic, right)
    with pytest.raises(ValueError, match="empty_lse"):
        run(device, foveal.sparse_attention, **case | {"empty_lse": np.nan})
