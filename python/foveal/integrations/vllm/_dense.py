"""Ordinary attention: decoders, encoders and the attention between them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadata,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops import dcp

import foveal
from foveal.integrations.vllm._backend import E4M3_CACHES, Backend, Builder
from foveal.integrations.vllm._ranges import key_ranges, new_spans
from foveal.integrations.vllm._step import Part, Step, invariance
from foveal.integrations.vllm._support import refuse, wants_fp8_queries

_FP8_HEAD_SIZES = (64, 128, 256)


@dataclass
class DenseMetadata(AttentionMetadata):
    step: Step
    spans: torch.Tensor | None  # Of the images among the step's tokens.
    # vLLM's own layers and connectors read these.
    num_actual_tokens: int
    max_query_len: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor


class DenseBuilder(Builder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._examples = {layer.impl.kind: layer for layer in layers}.values()
        self._whole = any(layer.impl.is_encoder or layer.impl.dcp_world_size > 1 for layer in layers)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        """Only the host knows a prompt's images."""
        has_spans = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_BATCH if has_spans else cls._cudagraph_support

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> DenseMetadata:
        common = common_attn_metadata
        spans = new_spans(common)
        has_ranges = spans is not None or isinstance(common.causal, torch.Tensor)
        if has_ranges and self.vllm_config.parallel_config.decode_context_parallel_size > 1:
            refuse("images or causality by request with --decode-context-parallel-size above 1")
        step = self._steps.split(common, whole=self._whole or has_ranges)
        if step.parts and (decodes := step.parts[0]).queries:
            for layer in self._examples:
                impl = layer.impl
                shape = (len(decodes.layout["seqlens_k"]), decodes.queries, impl.num_heads, impl.head_size)
                options = partial(
                    impl.paged_options, layer, layer.kv_cache, decodes, common.causal, impl.q_type
                )
                self._steps.keep_plan(step, impl.kind, shape, options, q_type=impl.q_type)
        return DenseMetadata(
            step,
            spans,
            common.num_actual_tokens,
            common.max_query_len,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
        )


