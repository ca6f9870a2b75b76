"""DeepSeek's lightning indexer and its top-k, in place of DeepGEMM and vLLM's kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backend import (
    AttentionMetadata,
    CommonAttentionMetadata,
)

import foveal
from foveal.integrations.vllm._backend import Builder, LongPageBackend
from foveal.integrations.vllm._sharded_selection import select_across_ranks
from foveal.integrations.vllm._step import Step
from foveal.integrations.vllm._support import refuse

_FORMAT = "index_fp8"
_SCORE_BYTES = 256 << 20  # More than a selection holds at a time, on any card.


@dataclass
class IndexerMetadata(AttentionMetadata):
    step: Step
    slot_mapping: torch.Tensor


class IndexerBuilder(Builder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> IndexerMetadata:
        common = common_attn_metadata
        step = self._steps.split(
            common, whole=self.vllm_config.parallel_config.decode_context_parallel_size > 1
        )
        if step.parts and not (prompts := step.parts[-1]).queries and common.max_query_len > 1:
            # The table's width sets the size of a row of scores, and so how many rows a launch takes.
            pages = -(-common.max_seq_len // self.kv_cache_spec.block_size)
            prompts.layout["page_table"] = prompts.layout["page_table"][:, :pages]
        return IndexerMetadata(step, common.slot_mapping)


class IndexerBackend(LongPageBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        raise NotImplementedError("An indexer's cache has no attention of its own")

    @staticmethod
    def get_builder_cls() -> type[IndexerBuilder]:
        return IndexerBuilder


class Indexer(torch.nn.Module):
    """Stands where vLLM has its `SparseAttnIndexer`, and writes cache slots where that writes positions."""

    backend: Any = IndexerBackend
    # vLLM's V3.2 reads these, to pass them on.
    topk_backend = "auto"
    logits_dtype = torch.float32

    def __init__(
        self,
        k_cache: Any,
        quant_block_size: int,
        scale_fmt: str,
        topk_tokens: int,
        head_dim: int,
        max_model_len: int,
        max_total_seq_len: int,
        topk_indices_buffer: torch.Tensor,
    ) -> None:
        super().__init__()
        if (head_dim, quant_block_size) != (128, 128):
            refuse(f"an indexer with heads of {head_dim} elements: its cache has rows of 128")
        self.k_cache = k_cache
        self.topk_indices_buffer = topk_indices_buffer
        self._parallel = get_current_vllm_config().parallel_config
        k_cache.get_attn_backend = lambda: self.backend
        k_cache.foveal_select = self.select

    def forward(
        self, hidden_states: torch.Tensor, q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor
    ) -> Any:
        torch.ops.vllm.foveal_indexer(self.k_cache.prefix, q, k, weights, self.topk_indices_buffer)
        return self.topk_indices_buffer

    def select(
        self, q: torch.Tensor, k: torch.Tensor | None, weights: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Writes the keys `k`, unless the model has, and then each token's list."""
        layers = get_forward_context().attn_metadata
        if not isinstance(layers, dict):  # vLLM is measuring its memory.
            q.new_empty(_SCORE_BYTES, dtype=torch.uint8)
            return
        metadata, cache = layers[self.k_cache.prefix], self.k_cache.kv_cache
        if k is not None:
            slots = metadata.slot_mapping[: len(k)]
            foveal.write_cache(cache, k[: len(slots)], slots, kv_format=_FORMAT)
        if self._parallel.decode_context_parallel_size > 1:
            select_across_ranks(
                metadata.step, q, cache, weights, out, self._parallel.cp_kv_cache_interleave_size
            )
            return
        for part in metadata.step.parts:
            options = {"kv_format": _FORMAT, "out": part.rows(out), **self._options(metadata.step, part)}
            foveal.select_tokens(part.rows(q), cache, part.rows(weights), out.shape[1], **options)

    def _options(self, step: Step, part: Any) -> dict[str, Any]:
        return dict(part.layout)


def select_for(cache_name: str, *, q: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> bool:
    """Runs the indexer of that cache, if it is Foveal's."""
    select = getattr(get_forward_context().no_compile_layers[cache_name], "foveal_select", None)
    if select is not None:
        select(q, None, weights, out)
    return select is not None


def require_same_pages(step: Step) -> None:
    """A slot of the indexer's cache is one of the latent cache only if one table serves both."""
    table = step.common.block_table_tensor.data_ptr()
    for metadata in get_forward_context().attn_metadata.values():
        if (
            isinstance(metadata, IndexerMetadata)
            and metadata.step.common.block_table_tensor.data_ptr() != table
        ):
            refuse("a model whose indexer and attention are in different cache groups")


@eager_break_during_capture  # type: ignore[untyped-decorator]
def _write_and_select(
    cache_name: str, q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
) -> None:
    get_forward_context().no_compile_layers[cache_name].foveal_select(q, k, weights, out)


direct_register_custom_op("foveal_indexer", _write_and_select, ["out"], fake_impl=lambda *_, **__: None)
