"""Appending new keys and values to a cache, and the rotary embedding that goes with it.

What can't be appended raises wherever Foveal checks contents, in compiled code too. Elsewhere finding out
would synchronise, so there the request stores nothing and its result is NaN.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

import foveal
from foveal._torch_batches import paged_slots, token_places
from foveal._tracing import is_traced
from foveal.compat._conventions import refuse, require_axes, widened
from foveal.compat._flash_call import Call


class Rotary(NamedTuple):
    cos: Tensor  # [positions, pairs], like `sin`.
    sin: Tensor
    interleaved: bool
    first_positions: Tensor  # Of each request's new tokens.

    def check(self, dim: int) -> None:
        require_axes("rotary_cos", self.cos, "positions, pairs")
        if self.sin.shape != self.cos.shape:
            raise ValueError(f"rotary_sin has shape {list(self.sin.shape)}; expected {list(self.cos.shape)}")
        if 2 * self.cos.shape[1] > dim or self.cos.shape[0] == 0:
            raise ValueError(
                f"rotary_cos has shape {list(self.cos.shape)}; expected positions of at most {dim // 2} pairs"
            )

    def overruns(self, tokens: Tensor) -> Tensor:
        """Whether each request, with so many tokens to rotate, leaves the tables."""
        first = self.first_positions.long()
        is_outside = (tokens > 0) & ((first < 0) | (first + tokens > self.cos.shape[0]))
        return _reported(is_outside, "has new tokens at positions that rotary_cos lacks")

    def apply(self, rows: Tensor, cu_seqlens: Tensor | None, *, advances: bool = True) -> Tensor:
        """Rotates the start of each row. Without `advances`, a request's tokens share one position."""
        places = token_places(rows, cu_seqlens)
        position = self.first_positions[places.request].long()
        if advances:
            position = position + places.position
        known, pairs = self.cos.shape
        position = position.clamp(0, known - 1)  # The rows that this alters are never used.
        cos, sin = self.cos[position].float().unsqueeze(-2), self.sin[position].float().unsqueeze(-2)

        first = slice(0, 2 * pairs, 2) if self.interleaved else slice(0, pairs)
        second = slice(1, 2 * pairs, 2) if self.interleaved else slice(pairs, 2 * pairs)
        x, y = rows[..., first], rows[..., second]
        rotated = rows.clone()
        rotated[..., first] = x * cos - y * sin
        rotated[..., second] = x * sin + y * cos
        return rotated


def choose_requests(call: Call, chosen: Tensor) -> None:
    """`cache_batch_idx`. A request's part of an unpaged cache is one long page."""
    table, lengths = call.table_or_requests(), call.options["seqlens_k"]
    is_missing = (chosen >= table.shape[0]) & (lengths >= 0)
    call.spoilt = _reported(is_missing, "has a cache_batch_idx beyond the cache")
    is_live = (chosen >= 0) & ~call.spoilt
    call.options.update(
        page_table=table[chosen.clamp(0, table.shape[0] - 1)], seqlens_k=torch.where(is_live, lengths, -1)
    )


def prepare(
    call: Call, new_rows: dict[str, tuple[Tensor, Tensor]], offsets: Tensor | None, rotary: Rotary | None
) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    """Lengthens and rotates the call. Returns each cache with the rows to write to it, and their slots."""
    lengths, table = call.options["seqlens_k"].long(), call.table_or_requests()
    if offsets is not None and offsets.shape != (lengths.shape[0] + 1,):
        raise ValueError(
            f"cu_seqlens_k_new has shape {list(offsets.shape)}; expected [{lengths.shape[0] + 1}]"
        )
    first = new_rows.get("k", new_rows["v"])[1]
    require_axes("k", first, "batch, keys, heads, dim" if offsets is None else "tokens, heads, dim")
    tokens = (lengths.shape[0], first.shape[1]) if offsets is None else (first.shape[0],)
    for name, (cache, each) in new_rows.items():
        _check_new_rows(name, each, cache, tokens)
    rows = {name: widened(each) for name, (_, each) in new_rows.items()}

    is_live, page_size = lengths >= 0, call.k.shape[1]
    counts = _token_counts(first, offsets, is_live)
    is_full = lengths + counts > table.shape[1] * page_size
    spoilt = _reported(is_full, "outgrows the cache: cache_seqlens leaves no room for its new keys")
    if offsets is not None:
        spoilt = spoilt | _bad_offsets(offsets, first.shape[0])
    if rotary is not None:
        refuse(f"{call.function} with rotary_cos", dynamic_causal=call.is_causal is not None)
        call.widen_queries()
        rotary.check(min(call.q.shape[-1], first.shape[-1]))
        advances = bool(call.options["causal"]) or call.options["window"] is not None or call.chunk > 0
        queries = _token_counts(call.q, call.options["cu_seqlens_q"], is_live)
        spoilt = spoilt | rotary.overruns(
            torch.maximum(counts, queries if advances else queries.clamp(max=1))
        )
        rows["k"] = rotary.apply(rows["k"], offsets)
        call.q = rotary.apply(call.q, call.options["cu_seqlens_q"], advances=advances)

    counts = counts * ~spoilt
    call.options["seqlens_k"] = (lengths + counts) * ~spoilt
    call.spoilt = spoilt if call.spoilt is None else spoilt | call.spoilt
    slots = _new_slots(first, offsets, lengths, counts, table, page_size)
    return [(cache, rows[name]) for name, (cache, _) in new_rows.items()], slots


