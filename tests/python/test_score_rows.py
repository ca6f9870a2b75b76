"""The rows that `index_scores` writes: their length, their first key and their type."""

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
    ints,
    poisoned,
    poisoned_workspace,
    put,
)

import foveal
from foveal import reference

pytestmark = pytest.mark.on_blackwell


def check(device, case, dtype):
    """Into rows with a margin, which must stay as it is."""
    expected = reference.index_scores(**case).astype(dtype)
    memory = put(np.full((*expected.shape[:-1], expected.shape[-1] + 3), 7, dtype), device)
    arguments = put(case, device) | {"out": memory[..., 1:-2]}
    workspace = poisoned_workspace(device, foveal.workspace_size(foveal.index_scores, **arguments))
    foveal.index_scores(**arguments, workspace=workspace)
    assert_exactly(memory[..., 1:-2], expected, "scores")
    assert_exactly(fetch(memory)[..., [0, -2, -1]], 7, "margin")


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("from_starts", [False, True])
@pytest.mark.parametrize("columns", [None, 0, 131, 2500])
def test_rows_of_any_length_from_key_0_or_the_first_seen(device, columns, from_starts, dtype):
    ranges = {"starts": ints([-3, 70, 70, 200, 299]), "lengths": ints([1, 70, 250, 300, 300])}
    case = index_case(queries=5, keys=[300], layout="flat", whole_numbers=True)
    case["q"], case["weights"] = case["q"][0], case["weights"][0]
    check(device, case | ranges | {"columns": columns, "from_starts": from_starts}, dtype)


@pytest.mark.parametrize(("kind", "heads"), [("index_fp8", 64), (E4M3, 5), (BF16, 64)], ids=str)
def test_a_decodes_keys_beyond_the_columns_are_left_out(device, kind, heads):
    check(device, index_case(kind=kind, heads=heads, whole_numbers=True, columns=100), BF16)


def test_bf16_scores_whose_terms_pass_fp32(device):
    case = index_case(heads=2, dim=16, whole_numbers=True)
    case["q"][..., 1, :] = case["q"][..., 0, :]
    case["weights"][:] = [2.0**127, -(2.0**127)]
    check(device, case, BF16)


def test_bf16_rows_without_keys(device):
    check(device, index_case(keys=[0, 0], layout="ragged", columns=5) | {"k": np.zeros((0, 128), E4M3)}, BF16)


def test_bad_rows():
    case = index_case()
    with pytest.raises(ValueError, match="columns: got -1"):
        foveal.index_scores(**case, columns=-1)
    with pytest.raises(TypeError, match=r"out: .*float32 or bfloat16"):
        foveal.index_scores(**case, columns=4, out=poisoned((2, 2, 4), FP16))
    with pytest.raises(TypeError, match="unexpected keyword argument 'from_starts'"):
        foveal.select_tokens(**case, count=4, from_starts=True)
