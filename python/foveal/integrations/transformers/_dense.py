"""The attention function."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._torch_batches import dropout_seed, token_pages, token_places
from foveal.integrations.transformers._arguments import (
    OF_SOME_MODELS,
    autocast,
    forward_only,
    refuse,
    refuse_options,
    refuse_unknown,
)
from foveal.integrations.transformers._mask import Mask, Pattern, overlap


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, Sq, H, Dv]`, with no attention weights."""
    refuse_unknown(kwargs, OF_SOME_MODELS)
    if "read_index" in kwargs:  # In `generate_batch`, which makes no mask.
        if isinstance(attention_mask, Tensor) or position_bias is not None:
            refuse("a layer's own mask or bias in `generate_batch`; use `generate`")
        sliding_window = sliding_window or _configured_window(module)
    if query.shape[0] != key.shape[0]:  # Such as learnt queries, which "eager" broadcasts.
        requests = max(query.shape[0], key.shape[0])
        query, key, value = (each.expand(requests, -1, -1, -1) for each in (query, key, value))
    if isinstance(attention_mask, Mask) and not attention_mask.describes(query.shape[2], key.shape[2]):
        attention_mask = attention_mask.as_matrix()
    pattern, matrix = Pattern(), None
    if isinstance(attention_mask, Tensor):
        matrix = attention_mask
    else:
        # Models that choose keys make a matrix of their choice too.
        refuse_options(indices=indices, block_indices=block_indices)
        if attention_mask is not None:
            pattern = pattern_of(attention_mask, key.shape[2]).to(query.device)
        else:  # A layer that makes no mask, such as a vision encoder's.
            causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
            # A bidirectional layer means every key, whatever its window, as with "eager".
            window = (sliding_window - 1, 0) if causal and sliding_window is not None else None
            pattern = Pattern(causal, window, key.shape[2] - query.shape[2])

    options: dict[str, Any] = {"scale": scaling, "softcap": softcap}
    if dropout != 0:
        options |= {"dropout": dropout, "seed": dropout_seed(query.device)}
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if cu_seq_lens_q is None or cu_seq_lens_k is None or query.shape[0] != 1:
            refuse("`cu_seq_lens_q` or `cu_seq_lens_k`, except both for a batch of one")
        if attention_mask is None and position_bias is None:
            options |= {"cu_seqlens_q": cu_seq_lens_q, "cu_seqlens_k": cu_seq_lens_k}
        elif attention_mask is None and pattern.causal and query.shape[2] != key.shape[2]:
            refuse("`cu_seq_lens_q` together with a position bias and cached keys, but no mask")
        else:
            pattern = _within_documents(pattern, query, cu_seq_lens_q, cu_seq_lens_k)
    run = functools.partial(_attend, pattern, options)
    return forward_only(run, *autocast(query, key, value), matrix, position_bias, s_aux, sinks), None


def pattern_of(mask: object, keys: int) -> Pattern:
    if not isinstance(mask, Mask) or mask.matrix is not None:
        refuse(f"this layer's mask, a {type(mask).__name__}; pass a padding mask [batch, keys]")
    if mask.shape[3] != keys:
        refuse(f"a layer with {keys} keys under a mask made for {mask.shape[3]}")
    return mask.pattern


def _configured_window(module: Any) -> int | None:
    """Some layers leave their window to the mask."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


def _within_documents(pattern: Pattern, query: Tensor, q_offsets: Tensor, k_offsets: Tensor) -> Pattern:
    if pattern.columns is not None:
        refuse("`cu_seq_lens_q` together with padding between tokens")
    dropped = (q_offsets[-1] - query.shape[2]).clamp(min=0)  # Gemma 4's last layers keep the last queries.
    document = token_places(query[0].transpose(0, 1), q_offsets - dropped).request
    ranges = torch.stack([k_offsets[document], k_offsets[document + 1]], dim=-1)[None]
    return dataclasses.replace(pattern, ranges=overlap(ranges, pattern.ranges))


def _attend(
    pattern: Pattern,
    options: dict[str, Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    matrix: Tensor | None,
    bias: Tensor | None,
    head_sinks: Tensor | None,
    row_sinks: Tensor | None,
) -> Tensor:
    q = query.transpose(1, 2)
    # One page table serves both, so they must then be laid out alike. Cached tensors already are.
    k, v = (
        (rows if pattern.columns is None and rows.stride(-1) == 1 else rows.contiguous()).transpose(1, 2)
        for rows in (key, value)
    )
    (requests, queries), keys = q.shape[:2], k.shape[1]
    options = options | {"causal": pattern.causal, "window": pattern.window}
    if head_sinks is not None:
        options["sink"] = head_sinks.flatten()
    if "cu_seqlens_q" in options:
        out, lse = (each[None] for each in foveal.attention(q[0], k[0], v[0], **options))
    else:
        if pattern.ranges is not None:
            options["key_ranges"] = pattern.ranges.expand(requests, queries, 2)
        if pattern.columns is not None:
            pages = token_pages(k)
            k, v = pages.pages, token_pages(v).pages
            options["page_table"] = pages.table(pattern.columns.expand(requests, -1))
            options["seqlens_k"] = pattern.columns.new_full((requests,), keys)
        mask = _joined(pattern, matrix, bias, q, keys)
        out, lse = foveal.attention(q, k, v, q_offset=pattern.q_offset, mask=mask, **options)
    if row_sinks is not None:  # [B, H, Sq, 1]
        out = (out * torch.sigmoid(lse[..., None] - row_sinks.transpose(1, 2))).to(out.dtype)
    return out


def _joined(
    pattern: Pattern, matrix: Tensor | None, bias: Tensor | None, q: Tensor, keys: int
) -> Tensor | None:
    """Foveal's `mask`. The others broadcast to `[B, H, Sq, Sk]`, as they do when "eager" adds them."""
    if pattern.allowed is not None:
        matrix = pattern.allowed[:, None]
    if bias is not None and matrix is not None:
        matrix = torch.where(matrix, bias, -math.inf) if matrix.dtype == torch.bool else bias + matrix
    elif bias is not None:
        matrix = bias
    if matrix is None:
        return None
    requests, queries, heads = q.shape[:3]
    sizes = zip(reversed(matrix.shape), (keys, queries, heads, requests), strict=False)
    if matrix.ndim > 4 or any(size not in (1, full) for size, full in sizes):
        refuse(f"a mask or bias of {list(matrix.shape)} for scores of {[requests, heads, queries, keys]}")
    if matrix.dtype not in (torch.bool, torch.float32, q.dtype):
        matrix = matrix.float()
    matrix = matrix.expand(requests, matrix.shape[-3] if matrix.ndim > 2 else 1, queries, keys)
    if pattern.columns is not None:
        matrix = matrix.gather(3, pattern.columns[:, None, None].expand(matrix.shape))
    return matrix.transpose(1, 2)
