"""The promised accuracy, with scores that make a running softmax work."""

import numpy as np
import pytest
from support import BF16, FP16, FP32, check, expected_of, normal, to_torch

from foveal import reference

KEYS = 700

# heads, queries, head size, and how the keys are given.
SHAPES = {
    "sparse-few": (16, 2, 576, "sparse"),
    "sparse-many": (128, 1, 576, "sparse"),
    "latent-many": (32, 2, 576, "latent"),
    "decode": (8, 2, 128, "dense"),
    "prefill": (4, 40, 128, "dense"),
    "dense-odd": (4, 10, 100, "dense"),
}

# What is added to each key's score.
PROFILES = {
    "flat": np.zeros(KEYS),
    "rising": np.linspace(0, 40, KEYS),
    "rising-slowly": np.linspace(0, 3.5, KEYS),
    "falling": np.linspace(0, -40, KEYS),
    "huge-first": 120.0 * (np.arange(KEYS) == 0),
    "huge-last": 120.0 * (np.arange(KEYS) == KEYS - 1),
    "leader-last": 9.0 * (np.arange(KEYS) == KEYS - 1),
    "stale-leader": np.array([0, *[-30] * (KEYS - 2), 3.5]),
    "all-low": np.full(KEYS, -30.0),
}


def inputs(rng, shape, profile, dtype):
    """The profile lies in the last column of q and k, which is no part of the values."""
    heads, queries, dim, kind = SHAPES[shape]
    q = normal(rng, (1, queries, heads, dim), dtype, scale=0.1 if profile in ("flat", "stale-leader") else 1)
    k = normal(rng, (1, KEYS, 1, dim), dtype)
    q[..., -1], k[0, :, 0, -1] = dim**0.5, PROFILES[profile]
    if kind == "sparse":
        indices = np.tile(np.arange(KEYS, dtype=np.int32), (1, queries, 1))
        return {"q": q, "kv": k, "indices": indices}, (q, k, k[..., :512])
    v = normal(rng, k.shape, dtype) if kind == "dense" else k[..., :512]
    return {"q": q, "k": k, "v": v if kind == "dense" else None}, (q, k, v)


def plain_pytorch(q, k, v):
    """Each step's result is rounded to the tensors' type. The products sum in fp32, as PyTorch's own do."""
    q, k, v = to_torch(q), to_torch(k[0, :, 0]), to_torch(v[0, :, 0])
    scores = (q.float() @ k.float().T).to(q.dtype) * q.shape[-1] ** -0.5
    return (scores.softmax(-1).float() @ v.float()).to(q.dtype)


def assert_promises_hold(torch, device, rng, shape, profile, dtype):
    case, operands = inputs(rng, shape, profile, dtype)
    expected = expected_of(case)
    plain = reference.accuracy((plain_pytorch(*operands), expected[1]), expected).largest
    rounding = np.abs(expected[0]).max() * torch.finfo(getattr(torch, dtype.name)).eps / 2
    for splits in (1, 3):
        accuracy = reference.accuracy(check(device, case | {"splits": splits}, expected=expected), expected)
        assert accuracy.ok, f"{accuracy} with {splits} splits"
        assert accuracy.largest <= 2 * plain + rounding, f"with {splits} splits"


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("shape", SHAPES)
def test_16_bit_types(torch, device, rng, shape, profile, dtype):
    assert_promises_hold(torch, device, rng, shape, profile, dtype)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_row_with_a_leader_that_does_not_outgrow_the_maximum(device, rng, shape, dtype):
    """The leader's weight is about 33, where rounding is coarsest. Each row could be a call of its own."""
    case, _ = inputs(rng, shape, "stale-leader", dtype)
    expected = expected_of(case)
    out, lse = check(device, case | {"splits": 1}, expected=expected)[:2]
    for row in np.ndindex(lse.shape):
        row = tuple(slice(index, index + 1) for index in row)
        accuracy = reference.accuracy((out[row], lse[row]), (expected[0][row], expected[1][row]))
        assert accuracy.ok, f"{accuracy} in row {row}"


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("shape", SHAPES)
def test_fp32_on_the_cpu(torch, rng, shape, profile):
    assert_promises_hold(torch, "cpu", rng, shape, profile, FP32)
