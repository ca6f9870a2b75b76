"""`top_k` against a plain sort."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st
from support import (
    BF16,
    FP16,
    FP32,
    assert_exactly,
    for_all,
    ints,
    normal,
    poisoned_workspace,
    put,
    relaid,
    run,
)

import foveal
from foveal import reference

SPECIAL = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 1, -1, 3e38, -3e38], FP32)

DISTRIBUTIONS = {
    "normal": lambda rng, shape: normal(rng, shape, FP32),
    "ties": lambda rng, shape: rng.integers(-2, 3, shape).astype(FP32),
    "narrow": lambda rng, shape: (1 + rng.integers(0, 300, shape) * 2.0**-23).astype(FP32),
    "special": lambda rng, shape: rng.choice(SPECIAL, shape),
    "any-bits": lambda rng, shape: rng.integers(0, 2**32, shape, np.uint32).view(FP32),
    "rising": lambda rng, shape: np.sort(normal(rng, shape, FP32)),
    "falling": lambda rng, shape: -np.sort(normal(rng, shape, FP32)),
    "periodic": lambda rng, shape: (
        normal(rng, shape, FP32) + 9 * (np.arange(shape[-1]) % 64 == 0).astype(FP32)
    ),
    "heavy-tail": lambda rng, shape: np.exp(6 * normal(rng, shape, FP32)),
    "mostly-zero": lambda rng, shape: normal(rng, shape, FP32) * (rng.random(shape) < 0.02),
    "mostly-nan": lambda rng, shape: np.where(rng.random(shape) < 0.99, np.nan, normal(rng, shape, FP32)),
    "mostly-hidden": lambda rng, shape: np.where(rng.random(shape) < 0.99, -np.inf, normal(rng, shape, FP32)),
}


def check_top_k(device, scores, count, lengths=None):
    arguments = put({"scores": scores, "count": count, "lengths": lengths}, device)
    workspace = poisoned_workspace(device, foveal.workspace_size(foveal.top_k, **arguments))
    out = put(np.full((*scores.shape[:-1], count), -7, np.int32), device)
    assert foveal.top_k(**arguments, out=out, workspace=workspace) is out
    expected = reference.top_k(scores, count, lengths=lengths)
    assert_exactly(out, expected, f"top_{count}_of_{scores.dtype}{list(scores.shape)}")


def test_the_reference_is_a_plain_sort(rng):
    scores = rng.choice(SPECIAL, 200).tolist()
    order = sorted(range(200), key=lambda j: (1, 0, j) if math.isnan(scores[j]) else (0, -scores[j], j))
    for count in (1, 50, 120, 190):
        assert reference.top_k(np.array(scores), count).tolist() == sorted(order[:count])


def test_short_and_negative_lengths(device):
    result = run(device, foveal.top_k, np.zeros((2, 8), FP32), 4, lengths=ints([3, -1]))
    assert result.dtype == np.int32
    assert result.tolist() == [[0, 1, 2, -1], [-1] * 4]


def test_scores_that_differ_in_their_last_bits(device):
    scores = (1 + np.arange(16385) * 2.0**-17).astype(FP32)
    assert_exactly(run(device, foveal.top_k, scores[None], 2048), np.arange(14337, 16385))


def test_65536_equal_scores(device):
    scores = put(np.ones((3, 65536), FP32), device)
    for _ in range(3):
        assert_exactly(foveal.top_k(scores, 512), np.arange(512))


@pytest.mark.parametrize(
    ("shape", "count"), [((1, 131072), 2048), ((5, 20001), 2048), ((40, 700), 64)], ids=str
)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_distributions(device, rng, distribution, shape, count):
    check_top_k(device, DISTRIBUTIONS[distribution](rng, shape), count)


@pytest.mark.parametrize("distribution", ["normal", "narrow"])
def test_many_long_rows(device, rng, distribution):
    scores, lengths = (
        DISTRIBUTIONS[distribution](rng, (7, 33000)),
        ints([33000, 0, 2049, 2048, 32999, 9000, 100]),
    )
    expected = reference.top_k(scores, 2048, lengths=lengths)
    result = run(device, foveal.top_k, np.tile(scores, (41, 1)), 2048, lengths=np.tile(lengths, 41))
    assert_exactly(result, np.tile(expected, (41, 1)))


@pytest.mark.parametrize("distribution", ["normal", "ties"])
@pytest.mark.parametrize("count", [100, 2048])
def test_short_rows_shared_by_several_blocks(device, rng, distribution, count):
    check_top_k(device, DISTRIBUTIONS[distribution](rng, (1, 12000)), count, ints([11111]))


@pytest.mark.parametrize("distribution", ["normal", "ties"])
def test_very_long_rows_among_short_ones(device, rng, distribution):
    lengths = ints([5000, 270_000, 10, 3000, 0, 260_001, 2049, 4097, 100])
    check_top_k(device, DISTRIBUTIONS[distribution](rng, (9, 270_000)), 2048, lengths)


@pytest.mark.parametrize("count", [0, 1, 5000, 49999, 50000, 70000])
def test_any_count(device, rng, count):
    check_top_k(device, normal(rng, (2, 50000), FP32).round(2), count)


def test_a_million_scores(device, rng):
    check_top_k(device, normal(rng, (1, 1_000_003), FP32), 2048)


@pytest.mark.not_on_model
def test_100000_rows(device, rng):
    scores = normal(rng, (100_000, 5), FP32)
    assert_exactly(run(device, foveal.top_k, scores, 1)[:, 0], scores.argmax(axis=1))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "shape", [(0, 9), (3, 0), (9,), (2, 3, 9), (2, 1, 2, 9), (2, 9001), (1, 70001)], ids=str
)
def test_shapes(device, rng, shape):
    check_top_k(device, normal(rng, shape, FP32), 4)


@pytest.mark.parametrize("seed", range(3))
def test_drawn_rows(device, seed):
    columns = st.integers(1, 300) | st.integers(1, 30000) | st.sampled_from([1024, 4096, 8193])
    calls = st.tuples(
        st.sampled_from(sorted(DISTRIBUTIONS)),
        st.tuples(st.integers(1, 4), columns),
        st.integers(1, 40) | st.integers(1, 3000),
        st.sampled_from([FP32, FP32, BF16, FP16]),
        st.sampled_from([None, np.int32, np.int64]),
        st.sampled_from(["contiguous", "padded_rows", "odd_rows"]),
    )

    def holds(call):
        distribution, shape, count, dtype, length_type, layout = call
        rng = np.random.default_rng(count)
        with np.errstate(all="ignore"):
            scores = DISTRIBUTIONS[distribution](rng, shape).astype(dtype)
        lengths = None if length_type is None else rng.integers(-1, shape[1] + 1, shape[0], length_type)
        if lengths is not None:
            scores[np.arange(shape[1]) >= lengths[:, None]] = np.inf
        check_top_k(device, relaid(scores, layout), count, lengths)

    for_all(device, calls, holds, seed=seed, examples=100 if device == "cpu" else 25)
