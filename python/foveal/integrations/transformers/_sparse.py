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
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

import foveal
from foveal._torch_batches import token_pages
from foveal.integrations.transformers._mask import Mask, checked_mask, query_positions, refuse_options

_Angles = tuple[Tensor, Tensor]
_Rotation = Callable[..., tuple[Tensor, Tensor]]


def divert_layers(implementation: str) -> None:
    """Layers configured with any other implementation keep their own `forward`."""
    _divert(deepseek.DeepseekV32Attention, implementation, deepseek.apply_rotary_pos_emb, results=2)
    # GLM-5 hands the selection on, for the layers that have no indexer.
    _divert(glm.GlmMoeDsaAttention, implementation, glm.apply_rotary_pos_emb_interleave, results=3)


def _divert(layer_class: Any, implementation: str, rotate_indexer: _Rotation, results: int) -> None:
    original = layer_class.forward

    @functools.wraps(original)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer.config._attn_implementation != implementation:
            return original(layer, *args, **kwargs)
        out, slots = _forward(layer, rotate_indexer, *args, **kwargs)
        return (out, None, slots)[:results]

    layer_class.forward = forward


def _forward(
    layer: Any,
    rotate_indexer: _Rotation,
    hidden_states: Tensor,
    position_embeddings: _Angles,
    attention_mask: object,
    past_key_values: Any = None,
    position_ids: Tensor | None = None,
    prev_topk_indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    del position_ids
    refuse_options(
        output_attentions=kwargs.get("output_attentions"),
        cu_seq_lens_q=kwargs.get("cu_seq_lens_q"),
        attention_dropout=layer.training and layer.attention_dropout > 0,
    )
    rank, rotated = layer.kv_lora_rank, layer.qk_rope_head_dim

    q_latent = layer.q_a_layernorm(layer.q_a_proj(hidden_states))
    q = layer.q_b_proj(q_latent).unflatten(-1, (-1, layer.qk_head_dim))
    compressed = layer.kv_a_proj_with_mqa(hidden_states).unsqueeze(2)
    q_rope, k_rope = deepseek.apply_rotary_pos_emb_interleave(
        q[..., -rotated:], compressed[..., rank:], *position_embeddings, unsqueeze_dim=2
    )
    cache = torch.cat([layer.kv_a_layernorm(compressed[..., :rank]), k_rope], dim=-1).transpose(1, 2)
    if past_key_values is not None:  # The rows are cached as one head's keys, with empty values.
        cache, _ = past_key_values.update(cache, cache[..., :0], layer.layer_idx)
    mask = checked_mask(attention_mask, cache.shape[2])
    refuse_options(sliding_window=mask.window, bidirectional=not mask.causal)

    if layer.indexer is not None:
        slots = _select(
            layer.indexer, rotate_indexer, hidden_states, q_latent, position_embeddings, mask, past_key_values
        )
    elif prev_topk_indices is None:
        raise ValueError(f"layer {layer.layer_idx} has no indexer; expected an earlier layer's selection")
    else:
        slots = prev_topk_indices

    # The expansion of the keys moves into the query, and that of the values after the attention.
    expansion = _matrix_of(layer.kv_b_proj, rank, cache).reshape(q.shape[2], -1, rank)
    to_keys, to_values = expansion.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=1)
    q = torch.cat([torch.einsum("bshn,hnr->bshr", q[..., :-rotated], to_keys), q_rope], dim=-1)
    out, _, _ = foveal.sparse_attention(q, cache[:, 0], slots, scale=layer.scaling, value_dim=rank)
    return layer.o_proj(torch.einsum("bshr,hvr->bshv", out, to_values).flatten(2)), slots


def _select(
    indexer: Any, rotate: _Rotation, hidden: Tensor, q_latent: Tensor, angles: _Angles, mask: Mask, cache: Any
) -> Tensor:
    """Each query's choice as slots of a cache `[B, Sk, D]`, padded with -1."""
    rotated = indexer.qk_rope_head_dim
    q = indexer.wq_b(q_latent).unflatten(-1, (-1, indexer.head_dim))
    k = indexer.k_norm(indexer.wk(hidden)).unsqueeze(2)
    q_rope, k_rope = rotate(q[..., :rotated], k[..., :rotated], *angles, unsqueeze_dim=2)
    q = torch.cat([q_rope, q[..., rotated:]], dim=-1)
    k = torch.cat([k_rope, k[..., rotated:]], dim=-1)[:, :, 0]
    if cache is not None:
        k = cache.update_indexer(k, indexer.layer_idx)
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float()
    weights = weights * (indexer.softmax_scale * indexer.n_heads**-0.5)

    count = min(indexer.index_topk, k.shape[1])
    lengths = (query_positions(mask, q.shape[1], q.device) + 1).expand(q.shape[:2])
    if mask.lengths is not None:
        lengths = torch.minimum(lengths, mask.lengths[:, None])
    page_table = None
    if mask.columns is not None:  # These pages are numbered as the slots of the latent cache are.
        keys = token_pages(k.contiguous().unsqueeze(2))
        k, page_table = keys.pages[:, :, 0], keys.table(mask.columns)
    slots: Tensor = foveal.select_tokens(
        q, k, weights, count, seqlens_k=mask.lengths, page_table=page_table, lengths=lengths
    )
    return slots


def _matrix_of(linear: Any, inputs: int, like: Tensor) -> Tensor:
    """A quantised, adapted or offloaded layer shows its matrix only by being applied."""
    is_plain = type(linear) is torch.nn.Linear and linear.weight.device == like.device
    matrix: Tensor = (
        linear.weight if is_plain else linear(torch.eye(inputs, dtype=like.dtype, device=like.device)).mT
    )
    return matrix
