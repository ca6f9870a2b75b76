"""The reference itself: against loops that follow the documentation word by word, and published values."""

import inspect
import math

import numpy as np
import pytest
from support import BF16, FP32, assert_close, dense_case, normal, sparse_case, to_torch

import foveal
from foveal import reference
from foveal.reference._dropout import philox


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            0x299F31D0_A4093822,
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_the_published_vectors(counter, key, words):
    assert philox(counter, key).tolist() == words


def test_attention_matches_a_loop(rng):
    q, k, v = (normal(rng, shape, np.float64) for shape in [(2, 5, 4, 8), (2, 9, 2, 8), (2, 9, 2, 3)])
    lengths, firsts = np.array([9, 4]), np.array([3, -2])
    slopes, sink = rng.random((2, 4)), rng.standard_normal(4)
    k_scale, v_scale = rng.uniform(1, 2, (2, 2)), rng.uniform(1, 2, 2)
    options = {"window": (2, 1), "softcap": 1.5, "dropout": 0.25, "seed": 7, "scale": 0.4, "sink": sink}
    options |= {"alibi_slopes": slopes, "k_scale": k_scale, "v_scale": v_scale}
    out, lse = reference.attention(q, k, v, seqlens_k=lengths, q_offset=firsts, **options)
    for b, i, h in np.ndindex(lse.shape):
        p, total, weighted = firsts[b] + i, 0.0, np.zeros(3)
        for j in range(max(p - 2, 0), min(p + 2, lengths[b])):
            score = 1.5 * math.tanh(0.4 * k_scale[b, h // 2] * (q[b, i, h] @ k[b, j, h // 2]) / 1.5)
            weight = math.exp(score - slopes[b, h] * abs(p - j))
            total += weight
            if philox([j // 4, i, h, b], 7)[j % 4] >= 2**30:
                weighted += weight / 0.75 * v_scale[h // 2] * v[b, j, h // 2]
        assert out[b, i, h] == pytest.approx(weighted / (total + math.exp(sink[h])), abs=1e-12)
        assert lse[b, i, h] == pytest.approx(math.log(total) if total else -math.inf, abs=1e-12)


def test_attention_matches_pytorch(torch):
    case = dense_case(queries=20, keys=[20, 20], layout="full", dtype=FP32, causal=True)
    q, k, v = (to_torch(case[name]).double().transpose(1, 2) for name in "qkv")
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    np.testing.assert_allclose(reference.attention(**case)[0], expected.transpose(1, 2), atol=1e-12)


def test_sparse_attention_is_dense_attention_over_the_listed_rows():
    case = sparse_case(tokens=1, page_size=None, lengths=[100], with_sink=True)
    listed = [slot for slot in case["indices"][0, :100] if 0 <= slot < len(case["kv"])]
    out, lse = reference.attention(case["q"][None], case["kv"][None, listed, None], sink=case["sink"])
    result = reference.sparse_attention(**case)
    np.testing.assert_allclose(result[0], out[0], atol=1e-12)
    np.testing.assert_allclose(result[1], lse[0], atol=1e-12)


@pytest.mark.parametrize("kv_format", [None, "v4_fp8", "v41_fp4"])
def test_tensors_on_any_device_give_the_same_values(device, torch, kv_format):
    case = sparse_case(kv_format=kv_format)
    tensors = case | {name: to_torch(case[name], device) for name in ("q", "kv", "indices")}
    pairs = zip(reference.sparse_attention(**tensors), reference.sparse_attention(**case), strict=True)
    assert all(np.array_equal(*pair) for pair in pairs)


@pytest.mark.parametrize("name", sorted(set(reference.__all__) - {"Accuracy", "accuracy", "to_numpy"}))
def test_signatures_are_those_of_the_operations(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        positional = [each.name for each in found if each.kind != each.KEYWORD_ONLY]
        return positional, {each.name: each.default for each in found}

    assert parameters(reference) == parameters(foveal)


@pytest.mark.parametrize("fault", ["none", "scaled", "nan", "lse", "empty_row"])
def test_the_measures_of_accuracy_catch_faults(fault):
    expected = reference.sparse_attention(**sparse_case(lengths=[150, 0, 70]))[:2]
    out, lse = expected[0].astype(BF16), expected[1].astype(FP32)
    if fault == "scaled":
        out = (expected[0] * 1.004).astype(BF16)
    elif fault == "nan":
        out[2, 3, 4] = np.nan
    elif fault == "lse":
        lse[0, 1] += 1e-3
    elif fault == "empty_row":
        lse[1, 0] = 0
    assert reference.accuracy((out, lse), expected).ok == (fault == "none")
    if fault == "none":
        assert_close((out, lse), expected)
    else:
        with pytest.raises(AssertionError):
            assert_close((out, lse), expected)


def test_accuracy_takes_no_bare_array_for_a_pair():
    out = np.zeros((2, 4), FP32)
    with pytest.raises(TypeError, match="result: got ndarray"):
        reference.accuracy(out, (out, out))
