"""Models that cache keys and values."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.mem_cache.layout.paged_view import paged_kv_view
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from torch import Tensor

from foveal.integrations.sglang._backend import Backend


class DenseBackend(Backend):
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
        step, options = self.forward_metadata, self._scores(layer, q)
        if saves:
            places = KVWriteLoc.for_batch(
                batch, window_locs=window_write_locs(self.runner_ids, step.window_slots)
            )
            self.kv_layers.layer(layer.layer_id).store(layer, places, k, v, layer.k_scale, layer.v_scale)
        keys, values = self.kv_layers.read(layer.layer_id).kv()
        if keys.dtype == torch.float8_e4m3fn:
            options.update(k_scale=_scale(layer.k_scale, layer), v_scale=_scale(layer.v_scale, layer))
        if (sinks := extras.pop("sinks", None)) is not None:
            options["sink"] = sinks.detach()
        return step.plans.attention(
            step.rows(q),
            paged_kv_view(keys, self.page_size, layer.tp_k_head_num, layer.qk_head_dim),
            paged_kv_view(values, self.page_size, layer.tp_v_head_num, layer.v_head_dim),
            out=step.rows(out),
            **step.layout(self._space(layer)),
            **options,
        )[1]


def _scale(scale: Tensor | float | None, layer: Any) -> Tensor | float:
    if isinstance(scale, Tensor):
        return scale.detach().float().reshape(1).expand(layer.tp_k_head_num)
    return 1.0 if scale is None else scale
