"""Models that cache one latent row a token (MLA), such as DeepSeek-V3."""

from __future__ import annotations

from typing import Any

from sglang.srt.mem_cache.layout.paged_view import paged_view
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod
from torch import Tensor

import foveal
from foveal.integrations.sglang import NAME
from foveal.integrations.sglang._backend import FULL, Backend, score_options


class LatentBackend(Backend):
    """A layer attends to the latent rows, or for a prompt first expands them to keys and values."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.kv_format: str | None = None
        AttentionBackendRegistry.register(NAME, self.choose_method)

    def choose_method(self, attention: Any, batch: Any) -> Any:
        """When to expand depends on the arithmetic, which is the same as FlashAttention's."""
        if batch.bidir_blocks is not None:  # Only attention to the latent rows takes their ranges.
            return AttnForwardMethod.MLA
        return AttentionBackendRegistry.get_handler("fa3")(attention, batch)

    def _attend(
        self,
        q: Tensor,
        k: Any,
        v: Any,
        out: Tensor,
        layer: Any,
        batch: Any,
        saves: bool,
        extras: dict[str, Any],
    ) -> Tensor:
        if batch.attn_attend_prefix_cache is not None:
            return self._attend_to_expanded(q, k, v, out, layer, batch)
        if saves:
            slots: Any = (
                batch.out_cache_loc if self._space(layer) == FULL else self.forward_metadata.window_slots
            )
            rows = paged_view(self.kv_layers.layer(layer.layer_id).key(), self.page_size)
            foveal.write_cache(rows, k, slots[: k.shape[0]], kv_format=self.kv_format)
        rows = paged_view(self.kv_layers.read(layer.layer_id).key(), self.page_size)
        return self._attend_to_rows(q, rows, out, layer, extras)

    def _attend_to_rows(
        self, q: Tensor, rows: Tensor, out: Tensor, layer: Any, extras: dict[str, Any]
    ) -> Tensor:
        step = self.forward_metadata
        return step.plans.attention(
            step.rows(q),
            rows,
            out=step.rows(out),
            value_dim=layer.v_head_dim,
            **step.layout(self._space(layer)),
            **self._scores(layer, q),
        )[1]

    def _attend_to_expanded(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, layer: Any, batch: Any
    ) -> Tensor:
        """`k` and `v` are those of whole requests, of their new tokens, or of one chunk of their prefixes."""
        step, options = self.forward_metadata, score_options(layer)
        if not batch.attn_attend_prefix_cache:
            offsets = step.key_offsets if batch.mha_one_shot else step.offsets
            return step.plans.attention(
                q, k, v, out=out, cu_seqlens_q=step.offsets, cu_seqlens_k=offsets, **options
            )[1]
        # Chunks of one shape may hold different requests' keys, so they share no plan.
        chunk = batch.prefix_chunk_idx
        prefixes = step.lengths - batch.extend_seq_lens
        return foveal.attention(
            q,
            k,
            v,
            out=out,
            cu_seqlens_q=step.offsets,
            cu_seqlens_k=batch.prefix_chunk_cu_seq_lens[chunk],
            q_offset=prefixes - batch.prefix_chunk_starts[chunk],
            **options,
        )[1]
