"""What the back ends for serving engines check alike as they start."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

import torch

import foveal

Refuse = Callable[[str], NoReturn]


def require_release(refuse: Refuse, engine: str, found: str, known: str) -> None:
    """`known` is a major and a minor number. An engine's inner interfaces change with either."""
    if found.split(".")[:2] != known.split("."):
        refuse(f"{engine} {found}: it knows the interfaces of {engine} {known} only")


def require_gpu(refuse: Refuse, capability: tuple[int, int] | None) -> None:
    """`capability` is None for a device that isn't NVIDIA's."""
    if capability is None or torch.version.hip or capability < (8, 0):
        refuse("this device: it needs an NVIDIA GPU from Ampere on")
    if not foveal.cuda_architectures():
        refuse("a GPU: this Foveal was built without nvcc, for the CPU only")
