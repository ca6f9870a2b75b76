"""Every operation runs on the current stream, and can be captured in a graph and replayed on new inputs."""

import numpy as np
import pytest
from support import (
    BF16,
    FP32,
    ROUTES,
    assert_same_bits,
    fetch,
    index_case,
    normal,
    operation_of,
    put,
    route_case,
)

import foveal

pytestmark = pytest.mark.gpu


def planned(**case):
    return operation_of(case)(**case, plan=foveal.plan(**case))


def write_and_read(cache, rows, slots):
    foveal.write_cache(cache, rows, slots, kv_format="v32_fp8")
    return foveal.read_cache(cache, slots, kv_format="v32_fp8")


def mask(seed):
    return foveal.dropout_mask(0.5, seed, requests=1, heads=2, queries=9, keys=50, like=seed)


def call_of(name, version):
    """A function and its arguments. Both versions have the same shapes, and other values and lengths."""
    rng = np.random.default_rng(version)
    keys = [[900, 3, 70], [70, 900, 3]][version]
    if name in ROUTES:
        case = route_case(name, keys=keys, data_seed=version)
        return (planned if "packed" in name or name == "decode" else operation_of(case)), case
    selection = index_case(kind="index_fp8", keys=keys, data_seed=version)
    return {
        "dropout": (foveal.attention, route_case("decode", keys=keys, dropout=0.5, seed=np.array([version]))),
        "dropout_mask": (mask, {"seed": np.array([version])}),
        "index_scores": (foveal.index_scores, selection),
        "select_tokens": (foveal.select_tokens, selection | {"count": 64}),
        "top_k": (
            foveal.top_k,
            {"scores": normal(rng, (3, 50000), FP32), "count": 64, "lengths": 50 * np.array(keys)},
        ),
        "merge": (
            foveal.merge,
            {"outs": normal(rng, (200, 2, 4, 64)), "lses": normal(rng, (200, 2, 4), FP32)},
        ),
        "cache": (
            write_and_read,
            {
                "cache": np.zeros((4, 8, 656), np.uint8),
                "rows": normal(rng, (9, 576), BF16),
                "slots": rng.permutation(32)[:9],
            },
        ),
    }[name]


every_call = pytest.mark.parametrize(
    "name", [*ROUTES, "dropout", "dropout_mask", "index_scores", "select_tokens", "top_k", "merge", "cache"]
)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def overwrite(arguments, newer):
    for name, tensor in newer.items():
        if hasattr(tensor, "copy_"):
            arguments[name].copy_(tensor)


def old_and_new(name):
    (function, old), (_, new) = call_of(name, 0), call_of(name, 1)
    old, new = put(old, "cuda"), put(new, "cuda")
    return function, old, new, fetch(as_tuple(function(**new)))


@every_call
def test_a_call_waits_for_a_slow_producer_on_its_stream(torch, name):
    function, arguments, new, expected = old_and_new(name)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        function(**arguments)  # A stream's first allocations wait for the device.
        torch.cuda._sleep(10_000_000)
        overwrite(arguments, new)
        result = function(**arguments)
    stream.synchronize()
    assert_same_bits(as_tuple(result), expected)


@every_call
def test_a_graph_replays_on_new_lengths_tables_and_indices(torch, name):
    function, arguments, new, expected = old_and_new(name)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(**arguments)
    graph.replay()
    overwrite(arguments, new)
    graph.replay()
    assert_same_bits(as_tuple(result), expected)


@pytest.mark.parametrize("route", ["sparse-many", "decode", "prefill"])
def test_two_streams_share_one_plan(torch, route):
    cases = [put(route_case(route, keys=[3000, 9], data_seed=seed), "cuda") for seed in range(2)]
    operation, plan = operation_of(cases[0]), foveal.plan(**cases[0])
    expected = [fetch(operation(**case, plan=plan)) for case in cases]
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(8):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(operation(**cases[turn % 2], plan=plan))
    torch.cuda.synchronize()
    for turn, result in enumerate(results):
        assert_same_bits(result, expected[turn % 2])
