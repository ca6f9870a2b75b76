"""Dropout: one mask for every back end, tiling and split."""

import numpy as np
import pytest
from support import BF16, assert_exactly, assert_same_bits, check, fetch, put, route_case, run

import foveal
from foveal import reference


def mask(device, rate, seed, **axes):
    result = fetch(foveal.dropout_mask(rate, put(seed, device), **axes, like=put(np.zeros(1, BF16), device)))
    assert result.dtype == bool
    return result


def test_the_first_published_philox_vector(device):
    """Counter 0 under key 0. A rate just below a word keeps its key, and one just above drops it."""
    for key, word in enumerate([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]):
        kept = [
            mask(device, edge / 2**32, 0, requests=1, heads=1, queries=1, keys=4)[0, 0, 0, key]
            for edge in (word, word + 1)
        ]
        assert kept == [True, False]


@pytest.mark.memcheck
@pytest.mark.parametrize("seed", [0, 7, 2**32, 2**63 - 1, -5, np.array([2**40 + 1])], ids=str)
def test_the_mask_is_the_references(device, seed):
    axes = {"requests": range(2, 4), "heads": 3, "queries": range(65530, 65541), "keys": range(5, 82)}
    assert_exactly(mask(device, 0.3, seed, **axes), reference.dropout_mask(0.3, seed, **axes))


def test_the_heads_of_a_long_sequence_have_different_masks(device):
    corner = range(65536 - 32, 65536)
    for axis in (range(32), corner):
        first, second = mask(device, 0.5, 1, requests=1, heads=2, queries=axis, keys=axis)[0]
        assert 0.4 < (first != second).mean() < 0.6


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.9])
def test_the_share_that_is_dropped(device, rate):
    kept = mask(device, rate, 3, requests=2, heads=4, queries=100, keys=301)
    assert kept.shape == (2, 4, 100, 301)
    assert kept.mean() == pytest.approx(1 - rate, abs=0.004 if rate else 0)


def test_an_empty_mask(device):
    assert mask(device, 0.5, 0, requests=2, heads=1, queries=0, keys=5).shape == (2, 1, 0, 5)


@pytest.mark.parametrize("splitting", [{}, {"split_size": 37}], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(3, 128), (70, 128), (5, 100)])
def test_attention_applies_exactly_that_mask(device, queries, keys, splitting):
    """With equal scores and one-hot values, column j of the output is key j's probability."""
    q = np.zeros((2, queries, 4, keys), BF16)
    v = np.tile(np.eye(keys).astype(BF16)[None, :, None], (2, 1, 2, 1))
    out, lse = run(device, foveal.attention, q, v, v, dropout=0.5, seed=11, **splitting)
    kept = mask(device, 0.5, 11, requests=2, heads=4, queries=queries, keys=keys)
    assert_exactly(out, (kept.swapaxes(1, 2) * 2 / keys).astype(BF16), "out")
    np.testing.assert_allclose(lse, np.log(keys), rtol=1e-6)


@pytest.mark.parametrize("route", ["latent-few", "latent-many", "decode", "prefill", "dense-odd"])
def test_a_seed_in_a_tensor(device, route):
    case = route_case(route, dropout=0.25)
    by_number = check(device, case | {"seed": 2**35 + 9})
    assert_same_bits(check(device, case | {"seed": np.array([2**35 + 9])}), by_number)
