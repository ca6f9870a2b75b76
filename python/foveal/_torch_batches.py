"""Where a batch's tokens lie, worked out on the device so that nothing waits for a GPU."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor


class TokenPlaces(NamedTuple):
    """Three tensors with the shape of a batch's token axes."""

    request: Tensor
    position: Tensor  # Among the request's tokens in this batch.
    is_live: Tensor  # False for the ragged tokens that the offsets leave uncovered.


def token_places(rows: Tensor, cu_seqlens: Tensor | None) -> TokenPlaces:
    """Locates the tokens of `[B, S, H, D]`, or of `[T, H, D]`: one request unless there are offsets."""
    shape, device = rows.shape[:-2], rows.device
    token = torch.arange(shape[-1], device=device)
    if cu_seqlens is None:
        request = torch.arange(shape[0], device=device)[:, None] if len(shape) == 2 else token.new_zeros(())
        return TokenPlaces(
            request.expand(shape), token.expand(shape), torch.ones(shape, dtype=torch.bool, device=device)
        )
    offsets = cu_seqlens.long()
    request = torch.searchsorted(offsets[1:-1], token, right=True)
    return TokenPlaces(request, token - offsets[request], (token >= offsets[0]) & (token < offsets[-1]))


def spans_around(spans: Tensor, request: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    """The begin and the end of each ragged token's span, which is the token alone if it lies in none.

    `spans` is `[spans, 3]`: a request, and the first and the last position of a span in it.
    """
    owner, first, last = spans[:, :, None].unbind(1)
    is_inside = (owner == request) & (first <= position) & (position <= last)
    return torch.where(is_inside, first, position).amin(0), torch.where(is_inside, last, position).amax(0) + 1


def paged_slots(page_table: Tensor, page_size: int, request: Tensor, position: Tensor) -> Tensor:
    """The cache slot of each position in its request, or -1 where that lies outside the table."""
    columns = page_table.shape[1]
    if columns == 0:
        return torch.full_like(position, -1)
    page = page_table[request, (position // page_size).clamp(0, columns - 1)].long()
    is_inside = (position >= 0) & (position < columns * page_size)
    return torch.where(is_inside, page * page_size + position % page_size, -1)


class TokenPages(NamedTuple):
    """Pages of one token, in which key j of request b is page b * request_step + j * key_step."""

    pages: Tensor
    request_step: int
    key_step: int

    def table(self, keys: Tensor, requests: Tensor | None = None) -> Tensor:
        """The page table that lists `keys` `[B, n]` of `requests` `[B, 1]`, by default of each in turn."""
        if requests is None:
            requests = torch.arange(keys.shape[0], dtype=keys.dtype, device=keys.device)[:, None]
        return requests * self.request_step + keys * self.key_step


def token_pages(cache: Tensor) -> TokenPages:
    """Views `[B, S, H, D]` as pages of one token, so that a page table can list any of its keys."""
    requests, keys = cache.shape[:2]
    key_stride = cache.stride(1) if keys > 1 else 0
    request_stride = cache.stride(0) if requests > 1 else 0
    if key_stride != 0 and request_stride % key_stride == 0:
        stride = key_stride  # The common case, spelled out for the symbolic sizes of `torch.compile`.
    else:
        stride = max(math.gcd(key_stride, request_stride), 1)
    request_step, key_step = request_stride // stride, key_stride // stride
    count = (requests - 1) * request_step + (keys - 1) * key_step + 1 if requests > 0 and keys > 0 else 0
    # With head-major memory, the pages between two requests straddle heads. No table lists them.
    pages = cache.as_strided((count, 1, *cache.shape[2:]), (stride, stride, *cache.stride()[2:]))
    return TokenPages(pages, request_step, key_step)


def dropout_seed(device: torch.device) -> Tensor:
    """Drawn on the device: it follows `torch.manual_seed`, and each replay of a graph has its own."""
    return torch.randint(2**62, (1,), device=device)
