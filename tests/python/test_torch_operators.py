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
    "sparse_heads_first": ("sparse_attention", sparse_case(heads_first=True, empty_lse=np.inf)),
    "heads_first": ("attention", dense_case(queries=2, keys=[9, 0], heads_first=True, empty_lse=np.inf)),
    "e4m3": ("attention", dense_case(e4m3=True, v_dim=64, k_scale=0.5, v_scale=np.ones(2, np.float32))),
    "latent": ("attention", dense_case(latent=True, dim=576, kv_heads=1, dropout=0.25, seed=2**64 - 1)),
    "masks": (
        "attention",
        dense_case(
            queries=5, ranges="any", matrix="tree", seqlens_q=ints([5, 0, 2]), e4m3_q=True, q_scale=0.5
        ),
    ),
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
            {"cache": np.ones((2, 4, layout.token_bytes), np.uint8), "slots": ints([5]), "kv_format": name},
        )
        for name, layout in FORMATS.items()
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


slow_to_load = pytest.mark.timeout(300, method="thread")  # PyTorch's compiler.


@pytest.fixture
def calls(monkeypatch):
    """The arguments that reach each operator's kernel, by name."""
    from foveal import torch_operators

    seen, convert = [], torch_operators.from_operator

    def spy(names, values):
        arguments = convert(names, values)
        if type(values[0]) is torch.Tensor:
            seen.append(arguments)
        return arguments

    monkeypatch.setattr(torch_operators, "from_operator", spy)
    return seen


def planned_step(arguments, plan, out, workspace):
    foveal.plan(**arguments, out=plan)
    return foveal.attention(**arguments, plan=plan, out=out[1:], workspace=workspace)[1]


@slow_to_load
def test_a_compiled_call_uses_the_callers_plan_workspace_and_out(device, calls):
    compiled = torch.compile(planned_step, fullgraph=True)
    for keys, stance in [([700, 5], "default"), ([5, 700], "fail_on_recompile")]:
        arguments = tensors(dense_case(keys=keys, queries=[1, 1], layout="paged"), device)
        stale = arguments | {"seqlens_k": arguments["seqlens_k"] // 2}
        plan, (expected, lse) = foveal.plan(**stale, splits=3), foveal.attention(**arguments, splits=3)
        out = expected.new_zeros(len(expected) + 1, *expected.shape[1:])
        size = foveal.workspace_size(foveal.attention, **arguments, plan=plan)
        workspace = torch.empty(size, dtype=torch.uint8, device=device)

        with torch.compiler.set_stance(stance):
            assert_same(compiled(arguments, plan, out, workspace), lse)
        assert_same(out[1:], expected)
        assert not out[0].any()
        given = calls[-1]
        assert given["plan"]._native is plan._native
        assert [given["out"].data_ptr(), given["workspace"].data_ptr()] == [
            out[1].data_ptr(),
            workspace.data_ptr(),
        ]
        assert plan.items == foveal.plan(**arguments, splits=3).items


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("case", ["sparse", "paged"])
def test_a_plan_made_in_a_graph_serves_its_layers_and_its_caller(case, backend, calls):
    name, arguments = CASES[case]
    arguments, operation = tensors(arguments, "cpu") | {"splits": None}, getattr(foveal, name)

    def step():
        plan = foveal.plan(**arguments | {"splits": 2}, schedule="grid")
        return plan, operation(**arguments, plan=plan)

    plan, results = torch.compile(step, fullgraph=True, backend=backend)()
    assert calls[-1]["plan"].schedule == "grid"
    assert_same(results, step()[1])
    assert foveal.plan(**arguments, out=plan).items == step()[0].items
    assert_same(operation(**arguments, plan=plan), results)


@pytest.mark.parametrize("case", ["sparse", "merge", "read_flat", "padded_scores", "top_k", "select"])
def test_every_operator_writes_to_out(case, calls):
    name, arguments = CASES[case]
    arguments, operation = tensors(arguments, "cpu"), getattr(foveal, name)
    expected = operation(**arguments)
    like = expected if torch.is_tensor(expected) else expected[0]
    out = like.new_zeros(*like.shape[:-1], like.shape[-1] + 32)[..., 16:-16]
    compiled = torch.compile(lambda out: operation(**arguments, out=out), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(out), expected, rtol=0, atol=0)
    assert calls[-1]["out"] is out


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_call_writes_to_a_strided_view(backend):
    scores, buffer = torch.tensor([[1.0, 3, 2], [6, 5, 4]]), torch.full((2, 4), 9, dtype=torch.int32)
    torch.compile(lambda: foveal.top_k(scores, 2, out=buffer[:, 1:3]), fullgraph=True, backend=backend)()
    assert buffer.tolist() == [[9, 1, 2, 9], [9, 0, 1, 9]]


@pytest.mark.parametrize("name", ["plan", "workspace"])
def test_a_compiled_call_checks_its_plan_and_workspace(name):
    q = torch.zeros(1, 2, 2, 8)
    wrong = {"plan": foveal.plan(q, q, q, causal=True), "workspace": torch.zeros(1, dtype=torch.uint8)}[name]
    compiled = torch.compile(
        lambda: foveal.attention(q, q, q, **{name: wrong}), fullgraph=True, backend="eager"
    )
    with pytest.raises(ValueError, match=f"^{name}: "):
        compiled()


def test_an_exported_program_takes_a_plan(calls):
    arguments = tensors(dense_case(), "cpu")
    plan, q = foveal.plan(**arguments, splits=2), arguments.pop("q")
    layer = Call(lambda q, plan: foveal.attention(q, **arguments, plan=plan))
    assert_same(torch.export.export(layer, (q, plan)).module()(q, plan), layer(q, plan))
    assert calls[-1]["plan"]._native is plan._native


def test_a_graph_that_copies_a_plan_gives_the_same_bits():
    arguments = tensors(dense_case(keys=[700, 5], queries=[1, 1]), "cpu")
    plan, (expected, lse) = foveal.plan(**arguments, splits=3), foveal.attention(**arguments, splits=3)
    out = expected.new_zeros(len(expected) + 1, *expected.shape[1:])
    compiled = torch.compile(planned_step, fullgraph=True, backend="aot_eager")  # It clones what is written.
    assert_same((compiled(arguments, plan, out, None), out[1:]), (lse, expected))
    assert_same(foveal.attention(**arguments, plan=plan), (expected, lse))


def jit_trace(function, inputs):
    return torch.jit.trace(function, inputs, check_trace=False)


def fx_trace(function, inputs, **options):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, **options)(*inputs)


