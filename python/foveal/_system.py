"""What this build holds and what this machine offers."""

from __future__ import annotations

from typing import NamedTuple

from foveal import _core


class DeviceInfo(NamedTuple):
    kind: str  # "cpu" or "cuda"
    index: int  # type: ignore[assignment]  # It hides `tuple.index`.
    name: str
    architecture: str  # Such as "AVX2" or "sm_90".
    processors: int  # Threads or multiprocessors.
    shared_bytes: int  # That one block may use; 0 for the CPU.
    memory_bytes: int  # 0 for the CPU.


class KernelInfo(NamedTuple):
    name: str
    operation: str  # "attention" or "indexer"
    supports: str
    device: str  # "cpu" or "cuda"
    first_architecture: int  # 90 for compute capability 9.0; 0 for the CPU.
    last_architecture: int | None  # None if later cards run it too.


def devices() -> list[DeviceInfo]:
    """The CPU, then each GPU. Without a driver there is no GPU."""
    return [DeviceInfo(*fields) for fields in _core.devices()]


def kernels() -> list[KernelInfo]:
    """The kernels in this build, in the order in which a call tries them."""
    return [KernelInfo(*fields) for fields in _core.kernels()]


def cuda_architectures() -> list[str]:
    """The GPU code in this build, such as "sm_90a"."""
    return _core.cuda_architectures()
