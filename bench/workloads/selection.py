"""Choosing tokens: the indexer's scores and the top-k."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import foveal
from bench import vllm_kernels
from bench.contest import Call, Contender, Contest
from bench.inputs import ints, normal, page_table
from foveal._bench.shapes import ROW_BYTES, Selection

_DIM, _PAGE, _COUNT = 128, 64, 2048
_MOST_COOPERATIVE_ROWS = 64


def _contest(
    held: Sequence[int], queries: int, peer: Contender, q: Tensor, k: Tensor, weights: Tensor, **options: Any
) -> Contest:
    call = partial(foveal.select_tokens, q, k, weights, _COUNT, **options)
    return Contest(
        lambda: call,
        {"DeepGEMM + vLLM's top-k": peer},
        foveal.kernel_name(foveal.select_tokens, q, k, weights, _COUNT, **options),
        sum(Selection(1, queries, keys, heads=q.shape[-2]).flops for keys in held),
        sum(held) * ROW_BYTES["index_fp8"],
    )


def select_prefill(queries: int, keys: int, heads: int = 64) -> Contest:
    q, k = normal(queries, heads, _DIM, fp8=True), normal(keys, _DIM, fp8=True)
    scales, weights = torch.rand(keys) + 0.5, torch.randn(queries, heads)

    def peer() -> Call:
        deep_gemm, top_k = vllm_kernels.deep_gemm(), vllm_kernels.top_k().top_k_per_row_prefill
        ends = torch.arange(keys - queries, keys, dtype=torch.int32) + 1
        starts, chosen = torch.zeros_like(ends), torch.empty(queries, _COUNT, dtype=torch.int32)

        def call() -> Tensor:
            scores = deep_gemm.fp8_fp4_mqa_logits((q, None), (k, scales), weights, starts, ends, keys)
            top_k(scores, starts, ends, chosen, queries, scores.stride(0), 1, _COUNT)
            return chosen

        return call

    return _contest([keys], queries, peer, q, k, weights, k_scale=scales)


def select_decode(held: Sequence[int], queries: int = 1, heads: int = 64, *, capacity: int = 0) -> Contest:
    (table, pages), lengths, rows = page_table(held, _PAGE, capacity), ints(held), len(held) * queries
    codes, scales = normal(pages, _PAGE * _DIM, fp8=True), torch.rand(pages, _PAGE) + 0.5
    cache = torch.cat([codes.view(torch.uint8), scales.view(torch.uint8)], -1).view(pages, _PAGE, -1)
    q, weights = normal(len(held), queries, heads, _DIM, fp8=True), torch.randn(len(held), queries, heads)

    def peer() -> Call:
        deep_gemm, library = vllm_kernels.deep_gemm(), vllm_kernels.top_k()
        top_k = library.cooperative_topk if rows <= _MOST_COOPERATIVE_ROWS else library.persistent_topk
        ends = lengths[:, None] - queries + 1 + torch.arange(queries, dtype=torch.int32)
        metadata = deep_gemm.get_paged_mqa_logits_metadata(ends, _PAGE, deep_gemm.get_num_sms())
        chosen, scratch = (
            torch.empty(rows, _COUNT, dtype=torch.int32),
            torch.zeros(1 << 20, dtype=torch.uint8),
        )
        arguments = (cache[:, :, None], weights.flatten(0, 1), ends, table, metadata, table.shape[1] * _PAGE)

        def call() -> Tensor:
            scores = deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *arguments)
            top_k(scores, ends.flatten(), chosen, scratch, _COUNT, max(held))
            return chosen

        return call

    options = {"page_table": table, "seqlens_k": lengths, "kv_format": "index_fp8", "slots": False}
    return _contest(held, queries, peer, q, cache, weights, **options)