TRACERS = {
    "jit": jit_trace,
    "make_fx": fx_trace,
    "pre_dispatch": lambda *args: fx_trace(*args, pre_dispatch=True),
    "symbolic": lambda *args: fx_trace(*args, tracing_mode="symbolic"),
}


def residual(q, row, cache, slot, out):
    keys = cache[:, :, None]
    return foveal.attention(q, keys, keys, causal=True, window=(9, None), scale=0.1)[0] + q


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize("function", [residual, decode_step])
@pytest.mark.parametrize("tracer", TRACERS)
def test_every_tracer_sees_the_calls(tracer, function):
    traced = TRACERS[tracer](function, step_inputs(3, 20))
    inputs, eager_inputs = ([x.flip(0) for x in step_inputs(3, 20)] for _ in range(2))
    assert_same(traced(*inputs), function(*eager_inputs))
    assert_same(inputs, eager_inputs)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("scale", lambda x: foveal.attention(x, x, x, scale=x.sum())[0]),
        ("lengths", lambda x: x + foveal.top_k(np.ones(4, np.float32), 1, lengths=x.sum().int())[0]),
        ("like", lambda x: foveal.dropout_mask(0.5, 1, requests=1, heads=1, queries=1, keys=4, like=x)),
    ],
)
def test_what_a_tracer_would_miss_raises(tracer, name, function):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
        TRACERS[tracer](function, (torch.ones(1, 1, 1, 4),))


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


def write_both(cache, k, v, slots, v_scale):
    foveal.write_cache((cache[..., :32], cache[..., 32:]), (k * 2, v), slots, scale=(0.5, v_scale))
    return foveal.read_cache(cache, slots)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_several_caches_in_one_operator(backend):
    rows = (
        torch.randn(5, 2, 32).bfloat16(),
        torch.randn(5, 2, 32).bfloat16(),
        torch.arange(5) * 2,
        torch.rand(2) + 1,
    )
    caches = [torch.zeros(3, 4, 2, 64).to(torch.float8_e4m3fn) for _ in range(2)]
    compiled = torch.compile(write_both, fullgraph=True, backend=backend)
    assert_same(compiled(caches[0], *rows), write_both(caches[1], *rows))
    assert caches[1].float().any() and torch.equal(*(cache.view(torch.uint8) for cache in caches))


def test_arguments_keep_their_places_for_code_that_inductor_has_cached():
    import foveal.torch_operators  # noqa: F401

    def names(operator):
        return [argument.name for argument in operator.default._schema.arguments]

    assert names(torch.ops.foveal.sparse_attention).index("batch_invariant") == 13
    assert names(torch.ops.foveal.attention).index("batch_invariant") == 26
    assert names(torch.ops.foveal.plan_attention).index("schedule") == 27
