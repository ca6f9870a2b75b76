"""Inputs and a check for the tests of FlashAttention's interface. It needs PyTorch."""

import numpy as np
import torch

from foveal import reference
from support.checks import assert_close

__tracebackhide__ = True

HEADS, KV_HEADS, DIM = 4, 2, 64


def normal(device, *shape):
    return torch.randn(shape).to(device, torch.bfloat16)


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_attends(result, requests, fp8=False, **options):
    """`requests` holds each one's `(q, k, v)`, without a batch axis."""
    parts = [reference.attention(q[None], k[None], v[None], **options) for q, k, v in requests]
    expected_out, expected_lse = (np.concatenate([part[i][0] for part in parts]) for i in range(2))
    if "sink" in options:
        expected_lse = np.logaddexp(expected_lse, reference.to_numpy(options["sink"]))
    out, lse = result
    assert lse.is_contiguous()
    assert not lse.isneginf().any()
    lse = lse.masked_fill(lse.isposinf(), -torch.inf).transpose(-2, -1)
    assert_close((out.flatten(0, -3), lse.flatten(0, -2)), (expected_out, expected_lse), fp8=fp8)
