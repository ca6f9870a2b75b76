"""DeepSeek-V3.2's and GLM-5's attention layers on the latent cache.

transformers expands the latents to a key and a value a head, and scores every key, before it calls the
attention function. So with Foveal the layer's whole `forward` is replaced.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

import foveal
from foveal._torch_batches import token_pages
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
from foveal.integrations.transformers._mask import Pattern

_Angles = tuple[Tensor, Tensor]
_Rotation = Callable[..., tuple[Tensor, Tensor]]

# From transformers 5.26 these models make no mask. They pass running counts of the tokens that aren't
# padding, `[B, Sk + 1]`, and cache the indexer's keys without the padding.
_COUNTS_TOKENS = hasattr(deepseek, "create_compression_mask")


def divert_layers() -> None:
    needs: tuple[tuple[Any, str], ...] = (
        (deepseek, "prepare_indexer_keys"),
        (Cache, "update_compressed_states"),
    )
    needs = needs if _COUNTS_TOKENS else ((Cache, "update_indexer"),)
    v32 = functools.partial(_forward, rotate_indexer=deepseek.apply_rotary_pos_emb, results=2)
    divert(deepseek.DeepseekV32Attention, v32, needs)
    # GLM-5 hands the selection on, for the layers that have no indexer.
    glm5 = functools.partial(_forward, rotate_indexer=glm.apply_rotary_pos_emb_interleave, results=3)
    divert(glm.GlmMoeDsaAttention, glm5, needs)


def _forward(
    layer: Any,
    *,
    rotate_indexer: _Rotation,
    results: int,
    hidden_states: Tensor,
    position_embeddings: _Angles,
    attention_mask: Any,
    cache: Any = None,
    past_key_values: Any = None,  # The cache's name before transformers 5.24.
    prev_topk_indices: Tensor | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    refuse_unknown(kwargs, OF_EVERY_MODEL)
    refuse_options(
        attention_dropout=layer.training and layer.attention_dropout > 0, bidirectional=is_causal is False
    )
    require_parts(
        layer, "q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj o_proj indexer"
    )
    cache = past_key_values if cache is None else cache
    rank, rotated = layer.kv_lora_rank, layer.qk_rope_head_dim

    q_latent = layer.q_a_layernorm(layer.q_a_proj(hidden_states))
    q = layer.q_b_proj(q_latent).unflatten(-1, (-1, layer.qk_head_dim))
    compressed = layer.kv_a_proj_with_mqa(hidden_states).unsqueeze(2)
    q_rope, k_rope = deepseek.apply_rotary_pos_emb_interleave(
        q[..., -rotated:], compressed[..., rank:], *position_embeddings, unsqueeze_dim=2
    )
    latents = torch.cat([layer.kv_a_layernorm(compressed[..., :rank]), k_rope], dim=-1).transpose(1, 2)
    if cache is not None:  # The rows are cached as one head's keys, with empty values.
        latents, _ = cache.update(latents, latents[..., :0], layer.layer_idx)
    mask = _checked(attention_mask, latents.shape[2])

    if layer.indexer is not None:
        with torch.no_grad():
            inputs = _project(layer.indexer, rotate_indexer, hidden_states, q_latent, position_embeddings)
            select = _select_by_counts if _COUNTS_TOKENS else _select_by_mask
            slots = select(layer.indexer, *inputs, mask, cache)
    elif prev_topk_indices is None:
        raise ValueError(f"layer {layer.layer_idx} has no indexer; expected an earlier layer's selection")
    else:
        slots = prev_topk_indices

    # The expansion of the keys moves into the query, and that of the values after the attention.
    expansion = _matrix_of(layer.kv_b_proj, rank, latents).reshape(q.shape[2], -1, rank)
    to_keys, to_values = expansion.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=1)
    q = torch.cat([torch.einsum("bshn,hnr->bshr", q[..., :-rotated], to_keys), q_rope], dim=-1)
    out = forward_only(
        lambda q, kv: foveal.sparse_attention(q, kv, slots, scale=layer.scaling, value_dim=rank)[0],
        *autocast(q, latents[:, 0]),
    )
    return (layer.o_proj(torch.einsum("bshr,hvr->bshv", out, to_values).flatten(2)), None, slots)[:results]


def _checked(mask: Any, keys: int) -> Any:
    if not _COUNTS_TOKENS:
        return pattern_of(mask, keys)
    if not isinstance(mask, Tensor) or mask.is_floating_point() or mask.shape[1:] != (keys + 1,):
        refuse("a ready-made attention mask; pass a padding mask [batch, keys]")
    return mask


def _project(
    indexer: Any, rotate: _Rotation, hidden: Tensor, q_latent: Tensor, angles: _Angles
) -> tuple[Tensor, Tensor, Tensor]:
    """The indexer's queries, new keys and weights."""
    require_parts(indexer, "wq_b wk k_norm weights_proj softmax_scale n_heads index_topk")
    rotated = indexer.qk_rope_head_dim
    q = indexer.wq_b(q_latent).unflatten(-1, (-1, indexer.head_dim))
    k = indexer.k_norm(indexer.wk(hidden)).unsqueeze(2)
    q_rope, k_rope = rotate(q[..., :rotated], k[..., :rotated], *angles, unsqueeze_dim=2)
    q = torch.cat([q_rope, q[..., rotated:]], dim=-1)
    k = torch.cat([k_rope, k[..., rotated:]], dim=-1)[:, :, 0]
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float()
    q, k = autocast(q, k)
    return q, k, weights * (indexer.softmax_scale * indexer.n_heads**-0.5)


