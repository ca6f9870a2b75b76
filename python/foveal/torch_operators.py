"""Registers `torch.ops.foveal.*`, which `torch.compile` and `torch.export` record in place of Foveal's calls.

Tracing imports this module by itself. Import it by name before loading an exported program.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import foveal

__all__: list[str] = []

_LIBRARY = torch.library.Library("foveal", "DEF")
_TRACED: dict[str, Callable[..., Any]] = {}  # What `_tracing` calls, by the operation's name.

# A schema has no unions, so an option that is a number or a tensor takes two arguments.
_AS_TENSOR = "_tensor"
_LATENT_VALUE_DIM = 512
_FORMAT_WIDTHS = {"v32_fp8": 576, "v4_fp8": 512, "v41_fp8": 512, "v41_fp4": 512, "index_fp8": 128}

_Shapes = Callable[..., Any]


def _operator(
    operation: Callable[..., Any], required: str, optional: str, results: str
) -> Callable[[_Shapes], _Shapes]:
    """Registers `operation`. The decorated function makes empty results from the given arguments."""
    name, eager = operation.__name__, inspect.unwrap(operation)
    parameters = required.split(", ")
    for option in optional.split(", "):
        kind, option_name = option.split()
        parameters.append(f"{kind.removesuffix('|Tensor')}? {option_name}=None")
        if kind.endswith("|Tensor"):
            parameters.append(f"Tensor? {option_name}{_AS_TENSOR}=None")
    names = tuple(parameter.split()[1].removesuffix("=None") for parameter in parameters)

    def given(args: tuple[Any, ...]) -> dict[str, Any]:
        pairs = zip(names, args, strict=False)
        return {key.removesuffix(_AS_TENSOR): value for key, value in pairs if value is not None}

    def register(shapes: _Shapes) -> _Shapes:
        _LIBRARY.define(f"{name}({', '.join(parameters)}) -> {results}", tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, lambda *args: eager(**given(args)), "CompositeExplicitAutograd")
        torch.library.register_fake(f"foveal::{name}", lambda *args: shapes(**given(args)), lib=_LIBRARY)
        _TRACED[name] = functools.partial(_record, name, names)
        return shapes

    return register


def _record(
    name: str, names: tuple[str, ...], /, *args: Any, out: Tensor | None = None, **kwargs: Any
) -> Any:
    """A graph owns its memory and holds no `Plan`: each call plans for itself, and `out` gets a copy."""
    arguments = {names[index]: value for index, value in enumerate(args)}
    for key, value in kwargs.items():
        if key not in ("plan", "workspace"):
            arguments[
                key + _AS_TENSOR if isinstance(value, Tensor) and key + _AS_TENSOR in names else key
            ] = value
    for key, value in arguments.items():
        if key not in names:
            raise TypeError(f"{name} has no argument {key}")
        if key in ("outs", "lses", "sums") and isinstance(value, (list, tuple)):
            value = arguments[key] = torch.stack(value)
        elif key == "window" and value is not None:
            arguments[key] = [-1 if side is None else side for side in value]
        elif key == "dtype" and isinstance(value, str):
            arguments[key] = getattr(torch, value)
        elif key == "seed" and value >= 2**63:  # A schema's integers are signed.
            arguments[key] = value % 2**64 - 2**64
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{key} needs a gradient; expected torch.no_grad(), as there is no backward pass"
            )
    if out is not None and name == "read_cache" and arguments.get("dtype") is None:
        arguments["dtype"] = out.dtype
    if out is not None and name == "merge" and out.dtype != arguments["outs"].dtype:
        arguments["outs"] = arguments["outs"].float()  # So that the result is rounded once.

    results = getattr(torch.ops.foveal, name)(**arguments)
    if out is None:
        return results
    first = results if isinstance(results, Tensor) else results[0]
    if out.shape != first.shape or (out.dtype != first.dtype and name != "merge"):
        raise ValueError(f"out is {out.dtype} {list(out.shape)}; expected {first.dtype} {list(first.shape)}")
    out.copy_(first)
    return out if isinstance(results, Tensor) else (out, *results[1:])


def _no_plan(*args: Any, out: object = None, **kwargs: Any) -> None:
    del args, kwargs
    if out is not None:
        raise ValueError("out is a plan; expected None, as a traced function cannot renew one")


_TRACED["plan"] = _no_plan


def _attention_results(q: Tensor, value_dim: int | None, statistics: int) -> tuple[Tensor, ...]:
    width = torch.sym_min(q.shape[-1], _LATENT_VALUE_DIM) if value_dim is None else value_dim
    rows = q.shape[:-1]
    return (q.new_empty((*rows, width)), *(q.new_empty(rows, dtype=torch.float32) for _ in range(statistics)))


@_operator(
    foveal.sparse_attention,
    "Tensor q, Tensor kv, Tensor indices",
    "Tensor lengths, float scale, SymInt value_dim, Tensor sink, str kv_format, Tensor extra_kv, "
    "Tensor extra_indices, Tensor extra_lengths, str extra_kv_format, SymInt splits, bool batch_invariant",
    "(Tensor, Tensor, Tensor)",
)
def _sparse_attention(q: Tensor, value_dim: int | None = None, **_: Any) -> tuple[Tensor, ...]:
    return _attention_results(q, value_dim, statistics=2)


@_operator(
    foveal.attention,
    "Tensor q, Tensor k",
    "Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor seqlens_k, Tensor page_table, "
    "SymInt|Tensor q_offset, float scale, bool causal, SymInt[] window, float softcap, Tensor alibi_slopes, "
    "Tensor sink, float dropout, SymInt|Tensor seed, SymInt value_dim, str kv_format, float|Tensor k_scale, "
    "float|Tensor v_scale, SymInt splits, SymInt split_size, bool batch_invariant",
    "(Tensor, Tensor)",
)
def _attention(
    q: Tensor, v: Tensor | None = None, value_dim: int | None = None, **_: Any
) -> tuple[Tensor, ...]:
    return _attention_results(q, value_dim if v is None else v.shape[-1], statistics=1)


@_operator(foveal.merge, "Tensor outs, Tensor lses", "Tensor sums, Tensor sink, str base", "(Tensor, Tensor)")
def _merge(outs: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), outs.new_empty(outs.shape[1:-1], dtype=torch.float32)


@_operator(
    foveal.write_cache,
    "Tensor(a!) cache, Tensor rows, Tensor slots",
    "str kv_format, float|Tensor scale",
    "()",
)
def _write_cache(**_: Any) -> None:
    return None


@_operator(
    foveal.read_cache,
    "Tensor cache, Tensor slots",
    "str kv_format, float|Tensor scale, ScalarType dtype",
    "Tensor",
)
def _read_cache(
    cache: Tensor, slots: Tensor, kv_format: str | None = None, dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    if kv_format is not None and kv_format not in _FORMAT_WIDTHS:
        raise ValueError(f"kv_format is {kv_format!r}; expected one of {list(_FORMAT_WIDTHS)}")
    width = cache.shape[-1] if kv_format is None else _FORMAT_WIDTHS[kv_format]
    dtype = dtype or (cache.dtype if cache.element_size() > 1 else torch.bfloat16)
    return cache.new_empty((*slots.shape, *cache.shape[2:-1], width), dtype=dtype)


_INDEX_OPTIONS = (
    "Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor seqlens_k, Tensor page_table, Tensor starts, "
    "Tensor lengths, float|Tensor k_scale, str kv_format"
)


@_operator(foveal.index_scores, "Tensor q, Tensor k, Tensor weights", _INDEX_OPTIONS, "Tensor")
def _index_scores(q: Tensor, k: Tensor, page_table: Tensor | None = None, **_: Any) -> Tensor:
    keys = k.shape[min(k.ndim - 2, 1)] * (1 if page_table is None else page_table.shape[1])
    return q.new_empty((*q.shape[:-2], keys), dtype=torch.float32)


@_operator(foveal.top_k, "Tensor scores, SymInt count", "Tensor lengths", "Tensor")
def _top_k(scores: Tensor, count: int, **_: Any) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], count), dtype=torch.int32)


@_operator(
    foveal.select_tokens,
    "Tensor q, Tensor k, Tensor weights, SymInt count",
    f"{_INDEX_OPTIONS}, bool slots",
    "Tensor",
)
def _select_tokens(q: Tensor, count: int, **_: Any) -> Tensor:
    return q.new_empty((*q.shape[:-2], count), dtype=torch.int32)
