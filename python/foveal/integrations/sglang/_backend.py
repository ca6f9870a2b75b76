"""What the back ends for all kinds of model share: page tables, steps and CUDA graphs."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from torch import Tensor

from foveal.integrations.sglang._step import Step
from foveal.integrations.sglang._support import refuse

FULL, WINDOW = IdSpaceKind.FULL, IdSpaceKind.SLIDING_WINDOW


class Backend(AttentionBackend):
    forward_metadata: Step
    # Only as many columns of the page tables are written as the longest request needs, which the host knows.
    requires_eager_metadata = True

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self.kv_cache_dtype = runner.kv_cache_dtype
        self.page_size: int = runner.page_size
        self._spaces = (FULL, WINDOW) if self.kv_layers.routes_to(WINDOW) else (FULL,)
        self._graph_tables: dict[str, Tensor] = {}

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if forward_batch.bidir_blocks is not None:
            refuse("a request with a bidirectional block")
        self._begin_step(forward_batch, self._page_tables(forward_batch))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        slots = self.req_to_token_pool.req_to_token
        shape = max_bs, -(-slots.shape[1] // self.page_size)
        self._graph_tables = {space: slots.new_zeros(shape, dtype=torch.int32) for space in self._spaces}

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if not forward_batch.forward_mode.is_decode_or_idle():
            refuse("prompts in full CUDA graphs: use --cuda-graph-backend-prefill breakable")
        for space, table in self._page_tables(forward_batch).items():
            self._graph_tables[space][: table.shape[0], : table.shape[1]] = table

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        tables = {space: table[: forward_batch.batch_size] for space, table in self._graph_tables.items()}
        self._begin_step(forward_batch, tables)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **extras: Any,
    ) -> Any:
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        shape = *q.shape[:2], layer.v_head_dim
        given = getattr(forward_batch, "_attn_output", None)  # Where a broken-up graph will read the result.
        out = q.new_empty(shape) if given is None else given.view(shape)
        lse = self._attend(q, k, v, out, layer, forward_batch, save_kv_cache and k is not None, extras)
        if unknown := [name for name, value in extras.items() if value is not None and value is not False]:
            refuse(f"a layer that passes {', '.join(unknown)}")
        return (out, lse) if forward_batch.mha_return_lse else out.flatten(1)

    forward_decode = forward_extend

    @abstractmethod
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
        """Fills `out` and returns `lse`. It removes from `extras` those that it honours."""

    def _space(self, layer: Any) -> Any:
        return WINDOW if WINDOW in self._spaces and self.kv_layers.plays(layer.layer_id, WINDOW) else FULL

    def _begin_step(self, batch: Any, tables: dict[str, Tensor]) -> None:
        has_window_slots = WINDOW in self._spaces and batch.out_cache_loc is not None
        window_slots = self.runner_ids.ids_in(WINDOW, batch.out_cache_loc) if has_window_slots else None
        self.forward_metadata = Step(batch, tables, window_slots)

    def _page_tables(self, batch: Any) -> dict[str, Tensor]:
        """SGLang lists each token's slot. Every page's first one gives its number."""
        known = batch.seq_lens_cpu
        longest = None if known is None or len(known) == 0 else max(int(known.max()), 1)
        slots = {
            FULL: self.req_to_token_pool.req_to_token[:, : longest : self.page_size][batch.req_pool_indices]
        }
        if WINDOW in self._spaces:
            slots[WINDOW] = self.runner_ids.ids_in(WINDOW, slots[FULL])
        return {
            space: each if self.page_size == 1 else each // self.page_size for space, each in slots.items()
        }


def score_options(layer: Any) -> dict[str, Any]:
    """SGLang's window counts the keys to one side of a query."""
    is_causal = layer.attn_type.value == "decoder"
    side = layer.sliding_window_size
    return {
        "scale": layer.scaling,
        "causal": is_causal,
        "window": (side, 0 if is_causal else side) if side is not None and side > -1 else None,
        "softcap": layer.logit_cap or None,
    }
