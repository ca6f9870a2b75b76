"""Kinds of tensors, gradients, threads, and life without PyTorch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    BF16,
    FP16,
    FP32,
    assert_same_bits,
    cache_rows,
    dense_case,
    fetch,
    index_case,
    normal,
    put,
    run,
    sparse_case,
    to_torch,
)

import foveal


def call_of(name, dtype=BF16):
    rng = np.random.default_rng(0)
    return {
        "sparse_attention": lambda: sparse_case(dtype=dtype),
        "attention": lambda: dense_case(dtype=dtype, e4m3=dtype == BF16),
        "merge": lambda: {"outs": normal(rng, (2, 3, 4, 8), dtype), "lses": normal(rng, (2, 3, 4), FP32)},
        "read_cache": lambda: {"cache": cache_rows(rng, (9, 64), dtype), "slots": np.arange(4)},
        "index_scores": lambda: index_case(kind=dtype),
        "select_tokens": lambda: index_case(kind=dtype, count=9),
        "top_k": lambda: {"scores": normal(rng, (3, 99), dtype), "count": 9},
    }[name]()


every_operation = pytest.mark.parametrize(
    "name", ["sparse_attention", "attention", "merge", "read_cache", "index_scores", "select_tokens", "top_k"]
)


def results_of(name, case, convert=lambda array: array):
    arguments = {
        key: convert(value) if isinstance(value, np.ndarray) else value for key, value in case.items()
    }
    result = getattr(foveal, name)(**arguments)
    return result if isinstance(result, tuple) else (result,)


class Foreign:
    """A tensor of some other library: DLPack is all that it offers."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


@every_operation
def test_numpy_arrays_give_numpy_arrays_and_may_be_read_only(name):
    def read_only(array):
        view = array.view()
        view.flags.writeable = False
        return view

    results = results_of(name, call_of(name), read_only)
    assert all(type(result) is np.ndarray and result.flags.writeable for result in results)
    assert_same_bits(results, results_of(name, call_of(name)))


@every_operation
def test_pytorch_tensors_give_pytorch_tensors_on_their_device(device, torch, name):
    results = results_of(name, call_of(name), lambda array: to_torch(array, device))
    assert all(type(result) is torch.Tensor and result.device.type == device for result in results)
    assert_same_bits(results, results_of(name, put(call_of(name), device)))


@every_operation
def test_any_dlpack_tensor(device, torch, name):
    case = call_of(name, FP16)
    results = results_of(name, case, lambda array: Foreign(put(array, device)))
    tensors = [torch.from_dlpack(result) for result in results]
    assert all(tensor.device.type == device for tensor in tensors)
    assert_same_bits(tensors, results_of(name, put(case, device)))


@every_operation
def test_inputs_are_left_as_they_were(device, name):
    case = call_of(name)
    arguments = put(call_of(name), device)
    results_of(name, arguments)
    names = [key for key, value in case.items() if isinstance(value, np.ndarray)]
    assert_same_bits([arguments[key] for key in names], [case[key] for key in names])


@pytest.mark.parametrize("name", ["q", "kv", "sink"])
def test_an_input_that_needs_a_gradient_raises(device, torch, name):
    case = {key: to_torch(value, device) for key, value in sparse_case(with_sink=True).items()}
    expected = foveal.sparse_attention(**case)
    case[name] = torch.nn.Parameter(case[name])
    with pytest.raises((ValueError, TypeError), match=f"{name}.*gradient"):
        foveal.sparse_attention(**case)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same_bits(foveal.sparse_attention(**case), expected)


def test_a_number_that_needs_a_gradient_raises(torch):
    with pytest.raises(ValueError, match=r"scale.*gradient"):
        foveal.sparse_attention(**sparse_case(), scale=torch.tensor(0.1, requires_grad=True))


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign, to_torch], ids=["numpy", "dlpack", "torch"])
def test_an_unknown_type_is_named_beside_those_that_the_argument_takes(torch, wrap):
    with pytest.raises(TypeError, match=r"^lengths: got uint16; expected int32 or int64$"):
        foveal.top_k(np.zeros((1, 4), FP32), 1, lengths=wrap(np.ones(1, np.uint16)))
    mask = foveal.dropout_mask(0, 0, requests=1, heads=1, queries=1, keys=2, like=wrap(np.zeros(1)))
    assert mask.all()


@pytest.mark.parametrize(
    ("name", "options", "option", "value"),
    [("attention", {"causal": True}, "q_offset", np.int32(2)), ("index_scores", {}, "k_scale", FP32.type(4))],
)
def test_a_tensor_without_axes_serves_as_a_number(device, name, options, option, value):
    case = put(call_of(name, FP16) | options, device)
    expected = results_of(name, case | {option: value.item()})
    assert_same_bits(results_of(name, case | {option: put(np.array(value), device)}), expected)


def test_key_scales_may_be_a_column(device):
    case = put(call_of("index_scores"), device)
    scales = put(normal(np.random.default_rng(0), case["k"].shape[:-1], FP32), device)
    expected = results_of("index_scores", case | {"k_scale": scales})
    assert_same_bits(results_of("index_scores", case | {"k_scale": scales[..., None]}), expected)


def test_calls_from_several_threads(device):
    cases = [dense_case(keys=[700, 9], data_seed=seed, batch_invariant=True) for seed in range(4)]
    expected = [run(device, foveal.attention, **case) for case in cases]
    arguments = put(cases, device)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda turn: fetch(foveal.attention(**arguments[turn % 4])), range(24)))
    for turn, result in enumerate(results):
        assert_same_bits(result, expected[turn % 4])


def test_calls_keep_no_reference_to_their_arguments(device):
    case = put(sparse_case(), device)
    before = [sys.getrefcount(value) for value in case.values()]
    foveal.sparse_attention(**case)
    with pytest.raises(ValueError, match="splits"):
        foveal.sparse_attention(**case, splits=0)
    assert [sys.getrefcount(value) for value in case.values()] == before


@pytest.mark.parametrize(
    "preamble", ["", "sys.modules['torch'] = None"], ids=["not imported", "not installed"]
)
def test_without_pytorch(preamble):
    program = f"""
import sys
{preamble}
import numpy as np, foveal, foveal.reference
q, kv, indices = np.zeros((1, 2, 8), "f4"), np.ones((4, 8), "f4"), np.array([[0, 3]])
for module in (foveal, foveal.reference):
    assert (module.sparse_attention(q, kv, indices)[0] == 1).all()
assert sys.modules.get("torch") is None
"""
    subprocess.run([sys.executable, "-c", program], check=True)
