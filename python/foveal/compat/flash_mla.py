"""FlashMLA's inference interface, with what vLLM's and SGLang's builds of it add."""

from __future__ import annotations

import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import foveal
from foveal._step_plans import StepPlans
from foveal._tracing import is_traced
from foveal.compat import _mla_formats
from foveal.compat._conventions import is_e4m3, refuse, require_axes

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]

# FlashMLA's schedule has a row for each part of the GPU. One row asks for batch invariance, and engines'
# buffers have room for no more rows than there are multiprocessors.
_SCHEDULE_SHAPE = (2, 8)
# A step's layers get the same `num_splits`, even where an engine wraps it anew for each.
_PLANS_BY_NUM_SPLITS = WeakIdKeyDictionary()


class FlashMLASchedMeta:
    """Keeps the plans that a step's first layers make for the later ones, while `have_initialized` holds."""

    def __init__(
        self,
        have_initialized: bool = False,
        config: object = None,
        tile_scheduler_metadata: Tensor | None = None,
        num_splits: Tensor | None = None,
    ) -> None:
        self.have_initialized = have_initialized
        self.config = config
        self.tile_scheduler_metadata = tile_scheduler_metadata
        self.num_splits = num_splits
        self._plans = StepPlans()


class _Schedule(FlashMLASchedMeta, Tensor):
    """Given lengths, `get_mla_metadata` returns an object to vLLM and a tensor to SGLang. This is both."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[FlashMLASchedMeta, Tensor | None]:
    """Returns `(tile_scheduler_metadata, num_splits)` for one step. No argument is needed.

    With `cache_seqlens`, both results are also tensors, which an engine may slice and copy.
    """
    del num_q_tokens_per_head_k, num_heads_k, num_heads_q, is_fp8_kvcache, topk
    if not isinstance(cache_seqlens, Tensor) or is_traced(cache_seqlens):
        return FlashMLASchedMeta(), None
    rows, num_splits = get_mla_decoding_metadata(cache_seqlens)
    schedule = rows.as_subclass(_Schedule)
    FlashMLASchedMeta.__init__(schedule)
    return schedule, num_splits


def get_mla_decoding_metadata(
    seqlens_k: Tensor,
    num_q_tokens_per_head_k: int | None = None,
    h_k: int | None = None,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Zeros in the form of FlashMLA's schedule and `num_splits`. The first call that gets them plans."""
    del num_q_tokens_per_head_k, h_k, h_q, is_fp8_kvcache, topk, use_legacy
    require_axes("cache_seqlens", seqlens_k, "batch")
    return (
        seqlens_k.new_zeros(_SCHEDULE_SHAPE, dtype=torch.int32),
        seqlens_k.new_zeros(seqlens_k.shape[0] + 1, dtype=torch.int32),
    )


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """vLLM's name for `get_mla_decoding_metadata`."""
    return get_mla_decoding_metadata(cache_seqlens, num_q_tokens_per_head_k, num_heads_k)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    kv_format: str | None = None,
    use_legacy: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decodes from a paged latent cache: over the slots in `indices`, or else over each request's keys.

    `q` is `[B, Sq, H, D]`, a cache is `[pages, page, Hkv, D or bytes]`, index lists are `[B, Sq, K]` and
    their lengths `[B]`. Without `kv_format`, a packed cache's format follows from its width: V4.1's rows are
    interleaved, or split by page with `use_legacy`. Returns `out`, and `lse` `[B, H, Sq]`, which is +inf for
    an empty row.
    """
    require_axes("q", q, "batch, queries, heads, dim")
    plans, has_one_part = _read_schedule(q, tile_scheduler_metadata, num_splits)
    cache, kv_format = _mla_formats.main_cache(
        k_cache, q, _mla_formats.named_format(kv_format, use_legacy), use_legacy
    )
    if is_fp8_kvcache and cache.element_size() != 1:
        raise TypeError(f"k_cache is {cache.dtype}; is_fp8_kvcache=True expects a one-byte type")
    options: dict[str, Any] = {
        "scale": softmax_scale,
        "value_dim": head_dim_v,
        "sink": attn_sink,
        "kv_format": kv_format,
        "batch_invariant": bool(enable_batch_invariant) or has_one_part,
        "heads_first": True,
        "empty_lse": math.inf,
        "out": out,
    }
    descale_q, descale_k = _one_element("descale_q", descale_q), _one_element("descale_k", descale_k)
    if kv_format is not None or not is_e4m3(cache):
        refuse("flash_mla_with_kvcache, except over a plain e4m3 cache", descale_k=descale_k is not None)
    if not is_e4m3(q) and (indices is not None or kv_format is not None or not is_e4m3(cache)):
        refuse("flash_mla_with_kvcache, except for e4m3 queries", descale_q=descale_q is not None)
    options["q_scale"] = descale_q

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
        options["k_scale"] = descale_k
        return plans.attention(
            q, cache, page_table=block_table, seqlens_k=cache_seqlens, causal=causal, **options
        )

    refuse("flash_mla_with_kvcache with indices", causal=causal)
    if extra_k_cache is not None:
        options["extra_kv"], options["extra_kv_format"] = _mla_formats.extra_cache(
            extra_k_cache, q, cache, kv_format, use_legacy
        )
    result, lse, _ = plans.sparse_attention(
        q,
        cache,
        indices,
        kv_scale=descale_k,
        lengths=_for_each_query("topk_length", topk_length, q),
        extra_indices=extra_indices_in_kvcache,
        extra_lengths=_for_each_query("extra_topk_length", extra_topk_length, q),
        **options,
    )
    return result, lse


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor,
    num_splits: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """vLLM's name for dense decoding from an e4m3 cache. The result of e4m3 queries is bf16."""
    return flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits,
        softmax_scale, causal, is_fp8_kvcache=True, descale_q=descale_q, descale_k=descale_k,
    )  # fmt: skip


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[Tensor, Any, Any]:
    """Sparse prefill of `q` `[T, H, D]` over `kv` `[N, 1, D]`, with `indices` `[T, 1, K]`.

    Returns `(out, max_logits, lse)`. For an empty row they are 0, -inf and +inf. `return_log2_lse=True` puts
    the last two in base 2, and False makes them None.
    """
    del use_legacy  # It chooses among kernels that read the same rows.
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
        empty_lse=math.inf,
        base="2" if return_log2_lse else "e",
        out=out,
    )
    return (result, max_logits, lse) if return_log2_lse is None or return_log2_lse else (result, None, None)


