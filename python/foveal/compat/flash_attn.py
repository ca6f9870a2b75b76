"""FlashAttention 2's forward interface, with the keywords that vLLM and SGLang add to it.

Arguments that may stand by position are FlashAttention 2's, in its order. All three functions also take:

- `qv` or `q_v`: a second query, whose product with the values adds to the scores (latent attention);
- `sinks` or `s_aux`: one logit a head, which `lse` includes;
- `q_descale`, `k_descale`, `v_descale`: `[B, Hkv]`, each applied where its tensor is e4m3;
- `out`.

`lse` is `[B, H, Sq]`, or `[H, T]` for ragged queries, and +inf for a row that sees nothing.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._torch_batches import dropout_seed, token_pages
from foveal._tracing import is_traced
from foveal.compat import _append
from foveal.compat._conventions import UnsupportedArgumentError, exported_lse, refuse, require_axes

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

# These steer FlashAttention's kernels and leave its result alone.
_HINTS = frozenset({"fa_version", "ver", "scheduler_metadata", "pack_gqa", "sm_margin"})
# Features that Foveal lacks, with the value that switches each off. Any other keyword must be None.
_SWITCHED_OFF = {"attention_chunk": 0, "cp_world_size": 1, "cp_rank": 0, "only_qv": False}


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

    Returns `out`; `(out, lse)` with `return_softmax_lse`; `(out, lse, empty)` with `return_attn_probs`.
    """
    del deterministic  # Every call is.
    require_axes("q", q, "batch, queries, heads, dim")
    require_axes("k", k, "batch, keys, heads, dim")
    require_axes("v", v, "batch, keys, heads, dim")
    call = _Call("flash_attn_func", q, k, v, keywords)
    call.set_scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    call.set_dropout(dropout_p, return_attn_probs)
    call.options["splits"] = _positive_or_none(num_splits)
    call.absorb_qv(is_cache=False)
    return call.run(return_softmax_lse, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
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
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    **keywords: Any,
) -> Any:
    """Attention of ragged `q` `[T, H, D]` over ragged keys, or over pages with a table.

    Returns as `flash_attn_func` does. `num_splits=1` forbids splitting keys; any other number leaves it to
    the planner, since engines pass an upper bound here.
    """
    del max_seqlen_q, max_seqlen_k, deterministic
    require_axes("q", q, "tokens, heads, dim")
    require_axes("cu_seqlens_q", cu_seqlens_q, "batch + 1")
    if cu_seqlens_k is None and seqused_k is None:
        raise ValueError("cu_seqlens_k and seqused_k are both None; expected one of them")
    table = _either(block_table=block_table, page_table=page_table)
    if table is not None and cu_seqlens_k is not None:
        seqused_k = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        cu_seqlens_k = None
    key_axes = "batch or pages, keys, heads, dim" if cu_seqlens_k is None else "keys, heads, dim"
    require_axes("k", k, key_axes)
    require_axes("v", v, key_axes)

    call = _Call("flash_attn_varlen_func", q, k, v, keywords)
    call.set_scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    call.set_dropout(dropout_p, return_attn_probs)
    call.options.update(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqlens_k=seqused_k,
        page_table=table,
        splits=1 if num_splits == 1 else None,
    )
    call.absorb_qv(is_cache=seqused_k is not None)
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
    rotary_seqlens: Tensor | None = None,
    **keywords: Any,
) -> Any:
    """Writes `k` and `v`, if given, after each request's `cache_seqlens` keys, and attends to the cache.

    A cache is `[requests, Sk, Hkv, D]`, or `[pages, page, Hkv, D]` with a table. Rotary tables rotate `q` and
    `k` first. `cache_seqlens` counts a request's left padding, and is not advanced. Returns `out`, or
    `(out, lse)` with `return_softmax_lse`.
    """
    del max_seqlen_q
    require_axes("q", q, "batch, queries, heads, dim" if cu_seqlens_q is None else "tokens, heads, dim")
    require_axes("k_cache", k_cache, "batch or pages, keys, heads, dim")
    require_axes("v_cache", v_cache, "batch or pages, keys, heads, dim")
    requests = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    table = _either(block_table=block_table, page_table=page_table)
    if table is not None:
        refuse("flash_attn_with_kvcache with a page table", cache_leftpad=cache_leftpad is not None)
    if cache_seqlens is None and k is None and (table is not None or cache_batch_idx is not None):
        cache_seqlens = k_cache.shape[1] * (1 if table is None else table.shape[-1])
    if isinstance(cache_seqlens, int):
        cache_seqlens = torch.full((requests,), cache_seqlens, dtype=torch.int32, device=q.device)
    _check_one_a_request(
        requests,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        rotary_seqlens=rotary_seqlens,
    )
    if cache_batch_idx is not None:  # A request's part of an unpaged cache is one long page.
        table = cache_batch_idx[:, None] if table is None else table[cache_batch_idx]
    elif table is None:
        k_cache, v_cache = (
            _first_requests("k_cache", k_cache, requests),
            _first_requests("v_cache", v_cache, requests),
        )

    call = _Call("flash_attn_with_kvcache", q, k_cache, v_cache, keywords)
    call.set_scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    call.options.update(
        cu_seqlens_q=cu_seqlens_q,
        seqlens_k=cache_seqlens,
        page_table=table,
        splits=_positive_or_none(num_splits),
    )

    writes = []
    if k is not None or v is not None or rotary_cos is not None or rotary_sin is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("k, v or cache_seqlens is None; appending and rotary embedding expect all three")
        require_axes("k", k, "batch, keys, heads, dim" if cu_seqlens_k_new is None else "tokens, heads, dim")
        tokens = (requests, k.shape[1]) if cu_seqlens_k_new is None else (k.shape[0],)
        _append.check_new_rows("k", k, k_cache, tokens)
        _append.check_new_rows("v", v, v_cache, tokens)
        k, v = _widened(k), _widened(v)
        slots, call.options["seqlens_k"] = _append.new_slots(
            k, cu_seqlens_k_new, cache_seqlens, call.table_or_requests(), k_cache.shape[1]
        )
        if rotary_cos is not None or rotary_sin is not None:
            if rotary_cos is None or rotary_sin is None:
                raise ValueError("rotary_cos or rotary_sin is None; expected both")
            first_positions = cache_seqlens if rotary_seqlens is None else rotary_seqlens
            rotary = _append.Rotary(rotary_cos, rotary_sin, rotary_interleaved, first_positions)
            rotary.check(min(q.shape[-1], k.shape[-1]))
            k = rotary.apply(k, cu_seqlens_k_new)
            call.q = rotary.apply(call.q, cu_seqlens_q, advances=causal or call.options["window"] is not None)
        writes = [(k_cache, k, slots), (v_cache, v, slots)]

    is_copied = call.absorb_qv(is_cache=True)
    if is_copied and k is not None and v is not None:
        writes.append((call.k, torch.cat([v, k], dim=-1), slots))
    if cache_leftpad is not None:
        call.skip_left_padding(cache_leftpad)
    if writes:
        call.check()
    for cache, rows, slots in writes:
        _append.write(cache, rows, slots)
    return call.run(return_softmax_lse)


