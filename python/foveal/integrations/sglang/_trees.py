"""Speculative tokens: the tree that the target model verifies, and the branches that a draft model grows."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.speculative.eagle_utils import default_tree_mask_mode
from torch import Tensor


class Tree(NamedTuple):
    """Each request's speculative keys, which follow the `seq_lens` that it has accepted."""

    queries: int
    keys: int
    mask: Tensor | None = None  # [B, queries, keys]. A chain needs none.

    def depths(self) -> tuple[Tensor, Tensor]:
        """How far past the accepted keys each query stands, `[B, queries]`, and each key that it sees."""
        assert self.mask is not None
        ancestors = self.mask.cumsum(-1) - 1
        return ancestors[..., -1], ancestors


def verified_mask(info: Any, lengths: Tensor) -> Tensor:
    """`[B, n, n]`, from SGLang's flat mask. Requests that only pad a graph's batch get any values."""
    tokens, flat = info.draft_token_num, info.custom_mask
    before = lengths.long() * (default_tree_mask_mode() == TreeMaskMode.FULL_MASK)  # Columns in each row.
    width = before + tokens
    first = (width.cumsum(0) - width) * tokens + before
    steps = torch.arange(tokens, device=lengths.device)
    places = first[:, None, None] + width[:, None, None] * steps[:, None] + steps
    mask: Tensor = flat.flatten()[places.clamp_(max=flat.numel() - 1)].bool()
    return mask


class DraftStep(NamedTuple):
    """A draft model's step. A request's branches are the queries of one call, so its keys are read once."""

    branches: int
    steps: int
    step: int
    page_size: int

    def _stride(self, lengths: Any) -> Any:
        """A branch has room for all steps. With pages it begins on its own, after a copy of the last one."""
        return -(-(lengths % self.page_size + self.steps) // self.page_size) * self.page_size

    @property
    def keys(self) -> int:
        return int((self.branches - 1) * self._stride(-1) + self.step + 1)

    def tree(self, lengths: Tensor) -> Tree:
        if self.branches == 1:
            return Tree(1, self.keys)
        firsts = self._stride(lengths)[:, None] * torch.arange(self.branches, device=lengths.device)
        past_first = torch.arange(self.keys, device=lengths.device) - firsts[..., None]
        return Tree(self.branches, self.keys, (past_first >= 0) & (past_first <= self.step))
