"""Moving arrays to a back end and results from it. The CPU gets NumPy arrays, a GPU PyTorch tensors."""

import ctypes
import os

import numpy as np

import foveal
from foveal import reference


def to_torch(array, device="cpu"):
    """A copy with the same strides, the same bytes in its gaps and the same alignment up to 16 bytes."""
    import torch

    dtype = getattr(torch, array.dtype.name)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype, device=device)
    address = array.ctypes.data
    span = array.itemsize + sum(
        (n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)
    )
    memory = torch.empty(address % 16 + span, dtype=torch.uint8, device=device)[address % 16 :]
    memory.copy_(torch.frombuffer((ctypes.c_uint8 * span).from_address(address), dtype=torch.uint8))
    return memory.view(dtype).as_strided(array.shape, [stride // array.itemsize for stride in array.strides])


def put(value, device):
    """Moves every array in `value`, which may be a list, tuple or dict."""
    if device == "cpu":
        return value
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
    if device == "cpu":
        return np.full(size, 0xFF, np.uint8)
    import torch

    return torch.full((size,), 0xFF, dtype=torch.uint8, device=device)


def is_hopper():
    """Whether tuned shapes are expected to reach the sm90 kernels."""
    import torch

    built = any(kernel.name.startswith("sm90/") for kernel in foveal.kernels())
    held_back = os.environ.get("FOVEAL_KERNELS") == "portable" or "FOVEAL_MAX_SHARED_KB" in os.environ
    return built and not held_back and torch.cuda.get_device_capability() == (9, 0)