def _select_by_counts(
    indexer: Any, q: Tensor, k: Tensor, weights: Tensor, counts: Tensor, cache: Any
) -> Tensor:
    """Each query's choice as slots of a cache `[B, Sk, D]`, padded with -1."""
    requests, queries = q.shape[:2]
    k = deepseek.prepare_indexer_keys(k, counts)
    if cache is not None:
        k = cache.update_compressed_states(k, indexer.layer_idx, counts, queries)
    count = min(indexer.index_topk, k.shape[1])
    chosen = foveal.select_tokens(q, k, weights, count, lengths=counts[:, -queries:], slots=False)

    # A token lies where the count passes its number. A static cache's unused room comes first, below 0.
    numbers = torch.arange(k.shape[1], device=q.device).repeat(requests, 1)
    columns = torch.searchsorted(counts, numbers, right=True) + (counts[:, :1] - 1)
    slots = columns + torch.arange(requests, device=q.device)[:, None] * (counts.shape[1] - 1)
    return torch.where(
        chosen < 0, -1, slots.int().gather(1, chosen.clamp(min=0).flatten(1).long()).view_as(chosen)
    )


def _select_by_mask(indexer: Any, q: Tensor, k: Tensor, weights: Tensor, mask: Pattern, cache: Any) -> Tensor:
    """The same, where the indexer's keys are cached with their padding."""
    if cache is not None:
        k = cache.update_indexer(k, indexer.layer_idx)
    requests, keys = k.shape[:2]
    starts, ends = ranges_of(mask, q, keys).unbind(-1)
    options: dict[str, Any] = {"starts": starts, "lengths": ends}
    if mask.columns is not None:  # These pages are numbered as the slots of the latent cache are.
        pages = token_pages(k.contiguous().unsqueeze(2))
        k = pages.pages[:, :, 0]
        options |= {"page_table": pages.table(mask.columns), "seqlens_k": ends.new_full((requests,), keys)}
    slots: Tensor = foveal.select_tokens(q, k, weights, min(indexer.index_topk, keys), **options)
    return slots


def _matrix_of(linear: Any, inputs: int, like: Tensor) -> Tensor:
    """A quantised, adapted or offloaded layer shows its matrix only by being applied."""
    is_plain = type(linear) is torch.nn.Linear and linear.weight.device == like.device
    matrix: Tensor = (
        linear.weight if is_plain else linear(torch.eye(inputs, dtype=like.dtype, device=like.device)).mT
    )
    return matrix
