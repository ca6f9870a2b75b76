"""Foveal's calls inside `torch.compile` and `torch.export`."""

import inspect
import io
import subprocess
import sys

import numpy as np
import pytest
from support import FORMATS, dense_case, index_case, ints, normal, sparse_case, to_torch

import foveal

torch = pytest.importorskip("torch")

RNG = np.random.default_rng(0)
PARTS = {"outs": normal(RNG, (3, 5, 4, 64)), "lses": normal(RNG, (3, 5, 4), np.float32)}
CASES = {
    "sparse": ("sparse_attention", sparse_case(kv_format="v4_fp8", extra_count=9, with_sink=True, splits=2)),
    "paged": (
        "attention",
        dense_case(queries=[1, 9, 3], causal=True, window=(20, None), softcap=5.0, q_offset=30),
    ),
    "e4m3": ("attention", dense_case(e4m3=True, v_dim=64, k_scale=0.5, v_scale=np.ones(2, np.float32))),
    "latent": ("attention", dense_case(latent=True, dim=576, kv_heads=1, dropout=0.25, seed=2**64 - 1)),
    "merge": ("merge", PARTS | {"base": "2"}),
    "merge_lists": ("merge", {name: list(parts) for name, parts in PARTS.items()}),
    "read_heads": ("read_cache", {"cache": normal(RNG, (3, 4, 2, 64)), "slots": ints([[1, -1, 7]])}),
    "read_flat": (
        "read_cache",
        {"cache": normal(RNG, (9, 64)), "slots": ints([1, 7]), "dtype": torch.float16},
    ),
    **{
        f"read_{name}": (
            "read_cache",
            {"cache": np.ones((2, 4, size), np.uint8), "slots": ints([5]), "kv_format": name},
        )
        for name, size in zip(FORMATS, (656, 584, 528, 288, 132), strict=True)
    },
    "paged_scores": ("index_scores", index_case(kind="index_fp8")),
    "padded_scores": ("index_scores", index_case(layout="padded", with_k_scale=True)),
    "ragged_scores": ("index_scores", index_case(layout="ragged", queries=[2, 1])),
    "top_k": ("top_k", {"scores": normal(RNG, (2, 3, 50), np.float32), "count": 7}),
    "select": ("select_tokens", index_case(count=16, slots=False)),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def tensors(value, device):
    if isinstance(value, dict):
        return {name: tensors(item, device) for name, item in value.items()}
    if isinstance(value, list):
        return [tensors(item, device) for item in value]
    return to_torch(value, device) if isinstance(value, np.ndarray) else value


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize("case", CASES)
def test_export_records_one_operator_with_the_right_shapes(case):
    name, arguments = CASES[case]
    arguments, operation = tensors(arguments, "cpu"), getattr(foveal, name)
    inputs = {key: value for key, value in arguments.items() if isinstance(value, torch.Tensor | list)}
    program = torch.export.export(Call(lambda inputs: operation(**arguments | inputs)), (inputs,))
    (node,) = (node for node in program.graph.nodes if str(node.target).startswith("foveal."))

    def layouts(results):
        return [(x.shape, x.stride(), x.dtype) for x in ([results] if torch.is_tensor(results) else results)]

    expected = operation(**arguments)
    assert layouts(node.meta["val"]) == layouts(expected)
    assert_same(program.module()(inputs), expected)


@pytest.mark.parametrize("case", ["sparse", "paged", "e4m3", "merge_lists", "read_heads", "top_k", "select"])
def test_compile(case):
    name, arguments = CASES[case]
    arguments, operation = tensors(arguments, "cpu"), getattr(foveal, name)
    compiled = torch.compile(lambda: operation(**arguments), fullgraph=True, backend="aot_eager")
    assert_same(compiled(), operation(**arguments))


def test_a_traced_call_takes_a_type_by_name():
    arguments = tensors(CASES["read_heads"][1], "cpu") | {"dtype": "float32"}
    compiled = torch.compile(lambda: foveal.read_cache(**arguments), fullgraph=True, backend="eager")
    assert_same(compiled(), foveal.read_cache(**arguments))


@pytest.mark.parametrize("name", sorted({name for name, _ in CASES.values()} | {"write_cache"}))
def test_an_operator_has_every_argument(name):
    import foveal.torch_operators

    schema = getattr(torch.ops.foveal, name).default._schema
    parameters = inspect.signature(getattr(foveal, name)).parameters.keys() - {"plan", "out", "workspace"}
    assert {argument.name.removesuffix("_tensor") for argument in schema.arguments} == parameters


def decode_step(q, row, cache, slot, out):
    foveal.write_cache(cache, row, slot)
    indices = foveal.select_tokens(q[..., :64], cache[..., :64], q[..., 0], 8)
    plan = foveal.plan(q, cache, indices)
    return foveal.sparse_attention(q * 2, cache, indices, plan=plan, out=out)[1] + 1


def step_inputs(requests, keys):
    torch.manual_seed(0)
    q, row, cache = (torch.randn(requests, *shape, 128).bfloat16() for shape in [(1, 4), (), (keys,)])
    return q, row, cache, torch.arange(requests) * keys + 3, torch.zeros_like(q)


def test_inductor_with_dynamic_shapes_and_writes():
    compiled = torch.compile(decode_step, fullgraph=True, dynamic=True)
    for shape, stance in [((3, 20), "default"), ((5, 33), "fail_on_recompile")]:
        inputs, eager_inputs = step_inputs(*shape), step_inputs(*shape)
        with torch.compiler.set_stance(stance):
            assert_same(compiled(*inputs), decode_step(*eager_inputs))
        assert_same(inputs, eager_inputs)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_can_be_saved(strict):
    class Step(torch.nn.Module):
        def forward(self, *inputs):
            return decode_step(*inputs)

    torch.export.save(torch.export.export(Step(), step_inputs(3, 20), strict=strict), file := io.BytesIO())
    inputs, eager_inputs = step_inputs(3, 20), step_inputs(3, 20)
    assert_same(torch.export.load(file).module()(*inputs), decode_step(*eager_inputs))
    assert_same(inputs, eager_inputs)


@pytest.mark.timeout(300, method="thread")  # PyTorch's compiler is slow to load.
def test_a_plan_made_outside_is_accepted(device):
    arguments = tensors(dense_case(), device)
    plan = foveal.plan(**arguments)
    compiled = torch.compile(
        lambda plan: foveal.attention(**arguments, plan=plan), fullgraph=True, backend="eager"
    )
    assert_same(compiled(plan), foveal.attention(**arguments))


def test_eager_calls_bypass_the_operators():
    import foveal.torch_operators

    arguments = tensors(CASES["top_k"][1], "cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        foveal.top_k(**arguments)
        torch.ops.foveal.top_k(**arguments)
    assert [event.name for event in profile.events()].count("foveal::top_k") == 1


def test_a_traced_input_that_needs_a_gradient_raises():
    q = torch.zeros(1, 2, 2, 8, requires_grad=True)
    with pytest.raises(ValueError, match="q needs a gradient"):
        torch.export.export(Call(lambda q: foveal.attention(q, q, q)), (q,))


def test_compiling_works_when_torch_is_imported_after_foveal():
    program = """import foveal, torch
best = torch.compile(lambda x: foveal.top_k(x, 1), fullgraph=True, backend="eager")
assert best(torch.tensor([[1.0, 3.0, 2.0]])).tolist() == [[1]]"""
    subprocess.run([sys.executable, "-c", program], check=True)
