"""Latent attention (MLA). Decodes and short chunks read the latent rows; prompts expand them to heads."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata, max_decode_query_len
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import foveal
from foveal._step_plans import StepPlans
from foveal.integrations.vllm._backend import E4M3_CACHES, Backend, LongPageBackend, RefreshesDrafts
from foveal.integrations.vllm._step import Part, Step, Steps, invariance
from foveal.integrations.vllm._support import NAME, refuse, wants_fp8_queries

Query = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


@dataclass
class LatentMetadata(MLACommonMetadata[Any]):
    step: Step = field(init=False)  # Of the requests that read the latent rows, which vLLM calls decodes.


class LatentBuilder(RefreshesDrafts, MLACommonMetadataBuilder[LatentMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True
    # Expanding a row to heads costs as much as about 170 queries then save on it.
    reorder_batch_threshold = 128

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, LatentMetadata)
        self._steps = Steps(vllm_config)
        self._layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self._longest_chunk: int = self.reorder_batch_threshold

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> int:
        return int(max_decode_query_len(vllm_config))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> LatentMetadata:
        common = common_attn_metadata
        if not self._expands_prompts(common):
            self.reorder_batch_threshold = max(common.max_query_len, self._longest_chunk)
        metadata: LatentMetadata = super().build(common_prefix_len, common, fast_build)
        self.reorder_batch_threshold = self._longest_chunk
        if metadata.decode is not None:
            latent = common.unpadded(metadata.num_decode_tokens, metadata.num_decodes)
            metadata.step = self._steps.split(latent.replace(seq_lens=metadata.decode.seq_lens))
            self._plan_ahead(metadata.step)
        return metadata

    def _expands_prompts(self, common: CommonAttentionMetadata) -> bool:
        # The two forms round differently, and which one a token gets depends on the other requests.
        return not envs.VLLM_BATCH_INVARIANT

    def _plan_ahead(self, step: Step) -> None:
        layer, decodes = self._layer, step.parts[0]
        if decodes.queries:
            heads = layer.num_heads * layer.impl.dcp_world_size
            shape = (len(decodes.layout["seqlens_k"]), decodes.queries, heads, layer.head_size)
            options = partial(
                layer.impl.paged_options, layer, layer.kv_cache, step, decodes, layer.impl.q_type
            )
            self._steps.keep_plan(step, None, shape, options, q_type=layer.impl.q_type)


class LatentImpl(MLACommonImpl[LatentMetadata]):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name"):
            if layer[name] is not None:
                refuse(f"a latent layer with {name}")
        super().__init__(**layer)
        config = get_current_vllm_config()
        self._dtype = config.model_config.dtype
        self.supports_quant_query_input = self.kv_cache_dtype in E4M3_CACHES and wants_fp8_queries(config)
        self.q_type = torch.float8_e4m3fn if self.supports_quant_query_input else None
        self._format = "v32_fp8" if self.kv_cache_dtype == "fp8_ds_mla" else None
        self._options = {"scale": self.scale, "value_dim": self.kv_lora_rank, "kv_format": self._format}
        self._options |= invariance()

    def _rows(self, cache: torch.Tensor) -> torch.Tensor:
        return (cache.view(torch.float8_e4m3fn) if self.kv_cache_dtype in E4M3_CACHES else cache).unsqueeze(2)

    def _scale(self, k_scale: torch.Tensor) -> torch.Tensor | None:
        return k_scale.view(1) if self.kv_cache_dtype in E4M3_CACHES else None

    def paged_options(
        self, layer: Any, cache: torch.Tensor, step: Step, part: Part, q_type: torch.dtype | None
    ) -> dict[str, Any]:
        keys = {"k": self._rows(cache), "k_scale": self._scale(layer._k_scale)}
        keys["q_scale"] = layer._q_scale if q_type == torch.float8_e4m3fn else None
        return {**keys, "causal": step.common.causal, **part.layout, **self._options}

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.is_cuda:  # vLLM's writer joins a row's two halves in the same launch.
            super().do_kv_cache_update(
                kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale, skip_scale
            )
        elif kv_cache.numel():
            rows = torch.cat((kv_c_normed.unsqueeze(1), k_pe), -1)[: len(slot_mapping)]
            scale = self._scale(k_scale)
            foveal.write_cache(self._rows(kv_cache), rows, slot_mapping, kv_format=self._format, scale=scale)

    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: LatentMetadata, layer: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        (q, tail), step = halves(q), attn_metadata.step
        out, lses = q.new_empty((*q.shape[:2], self.kv_lora_rank), dtype=self._dtype), []
        for part in step.parts:
            options = self.paged_options(layer, kv_c_and_k_pe_cache, step, part, q.dtype)
            options["q_tail"] = None if tail is None else part.rows(tail)
            lses.append(step.attention(part.rows(q), part.plans.get(None), **options, out=part.rows(out))[1])
        if not self.need_to_return_lse_for_decode:
            return out, None
        lses = [lse.flatten(0, -2) for lse in lses]
        return out, lses[0] if len(lses) == 1 else torch.cat(lses)

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: LatentMetadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        prompts = attn_metadata.prefill
        if prompts.chunked_context is not None or not isinstance(prompts.prefill_backend, PromptBackend):
            arguments = (
                q,
                kv_c_normed,
                k_pe,
                kv_c_and_k_pe_cache,
                attn_metadata,
                k_scale,
                output,
                output_scale,
            )
            super().forward_mha(*arguments)
            return
        # With nothing to merge, vLLM would still copy the result.
        heads = self.kv_b_proj(kv_c_normed)[0].unflatten(1, (self.num_heads, -1))
        k, v = (
            self._concat_k_nope_k_pe(heads[..., : self.qk_nope_head_dim], k_pe),
            heads[..., -self.v_head_dim :],
        )
        prompts.prefill_backend.run_prefill_new_tokens(q, k, v, False, output.view(v.shape))


def halves(q: Query) -> tuple[torch.Tensor, torch.Tensor | None]:
    """vLLM may give a query as its latent and its rotary half."""
    return (q, None) if isinstance(q, torch.Tensor) else q


class PromptBackend(MLAPrefillBackend):
    """Attention over keys and values that vLLM has expanded to heads."""

    supported_dtypes = Backend.supported_dtypes

    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        super().prepare_metadata(prefill_metadata)
        self._plans: dict[int | None, StepPlans] = defaultdict(StepPlans)  # By chunk of the context.

    def run_prefill_new_tokens(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        return_softmax_lse: bool,
        out: torch.Tensor | None = None,
        output_scale: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if output_scale is not None:
            refuse("a layer whose output is quantised")
        offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), self._prefill_metadata.query_start_loc)
        out, lse = self._attend(None, q, k=k, v=v, **offsets, causal=True, heads_first=True, out=out)
        return (out, lse) if return_softmax_lse else out

    def run_prefill_context_chunk(
        self, chunk: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        offsets = {"cu_seqlens_q": chunk.query_start_loc, "cu_seqlens_k": chunk.cu_seq_lens}
        return self._attend(chunk.index, q, k=k, v=v, **offsets, heads_first=True, out=out)

    def _attend(
        self, chunk: int | None, q: torch.Tensor, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._plans[chunk].attention(q, scale=self.scale, **options, **invariance())


class LatentBackend(LongPageBackend):
    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return not cls.is_sparse()
