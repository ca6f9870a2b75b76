"""The mask function: once a step, it describes the mask in Foveal's terms for the layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from foveal._tracing import is_traced
from foveal.integrations.transformers._arguments import refusal, refuse, refuse_unknown

_PAIRS_CHECKED_AT_ONCE = 2**26
# These say how a matrix may be stored or left out, and Foveal makes none.
_MATRIX_OPTIONS = frozenset(
    {"allow_is_bidirectional_skip", "allow_is_causal_skip", "allow_torch_fix", "config", "dtype"}
)


@dataclasses.dataclass(frozen=True)
class Mask:
    """Which keys each query sees. Positions count a request's keys without its padding."""

    ndim: ClassVar[int] = 4  # transformers takes a mask of two axes for raw padding.

    keys: int
    causal: bool
    window: tuple[int, int] | None = None
    q_offset: int | Tensor | None = None
    lengths: Tensor | None = None  # [B]: the keys that aren't padding.
    columns: Tensor | None = None  # [B, Sk]: where those keys lie, unless they come first.

    def __getitem__(self, index: object) -> NoReturn:
        refuse("this model, which reads or edits the mask itself")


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
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Mask:
    refuse_unknown(kwargs, _MATRIX_OPTIONS)
    if isinstance(attention_mask, Mask):  # With a static cache, `generate` has already made it.
        return attention_mask

    # A copy too: a static cache advances its tensor in place while the layers run.
    offset = q_offset - kv_offset
    if isinstance(offset, Tensor):
        offset = offset.expand(batch_size)
    if mask_function is masking_utils.causal_mask_function:
        mask = Mask(kv_length, True, None, offset)
    elif mask_function is masking_utils.bidirectional_mask_function:
        mask = Mask(kv_length, False, None, offset)
    else:
        # The function is opaque. The arguments suggest a pattern, which is then compared with it.
        causal = "allow_is_bidirectional_skip" not in kwargs
        window = None if local_size is None else (local_size - 1, 0) if causal else (local_size, local_size)
        mask = Mask(kv_length, causal, window, offset)
        keys = torch.arange(kv_length, device=device) + kv_offset
        for first, count in _query_blocks(q_length, batch_size * kv_length, is_traced(keys)):
            wanted = masking_utils.sdpa_mask(
                batch_size=batch_size,
                q_length=count,
                kv_length=kv_length,
                q_offset=q_offset + first,
                kv_offset=kv_offset,
                mask_function=mask_function,
                allow_is_causal_skip=False,
                use_vmap=use_vmap,
                device=device,
            )
            queries = torch.arange(count, device=device) + (q_offset + first)
            _require(
                (wanted == _is_visible(mask, queries[:, None] - keys)).all(),
                "this pattern of mask: packed sequences, attention in chunks or an overlay",
            )

    if attention_mask is None:
        return mask
    if attention_mask.ndim != 2:
        refuse(f"a padding mask with {attention_mask.ndim} axes")
    is_kept = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    return _without_padding(
        mask, torch.nn.functional.pad(is_kept, (0, kv_length - is_kept.shape[1])), q_length
    )


def checked_mask(mask: object, keys: int) -> Mask:
    if not isinstance(mask, Mask):
        refuse("a ready-made attention mask; pass a padding mask [batch, keys]")
    if mask.keys != keys:  # DeepSeek-V4, for one, appends compressed keys.
        refuse(f"a layer with {keys} keys under a mask made for {mask.keys}")
    return mask


def query_positions(mask: Mask, queries: int, device: torch.device) -> Tensor:
    """`[B, Sq]`, or `[1, Sq]` if the requests agree."""
    offset = mask.q_offset[:, None] if isinstance(mask.q_offset, Tensor) else mask.q_offset or 0
    return torch.arange(queries, device=device)[None] + offset


def _query_blocks(queries: int, pairs_per_query: int, traced: bool) -> list[tuple[int, int]]:
    if traced:  # A compiler fuses the comparison, and a loop would fix the sizes.
        return [(0, queries)]
    step = max(_PAIRS_CHECKED_AT_ONCE // max(pairs_per_query, 1), 1)
    return [(first, min(step, queries - first)) for first in range(0, queries, step)]


def _is_visible(mask: Mask, distance: Tensor) -> Tensor:
    if mask.window is not None:
        return (distance <= mask.window[0]) & (distance >= -mask.window[1])
    return distance >= 0 if mask.causal else torch.ones_like(distance, dtype=torch.bool)


def _without_padding(mask: Mask, is_kept: Tensor, queries: int) -> Mask:
    if _is_known(is_kept.all()):
        return mask
    lengths = is_kept.sum(1, dtype=torch.int32)
    resumes = is_kept[:, 1:] & ~is_kept[:, :-1]
    if _is_known(~resumes.any()):
        return dataclasses.replace(mask, lengths=lengths)

    columns = torch.argsort((~is_kept).to(torch.uint8), dim=1, stable=True).int()
    if not mask.causal and mask.window is None:
        return dataclasses.replace(mask, q_offset=None, lengths=lengths, columns=columns)
    if mask.window is not None:
        _require((resumes.sum(1) + is_kept[:, 0] <= 1).all(), "padding between tokens with a sliding window")

    # Without the padding, a request's real queries must still stand one after another.
    own_keys = query_positions(mask, queries, is_kept.device).expand(is_kept.shape[0], -1)
    is_real = is_kept.gather(1, own_keys)
    offsets = is_kept.cumsum(1).gather(1, own_keys) - torch.arange(1, queries + 1, device=is_kept.device)
    q_offset = offsets.masked_fill(~is_real, -queries).amax(1)
    _require(((offsets == q_offset[:, None]) | ~is_real).all(), "padding between the new tokens of one step")
    return dataclasses.replace(mask, q_offset=q_offset, lengths=lengths, columns=columns)


def _can_read(flag: Tensor) -> bool:
    return not is_traced(flag) and not (flag.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_known(flag: Tensor) -> bool:
    """For shortcuts only: false wherever the flag can't be read."""
    return _can_read(flag) and bool(flag)


def _require(flag: Tensor, otherwise: str) -> None:
    if not _can_read(flag):
        torch._assert_async(flag, refusal(otherwise))
    elif not flag:
        refuse(otherwise)
