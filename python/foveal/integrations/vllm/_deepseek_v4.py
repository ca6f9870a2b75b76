"""DeepSeek-V4: each token attends to a window of one cache and to chosen rows of a compressed one.

Prompts and decodes alike read both packed caches where they lie. vLLM's builders make the lists.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.attention import DeepseekV4Indexer
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v4.nvidia.flashmla import (
    DeepseekSparseSWAFlashMLAMetadataBuilder,
    DeepseekV4FlashMLAAttention,
)
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4FlashMLAMetadataBuilder, DeepseekV4SparseMLABackend
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.compressor_utils import get_compressed_slot_mapping
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWABackend

from foveal._step_plans import StepPlans
from foveal.integrations.vllm._indexer import Indexer, IndexerBuilder, IndexerMetadata
from foveal.integrations.vllm._step import Part, Step
from foveal.integrations.vllm._support import NAME

_FORMAT = "v4_fp8"


class WindowBuilder(DeepseekSparseSWAFlashMLAMetadataBuilder):
    def build(self, *args: Any, **kwargs: Any) -> Any:
        metadata = super().build(*args, **kwargs)
        metadata.plans = StepPlans()
        return metadata

    def build_tile_scheduler(self, num_decode_tokens: int) -> dict[str, None]:
        """That is FlashMLA's."""
        return defaultdict(lambda: None)


class WindowBackend(DeepseekSparseSWABackend):
    @staticmethod
    def get_builder_cls() -> type[WindowBuilder]:
        return WindowBuilder


class CompressedBuilder(DeepseekV4FlashMLAMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM lists cache slots for what it counts as decodes, and mere positions for the rest.
        self.reorder_batch_threshold = sys.maxsize


class CompressedBackend(DeepseekV4SparseMLABackend):
    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_builder_cls() -> type[CompressedBuilder]:
        return CompressedBuilder


@dataclass
class V4IndexerMetadata(IndexerMetadata):
    # vLLM's indexer reads these, to skip a step in which every key is chosen.
    max_seq_len: int
    num_decode_tokens: int
    num_prefill_tokens: int = 0


class V4IndexerBuilder(IndexerBuilder):
    supports_draft_decode_metadata_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        tokens = self.vllm_config.scheduler_config.max_num_batched_tokens
        self._slots = torch.empty(tokens, dtype=torch.int64, device=self.device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> V4IndexerMetadata:
        common, spec = common_attn_metadata, self.kv_cache_spec
        slots = get_compressed_slot_mapping(
            common.num_actual_tokens, common.slot_mapping, common.query_start_loc, common.seq_lens,
            common.block_table_tensor, int(spec.num_states), spec.tokens_per_state, out=self._slots,
        )  # fmt: skip
        step = super().build(common_prefix_len, common, fast_build).step
        return V4IndexerMetadata(step, slots, common.max_seq_len, common.num_actual_tokens)


class V4IndexerBackend(DeepseekV4IndexerBackend):
    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_builder_cls() -> type[V4IndexerBuilder]:
        return V4IndexerBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return True


class CompressedIndexer(Indexer):
    """Each key stands for several tokens. The lists hold positions, as those that vLLM fills itself do."""

    backend = V4IndexerBackend

    def __init__(
        self, *args: Any, compress_ratio: int, skip_k_cache_insert: bool, use_fp4_cache: bool
    ) -> None:
        super().__init__(*args)
        assert skip_k_cache_insert and not use_fp4_cache
        self._ratio = compress_ratio

    def forward(self, hidden_states: torch.Tensor, q: torch.Tensor, k: Any, weights: torch.Tensor) -> None:
        self.select(q, None, weights, self.topk_indices_buffer)

    def _options(self, step: Step, part: Part) -> dict[str, Any]:
        lengths = step.once("compressed keys", lambda: step.visible_keys() // self._ratio)
        return {**part.layout, "seqlens_k": None, "lengths": part.rows(lengths), "slots": False}


class V4Indexer(DeepseekV4Indexer):
    def _get_attn_cls(self) -> type[CompressedIndexer]:
        return CompressedIndexer


class V4Attention(DeepseekV4FlashMLAAttention):
    """It inherits the projection of the output, and replaces all that calls FlashMLA."""

    backend_cls = CompressedBackend
    swa_backend_cls = WindowBackend

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        """vLLM's kernel that prepares the queries takes powers of two from 8."""
        return max(8, 1 << (num_heads - 1).bit_length())

    def _get_indexer_cls(self, vllm_config: Any) -> type[V4Indexer]:
        return V4Indexer

    def forward_mqa(
        self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, output: torch.Tensor
    ) -> None:
        layers = get_forward_context().attn_metadata
        if layers is None:  # vLLM is measuring its memory.
            output.zero_()
            return
        window = layers[self.swa_cache_layer.prefix]
        decodes, tokens = window.num_decode_tokens, window.num_decode_tokens + window.num_prefill_tokens
        compressed = self._compressed_lists(layers.get(self.prefix), window, tokens)
        heads = slice(0, self.n_local_heads)
        for rows, slots, lengths in (
            (slice(0, decodes), window.decode_swa_indices, window.decode_swa_lens),
            (slice(decodes, tokens), window.prefill_swa_indices, window.prefill_swa_lens),
        ):
            if rows.start == rows.stop:
                continue
            options = {"kv": self.swa_cache_layer.kv_cache, "kv_format": _FORMAT, "indices": slots[:, 0]}
            options |= {"lengths": lengths, "scale": self.scale, "sink": self.attn_sink[heads]}
            if compressed:
                options |= {"extra_kv": self.kv_cache, "extra_kv_format": _FORMAT}
                options |= {"extra_indices": compressed[0][rows], "extra_lengths": compressed[1][rows]}
            window.plans.sparse_attention(q[rows, heads], **options, out=output[rows, heads])

    def _compressed_lists(self, metadata: Any, window: Any, tokens: int) -> tuple[torch.Tensor, ...]:
        """Each token's slots in the compressed cache and their number, if the layer has that cache."""
        if self.compress_ratio == 1:
            return ()
        if self.indexer is None:
            return metadata.c128a_global_decode_topk_indices[:, 0], metadata.c128a_decode_topk_lens
        return tuple(
            compute_global_topk_indices_and_lens(
                self.topk_indices_buffer[:tokens],
                window.token_to_req_indices,
                metadata.block_table,
                metadata.block_size // self.compress_ratio,
                window.is_valid_token[:tokens],
            )
        )
