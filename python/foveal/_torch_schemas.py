"""An operation's arguments as an operator takes them, worked out from its signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveal._plan import Plan

# By annotation, less `| None`. A schema has no unions, so a number or a tensor takes two arguments.
_TYPES = {
    "T": ("Tensor",),
    "Tensor": ("Tensor",),
    "Tensor | Sequence[Tensor]": ("Tensor",),
    "Plan": ("Tensor",),
    "bool": ("bool",),
    "int": ("SymInt",),
    "float": ("float",),
    "str": ("str",),
    "str | Sequence[str | None]": ("str",),
    "float | Tensor | Sequence[float | Tensor | None]": ("float", "Tensor"),
    "int | Tensor": ("SymInt", "Tensor"),
    "float | Tensor": ("float", "Tensor"),
    "tuple[int | None, int | None]": ("SymInt[]",),
    "DType": ("ScalarType",),
}
_AS_TENSOR = "_tensor"


class Parameters:
    def __init__(self, operation: Callable[..., Any]) -> None:
        self.function = operation.__name__
        parameters = inspect.signature(operation).parameters
        self.positional = tuple(name for name, each in parameters.items() if each.kind != each.KEYWORD_ONLY)
        self.required = tuple(name for name, each in parameters.items() if each.default is each.empty)
        self.types: dict[str, str] = {}
        for name, each in parameters.items():
            types = _TYPES[each.annotation.removesuffix(" | None")]
            self.types.update(zip((name, name + _AS_TENSOR), types, strict=False))

    def declare(self, name: str, *, is_required: bool = False, is_written: bool = False) -> str:
        kind = self.types[name] + (f"({name}!)" if is_written else "")
        return f"{kind} {name}" if is_required or name in self.required else f"{kind}? {name}=None"

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.positional):
            raise TypeError(f"{self.function}() takes at most {len(self.positional)} positional arguments")
        given = dict(zip(self.positional, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise TypeError(f"{self.function}() got multiple values for argument '{name}'")
            if name not in self.types or name.endswith(_AS_TENSOR):
                raise TypeError(f"{self.function}() got an unexpected keyword argument '{name}'")
            given[name] = value
        return given

    def to_operator(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, in the schema's types and without those that are None."""
        given = self.by_name(args, kwargs)
        arguments = {}
        for name, value in given.items():
            if value is not None:
                key = (
                    name + _AS_TENSOR
                    if isinstance(value, Tensor) and name + _AS_TENSOR in self.types
                    else name
                )
                arguments[key] = _converted(name, self.types[key], value)
        # A graph may hand the operator a copy of the plan's memory. The call then plans for itself, alike.
        if "plan" in arguments and "splits" not in arguments and "split_size" not in arguments:
            arguments.update(given["plan"]._cuts)
        return arguments


def _converted(name: str, kind: str, value: Any) -> Any:
    if name == "plan":
        if not isinstance(value, Plan):
            raise TypeError(f"plan: got {type(value).__name__}; expected a foveal.Plan")
        return value._memory if isinstance(value._memory, Tensor) else None
    if kind == "Tensor" and isinstance(value, (list, tuple)):
        value = torch.stack(value)
    if isinstance(value, Tensor):
        if kind != "Tensor":
            raise TypeError(f"{name}: got a tensor; expected a number, as a graph would keep today's value")
        if value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} needs a gradient; expected torch.no_grad(), as there is no backward pass"
            )
    elif kind == "SymInt[]":
        return [-1 if side is None else _converted(name, "SymInt", side) for side in value]
    elif kind == "ScalarType" and isinstance(value, str):
        return getattr(torch, value)
    elif name == "seed" and value >= 2**63:  # A schema's integers are signed.
        return value % 2**64 - 2**64
    return value


def from_operator(names: tuple[str, ...], values: tuple[Any, ...]) -> dict[str, Any]:
    """What an operator was given, as the operation's keywords."""
    pairs = zip(names, values, strict=False)
    arguments = {name.removesuffix(_AS_TENSOR): value for name, value in pairs if value is not None}
    if "plan" in arguments:
        arguments["plan"] = Plan(arguments["plan"], {})
    return arguments
