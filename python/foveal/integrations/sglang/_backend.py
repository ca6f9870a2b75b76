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
from foveal.integrations.sglang._trees import DraftStep, Tree, verified_mask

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
        self._dtype, self._chunk = runner.dtype, runner.model_config.attention_chunk_size
        self._has_image_spans = hasattr(runner.model, "prepare_attn_masks")  # As Gemma 3 has.
        self._draft_step: DraftStep | None = None
        self.graph_tables: dict[str, Tensor] = {}
        self._graph_trees = torch.empty(0, dtype=torch.bool)
        self._staged_tree: tuple[Tensor, Tensor] | None = None  # The next step's mask, and its lengths.

    def grow(self, step: DraftStep) -> None:
        """Makes it the back end of one step of a draft model."""
        if WINDOW in self._spaces:
            refuse("a draft model whose windows have a cache of their own")
        self._draft_step = step

    def init_forward_metadata(self, forward_batch: Any) -> None:
        mask = None
        if _verifies_tree(forward_batch):
            mask = verified_mask(forward_batch.spec_info, forward_batch.seq_lens)
            self._staged_tree = mask, forward_batch.seq_lens
        self._begin_step(forward_batch, self._page_tables(forward_batch), mask, self._spans(forward_batch))

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """The step was prepared while the draft model was still growing the tree."""
        if self._staged_tree is not None:
            mask, lengths = self._staged_tree
            mask.copy_(verified_mask(spec_info, lengths))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        slots = self.req_to_token_pool.req_to_token
        tokens = max_num_tokens // max_bs
        beyond = tokens if self._draft_step is None else self._draft_step.keys
        shape = max_bs, -(-(slots.shape[1] + beyond) // self.page_size)
        self.graph_tables = {space: slots.new_zeros(shape, dtype=torch.int32) for space in self._spaces}
        self._graph_trees = slots.new_ones((max_bs, tokens, tokens), dtype=torch.bool)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        mode = forward_batch.forward_mode
        if mode.is_draft_extend_v2():
            refuse("a draft model's extension in CUDA graphs: set SGLANG_DISABLE_DRAFT_EXTEND_CUDA_GRAPH=1")
        if not (mode.is_decode_or_idle() or mode.is_target_verify()):
            refuse("prompts in full CUDA graphs: use --cuda-graph-backend-prefill breakable")
        for space, table in self._page_tables(forward_batch).items():
            self.graph_tables[space][: table.shape[0], : table.shape[1]] = table
        if _verifies_tree(forward_batch) and not in_capture:
            self._staged_tree = self._graph_trees[: len(forward_batch.seq_lens)], forward_batch.seq_lens
            self.update_verify_buffers_to_fill_after_draft(forward_batch.spec_info, None)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        tables = {space: table[: forward_batch.batch_size] for space, table in self.graph_tables.items()}
        mask = self._graph_trees[: forward_batch.batch_size] if _verifies_tree(forward_batch) else None
        self._begin_step(forward_batch, tables, mask, None)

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
        out = q.new_empty(shape, dtype=self._dtype) if given is None else given.view(shape)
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

    def _scores(self, layer: Any, q: Tensor) -> dict[str, Any]:
        """A layer's options over the step's cache."""
        options = score_options(layer)
        if not options["causal"]:
            return options
        chunk = self._chunk if layer.use_irope else None
        return options | self.forward_metadata.masks(q, options["window"] and options["window"][0], chunk)

    def _space(self, layer: Any) -> Any:
        return WINDOW if WINDOW in self._spaces and self.kv_layers.plays(layer.layer_id, WINDOW) else FULL

    def _begin_step(
        self, batch: Any, tables: dict[str, Tensor], mask: Tensor | None, spans: Tensor | None
    ) -> None:
        has_window_slots = WINDOW in self._spaces and batch.out_cache_loc is not None
        window_slots = self.runner_ids.ids_in(WINDOW, batch.out_cache_loc) if has_window_slots else None
        tree = None
        if self._draft_step is not None:
            tree = self._draft_step.tree(batch.seq_lens)
        elif batch.forward_mode.is_target_verify():
            tree = Tree(batch.spec_info.draft_token_num, batch.spec_info.draft_token_num, mask)
        self.forward_metadata = Step(batch, tables, window_slots, tree, spans)

    def _spans(self, batch: Any) -> Tensor | None:
        """A prompt's images, or its two bidirectional blocks."""
        spans: list[tuple[int, ...]] = []
        for request, (middle, end) in enumerate(batch.bidir_blocks or ()):
            spans += [(request, 0, middle - 1), (request, middle, end - 1)] if middle >= 0 else []
        if self._has_image_spans and batch.forward_mode.is_extend_without_speculative():
            for request, inputs in enumerate(batch.mm_inputs or ()):
                images = [item for item in getattr(inputs, "mm_items", ()) if item.is_image()]
                spans += [(request, *span) for image in images for span in image.offsets]
        return torch.tensor(spans).to(batch.seq_lens.device, non_blocking=True) if spans else None

    def _page_tables(self, batch: Any) -> dict[str, Tensor]:
        """SGLang lists each token's slot. Every page's first one gives its number."""
        known, rows = batch.seq_lens_cpu, self.req_to_token_pool.req_to_token
        longest = rows.shape[1] if known is None or len(known) == 0 else max(int(known.max()), 1)
        if self._draft_step is not None:
            longest += self._draft_step.keys
        elif batch.forward_mode.is_target_verify():
            longest += batch.spec_info.draft_token_num
        slots = {FULL: rows[:, : longest : self.page_size][batch.req_pool_indices]}
        if longest > rows.shape[1]:  # No query sees these keys.
            slots[FULL] = torch.nn.functional.pad(
                slots[FULL], (0, -(-longest // self.page_size) - slots[FULL].shape[1])
            )
        if WINDOW in self._spaces:
            slots[WINDOW] = self.runner_ids.ids_in(WINDOW, slots[FULL])
        return {
            space: each if self.page_size == 1 else each // self.page_size for space, each in slots.items()
        }


def _verifies_tree(batch: Any) -> bool:
    """One token a step makes a chain, which is causal."""
    return bool(batch.forward_mode.is_target_verify() and getattr(batch.spec_info, "topk", None) != 1)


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
