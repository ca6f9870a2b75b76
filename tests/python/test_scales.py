"""A tensor of scales is held to the rule for a number, wherever contents are checked."""

import numpy as np
import pytest
from support import BF16, E4M3, FP32, ints, put, run

import foveal
from foveal import reference

BAD = [0, -1, np.nan, np.inf]


@pytest.fixture(autouse=True)
def _checks(monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")


@pytest.mark.parametrize("value", BAD)
@pytest.mark.parametrize("others", [[], [1]], ids=["one", "by head"])
def test_caches(device, others, value):
    cache, rows = np.ones((1, 4, 2, 64), E4M3), np.full((1, 2, 64), 3, BF16)
    cache, rows, slots, scale = put((cache, rows, ints([1]), np.array([*others, value], FP32)), device)
    with pytest.raises(ValueError, match=f"^scale: got .* for head {len(others)}"):
        foveal.write_cache(cache, rows, slots, scale=scale)
    assert (reference.to_numpy(cache) == 1).all()
    with pytest.raises(ValueError, match=r"^scale: "):
        foveal.read_cache(cache, slots, scale=scale)


@pytest.mark.parametrize("value", BAD)
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_attention_checks_the_requests_that_have_keys(device, name, value):
    q, kv = np.ones((2, 1, 2, 64), BF16), np.ones((2, 4, 2, 64), E4M3)
    scales = {name: np.array([[1, 1], [1, value]], FP32)}
    with pytest.raises(ValueError, match=f"^{name}: got .* for head 1 of request 1"):
        run(device, foveal.attention, q, kv, kv, **scales)
    out, _ = run(device, foveal.attention, q, kv, kv, seqlens_k=ints([4, 0]), **scales)
    assert (out[0] == 1).all() and (out[1] == 0).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("table", [None, [[1, 0]]], ids=["padded", "paged"])
@pytest.mark.parametrize("count", [(), (2,)], ids=["scores", "select"])
def test_the_indexer_checks_the_keys_that_are_seen(device, count, table, value):
    shape = (1, 8) if table is None else (2, 4)
    inputs = (np.ones((1, 1, 2, 128), BF16), np.ones((*shape, 128), BF16), np.ones((1, 1, 2), FP32), *count)
    scales = np.ones(shape, FP32)
    scales.flat[5 if table is None else 1] = value
    options = {"k_scale": scales, "page_table": table and ints(table)}
    operation = foveal.select_tokens if count else foveal.index_scores
    with pytest.raises(ValueError, match=r"^k_scale: got .* for key 5 of request 0"):
        run(device, operation, *inputs, seqlens_k=ints([6]), **options)
    result = run(device, operation, *inputs, seqlens_k=ints([5]), **options)
    assert not np.isnan(result).any()
