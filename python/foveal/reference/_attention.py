"""Sparse attention, dense attention and the merging of their results."""

import math
from typing import Any

import numpy as np

from foveal.reference._arrays import BFLOAT16, E4M3, Array, Tensor, floats, integers, numpy_type, to_numpy
from foveal.reference._batch import requests_of
from foveal.reference._cache import Cache
from foveal.reference._dropout import dropout_mask
from foveal.reference._masks import Bounds, Mask

_LATENT_VALUE_DIM = 512
_TO_NATURAL = {"e": 1.0, "2": math.log(2)}


def _softmax(scores: Array) -> tuple[Array, Array]:
    """Probabilities and log-sum-exp along the last axis. An empty row gives zeros and -inf."""
    peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    shift = np.where(peak == -np.inf, 0, peak)
    weights = np.exp(scores - shift)
    total = weights.sum(axis=-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights / np.where(total == 0, 1, total), (shift + np.log(total))[..., 0]


def _with_sink(out: Array, lse: Array, sink: Tensor) -> Array:
    """A sink is one more logit, with no value."""
    if sink is None:
        return out
    with np.errstate(over="ignore"):
        factor = 1 / (1 + np.exp(floats(sink) - np.where(lse == -np.inf, 0, lse)))
    return np.asarray(out * factor[..., None])


def _statistic(values: Array, heads_first: bool, empty: float | None = None) -> Array:
    values = values if empty is None else np.where(values == -np.inf, empty, values)
    return values.swapaxes(-2, -1) if heads_first else values


def _working_type(q: Array, out: Tensor, caches: list[Cache]) -> Any:
    """What a packed row's elements are rounded to: the queries' type, or the one that e4m3 is widened to."""
    given = [q, *(cache.tensor for cache in caches), *([] if out is None else [out])]
    types = (numpy_type(tensor.dtype) for tensor in given)
    return next((each for each in types if each not in (E4M3, np.uint8)), BFLOAT16)


def _whole_queries(q: Tensor, tail: Tensor) -> Array:
    return to_numpy(q) if tail is None else np.concatenate([to_numpy(q), to_numpy(tail)], axis=-1)


def _summed_queries(q: Tensor, tail: Tensor, start: int, dtype: Any) -> Array:
    whole, addend = floats(q).copy(), floats(tail)
    whole[..., start : start + addend.shape[-1]] += addend
    return whole.astype(dtype)


def _one_scale(scale: Tensor) -> float:
    return 1.0 if scale is None else floats(scale).item()


def _listed_slots(cache: Cache, indices: Tensor, lengths: Tensor) -> list[Array]:
    """For each token, the entries of its list that count."""
    indices = integers(indices)
    counts = cache.holds(indices)
    if lengths is not None:
        counts &= np.arange(indices.shape[-1]) < integers(lengths)[..., None]
    return [indices[token][counts[token]] for token in np.ndindex(indices.shape[:-1])]


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    q_tail: Tensor = None,
    lengths: Tensor = None,
    scale: float | None = None,
    value_dim: int | None = None,
    sink: Tensor = None,
    kv_format: str | None = None,
    q_scale: Tensor = None,
    kv_scale: Tensor = None,
    extra_kv: Tensor = None,
    extra_indices: Tensor = None,
    extra_lengths: Tensor = None,
    extra_kv_format: str | None = None,
    splits: int | None = None,
    batch_invariant: bool = False,
    heads_first: bool = False,
    empty_lse: float | None = None,
    base: str = "e",
    plan: Any = None,
    out: Tensor = None,
    workspace: Tensor = None,
) -> tuple[Array, Array, Array]:
    """`(out, lse, max_logits)`: each token attends to the rows that it lists, all heads to the same ones."""
    del splits, batch_invariant, plan, workspace
    q = _whole_queries(q, q_tail)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    value_dim = min(q.shape[-1], _LATENT_VALUE_DIM) if value_dim is None else value_dim
    sources = [(Cache(kv, kv_format), indices, lengths)]
    if extra_kv is not None:
        sources.append((Cache(extra_kv, extra_kv_format), extra_indices, extra_lengths))
    lists = [(source[0], _listed_slots(*source)) for source in sources]
    dtype = _working_type(q, out, [cache for cache, _ in lists])

    result = np.zeros((*q.shape[:-1], value_dim))
    lse, max_logits = np.zeros(q.shape[:-1]), np.zeros(q.shape[:-1])
    for number, token in enumerate(np.ndindex(q.shape[:-2])):
        rows = np.concatenate([cache.read(slots[number], dtype)[:, 0] for cache, slots in lists])
        rows *= _one_scale(kv_scale)
        scores = scale * _one_scale(q_scale) * (floats(q[token]) @ rows.T)
        probabilities, lse[token] = _softmax(scores)
        result[token] = probabilities @ rows[:, :value_dim]
        max_logits[token] = scores.max(axis=-1, initial=-np.inf)
    return (
        _with_sink(result, lse, sink),
        _statistic(lse / _TO_NATURAL[base], heads_first, empty_lse),
        _statistic(max_logits / _TO_NATURAL[base], heads_first),
    )


