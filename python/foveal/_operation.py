"""Makes an operation of its declaration."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from foveal import _core
from foveal._tracing import is_traced

_Function = TypeVar("_Function", bound=Callable[..., Any])


def operation(declaration: _Function) -> _Function:
    """Gives a signature its body, the extension module's function of that name.

    That reads only the arguments that are given, by name, since an engine pays for a call in every layer.
    While PyTorch traces, the call goes to an operator instead, whose schema follows from the annotations.
    """
    name = declaration.__name__
    first = declaration.__code__.co_varnames[0]
    run = getattr(_core, name)

    @functools.wraps(declaration)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_traced(args[0] if args else kwargs.get(first)):
            from foveal import torch_operators

            return torch_operators.record(name, args, kwargs)
        return run(args, kwargs)

    return cast("_Function", call)
