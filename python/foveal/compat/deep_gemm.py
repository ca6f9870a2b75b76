"""The indexer's scores through DeepGEMM's interface: `fp8_fp4_*` are 2.9's, and `fp8_*` 2.6's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import foveal
from foveal.compat._conventions import refuse, require_axes

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

_SCALE_BYTES = 4
_INDEX_FP8_WIDTH = 128


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None] | Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """`fp8_mqa_logits`, where `q` is `(values, None)`. Each row begins at its query's first key."""
    del schedule_meta
    if isinstance(max_seqlen_k, bool):
        raise TypeError(
            f"max_seqlen_k is {max_seqlen_k}; expected a number, as there is no clean_logits here"
        )
    values = _query_values("fp8_fp4_mqa_logits", q)
    return _flat_logits(values, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k, logits_dtype)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None] | Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits`, where `q` is `(values, None)`."""
    del schedule_meta
    values = _query_values("fp8_fp4_paged_mqa_logits", q)
    return _paged_logits(
        values, kv_cache, weights, context_lens, block_table, max_context_len, indices, logits_dtype
    )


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
    return _flat_logits(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k, torch.float32)


def get_num_sms() -> int:
    """The multiprocessors of the current GPU, or the CPU's threads where there is none."""
    if not torch.cuda.is_available():
        return torch.get_num_threads()
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros in the shape of DeepGEMM's schedule, which engines copy into buffers. Foveal needs none."""
    del block_kv, indices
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
    `indices`, `[B]`, only tells DeepGEMM which rows of `block_table` are alike.
    Returns fp32 `[B * n, max_context_len]`, with -inf for unseen keys whatever `clean_logits` is.
    """
    del schedule_meta, clean_logits
    return _paged_logits(
        q, kv_cache, weights, context_lens, block_table, max_context_len, indices, torch.float32
    )


def _flat_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    width: int,
    dtype: torch.dtype,
) -> Tensor:
    require_axes("q", q, "tokens, heads, dim")
    keys, scales = kv
    require_axes("kv[0]", keys, "keys, dim")
    if width < 0:
        raise ValueError(f"max_seqlen_k is {width}; expected 0 or more")
    ranges: dict[str, Any] = {"starts": starts, "lengths": ends, "from_starts": width > 0}
    return _scores(q, keys, weights, width or keys.shape[0], dtype, k_scale=scales, **ranges)


def _paged_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    max_context_len: int,
    indices: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    require_axes("q", q, "batch, queries, heads, dim")
    require_axes("kv_cache", kv_cache, "pages, page, 1, bytes")
    require_axes("block_table", block_table, "batch, pages")
    requests, queries, heads, dim = q.shape
    if indices is not None and not indices.shape == block_table.shape[:1] == (requests,):
        raise ValueError(
            f"indices has shape {list(indices.shape)} and block_table {list(block_table.shape)}; "
            f"expected {requests} rows in each, as in q"
        )
    if weights.shape != (requests * queries, heads):
        raise ValueError(f"weights has shape {list(weights.shape)}; expected [{requests * queries}, {heads}]")
    if kv_cache.element_size() != 1 or kv_cache.shape[-1] != dim + _SCALE_BYTES:
        raise ValueError(
            f"kv_cache has rows of {kv_cache.shape[-1]} {kv_cache.dtype}; expected {dim + _SCALE_BYTES} bytes"
        )
    if max_context_len < 0:
        raise ValueError(f"max_context_len is {max_context_len}; expected 0 or more")

    if context_lens.shape == (requests, queries) == (requests, 1):
        context_lens = context_lens[:, 0]  # The kernels find a request's length sooner than a query's.
    keys, scales = (kv_cache, None) if dim == _INDEX_FP8_WIDTH else _codes_and_scales(kv_cache)
    scores = _scores(
        q,
        keys,
        weights.view(requests, queries, heads),
        max_context_len,
        dtype,
        page_table=block_table[:, : -(-max_context_len // kv_cache.shape[1])],
        k_scale=scales,
        kv_format="index_fp8" if scales is None else None,
        **{"lengths" if context_lens.ndim == 2 else "seqlens_k": context_lens},
    )
    return scores.flatten(0, 1)


def _scores(
    q: Tensor, k: Tensor, weights: Tensor, columns: int, dtype: torch.dtype, **options: Any
) -> Tensor:
    if dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"logits_dtype is {dtype}; expected torch.float32 or torch.bfloat16")
    out = None if dtype == torch.float32 else q.new_empty((*q.shape[:-2], columns), dtype=dtype)
    return foveal.index_scores(q, k, weights, columns=columns, out=out, **options)


def _query_values(function: str, q: tuple[Tensor, Tensor | None] | Tensor) -> Tensor:
    values, scales = (q, None) if isinstance(q, Tensor) else q
    refuse(f"{function} with block scales (MXFP4 or MXFP8)", **{"q[1]": scales is not None})
    return values


def _codes_and_scales(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the two parts of each page, for the widths that have no packed format."""
    pages, page, _, row_bytes = cache.shape
    dim = row_bytes - _SCALE_BYTES
    flat = cache.view(pages, page * row_bytes)
    codes = flat[:, : page * dim].view(torch.float8_e4m3fn).view(pages, page, dim)
    return codes, flat[:, page * dim :].view(torch.float32)