def _of_request(values: Tensor, request: int, default: float) -> Array:
    """One request's share of a number, `[heads]` or `[requests, heads]`, as `[heads or 1, 1, 1]`."""
    array = floats(default if values is None else values)
    return np.reshape(array[request] if array.ndim == 2 else array, (-1, 1, 1))


def _grouped_product(left: Array, right: Array) -> Array:
    """`[heads, m, k] @ [KV heads, k, n]`, where head h takes KV head `h // (heads // KV heads)`."""
    heads, rows, inner = left.shape
    product = left.reshape(len(right), heads // len(right) * rows, inner) @ right
    return np.reshape(product, (heads, rows, right.shape[-1]))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor = None,
    *,
    q_tail: Tensor = None,
    tail_start: int | None = None,
    cu_seqlens_q: Tensor = None,
    cu_seqlens_k: Tensor = None,
    seqlens_q: Tensor = None,
    seqlens_k: Tensor = None,
    key_count: int | None = None,
    page_table: Tensor = None,
    cache_batch_idx: Tensor = None,
    q_offset: Tensor = None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    key_starts: Tensor = None,
    causal_flags: Tensor = None,
    total_keys: Tensor = None,
    rank: int = 0,
    ranks: int | None = None,
    key_ranges: Tensor = None,
    mask: Tensor = None,
    softcap: float | None = None,
    alibi_slopes: Tensor = None,
    sink: Tensor = None,
    dropout: float = 0.0,
    seed: Tensor = 0,
    value_dim: int | None = None,
    kv_format: str | None = None,
    q_scale: Tensor = None,
    k_scale: Tensor = None,
    v_scale: Tensor = None,
    splits: int | None = None,
    split_size: int | None = None,
    batch_invariant: bool = False,
    heads_first: bool = False,
    empty_lse: float | None = None,
    lse_with_sink: bool = False,
    plan: Any = None,
    out: Tensor = None,
    workspace: Tensor = None,
) -> tuple[Array, Array]:
    """`(out, lse)`: each query attends to the keys of its request that it sees."""
    del splits, split_size, batch_invariant, plan, workspace
    is_flat = cu_seqlens_k is not None and page_table is None
    key_cache = Cache(k, kv_format, flat=is_flat)
    value_cache = None if v is None else Cache(v, flat=is_flat)
    dtype = _working_type(to_numpy(q), out, [key_cache])
    q = _whole_queries(q, q_tail) if tail_start is None else _summed_queries(q, q_tail, tail_start, dtype)
    heads, key_dim = q.shape[-2:]
    scale = key_dim**-0.5 if scale is None else scale
    if value_dim is None:
        value_dim = min(key_dim, _LATENT_VALUE_DIM) if value_cache is None else value_cache.tensor.shape[-1]
    if v is None and v_scale is None:
        v_scale = k_scale  # The value is a part of the key.
    bounds = Bounds(chunk, key_starts, causal_flags, total_keys if causal else None, rank, ranks)
    masks = Mask(q_offset, causal and total_keys is None, window, bounds, key_ranges, mask)

    tokens = q.reshape(-1, heads, key_dim)
    result, lse = np.zeros((len(tokens), heads, value_dim)), np.full((len(tokens), heads), -np.inf)
    lengths = seqlens_k if key_count is None else key_count
    batch = cu_seqlens_q, cu_seqlens_k, lengths, page_table, seqlens_q, cache_batch_idx
    for request in requests_of(q, key_cache, *batch):
        number = request.number
        # No other key is read: it may hold anything, and so may its entry in the page table.
        keys = masks.keys_seen(request, heads)
        if keys.size == 0:
            continue
        slots = request.slots(keys)
        key_rows = key_cache.read(slots, dtype).transpose(1, 0, 2)
        value_rows = key_rows if value_cache is None else value_cache.read(slots, dtype).transpose(1, 0, 2)
        if k_scale is not None or q_scale is not None:
            key_rows = key_rows * (_of_request(q_scale, number, 1) * _of_request(k_scale, number, 1))
        if v_scale is not None:
            value_rows = value_rows * _of_request(v_scale, number, 1)

        for queries in request.query_runs(heads):
            own = request.tokens(queries)
            scores = scale * _grouped_product(floats(tokens[own]).transpose(1, 0, 2), key_rows.swapaxes(1, 2))
            if softcap:
                scores = softcap * np.tanh(scores / softcap)
            if alibi_slopes is not None:
                scores -= _of_request(alibi_slopes, number, 0) * np.abs(
                    masks.distances(request, queries, keys)
                )
            bias = masks.bias(request, queries, keys)
            probabilities, row_lse = _softmax(np.where(bias == -np.inf, 0, scores) + bias)
            if dropout:
                this_request, span = range(number, number + 1), range(keys[0], keys[-1] + 1)
                kept = dropout_mask(
                    dropout, seed, requests=this_request, heads=heads, queries=queries, keys=span
                )
                probabilities *= kept[0][..., keys - span.start] / (1 - dropout)
            result[own] = _grouped_product(probabilities, value_rows[..., :value_dim]).transpose(1, 0, 2)
            lse[own] = row_lse.T
    result = _with_sink(result, lse, sink).reshape(*q.shape[:-1], value_dim)
    if lse_with_sink and sink is not None:
        lse = np.logaddexp(lse, floats(sink))
    return result, _statistic(lse.reshape(q.shape[:-1]), heads_first, empty_lse)


def _stacked(parts: Tensor) -> Array:
    return np.stack([floats(part) for part in parts]) if isinstance(parts, list | tuple) else floats(parts)


def merge(
    outs: Tensor,
    lses: Tensor,
    *,
    sums: Tensor = None,
    sink: Tensor = None,
    base: str = "e",
    out: Tensor = None,
) -> tuple[Array, Array]:
    """`(out, lse)` of attention over the union of the parts' keys."""
    del out
    to_natural = _TO_NATURAL[base]
    part_lses = _stacked(lses) * to_natural
    if sums is not None:
        with np.errstate(divide="ignore", invalid="ignore"):
            part_lses = np.where(np.isinf(part_lses), -np.inf, part_lses + np.log(_stacked(sums)))
    empty = np.isinf(part_lses)
    shares, lse = _softmax(np.moveaxis(np.where(empty, -np.inf, part_lses), 0, -1))
    result = np.einsum("...s,s...d->...d", shares, np.where(empty[..., None], 0, _stacked(outs)))
    return _with_sink(result, lse, sink), lse / to_natural
