"""Trying the kernels that have run only on the host model: in a child process, since they may hang a card."""

import json
import os
import subprocess
import sys
import textwrap

import foveal
from foveal import _core
from foveal._bench.arrays import NumpyArrays
from foveal._bench.runner import describe
from foveal._bench.shapes import Shape, Source, Sparse
from foveal._bench.workloads import make_workload
from foveal._cli.checks import SHAPES, Outcome, check
from foveal._cli.info import is_native
from foveal._cli.placement import placed

SECONDS = 120
CHILD = "import sys; from foveal._cli.native_trial import try_all; try_all(int(sys.argv[1]))"

_MORE_SHAPES: dict[str, Shape] = {
    "sparse prefill, 64 heads": Sparse(1, 9, 64, 576, Source(1024, 600)),
    "sparse decode, 128 heads, v32_fp8": Sparse(2, 1, 128, 576, Source(1024, 600, 64, "v32_fp8")),
}


def _tell(outcome: Outcome) -> None:
    print(json.dumps(outcome), flush=True)


def _probe(index: int, number: int, name: str) -> Outcome:
    try:
        return Outcome("probe", name, *_core.run_native_probe(index, number))
    except Exception as error:
        return Outcome("probe", name, False, describe(error))


def try_all(index: int) -> None:
    """In the child. Each check is first told as failed, which stands if the child never tells more."""
    device = next(device for device in foveal.devices() if device.kind == "cuda" and device.index == index)
    for number, name in enumerate(_core.native_probes()):
        _tell(Outcome("probe", name, False))
        _tell(_probe(index, number, name))
    native = {kernel.name for kernel in foveal.kernels() if is_native(kernel)}
    for case, shape in (SHAPES | _MORE_SHAPES).items():
        work = make_workload(shape, NumpyArrays())
        if (kernel := placed(work, device).kernel()) in native:
            _tell(Outcome(kernel, case, False))
            _tell(check(case, work, device))


def run(device: foveal.DeviceInfo) -> list[Outcome]:
    command = [sys.executable, "-c", CHILD, str(device.index)]
    try:
        done = subprocess.run(
            command, env=os.environ | {"FOVEAL_KERNELS": "native"}, capture_output=True, timeout=SECONDS
        )
        output, last_words = done.stdout, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        trouble = f"it ended with status {done.returncode}. {last_words}" if done.returncode else ""
    except subprocess.TimeoutExpired as late:
        output, trouble = late.stdout or b"", f"it was stopped after {SECONDS} seconds"
    told = [Outcome(*json.loads(line)) for line in output.splitlines() if line.startswith(b'["')]
    outcomes = list({outcome.case: outcome for outcome in told}.values())
    if trouble and len(told) % 2:
        outcomes[-1] = outcomes[-1]._replace(detail=trouble)
    elif trouble:
        outcomes.append(Outcome("trial", "the child process", False, trouble))
    return outcomes


def report(device: foveal.DeviceInfo, outcomes: list[Outcome]) -> str:
    lines = [
        "",
        "The native kernels have run only on a model of this card. Whatever this report says, please send it",
        "to Foveal's issue tracker.",
        f"  Foveal {foveal.__version__}, built for {' '.join(foveal.cuda_architectures())}",
        f"  {device.name}, {device.architecture}, {device.processors} multiprocessors",
    ]
    for outcome in outcomes:
        lines.append(outcome._replace(detail="").line().removesuffix(": "))
        if outcome.detail:
            lines.append(textwrap.indent(outcome.detail.rstrip(), " " * 11))
    if all(outcome.ok for outcome in outcomes):
        lines.append("They are right on this card: you may set FOVEAL_KERNELS=native.")
        lines.append("Run `foveal bench` with and without it to see what you gain.")
    else:
        lines.append("They FAIL on this card: leave FOVEAL_KERNELS unset.")
    return "\n".join([*lines, ""])
