"""The mask function: once a step, it turns transformers' function of four indices into a `Pattern`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from foveal._tracing import is_traced
from foveal.integrations.transformers._arguments import refusal, refuse, refuse_unknown
from foveal.integrations.transformers._mask import Mask, Pattern, overlap

_PAIRS_AT_ONCE = 2**24
# These say when a matrix may be left out, which a description makes needless.
_MATRIX_OPTIONS = frozenset(
    {"allow_is_bidirectional_skip", "allow_is_causal_skip", "allow_torch_fix", "config"}
)


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Mask:
    refuse_unknown(kwargs, _MATRIX_OPTIONS)
    if isinstance(attention_mask, Mask):  # `generate` or an outer model has already made it.
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        refuse(f"a padding mask with {attention_mask.ndim} axes")

    device = torch.device(device)
    arguments = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset + 0,  # A copy: a static cache advances its tensor while the layers run.
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "use_vmap": use_vmap,
        "device": device,
    }
    pattern = Pattern(mask_function is masking_utils.causal_mask_function, q_offset=q_offset - kv_offset)
    if not pattern.causal and mask_function is not masking_utils.bidirectional_mask_function:
        pattern = _evaluated(pattern, local_size, arguments)
    if attention_mask is not None and kv_length > 0:
        is_kept = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
        is_kept = torch.nn.functional.pad(is_kept, (0, kv_length - is_kept.shape[1]))
        pattern = _without_padding(pattern, is_kept, q_length)
    matrix = functools.partial(
        masking_utils.eager_mask, attention_mask=attention_mask, dtype=dtype, **arguments
    )
    return Mask(pattern, (batch_size, 1, q_length, kv_length), dtype, device, matrix)


def _evaluated(everything: Pattern, local_size: int | None, arguments: dict[str, Any]) -> Pattern:
    """The function is opaque, so it is tried on a few queries at a time, and only their ranges are kept."""
    queries, keys, device = arguments["q_length"], arguments["kv_length"], arguments["device"]
    positions = torch.arange(keys, dtype=torch.int32, device=device)
    if queries == 0 or keys == 0:
        return everything

    def allowed(first: int, count: int) -> Tensor:
        block = arguments | {"q_length": count, "q_offset": arguments["q_offset"] + first}
        matrix: Tensor = masking_utils.sdpa_mask(**block, allow_is_causal_skip=False)
        return matrix[:, 0]

    if arguments["use_vmap"] and not _can_read(positions):  # A model's own function may be anything.
        return dataclasses.replace(everything, allowed=allowed(0, queries))
    parts, has_gaps = [], positions.new_zeros((), dtype=torch.bool)
    for first, count in _query_blocks(queries, arguments["batch_size"] * keys, is_traced(positions)):
        block = allowed(first, count)
        begin = block.to(torch.uint8).argmax(-1).int()
        end = begin + block.sum(-1, dtype=torch.int32)
        has_gaps = has_gaps | (block & (positions >= end[..., None])).any()
        parts.append(torch.stack([begin, end], dim=-1))
    if _is_known(has_gaps):
        return dataclasses.replace(everything, allowed=allowed(0, queries))
    if not _can_read(has_gaps):
        torch._assert_async(~has_gaps, refusal("gaps among a query's keys in a compiled or captured model"))

    ranges = torch.cat(parts, dim=1)
    if local_size is not None and _can_read(ranges):
        for causal, window in ((True, (local_size - 1, 0)), (False, (local_size, local_size))):
            sliding = dataclasses.replace(everything, causal=causal, window=window)
            if (sliding.all_ranges(queries, keys, device) == ranges).all():
                return sliding
    return dataclasses.replace(everything, ranges=ranges)


def _query_blocks(queries: int, pairs_per_query: int, traced: bool) -> list[tuple[int, int]]:
    if traced:  # A compiler fuses the reductions, and a loop would fix the sizes.
        return [(0, queries)]
    step = max(_PAIRS_AT_ONCE // max(pairs_per_query, 1), 1)
    return [(first, min(step, queries - first)) for first in range(0, queries, step)]


def _without_padding(pattern: Pattern, is_kept: Tensor, queries: int) -> Pattern:
    if _is_known(is_kept.all()):
        return pattern
    if pattern.allowed is not None:
        return dataclasses.replace(pattern, allowed=pattern.allowed & is_kept[:, None])
    runs = (is_kept[:, 1:] & ~is_kept[:, :-1]).sum(1) + is_kept[:, 0]
    if _is_known((runs <= 1).all()):
        begin = is_kept.to(torch.uint8).argmax(1)
        kept = torch.stack([begin, begin + is_kept.sum(1)], dim=-1)[:, None]
        return dataclasses.replace(pattern, ranges=overlap(kept, pattern.ranges))

    # With the padding moved to the end, a range of keys is still a range.
    requests, keys = is_kept.shape
    kept_before = torch.nn.functional.pad(is_kept.cumsum(1), (1, 0))
    ranges = pattern.all_ranges(queries, keys, is_kept.device).expand(requests, -1, -1)
    return Pattern(
        ranges=kept_before.gather(1, ranges.flatten(1)).view(requests, queries, 2),
        columns=torch.argsort((~is_kept).to(torch.uint8), dim=1, stable=True),
    )


def _can_read(flag: Tensor) -> bool:
    return not is_traced(flag) and not (flag.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_known(flag: Tensor) -> bool:
    """False wherever the flag can't be read."""
    return _can_read(flag) and bool(flag)
