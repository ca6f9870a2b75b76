"""Which queries and keys belong to which request."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from foveal.reference._arrays import Array, Tensor, integers
from foveal.reference._cache import Cache

_SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Request:
    number: int
    first_token: int
    queries: int
    keys: int
    page_size: int
    pages: Array
    first_row: int = 0

    def slots(self, keys: Array) -> Array:
        """Where the cache holds the keys at these positions."""
        page, row = np.divmod(self.first_row + keys, max(self.page_size, 1))
        return np.asarray(self.pages[page] * self.page_size + row)

    def tokens(self, queries: range) -> slice:
        return slice(self.first_token + queries.start, self.first_token + queries.stop)

    def query_runs(self, heads: int) -> Iterator[range]:
        """All queries, in runs whose scores fit in a few tens of megabytes."""
        step = max(_SCORES_AT_ONCE // max(heads * self.keys, 1), 1)
        return (range(first, min(first + step, self.queries)) for first in range(0, self.queries, step))


def requests_of(
    q: Array,
    cache: Cache,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqlens_k: Tensor,
    page_table: Tensor,
    seqlens_q: Tensor = None,
    cache_batch_idx: Tensor = None,
) -> Iterator[Request]:
    if cu_seqlens_q is not None:
        token_offsets = integers(cu_seqlens_q)
    else:
        token_offsets = np.arange(q.shape[0] + 1) * q.shape[1] if q.ndim == 4 else np.array([0, len(q)])
    key_offsets, lengths, table, query_counts, cache_rows = (
        None if tensor is None else integers(tensor)
        for tensor in (cu_seqlens_k, seqlens_k, page_table, seqlens_q, cache_batch_idx)
    )
    if table is not None and key_offsets is not None:
        lengths = np.diff(key_offsets)
    for number in range(len(token_offsets) - 1):
        first_row, cache_row = 0, number if cache_rows is None else int(cache_rows[number])
        if cache_rows is not None and not 0 <= cache_row < len(cache.tensor if table is None else table):
            pages, keys = np.array([]), 0
        elif table is not None:
            pages, keys = table[cache_row], table.shape[1] * cache.page_size
        elif key_offsets is not None:
            first_row = int(key_offsets[number])
            pages, keys = np.array([0]), int(key_offsets[number + 1]) - first_row
        else:
            pages, keys = np.array([cache_row]), cache.page_size
        if lengths is not None:
            keys = min(max(int(lengths[number] if lengths.ndim else lengths), 0), keys)
        first_token, end_token = token_offsets[number : number + 2].tolist()
        queries = end_token - first_token
        if query_counts is not None:
            queries = min(max(int(query_counts[number]), 0), queries)
        yield Request(number, first_token, queries, keys, cache.page_size, pages, first_row)
