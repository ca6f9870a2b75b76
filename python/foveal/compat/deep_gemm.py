"""The indexer's scores through DeepGEMM 2.6's interface."""

from __future__ import annotations

import math

import torch
from torch import Tensor

import foveal
from foveal.compat._conventions import refuse, require_axes

__all__ = ["fp8_mqa_logits", "fp8_paged_mqa_logits", "get_num_sms", "get_paged_mqa_logits_metadata"]

_SCALE_BYTES = 4
_INDEX_FP8_WIDTH = 128


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Scores `q` `[T, H, D]` against `kv`, the pair of keys `[Tk, D]` and their scales `[Tk]`.

    Returns fp32 `[T, Tk]`, with -inf outside each query's range of keys whatever `clean_logits` is. With
    `max_seqlen_k`, a row has so many columns and begins at the query's first key.
    """
    del clean_logits
    require_axes("q", q, "tokens, heads, dim")
    keys, scales = kv
    require_axes("kv[0]", keys, "keys, dim")
    if max_seqlen_k < 0:
        raise ValueError(f"max_seqlen_k is {max_seqlen_k}; expected 0 or more")
    scores: Tensor = foveal.index_scores(
        q, keys, weights, k_scale=scales, starts=cu_seq_len_k_start, lengths=cu_seq_len_k_end
    )
    if max_seqlen_k == 0:
        return scores
    if keys.shape[0] == 0:
        return _with_width(scores, max_seqlen_k)
    columns = cu_seq_len_k_start[:, None].long() + torch.arange(max_seqlen_k, device=q.device)
    shifted = scores.gather(1, columns.clamp(0, keys.shape[0] - 1))
    return shifted.masked_fill_((columns < 0) | (columns >= keys.shape[0]), -math.inf)


def get_num_sms() -> int:
    """The multiprocessors of the current GPU, or the CPU's threads where there is none."""
    if not torch.cuda.is_available():
        return torch.get_num_threads()
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros in the shape of DeepGEMM's schedule, which engines copy into buffers. Foveal needs none."""
    del block_kv
    refuse("get_paged_mqa_logits_metadata", indices=indices is not None)
    return torch.zeros(num_sms + 1, 2, dtype=torch.int32, device=context_lens.device)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Scores `q` `[B, n, H, D]`, with `weights` `[B * n, H]`, against bytes `[pages, page, 1, D + 4]`.

    `context_lens` is `[B, n]`, the keys that each query sees, or `[B]` for causal queries at a request's end.
    Returns fp32 `[B * n, max_context_len]`, with -inf for unseen keys whatever `clean_logits` is.
    """
    del schedule_meta, clean_logits
    refuse("fp8_paged_mqa_logits", indices=indices is not None)
    require_axes("q", q, "batch, queries, heads, dim")
    require_axes("kv_cache", kv_cache, "pages, page, 1, bytes")
    require_axes("block_table", block_table, "batch, pages")
    requests, queries, heads, dim = q.shape
    if weights.shape != (requests * queries, heads):
        raise ValueError(f"weights has shape {list(weights.shape)}; expected [{requests * queries}, {heads}]")
    if kv_cache.element_size() != 1 or kv_cache.shape[-1] != dim + _SCALE_BYTES:
        raise ValueError(
            f"kv_cache has rows of {kv_cache.shape[-1]} {kv_cache.dtype}; expected {dim + _SCALE_BYTES} bytes"
        )
    if max_context_len < 0:
        raise ValueError(f"max_context_len is {max_context_len}; expected 0 or more")

    lengths = context_lens if context_lens.ndim == 2 else None
    if lengths is not None:
        context_lens = lengths[:, 0] if lengths.shape[1] == 1 else lengths.amax(1)
    keys, scales = (kv_cache, None) if dim == _INDEX_FP8_WIDTH else _codes_and_scales(kv_cache)
    scores = foveal.index_scores(
        q,
        keys,
        weights.view(requests, queries, heads),
        seqlens_k=context_lens,
        page_table=block_table[:, : -(-max_context_len // kv_cache.shape[1])],
        lengths=lengths,
        k_scale=scales,
        kv_format="index_fp8" if scales is None else None,
    )
    return _with_width(scores.flatten(0, 1), max_context_len)


def _codes_and_scales(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the two parts of each page, for the widths that have no packed format."""
    pages, page, _, row_bytes = cache.shape
    dim = row_bytes - _SCALE_BYTES
    flat = cache.view(pages, page * row_bytes)
    codes = flat[:, : page * dim].view(torch.float8_e4m3fn).view(pages, page, dim)
    return codes, flat[:, page * dim :].view(torch.float32)


def _with_width(scores: Tensor, width: int) -> Tensor:
    missing = width - scores.shape[1]
    return (
        torch.nn.functional.pad(scores, (0, missing), value=-math.inf) if missing > 0 else scores[:, :width]
    )
