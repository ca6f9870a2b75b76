"""FlashAttention's masks that Foveal takes as `key_ranges`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from foveal._torch_batches import token_places


def key_ranges(q: Tensor, k: Tensor, options: dict[str, Any], chunk: int, is_causal: Tensor | None) -> Tensor:
    """For `foveal.attention(q, k, **options)`. `is_causal` has a flag for each request."""
    q_offsets, k_offsets = options.get("cu_seqlens_q"), options.get("cu_seqlens_k")
    requests = q.shape[0] if q_offsets is None else q_offsets.shape[0] - 1
    for name, each in (
        ("seqused_q", options.get("seqlens_q")),
        ("seqused_k", options.get("seqlens_k")),
        ("dynamic_causal", is_causal),
    ):
        if each is not None and each.shape != (requests,):
            raise ValueError(f"{name} has shape {list(each.shape)}; expected [{requests}], one a request")
    if requests == 0:
        return q.new_zeros((*q.shape[:-2], 2), dtype=torch.int32)

    request, position, _ = token_places(q, q_offsets)
    queries = _counts(options.get("seqlens_q"), q_offsets, q.shape[1], request)
    keys = _counts(options.get("seqlens_k"), k_offsets, k.shape[1], request)
    position = position + (keys - queries)
    begin = position - position % chunk if chunk else torch.zeros_like(position)
    end = begin + (chunk or keys)
    if is_causal is not None:
        end = torch.where(is_causal[request] != 0, position + 1, end)
    return torch.stack([begin, end], dim=-1)


def _counts(used: Tensor | None, offsets: Tensor | None, padded: int, request: Tensor) -> Tensor | int:
    if used is not None:
        return used[request].clamp(min=0)
    return padded if offsets is None else offsets.diff()[request]
