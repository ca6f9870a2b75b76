"""What the other libraries' interfaces have in common."""

from __future__ import annotations

import torch
from torch import Tensor


class UnsupportedArgumentError(NotImplementedError, ValueError):
    """An argument that the other library implements and Foveal doesn't."""


def refuse(function: str, **is_used: bool) -> None:
    """Raises for the first argument that is in use."""
    for name, used in is_used.items():
        if used:
            raise UnsupportedArgumentError(f"{function}: Foveal does not implement `{name}`")


def require_axes(name: str, tensor: Tensor | None, axes: str) -> Tensor:
    """Checks a tensor against a layout such as "tokens, 1, dim", in which a digit is literal."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a PyTorch tensor [{axes}]")
    names = axes.split(", ")
    fits = tensor.ndim == len(names)
    for index, axis in enumerate(names):
        if fits and axis.isdigit():
            fits = tensor.shape[index] == int(axis)
    if not fits:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{axes}]")
    return tensor


def is_e4m3(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float8_e4m3fn
