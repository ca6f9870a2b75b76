"""FlashAttention 3's forward interface: `flash_attn`'s functions, with its order and conventions."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from foveal.compat import flash_attn
from foveal.compat.flash_attn import flash_attn_combine, get_scheduler_metadata

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_DESCALES = "q_descale k_descale v_descale"
_MASK = "window_size attention_chunk softcap"
_FUNC = (
    f"q k v softmax_scale causal qv {_DESCALES} {_MASK} num_splits pack_gqa deterministic sm_margin "
    "return_attn_probs"
)
_VARLEN = _FUNC.replace(
    "q k v", "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k"
)
_PACKED = f"softmax_scale causal {_DESCALES} {_MASK} deterministic num_heads_q sm_margin return_attn_probs"
_KVCACHE = (
    "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table "
    f"cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens {_DESCALES} softmax_scale causal {_MASK} "
    "rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse"
)


def flash_attn_func(*args: Any, **keywords: Any) -> Any:
    """`flash_attn_func(q, k, v, softmax_scale, causal, qv, ...)`. `num_splits` is 1 by default."""
    return flash_attn.flash_attn_func(**_by_name(_FUNC, args, keywords, num_splits=1))


def flash_attn_varlen_func(*args: Any, **keywords: Any) -> Any:
    """As `flash_attn_func`, with the offsets, the longest lengths and `seqused_*` after `v`."""
    return flash_attn.flash_attn_varlen_func(**_by_name(_VARLEN, args, keywords, num_splits=1))


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **keywords: Any) -> Any:
    """`flash_attn_qkvpacked_func(qkv, softmax_scale, causal, ...)`, of `[B, S, 3, H, D]`."""
    return flash_attn.flash_attn_qkvpacked_func(qkv, **_by_name(_PACKED, args, keywords))


def flash_attn_with_kvcache(*args: Any, **keywords: Any) -> Any:
    """`flash_attn_with_kvcache(q, k_cache, v_cache, k, v, qv, rotary_cos, ...)`."""
    return flash_attn.flash_attn_with_kvcache(**_by_name(_KVCACHE, args, keywords))


def _by_name(order: str, args: tuple[Any, ...], keywords: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    names = order.split()
    if len(args) > len(names):
        raise TypeError(f"got {len(args)} arguments by position; expected at most {len(names)}")
    for name in names[: len(args)]:
        if name in keywords:
            raise TypeError(f"{name} is given both by position and by name")
    version = {} if "ver" in keywords else {"fa_version": 3}
    return version | defaults | dict(zip(names, args, strict=False)) | keywords
