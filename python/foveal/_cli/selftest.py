"""Check every kernel on this machine's devices against the reference."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

import foveal
from foveal import _core
from foveal._bench.arrays import NumpyArrays
from foveal._bench.runner import describe
from foveal._bench.workloads import Workload, make_workload
from foveal._cli import native_trial
from foveal._cli.checks import SHAPES, Outcome, check, choosing
from foveal._cli.info import is_native, runs_on


def add_arguments(parser: ArgumentParser) -> None:
    del parser


def _probes(device: foveal.DeviceInfo) -> list[Outcome]:
    try:
        return [Outcome("probe", name, ok) for name, ok in _core.run_probes(device.index)]
    except Exception as error:
        return [Outcome("probe", "any", False, describe(error))]


def _outcomes(workloads: dict[str, Workload], device: foveal.DeviceInfo) -> Iterator[Outcome]:
    choices = [os.environ.get("FOVEAL_KERNELS", "auto").replace("native", "auto")]
    if device.kind != "cpu":
        yield from _probes(device)
        choices.append("portable")
    for kernels in choices:
        with choosing(kernels):
            yield from (check(case, work, device) for case, work in workloads.items())


def _kernels_for(device: foveal.DeviceInfo) -> list[foveal.KernelInfo]:
    if device.kind == "cpu":
        return [kernel for kernel in foveal.kernels() if kernel.device == "cpu"]
    architecture = int(device.architecture.removeprefix("sm_"))
    return [kernel for kernel in foveal.kernels() if runs_on(kernel, architecture)]


def _test(workloads: dict[str, Workload], device: foveal.DeviceInfo) -> list[Outcome]:
    """Returns the outcomes that count: those of native kernels do only if they are turned on."""
    print(f"{device.name} ({device.architecture})")
    outcomes: list[Outcome] = []
    for outcome in _outcomes(workloads, device):
        if outcome not in outcomes:  # Without Hopper's kernels, both rounds take the portable ones.
            outcomes.append(outcome)
            print(outcome.line(), flush=True)
    kernels = _kernels_for(device)
    trial = native_trial.run(device) if any(map(is_native, kernels)) else []
    for name in sorted(
        {kernel.name for kernel in kernels} - {outcome.kernel for outcome in outcomes + trial}
    ):
        print(f"  unused {name:16} no case reached it")
    if trial:
        print(native_trial.report(device, trial))
    return outcomes + trial if os.environ.get("FOVEAL_KERNELS") == "native" else outcomes


def run(arguments: Namespace) -> int:
    del arguments
    workloads = {case: make_workload(shape, NumpyArrays()) for case, shape in SHAPES.items()}
    outcomes = [outcome for device in foveal.devices() for outcome in _test(workloads, device)]
    if all(device.kind == "cpu" for device in foveal.devices()):
        print(f"No GPU was tested. {_core.why_no_gpu()}.")
    checks, failures = len(outcomes), sum(not outcome.ok for outcome in outcomes)
    print(f"FAILED: {failures} of {checks} checks" if failures else f"PASSED: all {checks} checks")
    return 1 if failures else 0
