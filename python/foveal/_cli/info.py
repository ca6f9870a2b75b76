"""List the devices, the kernels and the GPU architectures that were built."""

import json
from argparse import ArgumentParser, Namespace

import foveal
from foveal import _core
from foveal._cli.table import Table

# Whether the tests have run on a card is a fact that no table in the library knows.
_CARDS = (
    ("A100, RTX 3090", 80, "Compiled only"),
    ("Jetson Orin", 87, "Compiled only"),
    ("RTX 4090, L40S", 89, "Compiled only"),
    ("H100, H200", 90, "Run on the H200"),
    ("B200, B300", 100, "Compiled only; sm100/ has run on the host model"),
    ("RTX 5090", 120, "Compiled only"),
)
_SUPPORT_PAGE = """\
# Supported hardware

<!-- Generated from the kernel table: foveal info --markdown > docs/support.md -->

The GPU code has run on an H200. An H100 runs the same code, and has run an earlier version of it. For the
other cards it has only been compiled. The portable kernels have also run on the H200 from compute_80 PTX with
99 KB of shared memory. Later cards compile the build's PTX as they load it. `foveal selftest` checks every
kernel on your own card.

The [Blackwell kernels](kernels/blackwell.md), `sm100/`, have run on the [host model](host-model.md) only, and
on no card. So a call takes them only with `FOVEAL_KERNELS=native`, and otherwise takes the portable kernels.
`foveal selftest` tries them in a child process, and tells you whether to turn them on.

A build with CUDA 13 needs NVIDIA driver 580 or later, and one with CUDA 12 needs 525 or later. A card that
compiles the PTX needs a driver as new as the toolkit. If there is no GPU, `foveal info` says why.

{cards}

A call takes the first kernel in this table that runs on its device and accepts it, and `foveal.kernel_name`
says which. Merging, top-k and the cache operations have one kernel for all GPUs and one for the CPU.

{kernels}"""


def add_arguments(parser: ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print the manual's page on supported hardware")


def runs_on(kernel: foveal.KernelInfo, architecture: int) -> bool:
    last = kernel.last_architecture or architecture
    return kernel.device == "cuda" and kernel.first_architecture <= architecture <= last


def is_native(kernel: foveal.KernelInfo) -> bool:
    """Whether only FOVEAL_KERNELS=native chooses it."""
    return kernel.name.startswith("sm100/")


def _hardware(kernel: foveal.KernelInfo) -> str:
    first, last = kernel.first_architecture, kernel.last_architecture
    if kernel.device == "cpu":
        return "CPU"
    return f"sm_{first}" + (" and later" if last is None else "" if last == first else f" to sm_{last}")


def _kernels() -> Table:
    rows = [[kernel.name, _hardware(kernel), kernel.supports] for kernel in foveal.kernels()]
    return Table(["Kernel", "Runs on", "Takes"], rows)


def _cards() -> Table:
    rows = [
        [cards, f"sm_{number}", ", ".join(k.name for k in foveal.kernels() if runs_on(k, number)), status]
        for cards, number, status in _CARDS
    ]
    return Table(["Cards", "Architecture", "Kernels", "Status"], rows)


def _devices() -> Table:
    rows = [
        [
            device.kind if device.kind == "cpu" else f"{device.kind}:{device.index}",
            device.name,
            device.architecture,
            f"{device.processors} {'threads' if device.kind == 'cpu' else 'multiprocessors'}",
            f"{device.memory_bytes / 2**30:.0f} GiB" if device.memory_bytes else "",
        ]
        for device in foveal.devices()
    ]
    return Table(["Device", "Name", "Architecture", "Processors", ">Memory"], rows)


def run(arguments: Namespace) -> int:
    architectures = foveal.cuda_architectures()
    if arguments.json:
        document = {
            "version": foveal.__version__,
            "cuda_architectures": architectures,
            "devices": [device._asdict() for device in foveal.devices()],
            "kernels": [kernel._asdict() for kernel in foveal.kernels()],
        }
        print(json.dumps(document, indent=1))
    elif arguments.markdown:
        print(_SUPPORT_PAGE.format(cards=_cards().markdown(), kernels=_kernels().markdown()))
    else:
        build = f"built for {', '.join(architectures)}" if architectures else "a CPU-only build"
        print(f"Foveal {foveal.__version__}, {build}", _devices().text(), _kernels().text(), sep="\n\n")
        if architectures and (why := _core.why_no_gpu()):
            print(f"\nThere is no GPU. {why}.")
    return 0
