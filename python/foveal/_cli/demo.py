"""Run sparse attention at DeepSeek-V3.2's shape on the best device, and check it against the reference."""

import statistics
from argparse import ArgumentParser, Namespace

import foveal
from foveal import _core
from foveal._bench.arrays import NumpyArrays
from foveal._bench.shapes import Source, Sparse
from foveal._bench.workloads import SparseWorkload
from foveal._cli.placement import best_device, downloaded, placed, seconds


def add_arguments(parser: ArgumentParser) -> None:
    del parser


def run(arguments: Namespace) -> int:
    del arguments
    device = best_device()
    shape = Sparse(1, 32 if device.kind == "cpu" else 1024, 128, 576, Source(rows=32768, top_k=2048))
    print(
        f"Sparse attention in bf16: {shape.queries:,} queries of {shape.heads} heads of size {shape.dim}, "
        f"each attending to {shape.source.top_k:,} of {shape.source.rows:,} cached tokens"
    )
    print(f"device  {device.name} ({device.architecture})", flush=True)
    if device.kind == "cpu" and foveal.cuda_architectures():
        print(f"        There is no GPU. {_core.why_no_gpu()}.")
    work = SparseWorkload(shape, NumpyArrays())
    on_device = placed(work, device)
    print(f"kernel  {on_device.kernel()}")

    call = on_device.call()
    result = call()
    took = statistics.median(seconds(call, device) for _ in range(9))
    print(f"speed   {took * 1e3:.2f} ms a call, {shape.flops / took / 1e9:,.0f} GFLOP/s")
    check = work.check(downloaded(result))
    print(f"error   {check.text}, on sampled queries against the float64 reference")
    print("OK" if check.ok else "FAILED")
    return 0 if check.ok else 1
