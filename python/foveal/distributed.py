"""Attention over a cache that is sharded across the ranks of a `torch.distributed` group.

Each rank holds one run of every request's keys, possibly empty, and the runs follow one another in the order
of the ranks. Every rank makes the same calls with the same queries and its own shard.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import foveal
from foveal._ranks import gather, in_step
from foveal._torch_batches import paged_slots, token_places

__all__ = ["attention", "select_tokens", "sparse_attention"]

_SCORES_AT_ONCE = 2**26


@in_step
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    q_offset: int | Tensor | None = None,
    sink: Tensor | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`foveal.attention` over all ranks' keys. Every rank gets the same `(out, lse)`.

    `q_offset`, `key_ranges` and `mask` are those of the whole request. Lengths, offsets and tables of keys
    describe this rank's shard. `dropout`, `plan`, `chunk`, `key_starts` and `total_keys` are refused.
    """
    for name in ("dropout", "plan", "chunk", "key_starts", "total_keys"):
        if isinstance(options.get(name), Tensor) or options.get(name):
            raise ValueError(f"{name} is given; expected none, as it depends on how the keys are sharded")
    _refuse_other_lse(options)
    queries = _queries_of_requests(q, options.get("cu_seqlens_q"))
    own_keys = _keys_of_requests(k, queries, options)
    before, total = _locate_shard(own_keys, group)
    if options.get("seqlens_q") is not None:
        queries = options["seqlens_q"].clamp(min=0)
    if len(before) > 0:
        options |= _masks_of_shard(q, options, before, total - before - own_keys)
    first_query = total - queries if q_offset is None else q_offset
    part, lse = foveal.attention(q, k, v, q_offset=first_query - before, **options)
    return foveal.merge(*gather(group, out=part, lse=lse), sink=sink, out=out)


@in_step
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    sink: Tensor | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """`foveal.sparse_attention` over all ranks' lists. Every rank gets the same `(out, lse, max_logits)`.

    `indices` names slots of this rank's `kv`, as `select_tokens` returns them.
    """
    _refuse_other_lse(options)
    part, lse, max_logits = foveal.sparse_attention(q, kv, indices, **options)
    parts, lses, maxima = gather(group, out=part, lse=lse, max_logits=max_logits)
    return (*foveal.merge(parts, lses, sink=sink, out=out), maxima.amax(0))


@in_step
def select_tokens(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    count: int,
    *,
    group: dist.ProcessGroup | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    lengths: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    kv_format: str | None = None,
    slots: bool = True,
) -> Tensor:
    """This rank's share of each query's exact top `count` over all ranks' keys, ascending and padded with -1.

    `lengths` counts keys on all ranks. The result holds slots of this rank's cache, or with `slots=False`
    positions within the whole request.
    """
    shard = {"cu_seqlens_k": cu_seqlens_k, "seqlens_k": seqlens_k, "page_table": page_table}
    queries = _queries_of_requests(q, cu_seqlens_q)
    own_keys = _keys_of_requests(k.unsqueeze(-2) if page_table is None else k, queries, shard)
    before, total = _locate_shard(own_keys, group)
    request, query, is_live = token_places(q, cu_seqlens_q)
    if lengths is None:
        lengths = (total - queries)[request] + query + 1
    seen = torch.minimum(lengths - before[request], own_keys[request]).clamp(min=0) * is_live

    # A winner among all keys is a winner on its own rank.
    positions, scores = _candidates(
        q, k, weights, count, seen, cu_seqlens_q, {**shard, "k_scale": k_scale, "kv_format": kv_format}
    )
    positions = _keep_winners(positions, scores, seen.clamp(max=count), group).long()

    request = request.unsqueeze(-1)
    if not slots:
        chosen = before[request] + positions
    elif page_table is not None:
        chosen = paged_slots(page_table, k.shape[1], request, positions)
    elif cu_seqlens_k is not None:
        chosen = cu_seqlens_k[request] + positions
    else:
        chosen = request * k.shape[-2] + positions
    return torch.where(positions >= 0, chosen, -1).int()


def _refuse_other_lse(options: dict[str, Any]) -> None:
    for name, usual in (("heads_first", False), ("empty_lse", None), ("lse_with_sink", False), ("base", "e")):
        if options.get(name) not in (None, usual):
            raise ValueError(f"{name} is given; expected none, as the results are merged")


