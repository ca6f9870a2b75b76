"""What the other libraries' interfaces have in common."""

from __future__ import annotations

import math

import torch
from torch import Tensor


class UnsupportedArgumentError(NotImplementedError, ValueError):
    """An argument that the other library implements and Foveal doesn't."""


def refuse(function: str, **is_used: bool) -> None:
    """Raises for the first argument that is in use."""
    for name, used in is_used.items():
        if used:
            raise UnsupportedArgumentError(f"{function}: Foveal does not implement `{name}`")


def require_axes(name: str, tensor: Tensor, axes: str) -> None:
    """Checks a tensor against a layout such as "tokens, 1, dim", in which a 1 is literal."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a PyTorch tensor [{axes}]")
    names = axes.split(", ")
    if tensor.ndim != len(names) or any(axis == "1" and tensor.shape[i] != 1 for i, axis in enumerate(names)):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{axes}]")


def exported_lse(lse: Tensor) -> Tensor:
    """A contiguous copy in which empty rows hold +inf."""
    result = torch.empty(lse.shape, dtype=lse.dtype, device=lse.device)
    return torch.nan_to_num(lse, nan=math.nan, posinf=math.inf, neginf=math.inf, out=result)
