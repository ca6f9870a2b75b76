"""The CPU cases of `foveal bench`, with ggml as one more peer."""

from functools import partial

import torch

from bench import ggml
from bench.contest import Call, Contender, Contest
from foveal._bench import baselines
from foveal._bench.arrays import TorchArrays
from foveal._bench.cases import CASES
from foveal._bench.shapes import Dense, Selection
from foveal._bench.workloads import make_workload


def on_cpu(name: str) -> Contest:
    shape = CASES[name]
    work = make_workload(shape, TorchArrays("cpu"))

    def ours() -> Call:
        call = work.call()
        return call if isinstance(shape, Selection) else lambda: call()[0]

    cache_bytes = sum(cache.nbytes for cache in work.args[1:]) if isinstance(shape, Dense) else 0
    calls = baselines.on_cpu(work, torch) | ggml.calls(work, torch)
    peers: dict[str, Contender] = {peer: partial(calls.__getitem__, peer) for peer in calls}
    return Contest(ours, peers, work.kernel(), shape.flops, cache_bytes)
