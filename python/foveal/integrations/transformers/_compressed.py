"""DeepSeek-V4's attention layers: a window of tokens and a list of compressed rows, under one softmax.

transformers scores every compressed row with every head of the indexer, and makes a matrix of its choice.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek

import foveal
from foveal.integrations.transformers._arguments import (
    OF_EVERY_MODEL,
    autocast,
    forward_only,
    refuse,
    refuse_options,
    refuse_unknown,
)
from foveal.integrations.transformers._dense import pattern_of
from foveal.integrations.transformers._layers import divert, ranges_of, require_parts

_COMPRESSOR = "kv_proj gate_proj position_bias kv_norm rotary_emb compress_rate"


def divert_layers() -> None:
    needs = (deepseek, "compress_kv"), (Cache, "get_compression_tail"), (Cache, "update_compressed_states")
    divert(deepseek.DeepseekV4Attention, _forward, needs)


def _forward(
    layer: Any,
    *,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    position_ids: Tensor,
    attention_mask: dict[str, Any],
    cache: Any = None,
    past_key_values: Any = None,
    input_ids: Tensor | None = None,  # For the experts.
    **kwargs: Any,
) -> tuple[Tensor, None]:
    refuse_unknown(kwargs, OF_EVERY_MODEL)
    refuse_options(attention_dropout=layer.training and layer.attention_dropout > 0)
    require_parts(
        layer, "q_a_proj q_a_norm q_b_proj q_b_norm kv_proj kv_norm o_a_proj o_b_proj sinks compressor"
    )
    cache = past_key_values if cache is None else cache
    cos, sin = position_embeddings[layer.rope_layer_type]

    q_latent = layer.q_a_norm(layer.q_a_proj(hidden_states))
    q = _rotated(layer.q_b_norm(layer.q_b_proj(q_latent).unflatten(-1, (-1, layer.head_dim))), cos, sin)
    tokens = _rotated(layer.kv_norm(layer.kv_proj(hidden_states))[:, :, None], cos, sin).transpose(1, 2)
    if cache is not None:
        tokens, _ = cache.update(tokens, tokens, layer.layer_idx)
    caches = [tokens[:, 0]]
    slots, lengths = _window(attention_mask["sliding_attention"], q, tokens.shape[2], layer.sliding_window)
    options = {"lengths": lengths, "scale": layer.scaling, "value_dim": layer.head_dim}

    if (compressor := layer.compressor) is not None:
        require_parts(compressor, f"{_COMPRESSOR} overlap_groups indexer")
        counts = attention_mask["compression"]  # Of the tokens that aren't padding, `[B, Sk + 1]`.
        if counts.ndim != 2 or counts.is_floating_point():
            refuse("a ready-made attention mask; pass a padding mask [batch, keys]")
        step = hidden_states, counts, cache
        caches.append(_compressed(compressor, "compressor", compressor.overlap_groups, *step))
        recent = counts[:, -q.shape[1] - 1 :]
        complete = recent[:, 1:] * recent.diff() // compressor.compress_rate  # Padding sees no row.
        rows = caches[1].shape[1]
        if compressor.indexer is None:
            chosen = torch.arange(rows, device=q.device).expand(1, 1, -1)
            options["extra_lengths"] = complete
        else:
            with torch.no_grad():
                chosen = _select(compressor.indexer, q_latent, position_ids, complete, *step)
        options["extra_indices"] = _slots(chosen, q.shape[0], rows).expand(-1, q.shape[1], -1)

    def attend(sink: Tensor, q: Tensor, kv: Tensor, extra_kv: Tensor | None = None) -> Tensor:
        return foveal.sparse_attention(q, kv, slots, extra_kv=extra_kv, sink=sink, **options)[0]

    q, *caches = autocast(q, *caches)
    out = forward_only(attend, layer.sinks, q, *(rows.to(q.dtype) for rows in caches))
    groups = _rotated(out, cos, -sin).reshape(*out.shape[:2], layer.config.o_groups, -1)
    return layer.o_b_proj(layer.o_a_proj(groups).flatten(2)), None


def _rotated(rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Of `[B, S, H, D]`."""
    rotated: Tensor = deepseek.apply_rotary_pos_emb(rows, cos, sin, unsqueeze_dim=2)
    return rotated


def _slots(positions: Tensor, requests: int, rows: int) -> Tensor:
    """Positions `[B or 1, Sq, K]` in a cache `[B, rows, D]`. -1 stays."""
    firsts = torch.arange(requests, device=positions.device)[:, None, None] * rows
    return torch.where(positions < 0, -1, positions + firsts).int()


def _window(mask: Any, q: Tensor, keys: int, size: int) -> tuple[Tensor, Tensor]:
    """Each query's list of tokens, and its length."""
    pattern = pattern_of(mask, keys).to(q.device)
    begin, end = ranges_of(pattern, q, keys).unbind(-1)
    # A bidirectional window reaches as far ahead.
    most = min(size if pattern.causal else 2 * size + 1, keys)
    positions = (begin[..., None] + torch.arange(most, device=q.device)).clamp(max=keys - 1)
    if pattern.columns is not None:
        positions = pattern.columns.gather(1, positions.flatten(1)).view_as(positions)
    return _slots(positions, q.shape[0], keys), end - begin


def _compressed(part: Any, name: str, overlap: int, hidden: Tensor, counts: Tensor, cache: Any) -> Tensor:
    """`[B, rows, D]`: what the compressor or the indexer makes of each group of tokens, old and new."""
    tail = None if cache is None else cache.get_compression_tail(part.layer_idx, name=name)
    rows, positions, tail, groups = deepseek.compress_kv(
        part.kv_proj(hidden),
        part.gate_proj(hidden),
        part.position_bias,
        counts,
        tail=tail,
        overlap_groups=overlap,
    )
    rows = part.kv_norm(rows)[:, :, None]
    new: Tensor = _rotated(rows, *part.rotary_emb(rows, position_ids=positions, layer_type="compress"))[
        :, :, 0
    ]
    if cache is not None:
        state = {"group_size": part.compress_rate, "name": name, "tail": tail, "groups": groups}
        new = cache.update_compressed_states(new, part.layer_idx, counts, hidden.shape[1], **state)
    return new


def _select(
    indexer: Any,
    q_latent: Tensor,
    positions: Tensor,
    complete: Tensor,
    hidden: Tensor,
    counts: Tensor,
    cache: Any,
) -> Tensor:
    require_parts(indexer, f"{_COMPRESSOR} q_b_proj scorer index_topk")
    require_parts(scorer := indexer.scorer, "weights_proj weights_scaling softmax_scale")
    k = _compressed(indexer, "indexer", 1, hidden, counts, cache)
    angles = indexer.rotary_emb(hidden, position_ids=positions, layer_type="compress")
    q, k = autocast(_rotated(indexer.q_b_proj(q_latent).unflatten(-1, (-1, indexer.head_dim)), *angles), k)
    weights = scorer.weights_proj(hidden).float() * (scorer.weights_scaling * scorer.softmax_scale)
    count = min(indexer.index_topk, k.shape[1])
    chosen: Tensor = foveal.select_tokens(q, k.to(q.dtype), weights, count, lengths=complete, slots=False)
    return chosen
