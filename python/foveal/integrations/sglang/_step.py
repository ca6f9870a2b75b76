"""One forward pass as Foveal's calls see it: its requests, their pages, and its plans."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from foveal._step_plans import StepPlans
from foveal._torch_batches import paged_slots, spans_around, token_places
from foveal.integrations.sglang._trees import Tree


class Step:
    """What the layers of a pass share. It is made on the device, and inside any CUDA graph."""

    def __init__(
        self,
        batch: Any,
        tables: dict[str, Tensor],
        window_slots: Tensor | None,
        tree: Tree | None,
        spans: Tensor | None,
    ) -> None:
        self.tables = tables  # The page table of each of SGLang's spaces of slots.
        self.window_slots = window_slots  # Where the new tokens go, if windows have a cache of their own.
        # A copy, since SGLang's scheduler may go on to its next step while this one runs.
        self.lengths: Tensor = batch.seq_lens.to(torch.int32, copy=True)
        self.tree = tree
        if tree is not None:
            self.lengths += tree.keys
        self.spans = spans  # `[spans, 3]`: the request, first and last of tokens that all see each other.
        self.plans = StepPlans()
        self.offsets: Tensor | None = None  # Decoding has none: it is quickest as `[B, Sq, H, D]`.
        self.tokens: int = batch.batch_size
        if tree is None and not batch.forward_mode.is_decode_or_idle():
            self.offsets = _offsets(batch.extend_seq_lens)
            self.tokens = sum(batch.extend_seq_lens_cpu)
        self._masks: dict[tuple[int | None, int | None], dict[str, Any]] = {}
        self._all_slots: Tensor | None = None
        self._list_lengths: Tensor | None = None

    def rows(self, tensor: Tensor) -> Tensor:
        """A tensor with a row for each token, in the shape that the calls take."""
        if self.offsets is not None:
            return tensor
        return torch.unflatten(tensor, 0, (-1, 1 if self.tree is None else self.tree.queries))

    def layout(self, space: str) -> dict[str, Any]:
        return {"cu_seqlens_q": self.offsets, "seqlens_k": self.lengths, "page_table": self.tables[space]}

    def masks(self, q: Tensor, side: int | None, chunk: int | None) -> dict[str, Any]:
        """The options of a causal layer, whose tokens see `side` keys before them, or their own chunk."""
        mask = None if self.tree is None else self.tree.mask
        if mask is None and chunk is None and self.spans is None:
            return {}
        if (side, chunk) not in self._masks:
            options: dict[str, Any] = {"window": None, "causal": mask is None and self.spans is None}
            if mask is None or side is not None or chunk is not None:
                options["key_ranges"], mask = self._ranges_and_mask(self.rows(q), side, chunk)
            self._masks[side, chunk] = options | {"mask": None if mask is None else mask[:, :, None]}
        return self._masks[side, chunk]

    def _ranges_and_mask(
        self, q: Tensor, side: int | None, chunk: int | None
    ) -> tuple[Tensor, Tensor | None]:
        request, number, _ = token_places(q, self.offsets)
        mask = None if self.tree is None else self.tree.mask
        if self.tree is not None and mask is not None:
            accepted = (self.lengths - self.tree.keys)[:, None]
            own_depths, key_depths = self.tree.depths()
            position = accepted + own_depths
        else:
            queries = q.shape[1] if self.offsets is None else self.offsets.diff()
            position = (self.lengths - queries)[request] + number
        begin, end = position - position % chunk if chunk else torch.zeros_like(position), position + 1
        if side is not None:
            begin = begin.maximum(position - side)
        if mask is not None:  # A speculative key's place in the cache is not its position.
            mask = mask & (key_depths >= (begin - accepted)[..., None])
            begin, end = begin.minimum(accepted), self.lengths[request]
        if self.spans is not None:
            end = spans_around(self.spans, request, position)[1]
        return torch.stack([begin, end], dim=-1), mask

    @functools.cached_property
    def key_offsets(self) -> Tensor:
        return _offsets(self.lengths)

    @functools.cached_property
    def _requests_and_visible_keys(self) -> tuple[Tensor, Tensor]:
        assert self.offsets is not None
        request, position, _ = token_places(self.lengths.new_empty(self.tokens, 0, 0), self.offsets)
        return request, (self.lengths - self.offsets.diff())[request] + position + 1

    def list_lengths(self, count: int) -> Tensor:
        """How many keys each token sees, or `count` if that is fewer."""
        if self._list_lengths is None:
            visible = self.lengths if self.offsets is None else self._requests_and_visible_keys[1]
            self._list_lengths = visible.clamp(max=count)
        return self._list_lengths

    def all_slots(self, space: str, page_size: int, count: int) -> Tensor:
        """The slots of the keys that each token of a prompt sees, padded with -1 to `count`."""
        if self._all_slots is None:
            request, visible = self._requests_and_visible_keys
            key = torch.arange(count, device=request.device).expand(self.lengths.shape[0], count)
            requests = torch.arange(key.shape[0], device=key.device)[:, None]
            slots = paged_slots(self.tables[space], page_size, requests, key).int()
            self._all_slots = slots[request].masked_fill_(key[:1] >= visible[:, None], -1)
        return self._all_slots


def _offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
