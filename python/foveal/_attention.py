"""Sparse and dense attention, and the merge of their results."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from foveal import _core
from foveal._operation import operation
from foveal._plan import Plan
from foveal._tracing import is_watched
from foveal._types import T, Tensor


@operation
def sparse_attention(
    q: T,
    kv: Tensor,
    indices: Tensor,
    *,
    q_tail: Tensor | None = None,
    lengths: Tensor | None = None,
    scale: float | None = None,
    value_dim: int | None = None,
    sink: Tensor | None = None,
    kv_format: str | None = None,
    q_scale: float | Tensor | None = None,
    kv_scale: float | Tensor | None = None,
    extra_kv: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_lengths: Tensor | None = None,
    extra_kv_format: str | None = None,
    splits: int | None = None,
    batch_invariant: bool = False,
    heads_first: bool = False,
    empty_lse: float | None = None,
    base: str = "e",
    plan: Plan | None = None,
    out: T | None = None,
    workspace: Tensor | None = None,
) -> tuple[T, T, T]:
    """Each query token attends to its own list of cache rows, which all its heads share.

    Args:
        q: `[T, H, D]` or `[B, Sq, H, D]`.
        kv: `[N, D]`, `[pages, page, D]` or `[pages, page, 1, D]`. A row is the key; its start, the value.
        indices: `q.shape[:-2] + (K,)` slots. One outside the cache is skipped; a repeated one counts again.
        q_tail: The queries' last columns, if `q` holds only the first: `q.shape[:-1] + (Dt,)`.
        lengths: `q.shape[:-2]`: only the first so many indices of a token count.
        scale: Multiplies the dot products; `D ** -0.5` by default.
        value_dim: The value's width; `min(D, 512)` by default.
        sink: `[H]`, fp32 or 16-bit: one more logit, which has no value.
        kv_format: The name of a packed format, if `kv` holds bytes.
        q_scale: Of the queries: a number, or fp32 of one element. e4m3 ones give bf16, or fp16 if `out` is.
        kv_scale: The same, of a plain e4m3 cache.
        extra_kv: A second cache under the same softmax, with `extra_indices`, `extra_lengths` and
            `extra_kv_format`.
        splits: Cuts each list into so many pieces. By default the planner decides.
        batch_invariant: Makes a token's bits independent of the rest of the call and of the thread count.
        heads_first: Makes `lse` and `max_logits` `[H, T]` or `[B, H, Sq]`.
        empty_lse: The `lse` of a row without keys, in place of -inf.
        base: "e" or "2", of the logarithms in `lse` and `max_logits`.
        plan: From `foveal.plan`, for these shapes and options.
        out: Receives the output.
        workspace: Scratch memory: uint8, of at least `foveal.workspace_size` bytes.

    Returns:
        `out`, `q.shape[:-1] + (value_dim,)`, then `lse` and `max_logits`, both fp32 of `q.shape[:-1]`.
        A row without keys gives 0, -inf and -inf.
    """


@operation
def attention(
    q: T,
    k: Tensor,
    v: Tensor | None = None,
    *,
    q_tail: Tensor | None = None,
    tail_start: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    key_count: int | None = None,
    page_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    key_starts: Tensor | None = None,
    causal_flags: Tensor | None = None,
    total_keys: Tensor | None = None,
    rank: int = 0,
    ranks: int | None = None,
    key_ranges: Tensor | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sink: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor = 0,
    value_dim: int | None = None,
    kv_format: str | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    splits: int | None = None,
    split_size: int | None = None,
    batch_invariant: bool = False,
    heads_first: bool = False,
    empty_lse: float | None = None,
    lse_with_sink: bool = False,
    plan: Plan | None = None,
    out: T | None = None,
    workspace: Tensor | None = None,
) -> tuple[T, T]:
    """Attention over padded, ragged or paged keys, for prefill and decode alike.

    Args:
        q: `[B, Sq, H, D]`, or `[T, H, D]` with `cu_seqlens_q`, `[B + 1]`.
        k: `[B, Sk, Hkv, D]`; `[Tk, Hkv, D]` with `cu_seqlens_k`; or `[pages, page, Hkv, D]` with
            `page_table`, `[B, P]`, and lengths. Head `h` reads KV head `h // (H // Hkv)`.
        v: Like `k`, of any width. Without it, the value is the key's first `value_dim` elements.
        q_tail: The queries' last columns, if `q` holds only the first: `q.shape[:-1] + (Dt,)`.
        tail_start: Makes `q_tail` add to the columns of `q` from this one on, in place of following them.
        seqlens_q: `[B]`: only a request's first so many queries exist. The others give 0 and -inf.
        seqlens_k: `[B]`: how many keys each request has. With `page_table`, `cu_seqlens_k` may say that.
        key_count: One number in place of `seqlens_k`.
        cache_batch_idx: `[B]`: each request's row of padded keys, or of `page_table`. A negative one is none.
        q_offset: The position of a request's first query: a number or `[B]`. By default `Sk - Sq`.
        scale: Multiplies the dot products; `D ** -0.5` by default.
        causal: The query at position `p` sees the keys up to `p`.
        window: `(left, right)`: it sees the keys from `p - left` to `p + right`. None or -1 is unbounded.
        chunk: Cuts a request's positions into runs of so many, and a query sees only its own.
        key_starts: `[B]`: the keys before a request's start are padding. Its chunks count from there.
        causal_flags: `[B]`, bool or integer: `causal`, for the requests whose flag is set.
        total_keys: `[B]`: each request has so many keys in all, of which key `j` here is `j * ranks + rank`.
        key_ranges: Integers of `q.shape[:-2] + (2,)`: a query sees only the keys `begin <= j < end`.
        mask: `q.shape[:-2] + (H or 1, M)`, over the request's last `M` keys. A bool keeps a key where it is
            true. A float is added to the score after the cap, and -inf hides the key.
        softcap: A score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: `[H]` or `[B, H]` fp32. Key `j` loses `slope * |p - j|`, after the cap.
        sink: `[H]`, fp32 or 16-bit: one more logit, which has no value.
        dropout: The share of probabilities to zero, by the mask that `foveal.dropout_mask` returns.
        seed: A number, or an int64 tensor of one element.
        value_dim: Without `v`, the value's width; `min(D, 512)` by default.
        kv_format: The name of a packed format, if `k` holds bytes.
        q_scale: Of the queries: a number, `[Hkv]` or `[B, Hkv]`. e4m3 ones give bf16, or fp16 if `out` is.
        k_scale: The same of an e4m3 cache, like `v_scale`. Without `v`, it is also the default of `v_scale`.
        splits: Cuts each request's keys into so many pieces. By default the planner decides.
        split_size: Cuts them into pieces of so many keys instead.
        batch_invariant: Makes a request's bits independent of the rest of the call and of the thread count.
        heads_first: Makes `lse` `[B, H, Sq]` or `[H, T]`.
        empty_lse: The `lse` of a row without keys, in place of -inf.
        lse_with_sink: Makes `lse` count the sink.
        plan: From `foveal.plan`, for these shapes and options.
        out: Receives the output.
        workspace: Scratch memory: uint8, of at least `foveal.workspace_size` bytes.

    Returns:
        `out`, `q.shape[:-1] + (Dv,)`, and `lse`, fp32 of `q.shape[:-1]`. A row without keys gives 0 and -inf.
    """


@operation
def merge(
    outs: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    *,
    sums: Tensor | Sequence[Tensor] | None = None,
    sink: Tensor | None = None,
    base: str = "e",
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Joins attention over disjoint sets of keys.

    Args:
        outs: `[S, ..., H, Dv]`, or a list of the S parts.
        lses: `[S, ..., H]` fp32, or a list. A part whose `lse` is infinite is empty, whatever its `out`.
        sums: The sums of exponentials, if `lses` holds the rows' maxima.
        sink: `[H]`, fp32 or 16-bit: a natural-log logit that is applied once.
        base: "e" or "2", of the logarithms that are read and returned.
        out: Receives the output, in any floating-point type. By default it has the parts' type.

    Returns:
        `out` and `lse`.
    """


