"""The sparse attention of DeepSeek-V3.2 and GLM-5, over the cache slots that `_indexer` chose."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

from foveal.integrations.vllm._backend import PLAIN_CACHES
from foveal.integrations.vllm._indexer import Indexer, require_same_pages
from foveal.integrations.vllm._latent import (
    LatentBackend,
    LatentBuilder,
    LatentImpl,
    LatentMetadata,
    Query,
    halves,
)
from foveal.integrations.vllm._step import Step
from foveal.integrations.vllm._support import lacks_fp8_instructions, refuse


class SparseBuilder(LatentBuilder):
    supports_non_causal_multi_token_decode = False

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> LatentMetadata:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if metadata.prefill is not None:
            metadata.prefill.route = SparseMLAPrefillRoute.DENSE_MHA
        return metadata

    def _expands_prompts(self, common: CommonAttentionMetadata) -> bool:
        """Only if all their keys would be chosen. Dense attention is then the same, and quicker."""
        if (
            common.max_query_len <= self._longest_chunk
            or self.vllm_config.attention_config.sparse_mla_force_mqa
        ):
            return False
        first = int((common.query_start_loc_cpu.diff() > self._longest_chunk).int().argmax())
        longest = int(common.seq_lens_cpu_upper_bound[first:].max())
        return longest <= self._layer.topk_buffer_width and super()._expands_prompts(common)

    def _plan_ahead(self, step: Step) -> None:
        layer = self._layer
        if step.parts[-1].queries:
            shape = (
                step.common.num_actual_tokens,
                layer.num_heads * layer.impl.dcp_world_size,
                layer.head_size,
            )
            options = partial(layer.impl.sparse_options, layer.kv_cache, step)
            self._steps.keep_plan(step, None, shape, options, lengths_matter=False)


class SparseImpl(LatentImpl, SharedTopkIndicesBuffer):
    is_sparse = True

    def __init__(
        self, topk_indices_buffer: torch.Tensor, index_group_builder: Any = None, **layer: Any
    ) -> None:
        """`index_group_builder` is vLLM's means of turning positions into slots, which these already are."""
        super().__init__(**layer)
        config = get_current_vllm_config()
        if self.indexer is not None and not isinstance(getattr(self.indexer, "indexer_op", None), Indexer):
            refuse(f"{config.model_config.architecture}, which has an indexer of its own")
        if self._format and (self.kv_lora_rank, self.qk_rope_head_dim) != (512, 64):
            refuse(f"fp8_ds_mla with rows of {self.kv_lora_rank} + {self.qk_rope_head_dim} elements")
        if self.indexer is not None and lacks_fp8_instructions():
            self.indexer.use_fused_indexer_q = False
        self.init_topk_indices_buffer(self.indexer, topk_indices_buffer)

    def record_logical_topk_ready(self) -> None:
        """The indexer ran on this stream, so there is nothing to wait for."""

    def prepare_for_batch(self, attn_metadata: LatentMetadata | None) -> None:
        if (
            attn_metadata is None
        ):  # vLLM is measuring its memory: show it the queries and outputs of a full step.
            lists, width = self.topk_indices_buffer, 2 * (self.head_size + self.kv_lora_rank)
            lists.new_empty((len(lists), self.num_heads * self.dcp_world_size, width), dtype=self._dtype)

    def sparse_options(self, cache: torch.Tensor, step: Step) -> dict[str, Any]:
        lists = self.topk_indices_buffer[: step.common.num_actual_tokens]
        options = {"kv": cache, "indices": lists, **self._options}
        # The start of a prompt has short lists. Decodes go without lengths, so that their plan never changes.
        if not step.parts[-1].queries and self.dcp_world_size == 1:
            options["lengths"] = step.once("lengths", lambda: step.visible_keys().clamp(max=lists.shape[1]))
        return options

    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: LatentMetadata, layer: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        step = attn_metadata.step
        step.once("same pages", partial(require_same_pages, step))
        options = self.sparse_options(kv_c_and_k_pe_cache, step)
        q, options["q_tail"] = halves(q)
        out, lse, _ = step.sparse_attention(q, step.parts[0].plans.get(None), **options)
        return out, lse if self.need_to_return_lse_for_decode else None


class SparseBackend(LatentBackend):
    supported_kv_cache_dtypes: ClassVar = [*PLAIN_CACHES, "fp8_ds_mla"]

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True