def _check_new_rows(name: str, rows: Tensor, cache: Tensor, tokens: tuple[int, ...]) -> None:
    expected = (*tokens, *cache.shape[2:])
    if rows.shape != expected:
        raise ValueError(f"{name} has shape {list(rows.shape)}; expected {list(expected)}")
    if rows.dtype != cache.dtype or rows.device != cache.device:
        raise TypeError(
            f"{name} is {rows.dtype} on {rows.device}; expected the cache's {cache.dtype} on {cache.device}"
        )
    if cache.stride(-1) != 1 and cache.shape[-1] > 1:
        raise ValueError(f"{name}_cache has a strided last axis; expected a contiguous one, to append to")


def _token_counts(rows: Tensor, cu_seqlens: Tensor | None, is_live: Tensor) -> Tensor:
    """How many of `rows` each request has. One that isn't live has none."""
    return is_live.long() * (rows.shape[1] if cu_seqlens is None else cu_seqlens.diff())


def _bad_offsets(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Whether each request's new tokens lie outside the tensors that should hold them."""
    first, end = cu_seqlens[:-1], cu_seqlens[1:]
    is_bad = (first < 0) | (end < first) | (end > tokens)
    return _reported(is_bad, "has offsets in cu_seqlens_k_new that decrease or leave k")


def _new_slots(
    rows: Tensor, cu_seqlens: Tensor | None, lengths: Tensor, counts: Tensor, table: Tensor, page_size: int
) -> Tensor:
    """The slots of `rows`, of which each request's first `counts` follow its `lengths` keys; else -1."""
    places = token_places(rows, cu_seqlens)
    slots = paged_slots(table, page_size, places.request, lengths[places.request] + places.position)
    is_stored = places.is_live & (places.position >= 0) & (places.position < counts[places.request])
    return torch.where(is_stored, slots, -1)


def write(writes: list[tuple[Tensor, Tensor]], slots: Tensor) -> None:
    rows = [(each if each.stride(-1) == 1 else each.contiguous()).flatten(0, -3) for _, each in writes]
    foveal.write_cache([cache for cache, _ in writes], rows, slots.flatten())


def _reported(is_bad: Tensor, fault: str) -> Tensor:
    """Returns `is_bad`, `[B]`, after raising for the first such request if contents are checked."""
    if is_traced(is_bad):
        return _report_operator(is_bad, fault)  # type: ignore[no-any-return]
    if _checks_contents(is_bad) and is_bad.any():
        raise ValueError(f"request {int(is_bad.nonzero()[0])} {fault}")
    return is_bad


def after_checking(slots: Tensor, **arguments: Any) -> Tensor:
    """Returns `slots`, after raising what `foveal.attention(**arguments)` would once they were written."""
    if not is_traced(slots):
        foveal.workspace_size(foveal.attention, **arguments)
        if _checks_contents(slots):  # Planning checks the lengths and the table too.
            foveal.plan(**arguments)
        return slots
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    numbers = [arguments.get(name) for name in _CHECKED_NUMBERS]
    return _check_operator(slots, " ".join(tensors), list(tensors.values()), *numbers)  # type: ignore[no-any-return]


def _checks_contents(tensor: Tensor) -> bool:
    if not tensor.is_cuda:
        return True
    return os.environ.get("FOVEAL_CHECK") == "1" and not torch.cuda.is_current_stream_capturing()


# Compiled code keeps these two checks, ahead of the writes, because the slots are made from their results.


@torch.library.custom_op("foveal_compat::report", mutates_args=())
def _report_operator(is_bad: Tensor, fault: str) -> Tensor:
    return _reported(is_bad, fault).clone()


_CHECKED_NUMBERS = ("scale", "softcap", "causal", "window", "value_dim", "splits", "chunk")


@torch.library.custom_op("foveal_compat::check_attention", mutates_args=())
def _check_operator(
    slots: Tensor,
    names: str,
    tensors: list[Tensor],
    scale: float | None,
    softcap: float | None,
    causal: bool,
    window: list[int] | None,
    value_dim: int | None,
    splits: int | None,
    chunk: int | None,
) -> Tensor:
    values = scale, softcap, causal, window, value_dim, splits, chunk
    numbers = dict(zip(_CHECKED_NUMBERS, values, strict=True))
    return after_checking(slots, **dict(zip(names.split(), tensors, strict=True)), **numbers).clone()


_report_operator.register_fake(lambda is_bad, _: torch.empty_like(is_bad))
_check_operator.register_fake(lambda slots, *_: torch.empty_like(slots))