def _masks_of_shard(q: Tensor, options: dict[str, Any], before: Tensor, after: Tensor) -> dict[str, Tensor]:
    """`before` and `after` count each request's keys on the other ranks."""
    ranges, mask = options.get("key_ranges"), options.get("mask")
    if ranges is None and mask is None:
        return {}
    request, moved = token_places(q, options.get("cu_seqlens_q")).request, {}
    for name, tensor, axes in (("key_ranges", ranges, 1), ("mask", mask, 2)):
        if tensor is not None and tensor.shape[:-axes] != request.shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(request.shape)} first")
    if ranges is not None:
        moved["key_ranges"] = ranges.clamp(min=0) - before[request, None]
    if mask is not None:
        columns = torch.arange(mask.shape[-1], device=mask.device) - after[request, None, None]
        own = mask.gather(-1, columns.clamp(min=0).expand(mask.shape))
        moved["mask"] = own.masked_fill(columns < 0, mask.dtype == torch.bool)
    return moved


def _queries_of_requests(q: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
    if cu_seqlens_q is not None:
        return cu_seqlens_q.diff().long()
    return torch.full((q.shape[0] if q.ndim == 4 else 1,), q.shape[-3], device=q.device)


def _keys_of_requests(k: Tensor, queries: Tensor, shard: dict[str, Any]) -> Tensor:
    """On this rank, for keys that have a head axis."""
    lengths: Tensor | None = shard.get("seqlens_k")
    if lengths is None and shard.get("cu_seqlens_k") is not None:
        lengths = shard["cu_seqlens_k"].diff()
    if lengths is None:
        count = shard.get("key_count")
        lengths = torch.full_like(queries, k.shape[-3] if count is None else count)
    if lengths.shape != queries.shape:
        raise ValueError(
            f"the keys' lengths have shape {list(lengths.shape)}; expected {list(queries.shape)}"
        )
    if (rows := shard.get("cache_batch_idx")) is not None:
        table = shard.get("page_table")
        lengths = lengths * ((rows >= 0) & (rows < len(k if table is None else table)))
    return lengths.long().clamp(min=0)


def _locate_shard(sizes: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor]:
    """The sum of `sizes` over the earlier ranks, and over all."""
    (gathered,) = gather(group, lengths=sizes)
    return gathered[: dist.get_rank(group)].sum(0), gathered.sum(0)


def _candidates(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    count: int,
    seen: Tensor,
    cu_seqlens_q: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """This rank's top `count` positions and their scores, a few queries at a time to bound the memory."""
    table = options["page_table"]
    width = k.shape[-2] if table is None else table.shape[1] * k.shape[1]
    positions = torch.full((*seen.shape, count), -1, dtype=torch.int32, device=q.device)
    best = torch.zeros(positions.shape, dtype=torch.float32, device=q.device)
    if width == 0:
        return positions, best
    step = max(_SCORES_AT_ONCE // max(width * math.prod(seen.shape[:-1]), 1), 1)
    for first in range(0, seen.shape[-1], step):
        part = slice(first, first + step)
        lengths = seen[..., part]
        offsets = None if cu_seqlens_q is None else (cu_seqlens_q - first).clamp(0, lengths.shape[-1])
        scores = foveal.index_scores(
            q[..., part, :, :], k, weights[..., part, :], cu_seqlens_q=offsets, lengths=lengths, **options
        )
        chosen = foveal.top_k(scores, count, lengths=lengths)
        positions[..., part, :] = chosen
        best[..., part, :] = scores.gather(-1, chosen.long().clamp(min=0))
    return positions, best


def _keep_winners(
    positions: Tensor, scores: Tensor, found: Tensor, group: dist.ProcessGroup | None
) -> Tensor:
    """Of this rank's `found` candidates a query, those that are among the best of all ranks."""
    count = positions.shape[-1]
    column = torch.arange(count, device=positions.device)
    all_found, all_scores = gather(group, counts=found.long().unsqueeze(-1), scores=scores)
    starts = all_found.cumsum(0) - all_found

    # The candidates stand in the order of their keys and without gaps, so ties fall as on one device.
    spare = all_found.shape[0] * count
    places = torch.where(column < all_found, starts + column, spare).movedim(0, -2).flatten(-2)
    pool = scores.new_zeros((*found.shape, spare + 1))
    pool.scatter_(-1, places, all_scores.movedim(0, -2).flatten(-2))
    winners = foveal.top_k(pool, count, lengths=all_found.sum(0)[..., 0])

    start = starts[dist.get_rank(group)]
    earlier = ((winners >= 0) & (winners < start)).sum(-1, keepdim=True)
    own = winners.gather(-1, (earlier + column).clamp(max=count - 1)) - start
    is_own = (earlier + column < count) & (own >= 0) & (own < found.unsqueeze(-1))
    return torch.where(is_own, positions.gather(-1, own.clamp(0, count - 1)), -1)