class _Call:
    """The arguments of `foveal.attention`, as they are translated."""

    def __init__(self, function: str, q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> None:
        take = keywords.pop
        self.function = function
        self.q = _widened(q)
        self.k = k
        self.v: Tensor | None = v
        self.qv = _either(qv=take("qv", None), q_v=take("q_v", None))
        sink = _either(sinks=take("sinks", None), s_aux=take("s_aux", None))
        self.options: dict[str, Any] = {
            "out": take("out", None),
            "sink": None if sink is None else sink.float(),
        }

        # Engines pass descales with 16-bit tensors too, where they mean nothing.
        q_descale, k_descale, v_descale = (
            take("q_descale", None),
            take("k_descale", None),
            take("v_descale", None),
        )
        if _is_e4m3(k):
            if _is_e4m3(q) and q_descale is not None:
                k_descale = q_descale if k_descale is None else q_descale * k_descale
            self.options.update(k_scale=k_descale, v_scale=1.0 if v_descale is None else v_descale)
        elif _is_e4m3(q):
            raise TypeError(f"q is {q.dtype} and the keys are {k.dtype}; expected e4m3 keys too")

        for name, value in keywords.items():
            is_off = value is None or (isinstance(value, int) and value == _SWITCHED_OFF.get(name))
            refuse(function, **{name: not is_off and name not in _HINTS})

    def set_scores(
        self,
        scale: float | None,
        causal: bool,
        window: Sequence[int] | None,
        softcap: float,
        slopes: Tensor | None,
    ) -> None:
        sides = None if window is None else tuple(-1 if side is None else max(side, -1) for side in window)
        self.options.update(
            scale=scale,
            causal=causal,
            window=None if sides == (-1, -1) else sides,
            softcap=_positive_or_none(softcap),
            alibi_slopes=slopes,
        )

    def set_dropout(self, dropout: float, returns_probabilities: bool) -> None:
        if dropout != 0:
            refuse(f"{self.function} with dropout", return_attn_probs=returns_probabilities)
            self.options.update(dropout=dropout, seed=dropout_seed(self.q.device))

    def absorb_qv(self, *, is_cache: bool) -> bool:
        """q.k + qv.v is latent attention of (qv, q) over rows of (v, k). True if those rows are a copy."""
        if self.qv is None or self.v is None:
            return False
        k, v = self.k, self.v
        expected = (*self.q.shape[:-1], v.shape[-1])
        if self.qv.shape != expected:
            raise ValueError(f"qv has shape {list(self.qv.shape)}; expected {list(expected)}")
        if k.shape[:-1] != v.shape[:-1] or k.dtype != v.dtype:
            raise ValueError(
                f"the values are {v.dtype} {list(v.shape)}; "
                f"expected the keys' {k.dtype} {list(k.shape)}, but for the last axis"
            )
        is_copied = not _keys_follow_values(k, v)
        if is_copied and is_cache:
            warnings.warn(
                f"{self.function}: with `qv`, each call copies the whole cache, unless values and keys are "
                "the slices cache[..., :Dv] and cache[..., Dv:] of one tensor",
                stacklevel=3,
            )
        if is_copied:
            self.k = torch.cat([v, k], dim=-1)
        else:
            self.k = v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
        self.q = torch.cat([_widened(self.qv), self.q], dim=-1)
        self.v = None
        self.options["value_dim"] = v.shape[-1]
        return is_copied

    def table_or_requests(self) -> Tensor:
        table: Tensor | None = self.options["page_table"]
        return torch.arange(self.k.shape[0], device=self.k.device)[:, None] if table is None else table

    def skip_left_padding(self, padding: Tensor) -> None:
        """Lists the keys of an unpaged cache one by one, from the first after the padding."""
        keys = self.k.shape[1]
        k = token_pages(self.k)
        if self.v is not None:
            v = token_pages(self.v)
            if (v.request_step, v.key_step) != (k.request_step, k.key_step):
                raise UnsupportedArgumentError(
                    f"{self.function}: `cache_leftpad` needs k_cache and v_cache to be laid out alike"
                )
            self.v = v.pages
        padding = padding.clamp(min=0)
        positions = padding[:, None] + torch.arange(keys, device=padding.device)
        lengths = self.options["seqlens_k"]
        self.options.update(
            page_table=torch.where(positions < keys, k.table(positions, self.options["page_table"]), -1),
            seqlens_k=(keys if lengths is None else lengths) - padding,
        )
        self.k = k.pages

    def check(self) -> None:
        """Raises now what `run` would raise after the cache has changed."""
        if is_traced(self.q):
            return
        foveal.workspace_size(foveal.attention, self.q, self.k, self.v, **self.options)
        if self.q.is_cpu:  # Planning checks the lengths and the table too.
            foveal.plan(self.q, self.k, self.v, **self.options)

    def run(self, returns_lse: bool, returns_probabilities: bool = False) -> Any:
        out, lse = foveal.attention(self.q, self.k, self.v, **self.options)
        if not returns_lse and not returns_probabilities:
            return out
        if self.options["sink"] is not None:
            lse = torch.logaddexp(lse, self.options["sink"])
        lse = exported_lse(lse.transpose(-2, -1))
        return (out, lse, out.new_empty(0)) if returns_probabilities else (out, lse)


def _positive_or_none(value: float | None) -> float | None:
    return value if value is not None and value > 0 else None


def _either(**spellings: Tensor | None) -> Tensor | None:
    first, second = spellings.values()
    if first is not None and second is not None:
        raise ValueError(f"{' and '.join(spellings)} are both given; expected one of them")
    return second if first is None else first


def _check_one_a_request(requests: int, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != (requests,):
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{requests}], one a request")


def _first_requests(name: str, cache: Tensor, requests: int) -> Tensor:
    if cache.shape[0] < requests:
        raise ValueError(f"{name} holds {cache.shape[0]} requests; expected at least {requests}")
    return cache if cache.shape[0] == requests else cache[:requests]


def _is_e4m3(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float8_e4m3fn


def _widened(tensor: Tensor) -> Tensor:
    """bf16 holds every e4m3 value exactly."""
    return tensor.bfloat16() if _is_e4m3(tensor) else tensor


def _keys_follow_values(k: Tensor, v: Tensor) -> bool:
    return (
        k.stride(-1) == v.stride(-1) == 1
        and all(size == 1 or k.stride(axis) == v.stride(axis) for axis, size in enumerate(k.shape))
        and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
        and k.storage_offset() == v.storage_offset() + v.shape[-1]
    )
