"""Which keys a query sees, and what a mask adds to their scores."""

import math
from typing import NamedTuple

import numpy as np

from foveal.reference._arrays import Array, Tensor, floats, integers, to_numpy
from foveal.reference._batch import Request


class Bounds(NamedTuple):
    chunk: int | None
    starts: Tensor
    causal_flags: Tensor
    total_keys: Tensor  # Of causal requests.
    rank: int
    ranks: int | None

    def allow(self, request: Request, queries: range, positions: Array, keys: Array) -> Array:
        """`[queries, keys]`, for queries at `positions`, `[queries, 1]`."""
        visible = np.ones((len(queries), len(keys)), bool)
        start = 0 if self.starts is None else max(integers(self.starts)[request.number], 0)
        visible &= keys >= start
        if self.chunk is not None:
            visible &= (keys - start) // self.chunk == (positions - start) // self.chunk
        if self.causal_flags is not None and to_numpy(self.causal_flags)[request.number]:
            visible &= keys <= positions
        if self.total_keys is not None and self.ranks is not None:
            first = integers(self.total_keys)[request.number] - request.queries
            visible &= keys * self.ranks + self.rank <= first + np.array(queries)[:, None]
        return visible

    def hide_any(self) -> bool:
        return any(each is not None for each in (self.chunk, self.starts, self.causal_flags, self.total_keys))


class Mask:
    def __init__(
        self,
        q_offset: Tensor,
        causal: bool,
        window: tuple[int | None, int | None] | None,
        bounds: Bounds,
        key_ranges: Tensor,
        matrix: Tensor,
    ) -> None:
        self.offsets = None if q_offset is None else integers(q_offset)
        left, right = (math.inf if side is None or side == -1 else side for side in window or (None, None))
        self.left, self.right = left, 0 if causal else right
        self.bounds = bounds
        self.ranges = None if key_ranges is None else integers(key_ranges).reshape(-1, 2)
        self.matrix = None
        if matrix is not None:
            self.matrix = to_numpy(matrix).reshape(math.prod(matrix.shape[:-2]), *matrix.shape[-2:])

    def _offset(self, request: Request) -> int:
        if self.offsets is None:
            return request.keys - request.queries
        return int(self.offsets[request.number] if self.offsets.ndim else self.offsets)

    def distances(self, request: Request, queries: range, keys: Array) -> Array:
        """`[queries, keys]`: each query's position less each key's."""
        return np.asarray(self._offset(request) + np.array(queries)[:, None] - keys)

    def bias(self, request: Request, queries: range, keys: Array) -> Array:
        """`[heads or 1, queries, keys]`, -inf where a key is hidden."""
        distance = self.distances(request, queries, keys)
        visible = (distance <= self.left) & (-distance <= self.right)
        if self.bounds.hide_any():
            positions = self._offset(request) + np.array(queries)[:, None]
            visible &= self.bounds.allow(request, queries, positions, keys)
        if self.ranges is not None:
            own = self.ranges[request.tokens(queries)]
            visible &= (own[:, :1] <= keys) & (keys < own[:, 1:])
        added = np.zeros((1 if self.matrix is None else self.matrix.shape[1], *visible.shape))
        if self.matrix is not None:
            columns = keys - (request.keys - self.matrix.shape[-1])
            entries = self.matrix[request.tokens(queries)][..., columns[columns >= 0]].transpose(1, 0, 2)
            added[..., columns >= 0] = (
                np.where(entries, 0, -np.inf) if entries.dtype == bool else floats(entries)
            )
        return np.where(visible, added, -np.inf)

    def keys_seen(self, request: Request, heads: int) -> Array:
        """The keys that at least one of the request's queries sees, in order."""
        offset = self._offset(request)
        end = min(offset + request.queries + self.right, request.keys) if request.queries else 0
        keys = np.arange(int(max(offset - self.left, 0)), int(end))
        if self.ranges is None and self.matrix is None and not self.bounds.hide_any():
            return keys
        seen = np.zeros(len(keys), bool)
        for queries in request.query_runs(heads):
            seen |= (self.bias(request, queries, keys) != -np.inf).any(axis=(0, 1))
        return keys[seen]
