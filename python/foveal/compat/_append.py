"""Appending new keys and values to a cache, and the rotary embedding that goes with it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

import foveal
from foveal._torch_batches import paged_slots, token_places
from foveal._tracing import is_traced
from foveal.compat._conventions import require_axes


class Rotary(NamedTuple):
    cos: Tensor  # [positions, pairs], like `sin`.
    sin: Tensor
    interleaved: bool
    first_positions: Tensor  # Of each request's new tokens.

    def check(self, dim: int) -> None:
        require_axes("rotary_cos", self.cos, "positions, pairs")
        if self.sin.shape != self.cos.shape:
            raise ValueError(f"rotary_sin has shape {list(self.sin.shape)}; expected {list(self.cos.shape)}")
        if 2 * self.cos.shape[1] > dim:
            raise ValueError(f"rotary_cos has {self.cos.shape[1]} pairs; expected at most {dim // 2}")

    def apply(self, rows: Tensor, cu_seqlens: Tensor | None, *, advances: bool = True) -> Tensor:
        """Rotates the start of each row. Without `advances`, a request's tokens share one position."""
        places = token_places(rows, cu_seqlens)
        position = self.first_positions[places.request].long()
        if advances:
            position = position + places.position
        known, pairs = self.cos.shape
        _check_on_cpu(position * places.is_live, known - 1, "rotary_cos ends at position")
        position = position.clamp(0, known - 1)
        cos, sin = self.cos[position].float().unsqueeze(-2), self.sin[position].float().unsqueeze(-2)

        first = slice(0, 2 * pairs, 2) if self.interleaved else slice(0, pairs)
        second = slice(1, 2 * pairs, 2) if self.interleaved else slice(pairs, 2 * pairs)
        x, y = rows[..., first], rows[..., second]
        rotated = rows.clone()
        rotated[..., first] = x * cos - y * sin
        rotated[..., second] = x * sin + y * cos
        return rotated


def check_new_rows(name: str, rows: Tensor, cache: Tensor, tokens: tuple[int, ...]) -> None:
    expected = (*tokens, *cache.shape[2:])
    if rows.shape != expected:
        raise ValueError(f"{name} has shape {list(rows.shape)}; expected {list(expected)}")
    if rows.dtype != cache.dtype or rows.device != cache.device:
        raise TypeError(
            f"{name} is {rows.dtype} on {rows.device}; expected the cache's {cache.dtype} on {cache.device}"
        )


def new_slots(
    rows: Tensor, cu_seqlens: Tensor | None, lengths: Tensor, page_table: Tensor, page_size: int
) -> tuple[Tensor, Tensor]:
    """The slots of `rows`, which follow each request's `lengths` keys, and the lengths with them."""
    places = token_places(rows, cu_seqlens)
    lengths = lengths.clamp(min=0)
    slots = paged_slots(page_table, page_size, places.request, lengths[places.request] + places.position)
    lengths = lengths + (rows.shape[1] if cu_seqlens is None else cu_seqlens.diff())
    _check_on_cpu(lengths, page_table.shape[1] * page_size, "k_cache holds a request of length")
    return torch.where(places.is_live, slots, -1), lengths


def write(cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    rows = rows if rows.stride(-1) == 1 else rows.contiguous()
    foveal.write_cache(cache, rows.flatten(0, -3), slots.flatten())


def _check_on_cpu(values: Tensor, limit: int, what: str) -> None:
    """On a GPU this would synchronise. There a request that overruns is spoilt, and nothing else."""
    if not is_traced(values) and values.is_cpu and values.numel() > 0 and (most := int(values.max())) > limit:
        raise ValueError(f"{what} {limit}; cache_seqlens and the new tokens need {most}")
