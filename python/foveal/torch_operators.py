"""Registers `torch.ops.foveal.*`, which `torch.compile` and `torch.export` record in place of Foveal's calls.

Tracing imports this module by itself. Import it by name before loading an exported program.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

import foveal
from foveal import _core
from foveal._plan import Plan, cuts_among, make_plan
from foveal._torch_schemas import Parameters, from_operator

__all__: list[str] = []

_LIBRARY = torch.library.Library("foveal", "DEF")
_LATENT_VALUE_DIM = 512
_FORMAT_WIDTHS = _core.format_widths()
_MEMORY = ("plan", "out", "workspace")  # Only the overload `into` takes these.
# Inductor's cache on disk outlives a release, and calls operators by position. So these come last, in order.
_ADDED_LATER = (
    "q_scale", "kv_scale", "seqlens_q", "key_ranges", "mask", "heads_first", "empty_lse", "lse_with_sink",
    "base", "q_tail", "chunk", "key_starts", "causal_flags", "total_keys", "rank", "ranks", "columns",
    "from_starts", "tail_start", "key_count", "cache_batch_idx",
)  # fmt: skip

_Function = Callable[..., Any]
_PARAMETERS: dict[str, Parameters] = {}
_SHAPES: dict[str, _Function] = {}


def _name_in(parameter: str) -> str:
    return parameter.split()[1].removesuffix("=None")


def _age(parameter: str) -> int:
    option = _name_in(parameter).removesuffix("_tensor")
    return _ADDED_LATER.index(option) if option in _ADDED_LATER else -1


def _define(name: str, parameters: list[str], results: int, run: _Function, fake: _Function) -> None:
    """`run` and `fake` take the operation's keywords."""
    parameters = sorted(parameters, key=_age)
    names = tuple(map(_name_in, parameters))
    returns = ", ".join(["Tensor"] * results)
    _LIBRARY.define(f"{name}({', '.join(parameters)}) -> ({returns})", tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, lambda *values: run(from_operator(names, values)), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"foveal::{name}", lambda *values: fake(from_operator(names, values)), lib=_LIBRARY
    )


def _operator(operation: _Function, results: int, writes: str = "") -> Callable[[_Function], _Function]:
    """Registers `operation`. The decorated function makes its results, empty, from the given arguments."""
    name, run = operation.__name__, getattr(_core, operation.__name__)
    parameters = _PARAMETERS[name] = Parameters(operation)
    plain = [
        parameters.declare(key, is_written=key == writes) for key in parameters.types if key not in _MEMORY
    ]
    required, options = plain[: len(parameters.required)], plain[len(parameters.required) :]

    def after_out(tensors: Any) -> Any:
        """An operator can't return what it was given."""
        return None if results == 1 else tensors[1] if results == 2 else tensors[1:]

    def register(shapes: _Function) -> _Function:
        _SHAPES[name] = shapes
        _define(name, plain, results, lambda given: run((), given), lambda given: shapes(**given))
        if "out" in parameters.types:
            out = parameters.declare("out", is_required=True, is_written=True)
            rest = [
                parameters.declare(key, is_written=key != "plan")
                for key in ("plan", "workspace")
                if key in parameters.types
            ]
            _define(
                f"{name}.into",
                [*required, out, *options, *rest],
                results - 1,
                lambda given: after_out(run((), given)),
                lambda given: after_out(shapes(**given)),
            )
        if "plan" in parameters.types:
            _define_planner(name, required, [*options, "str? schedule=None"])
        return shapes

    return register


def _define_planner(name: str, required: list[str], options: list[str]) -> None:
    def plan(given: dict[str, Any]) -> Tensor:
        # The memory's size is known only now, so the graph sees its first byte.
        memory: Tensor = make_plan(name, (), given, None)._memory
        return memory.resize_(1)

    def plan_again(given: dict[str, Any]) -> None:
        make_plan(name, (), given, given["plan"])

    _define(
        f"plan_{name}",
        [*required, *options],
        1,
        plan,
        lambda given: given["q"].new_empty(1, dtype=torch.uint8),
    )
    _define(
        f"plan_{name}.into", [*required, "Tensor(plan!) plan", *options], 0, plan_again, lambda given: None
    )