def _read_schedule(
    q: Tensor, metadata: FlashMLASchedMeta | Tensor, num_splits: Tensor | None
) -> tuple[StepPlans, bool]:
    """The step's plans, and whether the caller has given the whole batch to one part of the GPU."""
    if num_splits is not None and not isinstance(num_splits, Tensor):
        refuse("flash_mla_with_kvcache, except as get_mla_metadata() returns it", num_splits=True)
    if isinstance(metadata, FlashMLASchedMeta):
        rows, num_splits = metadata.tile_scheduler_metadata, metadata.num_splits
    elif isinstance(metadata, Tensor) and num_splits is not None:
        rows = metadata
    else:
        raise TypeError(
            f"tile_scheduler_metadata is a {type(metadata).__name__} and num_splits a "
            f"{type(num_splits).__name__}; expected the two results of get_mla_metadata()"
        )
    has_one_part = rows is not None and rows.shape[0] == 1
    if is_traced(q):
        return StepPlans(), has_one_part
    plans = None if num_splits is None else _PLANS_BY_NUM_SPLITS.setdefault(num_splits, StepPlans())
    if isinstance(metadata, FlashMLASchedMeta):
        if not metadata.have_initialized:
            metadata._plans.clear()
        metadata.have_initialized = True
        plans = plans or metadata._plans
    return cast("StepPlans", plans), has_one_part


def _one_element(name: str, scale: Tensor | None) -> Tensor | None:
    if scale is not None and (not isinstance(scale, Tensor) or scale.numel() != 1):
        raise ValueError(f"{name} is not a tensor of one element")
    return scale


def _for_each_query(name: str, lengths: Tensor | None, q: Tensor) -> Tensor | None:
    if lengths is None:
        return None
    if lengths.shape != q.shape[:1]:
        raise ValueError(f"{name} has shape {list(lengths.shape)}; expected [{q.shape[0]}], one a request")
    return lengths[:, None].expand(q.shape[:2])
