"""FlashAttention 2's forward interface, with the keywords that vLLM and SGLang add to it.

Arguments that may stand by position are FlashAttention 2's, in its order. The attention functions also take:

- `qv` or `q_v`: a second query, whose product with the values adds to the scores (latent attention);
- `only_qv`: there is no other product, and the first query and the keys may be None;
- `sinks` or `s_aux`: one logit a head, which `lse` includes;
- `q_descale`, `k_descale`, `v_descale`: `[B, Hkv]`, each applied where its tensor is e4m3;
- `attention_chunk`: a query sees only its own chunk of so many keys;
- `dynamic_causal`: `[B]`, a flag for each request in place of `causal`;
- `fa_version` or `ver`: whose conventions the results follow;
- `out`.

`lse` is `[B, H, Sq]`, or `[H, T]` for ragged queries. For a row that sees nothing it is +inf, and from
version 3 on -inf.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal.compat._append import append
from foveal.compat._conventions import require_axes
from foveal.compat._flash_call import Call, begin_step, either, refuse_unknown

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_PADDED = "batch, queries, heads, dim"
_RAGGED = "tokens, heads, dim"
_CACHE = "batch or pages, keys, heads, dim"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    **keywords: Any,
) -> Any:
    """Attention of `q` `[B, Sq, H, D]` over `k` and `v` `[B, Sk, Hkv, D]`.

    Returns `out`; `(out, lse)` with `return_softmax_lse`. `return_attn_probs` gives that pair too, to which
    version 2 adds an empty tensor.
    """
    del deterministic  # Every call is.
    axes = _PADDED, "batch, keys, heads, dim"
    call = Call("flash_attn_func", {"q": q, "k": k, "v": v}, axes, keywords)
    call.set_scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    call.set_dropout(dropout_p, return_attn_probs)
    call.set_splits(num_splits)
    call.lay_out_keys(is_cache=False)
    return call.run(return_softmax_lse, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    **keywords: Any,
) -> Any:
    """Attention of ragged `q` `[T, H, D]` over ragged keys, or over pages with a table.

    Returns as `flash_attn_func` does. `num_splits=1` forbids splitting keys, and is batch-invariant; any
    other number leaves it to the planner, since engines pass an upper bound here. With `cp_world_size`, the
    keys are rank `cp_rank`'s share of `cp_tot_seqused_k` that were dealt one by one.
    """
    del max_seqlen_k, deterministic
    if cu_seqlens_q is not None:
        require_axes("cu_seqlens_q", cu_seqlens_q, "batch + 1")
        if cu_seqlens_k is None and seqused_k is None:
            raise ValueError("cu_seqlens_k and seqused_k are both None; expected one of them")
    table = either(block_table=block_table, page_table=page_table)
    if table is not None and seqused_k is not None:
        cu_seqlens_k = None

    axes = (
        _PADDED if cu_seqlens_q is None else _RAGGED,
        _CACHE if cu_seqlens_k is None or table is not None else "keys, heads, dim",
    )
    call = Call("flash_attn_varlen_func", {"q": q, "k": k, "v": v}, axes, keywords, cu_seqlens_q)
    call.set_scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    call.set_dropout(dropout_p, return_attn_probs)
    call.set_splits(1 if num_splits == 1 else None)
    call.options.update(
        cu_seqlens_k=cu_seqlens_k,
        seqlens_q=seqused_q,
        seqlens_k=seqused_k,
        page_table=table,
    )
    call.lay_out_keys(is_cache=seqused_k is not None or table is not None)
    if cp_world_size not in (1, None) or cp_rank:
        call.attend_to_shard(cp_world_size, cp_rank, cp_tot_seqused_k, max_seqlen_q)
    return call.run(return_softmax_lse, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    rotary_seqlens: Tensor | None = None,
    **keywords: Any,
) -> Any:
    """Writes `k` and `v`, if given, after each request's `cache_seqlens` keys, and attends to the cache.

    A cache is `[requests, Sk, Hkv, D]`, or `[pages, page, Hkv, D]` with a table. Rotary tables rotate `q` and
    `k` first. `cache_seqlens` counts a request's left padding, and is not advanced. A request whose
    `cache_seqlens` or `cache_batch_idx` is negative only pads the batch: it writes nothing and sees nothing.
    Returns `out`, or `(out, lse)` with `return_softmax_lse`.
    """
    del max_seqlen_q, max_seqlen_k
    axes = _PADDED if cu_seqlens_q is None else _RAGGED, _CACHE
    tensors: dict[str, Tensor | None] = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
    call = Call("flash_attn_with_kvcache", tensors, axes, keywords, cu_seqlens_q)
    call.set_scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    call.set_splits(num_splits)
    requests = call.requests
    is_appending = any(each is not None for each in (k, v, rotary_cos, rotary_sin))
    if is_appending and (v is None or cache_seqlens is None or (k is None and not call.only_qv)):
        raise ValueError("k, v or cache_seqlens is None; appending and rotary embedding expect all three")

    table = either(block_table=block_table, page_table=page_table)
    if table is not None:
        require_axes("page_table", table, "batch, pages")
    lengths = None if isinstance(cache_seqlens, (int, torch.SymInt)) else cache_seqlens
    call.require_one_a_request(
        cache_seqlens=lengths,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        rotary_seqlens=rotary_seqlens,
    )
    keys = None if k is None else k_cache  # Under `only_qv` they are written, but not read.
    if cache_batch_idx is None and table is None:
        call.k, call.v = (
            _first_requests(name, x, requests) for name, x in (("k_cache", call.k), ("v_cache", v_cache))
        )
        keys = None if keys is None else _first_requests("k_cache", keys, requests)
    elif cache_batch_idx is None and table is not None and table.shape[0] != requests:
        raise ValueError(f"page_table has shape {list(table.shape)}; expected {requests} rows, one a request")
    call.options.update(seqlens_k=lengths, page_table=table, cache_batch_idx=cache_batch_idx)
    if cache_leftpad is not None:
        call.skip_left_padding(cache_leftpad)

    if is_appending:
        new_rows = {"k": k, "v": v, "cu_seqlens_k_new": cu_seqlens_k_new, "cache_seqlens": cache_seqlens}
        rotary = {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "rotary_seqlens": rotary_seqlens}
        append(call, keys, new_rows | rotary, interleaved=rotary_interleaved)
        return call.run(return_softmax_lse)
    if lengths is None and cache_seqlens is not None:
        call.options["key_count"] = cache_seqlens
    elif lengths is None and table is not None:
        call.options["key_count"] = call.k.shape[1] * table.shape[1]
    call.lay_out_keys(is_cache=True)
    return call.run(return_softmax_lse)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **keywords: Any) -> Any:
    """`flash_attn_func`, with `qkv` `[B, S, 3, H, D]` in place of its first three arguments."""
    return flash_attn_func(*_unpacked("qkv", qkv, "batch, tokens, 3, heads, dim"), *args, **keywords)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **keywords: Any) -> Any:
    """`flash_attn_func`, with `kv` `[B, Sk, 2, Hkv, D]` in place of `k` and `v`."""
    return flash_attn_func(q, *_unpacked("kv", kv, "batch, keys, 2, heads, dim"), *args, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **keywords: Any
) -> Any:
    """`flash_attn_varlen_func` of `qkv` `[T, 3, H, D]`, whose queries and keys share their offsets."""
    q, k, v = _unpacked("qkv", qkv, "tokens, 3, heads, dim")
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **keywords)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **keywords: Any) -> Any:
    """`flash_attn_varlen_func`, with `kv` `[Tk, 2, Hkv, D]` in place of `k` and `v`."""
    return flash_attn_varlen_func(q, *_unpacked("kv", kv, "keys, 2, heads, dim"), *args, **keywords)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    return_lse: bool = True,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Joins `out_partial` `[S, ..., H, D]` by `lse_partial` `[S, ..., H]`. Returns `(out, lse)`."""
    refuse_unknown("flash_attn_combine", keywords)
    if out is None and out_dtype is not None:
        out = out_partial.new_empty(out_partial.shape[1:], dtype=out_dtype)
    elif out is not None and out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype}; expected out_dtype, {out_dtype}")
    parts = out_partial if out_partial.stride(-1) == 1 else out_partial.contiguous()
    result, lse = foveal.merge(
        parts, lse_partial if lse_partial.ndim <= 4 else lse_partial.contiguous(), out=out
    )
    return result, lse if return_lse else None


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int | None = None,
    num_heads_kv: int | None = None,
    headdim: int | None = None,
    cache_seqlens: Tensor | None = None,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    *,
    attention_chunk: int = 0,
    seqused_q: Tensor | None = None,
    has_softcap: bool = False,
    num_splits: int = 0,
    num_heads: int | None = None,
    num_heads_k: int | None = None,
    **keywords: Any,
) -> Tensor:
    """Zeros, for an engine to copy into its buffer and pass as `scheduler_metadata`.

    Calls that get the same tensor share the plan that the first of them makes, until this is called again.
    `num_heads` and `num_heads_k` are SGLang's names for the fourth and fifth arguments.
    """
    refuse_unknown("get_scheduler_metadata", keywords)
    lengths = require_axes("cache_seqlens", cache_seqlens, "batch")
    begin_step(lengths)
    return lengths.new_zeros(batch_size + 1, dtype=torch.int32)


def _unpacked(name: str, packed: Tensor, axes: str) -> tuple[Any, ...]:
    return require_axes(name, packed, axes).unbind(-3)


def _first_requests(name: str, cache: Tensor, requests: int) -> Tensor:
    if cache.shape[0] < requests:
        raise ValueError(f"{name} holds {cache.shape[0]} requests; expected at least {requests}")
    return cache if cache.shape[0] == requests else cache[:requests]
