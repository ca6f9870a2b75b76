"""Replacing a layer's `forward`, and checking that the layer is what its replacement was written for."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import transformers
from torch import Tensor

from foveal.integrations.transformers._arguments import NAME, refuse
from foveal.integrations.transformers._mask import Pattern


def divert(
    layer_class: Any, replacement: Callable[..., Any], needs: tuple[tuple[Any, str], ...] = ()
) -> None:
    """Layers with any other implementation keep their own `forward`.

    `needs` lists what `replacement` takes from transformers, as a module or class and a name in it.
    """
    original = layer_class.forward
    parameters = list(inspect.signature(original).parameters.values())[1:]
    positional = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    taken = inspect.signature(replacement).parameters
    strangers = [f"takes `{name}`" for name in positional if name not in taken and name != "position_ids"]
    strangers += [f"comes without `{name}`" for owner, name in needs if not hasattr(owner, name)]

    @functools.wraps(original)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer.config._attn_implementation != NAME:
            return original(layer, *args, **kwargs)
        if strangers:
            _refuse_layer(layer, strangers[0])
        return replacement(layer, **dict(zip(positional, args, strict=False)), **kwargs)

    layer_class.forward = forward


def require_parts(layer: Any, required: str) -> None:
    """A part that the replacement has never heard of would be skipped in silence."""
    for name in required.split():
        if not hasattr(layer, name):
            _refuse_layer(layer, f"has no `{name}`")
    for name in layer._modules:
        if name not in required.split():
            _refuse_layer(layer, f"has a part `{name}`")


def _refuse_layer(layer: Any, reason: str) -> NoReturn:
    refuse(f"{type(layer).__name__} of transformers {transformers.__version__}, which {reason}")


def ranges_of(pattern: Pattern, q: Tensor, keys: int) -> Tensor:
    """`[B, Sq, 2]` for queries `[B, Sq, H, D]`."""
    if pattern.allowed is not None:
        refuse("gaps among a query's keys in a layer of sparse attention")
    return pattern.all_ranges(q.shape[1], keys, q.device).expand(q.shape[0], -1, -1)
