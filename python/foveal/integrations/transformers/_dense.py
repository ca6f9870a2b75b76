"""The attention function."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._torch_batches import dropout_seed, token_pages
from foveal.integrations.transformers._arguments import OF_SOME_MODELS, autocast, forward_only, refuse_unknown
from foveal.integrations.transformers._mask import Mask, checked_mask


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, Sq, H, Dv]`, with no attention weights."""
    refuse_unknown(kwargs, OF_SOME_MODELS)
    if attention_mask is None:  # A layer that makes no mask, such as a vision encoder's.
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        window = None if sliding_window is None else (sliding_window - 1,) * 2
        attention_mask = Mask(key.shape[2], causal, window)
    mask = checked_mask(attention_mask, key.shape[2])
    run = functools.partial(_attend, mask, scaling, softcap, dropout)
    return forward_only(run, *autocast(query, key, value), s_aux), None


def _attend(
    mask: Mask,
    scaling: float | None,
    softcap: float | None,
    dropout: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sink: Tensor | None,
) -> Tensor:
    page_table = None
    if mask.columns is None:
        k, v = key.transpose(1, 2), value.transpose(1, 2)
    else:
        # One table serves both, so they must be laid out alike. Cached tensors already are.
        keys = token_pages(key.contiguous().transpose(1, 2))
        k, v = keys.pages, token_pages(value.contiguous().transpose(1, 2)).pages
        page_table = keys.table(mask.columns)

    out, _ = foveal.attention(
        query.transpose(1, 2),
        k,
        v,
        seqlens_k=mask.lengths,
        page_table=page_table,
        q_offset=mask.q_offset,
        scale=scaling,
        causal=mask.causal,
        window=mask.window,
        softcap=softcap,
        sink=None if sink is None else sink.float(),
        dropout=dropout,
        seed=dropout_seed(query.device) if dropout != 0 else 0,
    )
    return out
