"""One step of the engine as Foveal's calls see it: its requests, in one or two parts, and their plans."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len

import foveal
from foveal._step_plans import StepPlans

_Value = TypeVar("_Value")

# A plan stays right as lengths change. It is kept until one has moved this far, a fraction of a key block.
_DRIFT = 16


def invariance() -> dict[str, Any]:
    """The options for vLLM's batch-invariant mode.

    How a prompt is cut into chunks depends on the other requests, so no row's keys are split at all.
    """
    return {"batch_invariant": True, "splits": 1} if envs.VLLM_BATCH_INVARIANT else {}


@dataclass
class Part:
    """Neighbouring requests that one call serves."""

    tokens: slice
    queries: int | None  # Of each request, if they are decodes of one length.
    layout: dict[str, Any]  # The call's offsets, lengths and page table.
    plans: dict[Hashable, foveal.Plan] = field(default_factory=dict)  # Made ahead, by kind of layer.

    def rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """These requests' rows of a tensor that has one for each token, in the shape that the call takes."""
        rows = tensor[self.tokens]
        return rows.unflatten(0, (-1, self.queries)) if self.queries else rows


class Step:
    """What the layers of a step share. The first that needs a thing makes it, inside any CUDA graph."""

    def __init__(self, common: CommonAttentionMetadata, parts: list[Part]) -> None:
        self.common = common
        self.parts = parts
        self._plans = StepPlans()
        self._made: dict[Hashable, Any] = {}

    def attention(self, q: torch.Tensor, plan: foveal.Plan | None = None, **options: Any) -> tuple[Any, Any]:
        return foveal.attention(q, plan=plan, **options) if plan else self._plans.attention(q, **options)

    def sparse_attention(self, q: torch.Tensor, plan: foveal.Plan | None, **options: Any) -> tuple[Any, ...]:
        if plan:
            return foveal.sparse_attention(q, plan=plan, **options)
        return self._plans.sparse_attention(q, **options)

    def once(self, name: Hashable, make: Callable[[], _Value]) -> _Value:
        if name not in self._made:
            self._made[name] = make()
        value: _Value = self._made[name]
        return value

    def forget(self) -> None:
        """Drops all that was made from the lengths."""
        self._plans.clear()
        self._made.clear()
        for part in self.parts:
            part.plans.clear()

    def token_requests(self) -> torch.Tensor:
        """Each token's request. Padding counts to the last."""
        ends = self.common.query_start_loc[1 : self.common.num_reqs]
        return self.once("requests", lambda: torch.bucketize(self._token_numbers(), ends, right=True))

    def visible_keys(self) -> torch.Tensor:
        """How many keys each token sees: its position, plus one. Padding sees no more than the last token."""

        def count() -> torch.Tensor:
            requests, common = self.token_requests(), self.common
            later = common.query_start_loc[1:][requests] - 1 - self._token_numbers()
            return (common.seq_lens[requests] - later.clamp_(min=0)).clamp_(min=0)  # type: ignore[no-any-return]

        return self.once("visible keys", count)

    def _token_numbers(self) -> torch.Tensor:
        tokens, device = self.common.num_actual_tokens, self.common.seq_lens.device
        return self.once("tokens", lambda: torch.arange(tokens, dtype=torch.int32, device=device))


class Steps:
    """Makes the steps of one metadata builder, and keeps the plans for their decodes."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._longest_decode = max_decode_query_len(config)
        speculation = config.speculative_config
        # With adaptive verification only the device knows how many queries a request has.
        is_adaptive = speculation is not None and speculation.enable_adaptive_verification
        self._stays_whole = is_adaptive or envs.VLLM_BATCH_INVARIANT
        self._plans: dict[Hashable, tuple[foveal.Plan, np.ndarray[Any, Any]]] = {}

    def split(self, common: CommonAttentionMetadata, *, whole: bool = False) -> Step:
        """vLLM puts decodes first. They get a call of their own, as they are quickest with other tiles."""
        # A graph that is captured for any batch can't rely on the lengths that it was captured with.
        whole |= self._stays_whole or self._config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL
        decodes, queries = (0, 0) if whole else self._count_decodes(common)
        first = decodes * queries
        table, lengths = common.block_table_tensor, common.seq_lens
        parts = []
        if decodes:
            layout = {"page_table": table[:decodes], "seqlens_k": lengths[:decodes]}
            parts.append(Part(slice(0, first), queries, layout))
        if first < common.num_actual_tokens:
            rest = slice(decodes, common.num_reqs)
            offsets = common.query_start_loc[decodes : common.num_reqs + 1]
            layout = {"page_table": table[rest], "seqlens_k": lengths[rest]}
            layout["cu_seqlens_q"] = offsets - first if first else offsets
            parts.append(Part(slice(first, common.num_actual_tokens), None, layout))
        return Step(common, parts)

    def _count_decodes(self, common: CommonAttentionMetadata) -> tuple[int, int]:
        """How many leading requests have the same few queries, and that number."""
        counts = np.diff(common.query_start_loc_cpu.numpy()[: common.num_reqs + 1])
        queries = int(counts[0]) if len(counts) else 0
        if not 0 < queries <= self._longest_decode:
            return 0, 0
        decodes = int(np.append(counts != queries, True).argmax())
        # A graph's padding is requests without queries, which have their rows all the same.
        is_padded = len(counts) * queries == common.num_actual_tokens and not counts[decodes:].any()
        return (len(counts) if is_padded else decodes), queries

    def keep_plan(
        self,
        step: Step,
        kind: Hashable,
        shape: tuple[int, ...],
        options: Callable[[], dict[str, Any]],
        *,
        lengths_matter: bool = True,
        q_type: torch.dtype | None = None,
    ) -> None:
        """Plans the step's decodes, whose `q` has this shape, ahead of the layers and outside any graph.

        Each shape's plan stays where its graph reads it, and most steps needn't rewrite it.
        """
        seen = step.common.seq_lens_cpu_upper_bound
        if seen is None:
            return
        lengths = seen.numpy()[: shape[0] if lengths_matter else 0]
        key = kind, shape, step.common.causal
        plan, planned = self._plans.get(key, (None, lengths))
        if plan is None or len(lengths) != len(planned) or np.abs(lengths - planned).max(initial=0) >= _DRIFT:
            q = step.common.seq_lens.new_empty(shape, dtype=q_type or self._config.model_config.dtype)
            plan = foveal.plan(q, **options(), out=plan)
            self._plans[key] = plan, lengths.copy()
        step.parts[0].plans[kind] = plan
