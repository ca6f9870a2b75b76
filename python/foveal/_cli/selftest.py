"""Check every kernel on this machine's devices against the reference."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import foveal
from foveal import _core
from foveal._bench.arrays import NumpyArrays
from foveal._bench.runner import describe
from foveal._bench.shapes import Dense, Selection, Shape, Source, Sparse
from foveal._bench.workloads import Workload, make_workload
from foveal._cli.info import runs_on
from foveal._cli.placement import downloaded, placed

_SHAPES: dict[str, Shape] = {
    "sparse prefill, 128 heads": Sparse(1, 9, 128, 576, Source(1024, 200)),
    "sparse decode, 16 heads, v32_fp8": Sparse(3, 1, 16, 576, Source(1024, 512, 64, "v32_fp8")),
    "sparse decode, 64 heads, v4_fp8 and v41_fp4": Sparse(
        2, 2, 64, 512, Source(256, 128, 256, "v4_fp8"), Source(512, 300, 2, "v41_fp4")
    ),
    "sparse decode, 32 heads, v32_fp8_nope": Sparse(2, 1, 32, 512, Source(512, 200, 64, "v32_fp8_nope")),
    "sparse decode, 64 heads, v41_fp8_split and v41_fp4_split": Sparse(
        2, 1, 64, 512, Source(256, 128, 64, "v41_fp8_split"), Source(512, 300, 32, "v41_fp4_split")
    ),
    "latent decode, 128 heads": Dense((2, 2), (1500, 70), 128, 1, 576, 512, page=64, latent=True),
    "grouped decode": Dense((1, 1, 1), (3000, 17, 300), page=16),
    "prefill, head size 128": Dense((300, 300), (300, 300), 8, 2),
    "ragged prefill, head sizes 192 and 128": Dense((260, 33), (400, 33), 4, 4, 192, 128),
    "choosing tokens, prefill": Selection(1, 40, 3000, count=256),
    "choosing tokens, decode, index_fp8": Selection(3, 1, 3000, page=64, count=256),
}


class _Outcome(NamedTuple):
    kernel: str
    case: str
    ok: bool
    detail: str = ""


def add_arguments(parser: ArgumentParser) -> None:
    del parser


@contextmanager
def _portable_kernels_only() -> Iterator[None]:
    before = os.environ.get("FOVEAL_KERNELS")
    os.environ["FOVEAL_KERNELS"] = "portable"
    try:
        yield
    finally:
        if before is None:
            del os.environ["FOVEAL_KERNELS"]
        else:
            os.environ["FOVEAL_KERNELS"] = before


def _probes(device: foveal.DeviceInfo) -> list[_Outcome]:
    try:
        return [_Outcome("probe", name, ok) for name, ok in _core.run_probes(device.index)]
    except Exception as error:
        return [_Outcome("probe", "any", False, describe(error))]


def _cases(workloads: dict[str, Workload], device: foveal.DeviceInfo) -> Iterator[_Outcome]:
    for case, work in workloads.items():
        kernel = "no kernel"
        try:
            on_device = placed(work, device)
            kernel = on_device.kernel()
            check = work.check(downloaded(on_device.call()()))
            yield _Outcome(kernel, case, check.ok, check.text)
        except Exception as error:
            yield _Outcome(kernel, case, False, describe(error))


def _outcomes(workloads: dict[str, Workload], device: foveal.DeviceInfo) -> Iterator[_Outcome]:
    if device.kind == "cpu":
        yield from _cases(workloads, device)
        return
    yield from _probes(device)
    yield from _cases(workloads, device)
    with _portable_kernels_only():
        yield from _cases(workloads, device)


def _kernels_for(device: foveal.DeviceInfo) -> set[str]:
    if device.kind == "cpu":
        return {kernel.name for kernel in foveal.kernels() if kernel.device == "cpu"}
    architecture = int(device.architecture.removeprefix("sm_"))
    return {kernel.name for kernel in foveal.kernels() if runs_on(kernel, architecture)}


def run(arguments: Namespace) -> int:
    del arguments
    workloads = {case: make_workload(shape, NumpyArrays()) for case, shape in _SHAPES.items()}
    checks = failures = 0
    for device in foveal.devices():
        print(f"{device.name} ({device.architecture})")
        outcomes: list[_Outcome] = []
        for outcome in _outcomes(workloads, device):
            if outcome not in outcomes:  # Before Hopper, both rounds take the portable kernels.
                outcomes.append(outcome)
                line = f"  {'ok' if outcome.ok else 'FAILED':6} {outcome.kernel:16} {outcome.case}"
                print(line if outcome.ok else f"{line}: {outcome.detail}", flush=True)
        for kernel in sorted(_kernels_for(device) - {outcome.kernel for outcome in outcomes}):
            print(f"  unused {kernel:16} dispatch did not choose it for any case")
        checks += len(outcomes)
        failures += sum(not outcome.ok for outcome in outcomes)
    if all(device.kind == "cpu" for device in foveal.devices()):
        print(f"No GPU was tested. {_core.why_no_gpu()}.")
    print(f"FAILED: {failures} of {checks} checks" if failures else f"PASSED: all {checks} checks")
    return 1 if failures else 0
