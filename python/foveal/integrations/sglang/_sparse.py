"""Latent models whose indexer chooses the keys: DeepSeek-V3.2 and GLM-5.

SGLang's indexer has no hook for a back end. It keeps its projections and its cache, and on each indexer of
the model two methods are replaced: those that call DeepGEMM and the top-k.
"""

from __future__ import annotations

import inspect
from typing import Any

from sglang.srt.configs.model_config import get_dsa_index_topk
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod
from torch import Tensor

import foveal
from foveal.integrations.sglang._backend import FULL, score_options
from foveal.integrations.sglang._latent import LatentBackend
from foveal.integrations.sglang._support import refuse, refuse_any

_FORMAT_OF_ROW_BYTES = {656: "v32_fp8", 528: "v32_fp8_nope"}
_REPLACED_METHODS = ("_get_topk_paged", "_get_topk_ragged")


class SparseBackend(LatentBackend):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self._top_k: int = get_dsa_index_topk(runner.model_config.hf_config)
        pool = self.token_to_kv_pool
        if type(pool) is not DSATokenToKVPool:
            refuse(f"a sparse model whose cache is a {type(pool).__name__}")
        if pool.dsa_kv_cache_store_fp8:
            self.kv_format = _FORMAT_OF_ROW_BYTES.get(pool.kv_cache_dim) or refuse(
                f"rows of {pool.kv_cache_dim} bytes"
            )
        for module in runner.model.modules():
            if isinstance(module, RadixAttention):
                scores = score_options(module)
                refuse_any(
                    {"sparse attention with a window or a soft cap": scores["window"] or scores["softcap"]}
                )
            elif (indexer := getattr(module, "indexer", None)) is not None:
                self._take_over(indexer)

    def choose_method(self, attention: Any, batch: Any) -> Any:
        """A whole prompt no longer than the top-k attends to all its keys, which is cheaper expanded."""
        is_whole = batch.forward_mode.is_extend() and not any(batch.extend_prefix_lens_cpu)
        if is_whole and max(batch.extend_seq_lens_cpu, default=0) <= self._top_k:
            return super().choose_method(attention, batch)
        return AttnForwardMethod.MLA

    def get_indexer_metadata(self, layer_id: int, forward_batch: Any) -> SparseBackend:
        """The indexer uses its next two methods where no request is longer than the top-k."""
        return self

    def get_seqlens_expanded(self) -> Tensor:
        return self.forward_metadata.list_lengths(self._top_k)

    def topk_transform(self, logits: Tensor, topk: int) -> Tensor:
        return self.forward_metadata.all_slots(FULL, self.page_size, topk)

    def _take_over(self, indexer: Any) -> None:
        if type(indexer) is not Indexer:
            refuse(f"the indexer {type(indexer).__name__}")
        refuse_any(
            {
                "an indexer that always keeps the first or the latest tokens": indexer.num_init_tokens
                or indexer.num_local_tokens,
                "FlashIndexer": indexer.linear_gate is not None,
            }
        )

        def select(
            forward_batch: Any,
            layer_id: int,
            q_fp8: Tensor,
            weights: Tensor,
            metadata: object,
            topk_result: Tensor | None = None,
            x: object = None,
        ) -> Tensor:
            return self._select(layer_id, q_fp8, weights, indexer.index_topk, topk_result)

        known = list(inspect.signature(select).parameters)
        for name in _REPLACED_METHODS:
            given = list(inspect.signature(getattr(Indexer, name)).parameters)[1:]
            if given != known[: len(given)]:
                refuse(f"this SGLang, whose Indexer.{name} takes {given}")
            setattr(indexer, name, select)

    def _select(self, layer_id: int, q: Tensor, weights: Tensor, count: int, out: Tensor | None) -> Tensor:
        """The cache slots of each token's keys. Rows that only pad the batch get none."""
        step, tokens = self.forward_metadata, q.shape[0]
        pages = self.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id)
        chosen = foveal.select_tokens(
            step.rows(q),
            pages.view(pages.shape[0], self.page_size, -1),
            step.rows(weights[:tokens].reshape(q.shape[:2])),
            count,
            kv_format="index_fp8",
            out=None if out is None else step.rows(out[:tokens]),
            **step.layout(FULL),
        )
        return chosen.view(tokens, count) if out is None else out

    def _attend_to_rows(
        self, q: Tensor, rows: Tensor, out: Tensor, layer: Any, extras: dict[str, Any]
    ) -> Tensor:
        step, slots = self.forward_metadata, extras.pop("topk_indices", None)
        if step.spans is not None:
            refuse("a sparse model's request with a bidirectional block")
        if slots is None:
            refuse("a layer of a sparse model that has no chosen tokens")
        return step.plans.sparse_attention(
            q,
            rows,
            slots[: q.shape[0]],
            out=out,
            lengths=step.list_lengths(slots.shape[1]),
            scale=layer.scaling,
            value_dim=layer.v_head_dim,
            kv_format=self.kv_format,
        )[1]