def dropout_mask(
    dropout: float,
    seed: int | Tensor,
    *,
    requests: int | range,
    heads: int | range,
    queries: int | range,
    keys: int | range,
    like: Tensor | None = None,
) -> Tensor:
    """The mask that `attention` applies: bool `[B, H, Sq, Sk]`, true where a probability is kept.

    Each axis is a size or a `range` of positions; queries and keys count from the start of their request.
    The mask is of the kind and on the device of `like`, by default a NumPy array.
    """
    axes = {"requests": requests, "heads": heads, "queries": queries, "keys": keys}
    bounds = [bound for name, axis in axes.items() for bound in _first_and_size(name, axis)]
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(like, torch.Tensor) and is_watched(torch):
        raise ValueError(
            "like: got a tensor that is being traced; expected none, as dropout_mask is no operator"
        )
    like = np.empty(0, bool) if like is None else like
    return _core.dropout_mask((like, *bounds), {"dropout": dropout, "seed": seed})


def _first_and_size(name: str, axis: Any) -> tuple[int, int]:
    if isinstance(axis, range):
        if axis.step != 1:
            raise ValueError(f"{name}: got {axis}; expected a step of 1")
        return axis.start, max(axis.stop - axis.start, 0)
    if not hasattr(axis, "__index__"):
        raise TypeError(f"{name}: got {type(axis).__name__}; expected an integer or a range")
    if axis < 0:
        raise ValueError(f"{name}: got {axis}; expected 0 or more")
    return 0, operator.index(axis)
