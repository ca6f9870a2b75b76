"""`select_tokens` over many requests whose keys lie end to end, so that shapes give only their total."""

import time

import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    FP16,
    FP32,
    assert_exactly,
    fetch,
    index_case,
    info_of,
    model,
    offsets,
    poisoned,
    poisoned_workspace,
    put,
    run,
)

import foveal
from foveal import reference
from foveal._device import time_on_device

TOTAL_KEYS = 400_000


def in_large_cache(case):
    """The same call, with keys that no request owns up to a total at which few rows fill a job."""
    case = dict(case)
    for name in case.keys() & {"k", "k_scale"}:
        own = case[name]
        case[name] = np.concatenate([own, poisoned((TOTAL_KEYS - len(own), *own.shape[1:]), own.dtype)])
    return case


def check_selection(device, case, count, slots=True):
    arguments = put(in_large_cache(case), device) | {"count": count, "slots": slots}
    size = foveal.workspace_size(foveal.select_tokens, **arguments)
    expected = reference.select_tokens(**case, count=count, slots=slots)
    out = put(np.full(expected.shape, 2**30, np.int32), device)
    foveal.select_tokens(**arguments, out=out, workspace=poisoned_workspace(device, size))
    assert_exactly(out, expected)


def ragged_case(keys, queries, **options):
    options = {"heads": 4, "dim": 16, "with_k_scale": True, "whole_numbers": True} | options
    return index_case(keys=list(keys), queries=queries, layout="ragged", **options)


@pytest.mark.parametrize("slots", [True, False])
@pytest.mark.parametrize("kind", [E4M3, BF16, FP16], ids=str)
def test_short_requests_of_equally_many_queries(device, rng, kind, slots):
    keys = rng.choice([0, -1, 5, 30, 64, 200], info_of(device).processors + 8)
    check_selection(device, ragged_case(keys, 2, kind=kind), 16, slots)


@pytest.mark.on_blackwell
def test_more_tokens_than_a_job_takes_with_padding_at_both_ends(device, rng):
    case = ragged_case(rng.choice([0, 3, 3, 40], 250), rng.integers(0, 10, 250).tolist())
    case["cu_seqlens_q"] += 3
    for name in ("q", "weights"):
        padding = poisoned((3, *case[name].shape[1:]), case[name].dtype)
        case[name] = np.concatenate([padding, case[name], padding])
    check_selection(device, case, 8)


@pytest.mark.on_blackwell
@pytest.mark.parametrize("count", [100, 5000])
def test_long_requests_among_short_ones(device, rng, count):
    """Not all rows fit at the length of the longest. The larger count's lists lie in the workspace."""
    keys = rng.choice([20, 130], 7 * info_of(device).processors + 8)
    keys[[1, -2]] = 40_000, 9000
    check_selection(device, ragged_case(keys, 1), count)


def test_requests_that_only_starts_and_lengths_tell_apart(device, rng):
    ends = offsets(rng.integers(0, 300, 2 * info_of(device).processors + 20))
    case = index_case(
        keys=[ends[-1]], queries=[len(ends) - 1], layout="flat", heads=4, dim=16, whole_numbers=True
    )
    case.pop("seqlens_k", None)
    check_selection(device, case | {"starts": ends[:-1], "lengths": ends[1:]}, 16)


@pytest.mark.parametrize("kind", [E4M3, BF16], ids=str)
def test_the_choice_follows_the_very_bits_of_the_scores(device, rng, kind):
    keys = rng.integers(60, 300, info_of(device).processors + 8)
    case = ragged_case(keys, 1, kind=kind, heads=48, dim=32, whole_numbers=False)
    if kind == BF16:
        case["k"][::50, 3] = np.inf
        case["q"], case["weights"] = abs(case["q"]), abs(case["weights"])
    expected = reference.top_k(run(device, foveal.index_scores, **case), 30, lengths=keys[:, None])
    assert_exactly(run(device, foveal.select_tokens, **in_large_cache(case), count=30, slots=False), expected)


@pytest.mark.parametrize("heads", [4, 64])
def test_a_prompt_under_a_table_of_a_million_keys(device, heads):
    case = index_case(keys=[5000], queries=[20], heads=heads, dim=16, whole_numbers=True)
    expected = reference.select_tokens(**case, count=2048)
    case["page_table"] = np.pad(case["page_table"], [(0, 0), (0, 2**20 // 64)], constant_values=-1)
    assert_exactly(run(device, foveal.select_tokens, **case, count=2048), expected)


@pytest.mark.parametrize("short_rows", [1, 28])
def test_rows_too_long_for_one_job(device, short_rows):
    """The first job takes most of the rows, or none. The long ones' marks don't fit in shared memory."""
    queries = [2 * info_of(device).processors + 1, short_rows]
    check_selection(device, ragged_case([135_000, 400], queries, heads=1), 300)


@pytest.mark.model
@pytest.mark.parametrize("card", list(model.cards()))
@pytest.mark.parametrize("requests", [20, 200])
def test_launches_do_not_grow_with_the_batch(card, requests):
    before = sum(model.launches().values())
    check_selection(card, ragged_case([64] * requests, 1), 16)
    assert sum(model.launches().values()) - before == 3


def timed_batch(device, requests, form):
    """A function that gives the seconds of one call for so many requests of 64 keys."""
    rising = np.tile(np.arange(1, 65, dtype=FP32), requests)
    ends = offsets([64] * requests)
    tokens = (requests, 1) if form == "padded" else (requests,)
    case = {
        "q": np.full((*tokens, 64, 32), 0x38, np.uint8).view(E4M3),
        "k": np.full((64 * requests, 32), 0x38, np.uint8).view(E4M3),
        "weights": np.ones((*tokens, 64), FP32),
        "k_scale": rising,
        "out": np.zeros((*tokens, 16), np.int32),
    } | {
        "padded": {"cu_seqlens_k": ends},
        "ragged": {"cu_seqlens_k": ends, "cu_seqlens_q": offsets([1] * requests)},
        "starts": {"starts": ends[:-1], "lengths": ends[1:]},
    }[form]
    case = put(case, device) | {"count": 16}
    size = foveal.workspace_size(foveal.select_tokens, **case)
    assert (
        size
        <= (16 + 32 * info_of(device).processors if device == "cpu" else 1 + info_of(device).processors) << 20
    )
    case["workspace"] = poisoned_workspace(device, size)
    assert_exactly(fetch(foveal.select_tokens(**case)).reshape(-1, 16), ends[1:, None] - 16 + np.arange(16))

    def seconds():
        if device != "cpu":
            return time_on_device(lambda: foveal.select_tokens(**case))
        start = time.process_time()
        foveal.select_tokens(**case)
        return time.process_time() - start

    return seconds


@pytest.mark.not_on_model
@pytest.mark.parametrize("form", ["padded", "ragged", "starts"])
def test_time_grows_no_faster_than_the_batch(device, form):
    """Other work on the machine can only add time, so the best runs count."""
    small, large = timed_batch(device, 2000, form), timed_batch(device, 20_000, form)
    runs = []
    for _ in range(30):
        runs.append((small(), large()))
        best_small, best_large = np.min(runs, axis=0)
        if len(runs) >= 3 and best_large <= 12 * best_small:
            return
    pytest.fail(f"{best_large / best_small:.1f} times the time for 10 times the requests")
