"""What the back ends for every kind of layer have in common."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    MultipleOf,
)

from foveal.integrations.vllm._step import Steps
from foveal.integrations.vllm._support import NAME

PLAIN_CACHES = ["auto", "float16", "bfloat16"]
E4M3_CACHES = ["fp8", "fp8_e4m3"]


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16] + [torch.float32] * current_platform.is_cpu()
    supported_kv_cache_dtypes: ClassVar = PLAIN_CACHES + E4M3_CACHES

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 1024

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class LongPageBackend(Backend):
    """A latent cache and an indexer's have one narrow row a token, so they are quicker in longer pages."""

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return max(default_block_size, 64)


class RefreshesDrafts:
    """For a builder: lets a drafter put its steps in one graph. Lengths change in place between them."""

    supports_draft_decode_metadata_update = True

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        metadata.step.forget()


class Builder(RefreshesDrafts, AttentionMetadataBuilder[Any]):
    """Its steps can be captured in a graph, whatever their requests."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._steps = Steps(vllm_config)
