"""What can be done or known before a call: its plan, its workspace and its kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from foveal import _core
from foveal._attention import attention, merge, sparse_attention
from foveal._cache import read_cache, write_cache
from foveal._plan import Plan, make_plan
from foveal._selection import index_scores, select_tokens, top_k
from foveal._tracing import is_traced
from foveal._types import Tensor

_Operation = Callable[..., Any]

_WITH_KERNEL_TABLE: tuple[_Operation, ...] = (sparse_attention, attention, index_scores, select_tokens)
_OPERATIONS: tuple[_Operation, ...] = (*_WITH_KERNEL_TABLE, top_k, merge, write_cache, read_cache)


def _ask(
    operation: _Operation, allowed: tuple[_Operation, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[int, str]:
    if operation not in allowed:
        names = ", ".join(f"foveal.{each.__name__}" for each in allowed)
        raise ValueError(f"operation: got {operation!r}; expected one of {names}")
    ask: Callable[..., tuple[int, str]] = getattr(_core, f"ask_{operation.__name__}")
    return ask(args, kwargs)


def plan(
    q: Tensor, *args: Any, schedule: str = "auto", out: Plan | Tensor | None = None, **options: Any
) -> Plan:
    """Deals an attention call's work to workers, once for all the layers of a step.

    It takes the arguments of `attention`, or of `sparse_attention` if the third is an integer tensor or
    `indices` is given. On a GPU it runs on the current stream and can be captured in a graph.

    Args:
        schedule: "grid" (one worker a tile), "persistent" (a balanced list for each multiprocessor, or a
            few for each thread), "per_head" (balanced lists, repeated for each KV head) or "auto".
        out: An earlier plan for the same shapes and options, to plan again in its memory. The call's own
            output tensor is ignored.
    """
    earlier = out if isinstance(out, Plan) else None
    third = args[1] if len(args) > 1 else None
    if is_traced(q):
        from foveal import torch_operators

        return torch_operators.record_plan((q, *args), options, schedule, earlier)
    is_sparse = "indices" in options or (third is not None and _core.is_index_tensor(third))
    options.update(schedule=schedule, out=None if earlier else out)
    return make_plan("sparse_attention" if is_sparse else "attention", (q, *args), options, earlier)


def workspace_size(operation: _Operation, /, *args: Any, **kwargs: Any) -> int:
    """The bytes of scratch memory that `operation(*args, **kwargs)` needs. No tensor's values are read."""
    return _ask(operation, _OPERATIONS, args, kwargs)[0]


def kernel_name(operation: _Operation, /, *args: Any, **kwargs: Any) -> str:
    """Which of `foveal.kernels()` the call would take, or "none" if it has no queries or no keys."""
    return _ask(operation, _WITH_KERNEL_TABLE, args, kwargs)[1]
