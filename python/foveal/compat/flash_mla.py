"""FlashMLA's inference interface, as of its last release for Hopper, with vLLM's `out=`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._tracing import is_traced
from foveal.compat._conventions import exported_lse, refuse, require_axes

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_FORMAT_OF_ROW_BYTES = {656: "v32_fp8", 584: "v4_fp8", 528: "v41_fp8", 288: "v41_fp4"}


class FlashMLASchedMeta:
    """Keeps the plan that the first call makes for the later layers of the step."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, foveal.Plan] = {}

    def _plan(self, *tensors: Tensor, **options: Any) -> foveal.Plan | None:
        if is_traced(tensors[0]):
            return None
        # The layers of one model may differ in the sizes and formats of their caches.
        key = tuple(
            (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value
            for value in (*tensors, *options.values())
        )
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = foveal.plan(*tensors, **options)
        return plan


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Returns `(tile_scheduler_metadata, num_splits)` for one step. The arguments are not needed."""
    del args, kwargs
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decodes from a paged latent cache: over the slots in `indices`, or else over each request's keys.

    `q` is `[B, Sq, H, D]`, a cache is `[pages, page, Hkv, D or bytes]`, index lists are `[B, Sq, K]` and
    their lengths `[B]`. Returns `out`, and `lse` `[B, H, Sq]`, which is +inf for an empty row.
    """
    refuse("flash_mla_with_kvcache", num_splits=num_splits is not None)
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        raise TypeError(
            f"tile_scheduler_metadata is a {type(tile_scheduler_metadata).__name__}; "
            "expected the first result of get_mla_metadata()"
        )
    require_axes("q", q, "batch, queries, heads, dim")
    cache, kv_format = _with_format("k_cache", k_cache, q)
    if is_fp8_kvcache and cache.element_size() != 1:
        raise TypeError(f"k_cache is {cache.dtype}; is_fp8_kvcache=True expects a one-byte type")
    options: dict[str, Any] = {
        "scale": softmax_scale,
        "value_dim": head_dim_v,
        "sink": attn_sink,
        "kv_format": kv_format,
    }

    if indices is None:
        refuse(
            "flash_mla_with_kvcache without indices",
            extra_k_cache=extra_k_cache is not None,
            extra_indices_in_kvcache=extra_indices_in_kvcache is not None,
            topk_length=topk_length is not None,
            extra_topk_length=extra_topk_length is not None,
        )
        if block_table is None or cache_seqlens is None:
            raise ValueError("block_table or cache_seqlens is None; expected both, since indices is None")
        options.update(page_table=block_table, seqlens_k=cache_seqlens, causal=causal)
        plan = tile_scheduler_metadata._plan(q, cache, **options)
        result, lse = foveal.attention(q, cache, plan=plan, out=out, **options)
        return result, exported_lse(lse.transpose(1, 2))

    refuse("flash_mla_with_kvcache with indices", causal=causal)
    extra_format = None
    if extra_k_cache is not None:
        extra_k_cache, extra_format = _with_format("extra_k_cache", extra_k_cache, q)
    options.update(
        lengths=_for_each_query("topk_length", topk_length, q),
        extra_kv=extra_k_cache,
        extra_kv_format=extra_format,
        extra_indices=extra_indices_in_kvcache,
        extra_lengths=_for_each_query("extra_topk_length", extra_topk_length, q),
    )
    plan = tile_scheduler_metadata._plan(q, cache, indices, **options)
    result, lse, _ = foveal.sparse_attention(q, cache, indices, plan=plan, out=out, **options)
    return result, exported_lse(lse.transpose(1, 2))


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill of `q` `[T, H, D]` over `kv` `[N, 1, D]`, with `indices` `[T, 1, K]`.

    Returns `(out, max_logits, lse)`. For an empty row they are 0, -inf and +inf.
    """
    require_axes("q", q, "tokens, heads, dim")
    require_axes("kv", kv, "rows, 1, dim")
    require_axes("indices", indices, "tokens, 1, topk")
    result, lse, max_logits = foveal.sparse_attention(
        q,
        kv[:, 0],
        indices[:, 0],
        lengths=topk_length,
        scale=sm_scale,
        value_dim=d_v,
        sink=attn_sink,
        out=out,
    )
    return result, max_logits, exported_lse(lse)


def _with_format(name: str, cache: Tensor, q: Tensor) -> tuple[Tensor, str | None]:
    require_axes(name, cache, "pages, page, heads, row")
    row = cache.shape[-1]
    if cache.element_size() != 1 or (cache.dtype == torch.float8_e4m3fn and row == q.shape[-1]):
        return cache, None
    if row not in _FORMAT_OF_ROW_BYTES:
        raise ValueError(f"{name} has rows of {row} bytes; expected one of {sorted(_FORMAT_OF_ROW_BYTES)}")
    return cache.view(torch.uint8) if cache.dtype == torch.int8 else cache, _FORMAT_OF_ROW_BYTES[row]


def _for_each_query(name: str, lengths: Tensor | None, q: Tensor) -> Tensor | None:
    if lengths is None:
        return None
    if lengths.shape != q.shape[:1]:
        raise ValueError(f"{name} has shape {list(lengths.shape)}; expected [{q.shape[0]}], one a request")
    return lengths[:, None].expand(q.shape[:2])
