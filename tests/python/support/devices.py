"""Moving arrays to a back end and results from it.

The CPU gets NumPy arrays, a GPU PyTorch tensors, and a modelled card DLPack tensors.
"""

import ctypes
import os

import numpy as np

import foveal
from foveal import reference
from support import model

H100_PROCESSORS = 132


def _memory_of(array):
    """The bytes from its first element to its last, with the gaps."""
    reach = sum((n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True))
    return (ctypes.c_uint8 * (array.itemsize + reach if array.size else 0)).from_address(array.ctypes.data)


def to_torch(array, device="cpu"):
    """A copy with the same strides, the same bytes in its gaps and the same alignment up to 16 bytes."""
    import torch

    dtype = getattr(torch, array.dtype.name)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype, device=device)
    source, offset = _memory_of(array), array.ctypes.data % 16
    memory = torch.empty(offset + len(source), dtype=torch.uint8, device=device)[offset:]
    memory.copy_(torch.frombuffer(source, dtype=torch.uint8))
    return memory.view(dtype).as_strided(array.shape, [stride // array.itemsize for stride in array.strides])


def put(value, device):
    """Moves every array in `value`, which may be a list, tuple or dict."""
    if device == "cpu":
        return value
    if isinstance(value, np.ndarray) and device in model.cards():
        memory = np.frombuffer(_memory_of(value), np.uint8)
        return model.ModelArray.from_bytes(device, memory, value.ctypes.data % 16, value)
    if isinstance(value, np.ndarray):
        return to_torch(value, device)
    if isinstance(value, dict):
        return {name: put(item, device) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(put(item, device) for item in value)
    return value


def fetch(result):
    return tuple(map(reference.to_numpy, result)) if isinstance(result, tuple) else reference.to_numpy(result)


def run(device, operation, *args, **kwargs):
    """Calls `operation` on `device`, with NumPy arrays going in and coming out."""
    return fetch(operation(*put(args, device), **put(kwargs, device)))


def poisoned_workspace(device, size):
    if device != "cuda":
        return put(np.full(size, 0xFF, np.uint8), device)
    import torch

    return torch.full((size,), 0xFF, dtype=torch.uint8, device=device)


def info_of(device):
    """The entry of `foveal.devices()`."""
    return foveal.devices()[0 if device == "cpu" else 1 + model.cards().get(device, 0)]


def as_crowded(device, times):
    """How many copies of a call give `device` the lists that `times` give a real GPU. The CPU gets two."""
    if device == "cuda":
        return times
    return 2 if device == "cpu" else max(times * info_of(device).processors // H100_PROCESSORS, 2)


def is_hopper(device="cuda"):
    """Whether tuned shapes are expected to reach the sm90 kernels."""
    built = any(kernel.name.startswith("sm90/") for kernel in foveal.kernels())
    held_back = os.environ.get("FOVEAL_KERNELS") == "portable" or "FOVEAL_MAX_SHARED_KB" in os.environ
    return built and not held_back and info_of(device).architecture == "sm_90"
