"""Sends a call to its registered PyTorch operator while PyTorch traces it, and only then."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

# What `make_fx` passes in place of tensors. Named, as PyTorch may not be installed.
_STAND_INS = frozenset({"FakeTensor", "FunctionalTensor"})


def is_traced(tensor: object) -> bool:
    """Whether a call on `tensor`, or on a list of tensors, is being recorded and not run."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_compiling():
        return True
    kind = type(tensor)
    if kind is torch.Tensor:
        return False
    if isinstance(tensor, (list, tuple)) and tensor:
        kind = type(tensor[0])
    return kind.__name__ in _STAND_INS


def traceable(operation: _Function) -> _Function:
    """Makes an operation, whose first argument is a tensor, work under `torch.compile` and `torch.export`."""
    name = operation.__name__
    first = operation.__code__.co_varnames[0]

    @functools.wraps(operation)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_traced(args[0] if args else kwargs.get(first)):
            from foveal import torch_operators

            return torch_operators._TRACED[name](*args, **kwargs)
        return operation(*args, **kwargs)

    return cast("_Function", call)