def record(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the operator of `foveal.<name>(*args, **kwargs)`."""
    if name == "write_cache":
        return _record_writes(_PARAMETERS[name].by_name(args, kwargs))
    arguments = _PARAMETERS[name].to_operator(args, kwargs)
    overloads = getattr(torch.ops.foveal, name)
    if not any(key in arguments for key in _MEMORY):
        return overloads.default(**arguments)
    if "out" not in arguments:
        results = _SHAPES[name](**arguments)
        arguments["out"] = results if isinstance(results, Tensor) else results[0]
    # By position: Dynamo would demand that a keyword named `out` be contiguous.
    out = arguments.pop("out")
    required = [arguments.pop(key) for key in _PARAMETERS[name].required]
    rest = overloads.into(*required, out, **arguments)
    return out if rest is None else (out, rest) if isinstance(rest, Tensor) else (out, *rest)


def _record_writes(given: dict[str, Any]) -> None:
    """A schema's lists hold no None but for tensors, so several caches have an overload of their own."""
    parameters, overloads = _PARAMETERS["write_cache"], torch.ops.foveal.write_cache
    is_several = isinstance(given.get("cache"), (list, tuple))
    count = len(given["cache"]) if is_several else 1
    lists = {name: value for name, value in given.items() if isinstance(value, (list, tuple))}
    if ("rows" in lists) != is_several or "slots" in lists:
        raise TypeError("rows or slots: expected a list of rows for a list of caches, and else tensors")
    for name, values in lists.items():
        if len(values) != count:
            raise ValueError(f"{name}: got a list of {len(values)}; expected {count}, one for each cache")
    writes = [
        parameters.to_operator((), given | {name: values[index] for name, values in lists.items()})
        for index in range(count)
    ]
    if count == 1:
        overloads.default(**writes[0])
        return
    overloads.several(
        [write["cache"] for write in writes],
        [write["rows"] for write in writes],
        given["slots"],
        [write.get("kv_format", "") for write in writes],
        ["scale" in write for write in writes],
        [float(write.get("scale", 1)) for write in writes],
        [write.get("scale_tensor") for write in writes],
    )


def _write_several(given: dict[str, Any]) -> None:
    scales = zip(given["has_number"], given["numbers"], given["tensors"], strict=True)
    options: dict[str, object] = {
        "kv_format": [name or None for name in given["kv_format"]],
        "scale": [number if has_number else tensor for has_number, number, tensor in scales],
    }
    _core.write_cache((given["cache"], given["rows"], given["slots"]), options)


def record_plan(args: tuple[Any, ...], options: dict[str, Any], schedule: str, earlier: Plan | None) -> Plan:
    third = args[2] if len(args) > 2 else None
    is_sparse = "indices" in options or (third is not None and not third.is_floating_point())
    name = "sparse_attention" if is_sparse else "attention"
    overloads = getattr(torch.ops.foveal, f"plan_{name}")
    arguments = _PARAMETERS[name].to_operator(args, options | {"plan": earlier, "workspace": None})
    if earlier is None:
        return Plan(overloads.default(**arguments, schedule=schedule), cuts_among(options))
    overloads.into(**arguments, schedule=schedule)
    return earlier


_pytree.register_pytree_node(  # So that a plan can be an input of an exported program.
    Plan,
    lambda plan: ([plan._memory], plan._cuts),
    lambda memory, cuts: Plan(next(iter(memory)), cuts),
    serialized_type_name="foveal.Plan",
    flatten_with_keys_fn=lambda plan: ([(_pytree.GetAttrKey("_memory"), plan._memory)], plan._cuts),
)


def _attention_results(
    q: Tensor,
    statistics: int,
    q_tail: Tensor | None = None,
    tail_start: int | None = None,
    value_dim: int | None = None,
    heads_first: bool = False,
    **_: Any,
) -> tuple[Tensor, ...]:
    key_dim = q.shape[-1] + (0 if q_tail is None or tail_start is not None else q_tail.shape[-1])
    width = min(key_dim, _LATENT_VALUE_DIM) if value_dim is None else value_dim
    rows = q.shape[:-1]
    out = q.new_empty((*rows, width), dtype=torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype)
    rows = q.transpose(-3, -2).shape[:-1] if heads_first else rows
    return (out, *(q.new_empty(rows, dtype=torch.float32) for _ in range(statistics)))


@_operator(foveal.sparse_attention, results=3)
def _sparse_attention(**given: Any) -> tuple[Tensor, ...]:
    return _attention_results(**given, statistics=2)


@_operator(foveal.attention, results=2)
def _attention(v: Tensor | None = None, value_dim: int | None = None, **given: Any) -> tuple[Tensor, ...]:
    return _attention_results(**given, value_dim=value_dim if v is None else v.shape[-1], statistics=1)


@_operator(foveal.merge, results=2)
def _merge(outs: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), outs.new_empty(outs.shape[1:-1], dtype=torch.float32)


@_operator(foveal.write_cache, results=0, writes="cache")
def _write_cache(**_: Any) -> None:
    return None


_define(
    "write_cache.several",
    [
        "Tensor(cache!)[] cache",
        "Tensor[] rows",
        "Tensor slots",
        "str[] kv_format",
        "bool[] has_number",
        "float[] numbers",
        "Tensor?[] tensors",
    ],
    0,
    _write_several,
    lambda given: None,
)


@_operator(foveal.read_cache, results=1)
def _read_cache(
    cache: Tensor, slots: Tensor, kv_format: str | None = None, dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    if kv_format is not None and kv_format not in _FORMAT_WIDTHS:
        raise ValueError(f"kv_format is {kv_format!r}; expected one of {list(_FORMAT_WIDTHS)}")
    width = cache.shape[-1] if kv_format is None else _FORMAT_WIDTHS[kv_format]
    dtype = dtype or (cache.dtype if cache.element_size() > 1 else torch.bfloat16)
    return cache.new_empty((*slots.shape, *cache.shape[2:-1], width), dtype=dtype)


@_operator(foveal.index_scores, results=1)
def _index_scores(
    q: Tensor, k: Tensor, page_table: Tensor | None = None, columns: int | None = None, **_: Any
) -> Tensor:
    keys = k.shape[min(k.ndim - 2, 1)] * (1 if page_table is None else page_table.shape[1])
    return q.new_empty((*q.shape[:-2], keys if columns is None else columns), dtype=torch.float32)


@_operator(foveal.top_k, results=1)
def _top_k(scores: Tensor, count: int, **_: Any) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], count), dtype=torch.int32)


@_operator(foveal.select_tokens, results=1)
def _select_tokens(q: Tensor, count: int, **_: Any) -> Tensor:
    return q.new_empty((*q.shape[:-2], count), dtype=torch.int32)