class DenseImpl(AttentionImpl[DenseMetadata]):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        if given := [name for name, value in others.items() if value is not None]:
            refuse(f"a layer with {', '.join(given)}")
        if self.dcp_world_size > 1 and (sliding_window or alibi_slopes is not None):
            refuse("a sliding window or ALiBi with --decode-context-parallel-size above 1")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.supports_quant_query_input = (
            kv_cache_dtype in E4M3_CACHES
            and head_size in _FP8_HEAD_SIZES
            and not (self.is_encoder or self.dcp_world_size > 1)  # These read keys that aren't in the cache.
            and wants_fp8_queries(get_current_vllm_config())
        )
        self.q_type = torch.float8_e4m3fn if self.supports_quant_query_input else None
        self.sinks = sinks
        self._reach = sliding_window - 1 if sliding_window else None
        self._options = {"scale": self.scale, "softcap": logits_soft_cap or None, **invariance()}
        if alibi_slopes is not None:
            self._options["alibi_slopes"] = torch.as_tensor(
                alibi_slopes, dtype=torch.float32, device=current_platform.device_type
            )
        # Layers of one kind share a plan.
        self.kind = (num_heads, head_size, self._reach, bool(logits_soft_cap), alibi_slopes is not None)
        if self.dcp_world_size > 1:
            self._parallel = get_current_vllm_config().parallel_config

    def _sinks(self) -> torch.Tensor | None:
        return None if self.sinks is None else self.sinks.detach()

    def _keys_and_values(self, cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """vLLM's cache is `[pages, Hkv, page, D + Dv]`, with FP8 as bytes."""
        rows = (cache.view(torch.float8_e4m3fn) if self.kv_cache_dtype in E4M3_CACHES else cache).transpose(
            1, 2
        )
        return rows[..., : self.head_size], rows[..., self.head_size :]

    def _scales(self, layer: Any) -> tuple[Any, Any]:
        if self.kv_cache_dtype not in E4M3_CACHES:
            return None, None
        return layer._k_scale.expand(self.num_kv_heads), layer._v_scale.expand(self.num_kv_heads)

    def _scoring(self, causal: bool) -> dict[str, Any]:
        window = None if self._reach is None else (self._reach, 0 if causal else self._reach)
        return {"causal": causal, "window": window, "sink": self._sinks(), **self._options}

    def paged_options(
        self, layer: Any, cache: torch.Tensor, part: Part, causal: bool, q_type: torch.dtype | None = None
    ) -> dict[str, Any]:
        (k, v), (k_scale, v_scale) = self._keys_and_values(cache), self._scales(layer)
        return {
            "k": k,
            "v": v,
            "q_scale": layer._q_scale.expand(self.num_kv_heads) if q_type == torch.float8_e4m3fn else None,
            "k_scale": k_scale,
            "v_scale": v_scale,
            **part.layout,
            **self._scoring(causal),
        }

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
    ) -> None:
        if self.is_encoder:
            return
        rows = key[: len(slots)], value[: len(slots)]
        foveal.write_cache(self._keys_and_values(cache), rows, slots, scale=self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: DenseMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            refuse("a layer whose output is quantised")
        if attn_metadata is None:  # vLLM is measuring its memory.
            return output.zero_()
        step = attn_metadata.step
        for part in step.parts:
            q, out = part.rows(query), part.rows(output)
            if self.is_encoder:
                step.attention(q, **self._own_options(part, key, value, causal=False), out=out)
            elif self.dcp_world_size > 1:
                own = self._own_options(part, key, value, step.common.causal) | {"sink": None}
                pieces = self._attend_to_shards(layer, kv_cache, step, q), step.attention(q, **own)
                foveal.merge(*zip(*pieces, strict=True), sink=self._sinks(), out=out)
            else:
                options = self.paged_options(layer, kv_cache, part, step.common.causal is True, q.dtype)
                options |= self._ranges(layer, attn_metadata)
                step.attention(q, part.plans.get(self.kind), **options, out=out)
        return output

    def _ranges(self, layer: Any, metadata: DenseMetadata) -> dict[str, Any]:
        """In place of `causal` and `window`, where they don't suffice. The step then has one part."""
        step, spans = metadata.step, metadata.spans if layer.use_mm_prefix else None
        if spans is None and not isinstance(step.common.causal, torch.Tensor):
            return {}
        kind = self._reach, layer.mm_prefix_clamp_sliding_window
        ranges = step.once((spans is None, *kind), partial(key_ranges, step, spans, *kind))
        return {"key_ranges": ranges, "causal": False, "window": None}

    def _own_options(
        self, part: Part, key: torch.Tensor, value: torch.Tensor, causal: bool
    ) -> dict[str, Any]:
        """For attention among the step's own tokens."""
        offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), part.layout["cu_seqlens_q"])
        return {"k": part.rows(key), "v": part.rows(value), **offsets, **self._scoring(causal)}

    def _attend_to_shards(
        self, layer: Any, cache: torch.Tensor, step: Step, q: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Attention to the earlier steps' tokens, which context parallelism has dealt to the ranks."""
        group, common = get_dcp_group(), step.common

        def count_local_keys() -> Any:
            earlier = common.seq_lens - common.query_start_loc.diff()
            interleave = self._parallel.cp_kv_cache_interleave_size
            return get_dcp_local_seq_lens(earlier, self.dcp_world_size, self.dcp_rank, interleave)

        options = self.paged_options(layer, cache, step.parts[0], causal=False)
        options |= {"seqlens_k": step.once("local keys", count_local_keys), "sink": None}
        out, lse = step.attention(group.all_gather(q.contiguous(), 1), **options)
        combine = dcp.dcp_a2a_lse_reduce if self._parallel.dcp_comm_backend == "a2a" else dcp.cp_lse_ag_out_rs
        out, lse = combine(out, lse, group, return_lse=True)
        return out, lse


class DenseBackend(Backend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[DenseImpl]:
        return DenseImpl

    @staticmethod
    def get_builder_cls() -> type[DenseBuilder]:
        return DenseBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
