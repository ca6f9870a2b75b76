"""`select_tokens` on long prompts, where Hopper's scorer keeps only the scores above a sampled threshold."""

import numpy as np
import pytest
from support import E4M3, assert_exactly, fetch, index_case, info_of, put

import foveal

KEYS = 60_000
UNTOUCHED = 0xA5
FAR_FROM_FULL = 0.7  # Whole rows would fill over nine tenths of the workspace.


def long_prompt(device, keys=(KEYS,), tokens_each=5, **options):
    """Its rows don't all fit in the workspace."""
    queries = [min(size, tokens_each * info_of(device).processors + 1) for size in keys]
    return index_case(keys=list(keys), queries=queries, **{"heads": 4, "dim": 16, "layout": "flat"} | options)


def share_written(device, case, count=2048):
    """Checks the choice, and returns how much of the workspace it took."""
    case = put(case, device)
    size = foveal.workspace_size(foveal.select_tokens, **case, count=count)
    workspace = put(np.full(size, UNTOUCHED, np.uint8), device)
    chosen = foveal.select_tokens(**case, count=count, slots=False, workspace=workspace)
    scores = foveal.index_scores(**case)
    best = fetch(foveal.top_k(scores, count))
    is_seen = np.take_along_axis(fetch(scores), best, -1) != -np.inf
    assert_exactly(np.sort(fetch(chosen)), np.sort(np.where(is_seen, best, -1)))
    assert_exactly(np.sort(fetch(chosen).view(np.uint32)), fetch(chosen).view(np.uint32))
    return np.mean(fetch(workspace) != UNTOUCHED)


@pytest.mark.parametrize(
    "heads, count",
    [
        (4, 2048),
        (33, 500),
        *(pytest.param(*each, marks=pytest.mark.not_on_model) for each in [(64, 2048), (100, 1)]),
    ],
)
def test_most_scores_never_reach_memory(hopper, heads, count):
    assert share_written(hopper, long_prompt(hopper, heads=heads), count) < FAR_FROM_FULL


def test_tied_scores_in_pages_beside_short_requests(hopper):
    case = long_prompt(hopper, (3, 64_000), 7, layout="paged", kind="index_fp8", dim=128, whole_numbers=True)
    case["weights"][:] = 1
    assert share_written(hopper, case) < FAR_FROM_FULL


def test_the_best_keys_are_the_latest_and_tokens_see_different_ranges(hopper, rng):
    case = long_prompt(hopper, (64_000,), 7, with_k_scale=True)
    case["weights"], case["k_scale"][-3000:] = abs(case["weights"]), 50
    starts = rng.integers(0, 2000, len(case["q"]))
    starts[[1, 5, 9]] = 63_990, 61_000, 54_000
    assert share_written(hopper, case | {"starts": starts}) < FAR_FROM_FULL


@pytest.mark.not_on_model
@pytest.mark.parametrize("keys, tokens_each", [(300_000, 5), (70_000, 16)])
def test_longer_rows_and_several_jobs(hopper, keys, tokens_each):
    assert share_written(hopper, long_prompt(hopper, (keys,), tokens_each, heads=16)) < FAR_FROM_FULL


@pytest.mark.parametrize("weight", [0, 1e30], ids=["all tied", "extreme"])
def test_whole_rows_follow_a_shortlist_that_fails(hopper, weight):
    case = long_prompt(hopper)
    case["weights"][-3] = weight
    share_written(hopper, case)


def test_too_few_scores_that_are_numbers(hopper):
    case = long_prompt(hopper)
    case["k"][1000:] = E4M3.type(np.nan)
    chosen = fetch(foveal.select_tokens(**put(case, hopper), count=2048, slots=False))
    assert_exactly(chosen, np.broadcast_to(np.arange(2048), chosen.shape))
