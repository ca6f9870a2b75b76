"""Appending new keys and values to a cache, and the rotary embedding that goes with it, in one launch.

What can't be appended raises wherever Foveal checks contents, in compiled code too. Elsewhere finding out
would synchronise, so there the request stores nothing and its result is NaN.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal import _core
from foveal._tracing import is_traced
from foveal.compat._conventions import is_e4m3, refuse
from foveal.compat._flash_call import Call, with_contiguous_rows

_Arguments = dict[str, Any]


def append(call: Call, k_cache: Tensor | None, given: _Arguments, *, interleaved: bool) -> None:
    """Writes the new rows in `given`, lays the call's keys out, and gives it its new queries and lengths."""
    options, v_cache, read_keys = call.options, call.v, call.k
    assert v_cache is not None
    is_turned = given["rotary_cos"] is not None or given["rotary_sin"] is not None
    if is_turned and call.only_qv:
        raise ValueError("rotary_cos is given and only_qv is set; expected keys to rotate")
    refuse(f"{call.function} with rotary_cos", dynamic_causal=is_turned and call.is_causal is not None)
    arguments = {name: value for name, value in given.items() if value is not None}
    for name in ("k", "v", "rotary_cos", "rotary_sin"):
        if isinstance(rows := arguments.get(name), Tensor):
            is_wide_table = rows.dtype == torch.float64 and name.startswith("rotary")
            arguments[name] = with_contiguous_rows(rows.float() if is_wide_table else rows)
    arguments.update(
        {name: options[name] for name in ("cu_seqlens_q", "page_table", "cache_batch_idx")},
        q=with_contiguous_rows(call.q),
        query_type=_turned_type(call) if is_turned else None,
        rotary_interleaved=bool(interleaved),
        queries_advance=bool(options["causal"]) or options["window"] is not None or call.chunk > 0,
    )

    call.q = torch.empty_like(arguments["q"], dtype=arguments["query_type"])  # Stands in until the append.
    is_copied = call.lay_out_keys(is_cache=True, is_joined_later=True)
    attention = {"q": call.queries(), "k": call.k, "v": call.v, **options}
    if is_traced(call.q):
        results = _recorded(v_cache, k_cache, arguments, attention)
    else:
        _check(v_cache, k_cache, arguments, attention)
        results = _core.append((v_cache, k_cache), arguments)
    call.q, options["seqlens_k"], cache_rows = results
    if options["cache_batch_idx"] is not None:
        options["cache_batch_idx"] = cache_rows
    if is_copied:
        call.k[..., : v_cache.shape[-1]], call.k[..., v_cache.shape[-1] :] = v_cache, read_keys


def _turned_type(call: Call) -> torch.dtype:
    """Turned e4m3 queries would lose most of their bits in their own type."""
    if not is_e4m3(call.q):
        return call.q.dtype
    out = call.options["out"]
    return torch.float16 if isinstance(out, Tensor) and out.dtype == torch.float16 else torch.bfloat16


def _check(v_cache: Tensor, k_cache: Tensor | None, arguments: _Arguments, attention: _Arguments) -> None:
    """Raises what `foveal.attention` would after the append, before anything is written."""
    if _checks_contents(arguments["q"]):
        lengths = _core.append((v_cache, k_cache), arguments | {"is_trial": True})[1]
        foveal.plan(**attention | {"seqlens_k": lengths})  # Planning checks the lengths and the table.
    foveal.workspace_size(
        foveal.attention, **attention | {"seqlens_k": None, "key_count": _most_keys(attention)}
    )


def _most_keys(attention: _Arguments) -> int:
    table = attention.get("page_table")
    return int(attention["k"].shape[1] * (1 if table is None else table.shape[1]))


def _checks_contents(tensor: Tensor) -> bool:
    if not tensor.is_cuda:
        return True
    return os.environ.get("FOVEAL_CHECK") == "1" and not torch.cuda.is_current_stream_capturing()


# An operator takes its tensors as a list, and of the other arguments these.
_APPEND_NUMBERS = ("cache_seqlens", "query_type", "rotary_interleaved", "queries_advance")
_ATTENTION_NUMBERS = ("scale", "softcap", "causal", "window", "value_dim", "splits", "chunk", "tail_start")
_APPEND_SCHEMA = (
    "str names, Tensor[] tensors, SymInt? length, ScalarType? type, bool interleaved, bool advance"
)
_ATTENTION_SCHEMA = (
    "str others, Tensor[] rest, float? scale, float? softcap, bool causal, SymInt[]? window, "
    "SymInt? value_dim, SymInt? splits, SymInt? chunk, SymInt? tail_start"
)


def _flattened(arguments: _Arguments, numbers: tuple[str, ...]) -> tuple[Any, ...]:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    values = [None if name in tensors else arguments.get(name) for name in numbers]
    return " ".join(tensors), list(tensors.values()), *values


def _by_name(flat: tuple[Any, ...], numbers: tuple[str, ...]) -> _Arguments:
    names, tensors, *values = flat
    return dict(zip(numbers, values, strict=True)) | dict(zip(names.split(), tensors, strict=True))


def _recorded(v_cache: Tensor, k_cache: Tensor | None, arguments: _Arguments, attention: _Arguments) -> Any:
    """The check is an operator of its own, as one that both read and wrote a cache would get a copy of it."""
    flat = _flattened(arguments, _APPEND_NUMBERS)
    proof = _check_operator(v_cache, k_cache, *flat, *_flattened(attention, _ATTENTION_NUMBERS))
    return _append_operator(proof, v_cache, k_cache, *flat)


@torch.library.custom_op(
    "foveal_compat::check_append",
    mutates_args=(),
    schema=f"(Tensor v_cache, Tensor? k_cache, {_APPEND_SCHEMA}, {_ATTENTION_SCHEMA}) -> Tensor",
)
def _check_operator(v_cache: Tensor, k_cache: Tensor | None, *flat: Any) -> Tensor:
    """Its empty result keeps it in the graph, ahead of the append."""
    count = 2 + len(_APPEND_NUMBERS)
    _check(
        v_cache, k_cache, _by_name(flat[:count], _APPEND_NUMBERS), _by_name(flat[count:], _ATTENTION_NUMBERS)
    )
    return v_cache.new_empty(0)


@torch.library.custom_op(
    "foveal_compat::append",
    mutates_args=("v_cache", "k_cache"),
    schema=f"(Tensor proof, Tensor(a!) v_cache, Tensor(b!)? k_cache, {_APPEND_SCHEMA}) "
    "-> (Tensor, Tensor, Tensor)",
)
def _append_operator(_: Tensor, v_cache: Tensor, k_cache: Tensor | None, *flat: Any) -> Any:
    return _core.append((v_cache, k_cache), _by_name(flat, _APPEND_NUMBERS))


def _append_results(_: Tensor, __: Tensor, ___: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
    given = _by_name(flat, _APPEND_NUMBERS)
    q, offsets = given["q"], given.get("cu_seqlens_q")
    requests = q.shape[0] if offsets is None else offsets.shape[0] - 1
    lengths = q.new_empty(requests, dtype=torch.int32)
    return q.new_empty(q.shape, dtype=given["query_type"] or q.dtype), lengths, torch.empty_like(lengths)


_check_operator.register_fake(lambda v_cache, *_: v_cache.new_empty(0))
_append_operator.register_fake(_append_results)
