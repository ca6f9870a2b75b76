"""Choosing tokens: the lightning indexer and an exact top-k."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from foveal._operation import operation
from foveal._types import T, Tensor


@operation
def index_scores(
    q: T,
    k: Tensor,
    weights: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    kv_format: str | None = None,
    columns: int | None = None,
    from_starts: bool = False,
    out: T | None = None,
    workspace: Tensor | None = None,
) -> T:
    """`score[t, j] = k_scale[j] * sum over h of weights[t, h] * relu(q[t, h] . k[j])`.

    Args:
        q: `[T, Hi, D]` (one request, unless `cu_seqlens_q` is given) or `[B, Sq, Hi, D]`.
        k: `[Tk, D]` (one request, unless `cu_seqlens_k` is given), `[B, Sk, D]`, or `[pages, page, D]` with
            `page_table`, `[B, P]`.
        weights: `q.shape[:-1]`.
        seqlens_k: `[B]`: how many keys each request has.
        lengths: `q.shape[:-2]`: a query sees the first so many keys of its request. By default it is causal.
        starts: `q.shape[:-2]`: the first key that a query sees.
        k_scale: A number, or fp32 of `k.shape[:-1]`.
        kv_format: "index_fp8", if `k` holds bytes.
        columns: Of a row of scores. By default, the most keys that the shapes allow a request.
        from_starts: Makes each row begin at its query's first key, not at key 0.
        out: Receives the scores, in fp32 or bf16.
        workspace: Scratch memory: uint8, of at least `foveal.workspace_size` bytes.

    Returns:
        fp32 of `q.shape[:-2] + (columns,)`. Column `j` is key `j` of the query's request, and -inf if the
        query doesn't see it.
    """


@operation
def top_k(
    scores: T,
    count: int,
    *,
    lengths: Tensor | None = None,
    out: T | None = None,
    workspace: Tensor | None = None,
) -> T:
    """The positions of each row's `count` largest scores: int32, ascending and padded with -1.

    Ties go to the lower position, and NaN ranks lowest. With `lengths`, of `scores.shape[:-1]`, only the
    first so many scores of a row count.
    """


@operation
def select_tokens(
    q: T,
    k: Tensor,
    weights: Tensor,
    count: int,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    kv_format: str | None = None,
    slots: bool = True,
    out: T | None = None,
    workspace: Tensor | None = None,
) -> T:
    """`index_scores` and then `top_k` over the keys that each query sees, in bounded memory.

    Returns int32 of `q.shape[:-2] + (count,)`, padded with -1: cache slots, ready for `sparse_attention`, or
    with `slots=False` positions within the request.
    """
