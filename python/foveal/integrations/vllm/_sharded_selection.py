"""The indexer under context parallelism, where each rank holds a share of every request's keys."""

from __future__ import annotations

import torch
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

import foveal
from foveal.integrations.vllm._step import Step

_SCORES = 32 << 20  # Held at a time.


def select_across_ranks(
    step: Step,
    q: torch.Tensor,
    cache: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor,
    interleave: int,
) -> None:
    """Gives each token the slots of those of its best keys that this rank holds, with -1 for the others."""
    group, (part,) = get_dcp_group(), step.parts
    ranks, rank = group.world_size, group.rank_in_group
    lengths = step.once(
        "local keys", lambda: get_dcp_local_seq_lens(step.visible_keys(), ranks, rank, interleave)
    )
    table, page, count = part.layout["page_table"], cache.shape[1], out.shape[1]
    at_a_time = max(1, _SCORES // max(table.shape[1] * page, ranks * count))
    for first in range(0, len(lengths), at_a_time):
        rows = slice(first, min(first + at_a_time, len(lengths)))
        offsets = (part.layout["cu_seqlens_q"] - first).clamp_(0, rows.stop - first)
        scores = foveal.index_scores(
            q[rows], cache, weights[rows], cu_seqlens_q=offsets, page_table=table, lengths=lengths[rows],
            kv_format="index_fp8",
        )  # fmt: skip
        candidates = foveal.top_k(scores, count, lengths=lengths[rows])
        is_missing, positions = candidates < 0, candidates.clamp(min=0).long()
        offers = group.all_gather(scores.gather(1, positions).masked_fill_(is_missing, -torch.inf), 1)
        won = torch.zeros_like(offers, dtype=torch.bool).scatter_(1, foveal.top_k(offers, count).long(), True)
        slots = table[step.token_requests()[rows, None], positions // page] * page + positions % page
        out[rows] = slots.masked_fill_(is_missing | ~won[:, rank * count : (rank + 1) * count], -1)
