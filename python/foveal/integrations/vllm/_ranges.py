"""The masks that `causal` and `window` can't describe: image spans, and causality by request."""

from __future__ import annotations

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

from foveal._torch_batches import spans_around
from foveal.integrations.vllm._step import Step

_ENDLESS = 2**30


def new_spans(common: CommonAttentionMetadata) -> torch.Tensor | None:
    """`[spans, 3]`: the request, first token and last token of each image that reaches into this step."""
    if not common.mm_req_doc_ranges:
        return None
    lengths = common.seq_lens_cpu_upper_bound  # Exact for a prompt.
    firsts = (lengths[: common.num_reqs] - common.query_start_loc_cpu.diff()[: common.num_reqs]).tolist()
    spans = [
        (request, first, last)
        for request, own in common.mm_req_doc_ranges.items()
        for first, last in own
        if first < last and last >= firsts[request]
    ]
    return async_tensor_h2d(spans, device=common.seq_lens.device, dtype=torch.int32) if spans else None


def key_ranges(step: Step, spans: torch.Tensor | None, reach: int | None, clamps: bool) -> torch.Tensor:
    """A token sees what its window allows, and its own image: with `clamps`, no farther back."""
    request, position = step.token_requests(), step.visible_keys() - 1
    reach = _ENDLESS if reach is None else reach
    causal = step.common.causal
    ahead = (causal[request] == 0) * reach if isinstance(causal, torch.Tensor) else 0 if causal else reach
    begin, end = position - reach, position + 1 + ahead
    if spans is not None:
        span_begin, span_end = spans_around(spans, request, position)
        begin, end = begin if clamps else begin.minimum(span_begin), end.maximum(span_end)
    return torch.stack([begin, end], dim=-1)
