"""The lightning indexer and top-k."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from foveal.reference._arrays import Array, Tensor, floats, integers, to_numpy
from foveal.reference._batch import Request, requests_of
from foveal.reference._cache import Cache


def _best(scores: Array, count: int) -> Array:
    """The positions of the best scores, ascending. The sort is stable, and puts NaN last."""
    return np.sort(np.argsort(-scores, kind="stable")[:count])


def top_k(
    scores: Tensor, count: int, *, lengths: Tensor = None, out: Tensor = None, workspace: Tensor = None
) -> Array:
    """Ties go to the lower index and NaN ranks lowest. Indices ascend, and are padded with -1."""
    del out, workspace
    scores = floats(scores)
    ends = np.full(scores.shape[:-1], scores.shape[-1]) if lengths is None else integers(lengths).clip(0)
    indices = np.full((*scores.shape[:-1], count), -1, np.int32)
    for row in np.ndindex(scores.shape[:-1]):
        best = _best(scores[row][: ends[row]], count)
        indices[row][: len(best)] = best
    return indices


@dataclass(frozen=True)
class _Indexer:
    q: Array
    k: Cache
    weights: Array
    k_scale: Tensor
    starts: Tensor
    lengths: Tensor

    def _key_scales(self, slots: Array) -> Array:
        scales = floats(1 if self.k_scale is None else self.k_scale)
        return scales.reshape(-1)[slots] if scales.ndim else scales

    def rows(self, request: Request) -> Iterator[tuple[int, Array, Array]]:
        """For each query: its token, the positions of the keys that it sees, and their scores."""
        tokens = request.first_token + np.arange(request.queries)
        ends = request.keys - request.queries + 1 + np.arange(request.queries)
        if self.lengths is not None:
            ends = integers(self.lengths).reshape(-1)[tokens]
        ends = ends.clip(0, request.keys)
        starts = np.zeros_like(ends) if self.starts is None else integers(self.starts).reshape(-1)[tokens]
        starts = starts.clip(0, ends)
        seeing = starts < ends
        if not seeing.any():
            return
        first = starts[seeing].min()
        slots = request.slots(np.arange(first, ends[seeing].max()))
        keys = self.k.read(slots, np.float32)[:, 0]
        scales = np.broadcast_to(self._key_scales(slots), slots.shape)
        queries = self.q.reshape(-1, *self.q.shape[-2:])
        weights = self.weights.reshape(queries.shape[:-1])
        for token, start, end in zip(tokens[seeing], starts[seeing], ends[seeing], strict=True):
            seen = slice(start - first, end - first)
            products = np.maximum(floats(queries[token]) @ keys[seen].T, 0)
            yield token, np.arange(start, end), scales[seen] * (weights[token] @ products)


def index_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    *,
    cu_seqlens_q: Tensor = None,
    cu_seqlens_k: Tensor = None,
    seqlens_k: Tensor = None,
    page_table: Tensor = None,
    starts: Tensor = None,
    lengths: Tensor = None,
    k_scale: Tensor = None,
    kv_format: str | None = None,
    columns: int | None = None,
    from_starts: bool = False,
    out: Tensor = None,
    workspace: Tensor = None,
) -> Array:
    """`k_scale[j] * sum over h of weights[t, h] * relu(q[t, h] . k[j])`; -inf where t doesn't see j."""
    del out, workspace
    q, cache = to_numpy(q), Cache(k, kv_format)
    indexer = _Indexer(q, cache, floats(weights), k_scale, starts, lengths)
    if columns is None:
        columns = cache.page_size * (1 if page_table is None else page_table.shape[1])
    scores = np.full((math.prod(q.shape[:-2]), columns), -np.inf)
    for request in requests_of(q, cache, cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table):
        for token, keys, row in indexer.rows(request):
            places = keys - keys[0] if from_starts else keys
            scores[token, places[places < columns]] = row[places < columns]
    return scores.reshape(*q.shape[:-2], columns)


def select_tokens(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    count: int,
    *,
    cu_seqlens_q: Tensor = None,
    cu_seqlens_k: Tensor = None,
    seqlens_k: Tensor = None,
    page_table: Tensor = None,
    starts: Tensor = None,
    lengths: Tensor = None,
    k_scale: Tensor = None,
    kv_format: str | None = None,
    slots: bool = True,
    out: Tensor = None,
    workspace: Tensor = None,
) -> Array:
    """Each query's best keys among those that it sees, in the order of their positions, padded with -1."""
    del out, workspace
    q, cache = to_numpy(q), Cache(k, kv_format)
    indexer = _Indexer(q, cache, floats(weights), k_scale, starts, lengths)
    indices = np.full((math.prod(q.shape[:-2]), count), -1, np.int32)
    for request in requests_of(q, cache, cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table):
        for token, keys, row in indexer.rows(request):
            best = keys[_best(row, count)]
            indices[token, : len(best)] = request.slots(best) if slots else best
    return indices.reshape(*q.shape[:-2], count)
