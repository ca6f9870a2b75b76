"""Inputs of a given shape, Foveal's call on them, and a check of sampled rows against the reference."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

import foveal
from foveal import reference
from foveal._bench.arrays import Arrays, Tensor
from foveal._bench.shapes import ROW_BYTES, Dense, Selection, Shape, Source, Sparse

Call: TypeAlias = Callable[[], Any]
Sample: TypeAlias = tuple[Any, tuple[Tensor, ...]]
"""Where some rows lie in a result, and what the reference says they hold."""

_ROWS_WRITTEN_AT_ONCE = 1 << 20
# FP8 tensor cores keep fewer bits of a sum than fp32, so keys that nearly tie may change places.
_SELECTION_LIMIT = 3e-3


@dataclass(frozen=True)
class Check:
    error: float
    ok: bool
    text: str


def _packed_cache(arrays: Arrays, pages: int, page: int, dim: int, kv_format: str) -> Tensor:
    page_bytes = page * ROW_BYTES[kv_format]
    # Engines pad these pages to a multiple of 576 bytes, and FlashMLA needs them so.
    stride = math.ceil(page_bytes / 576) * 576 if kv_format == "v4_fp8" else page_bytes
    cache = arrays.zero_bytes(pages, stride)[:, :page_bytes].reshape(pages, page, -1)
    for first in range(0, pages * page, _ROWS_WRITTEN_AT_ONCE):
        slots = np.arange(first, min(first + _ROWS_WRITTEN_AT_ONCE, pages * page))
        foveal.write_cache(cache, arrays.normal(len(slots), dim), arrays.copy(slots), kv_format=kv_format)
    return cache


def _shuffled_pages(lengths: tuple[int, ...], page: int) -> tuple[int, Tensor]:
    """How many pages these requests fill, and a NumPy table that deals them out at random."""
    counts = -(-np.array(lengths) // page)
    table = np.zeros((len(lengths), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
    return int(counts.sum()), table


class Workload(ABC):
    operation: Callable[..., Any]
    args: tuple[Tensor, ...]
    options: dict[str, Any]

    def kernel(self) -> str:
        return foveal.kernel_name(self.operation, *self.args, **self.options)

    @abstractmethod
    def call(self) -> Call: ...

    @abstractmethod
    def check(self, result: Any) -> Check: ...


class AttentionWorkload(Workload):
    arrays: Arrays
    fp8 = False

    def plan(self, schedule: str = "auto", **options: Any) -> foveal.Plan:
        q, k, third = self.args
        return foveal.plan(q, k, third, schedule=schedule, **self.options, **options)

    def call(self, schedule: str = "auto", **options: Any) -> Call:
        """The plan is made here, since an engine makes one for all its layers."""
        plan = self.plan(schedule, **options)
        return partial(self.operation, *self.args, **self.options, **options, plan=plan)

    @cached_property
    def _expected(self) -> list[Sample]:
        return self._samples()

    @abstractmethod
    def _samples(self) -> list[Sample]: ...

    def check(self, result: Any) -> Check:
        out, lse = result[:2]
        if not self.arrays.all_finite(out):
            return Check(math.inf, False, "the output holds NaN or infinity")
        parts = [
            reference.accuracy((out[at], lse[at]), expected, fp8=self.fp8) for at, expected in self._expected
        ]
        l2 = math.sqrt(sum(part.l2**2 for part in parts) / len(parts))
        pooled = replace(parts[0], l2=l2, lse=max(part.lse for part in parts))
        return Check(pooled.l2, pooled.ok, str(pooled))


class SparseWorkload(AttentionWorkload):
    def __init__(self, shape: Sparse, arrays: Arrays) -> None:
        self.shape, self.arrays, self.operation = shape, arrays, foveal.sparse_attention
        q = arrays.normal(shape.requests, shape.queries, shape.heads, shape.dim)
        self.args = (q, self._cache(shape.source), self._indices(shape.source))
        self.options = {"kv_format": shape.source.kv_format}
        if shape.extra:
            self.options["extra_kv"] = self._cache(shape.extra)
            self.options["extra_indices"] = self._indices(shape.extra)
            self.options["extra_kv_format"] = shape.extra.kv_format

    def _cache(self, source: Source) -> Tensor:
        pages = math.ceil(self.shape.requests * source.rows / source.page)
        if source.kv_format:
            return _packed_cache(self.arrays, pages, source.page, self.shape.dim, source.kv_format)
        return self.arrays.normal(pages, source.page, self.shape.dim)

    def _indices(self, source: Source) -> Tensor:
        requests, queries = self.shape.requests, self.shape.queries
        if self.shape.triangular:
            rows = np.arange(source.top_k)
            return self.arrays.copy([np.where(rows <= np.arange(queries)[:, None], rows, -1)] * requests)
        own = self.arrays.distinct(requests * queries, source.top_k, source.rows)
        first_rows = self.arrays.copy(np.arange(requests) * source.rows)
        return own.reshape(requests, queries, -1) + first_rows[:, None, None]

    def _samples(self) -> list[Sample]:
        q, kv, indices = self.args
        last = self.shape.requests * self.shape.queries - 1
        samples: list[Sample] = []
        for token in {0, last // 3, last}:
            request, query = divmod(token, self.shape.queries)
            at = np.s_[request, query : query + 1]
            options = dict(self.options)
            if self.shape.extra:
                options["extra_indices"] = options["extra_indices"][at]
            samples.append((at, reference.sparse_attention(q[at], kv, indices[at], **options)))
        return samples


class DenseWorkload(AttentionWorkload):
    def __init__(self, shape: Dense, arrays: Arrays) -> None:
        self.shape, self.arrays, self.operation = shape, arrays, foveal.attention
        self.options = {"causal": shape.causal}
        self._first_queries = [0, *accumulate(shape.queries)]
        self._first_keys = [0, *accumulate(shape.keys)]
        requests = len(shape.queries)

        query_axes: tuple[int, ...] = (requests, shape.queries[0])
        if not shape.uniform_queries:
            query_axes = (self._first_queries[-1],)
            self.options["cu_seqlens_q"] = arrays.copy(self._first_queries)

        key_axes: tuple[int, ...] = (requests, shape.keys[0])
        if shape.page:
            pages, table = _shuffled_pages(shape.keys, shape.page)
            key_axes = (pages, shape.page)
            self.options |= {"page_table": arrays.copy(table), "seqlens_k": arrays.copy(shape.keys)}
        elif not shape.uniform:
            key_axes = (self._first_keys[-1],)
            self.options["cu_seqlens_k"] = arrays.copy(self._first_keys)

        if shape.latent:
            self.options["value_dim"] = shape.value_dim
        self.fp8 = shape.fp8
        normal = partial(arrays.normal, dtype="float8_e4m3fn" if shape.fp8 else "bfloat16")
        self.args = (
            normal(*query_axes, shape.heads, shape.dim),
            normal(*key_axes, shape.kv_heads, shape.dim),
            None if shape.latent else normal(*key_axes, shape.kv_heads, shape.value_dim),
        )

    def _samples(self) -> list[Sample]:
        queries = self.shape.queries
        return [
            self._sample(0, self.shape.kv_heads - 1, queries[0]),
            self._sample(len(queries) - 1, 0, queries[-1] // 3 + 1),
        ]

    def _sample(self, request: int, kv_head: int, end: int) -> Sample:
        """One KV head's share of the few queries before query `end`."""
        shape = self.shape
        group = shape.heads // shape.kv_heads
        heads, one_head = slice(kv_head * group, (kv_head + 1) * group), slice(kv_head, kv_head + 1)
        this_request, begin = slice(request, request + 1), max(end - 4, 0)
        at: Any = np.s_[this_request, begin:end, heads]
        if not shape.uniform_queries:
            first = self._first_queries[request]
            at = np.s_[None, first + begin : first + end, heads]

        keys: Any = np.s_[this_request, :, one_head]
        position = shape.keys[request] - shape.queries[request] + begin
        options: dict[str, Any] = {"causal": shape.causal, "q_offset": position}
        if shape.page:
            keys = np.s_[:, :, one_head]
            options |= {name: self.options[name][this_request] for name in ("page_table", "seqlens_k")}
        elif not shape.uniform:
            keys = np.s_[None, self._first_keys[request] : self._first_keys[request + 1], one_head]
        q, k, v = self.args
        values = None if v is None else v[keys]
        return at, reference.attention(q[at], k[keys], values, value_dim=shape.value_dim, **options)


class SelectionWorkload(Workload):
    def __init__(self, shape: Selection, arrays: Arrays) -> None:
        self.shape, self.operation = shape, foveal.select_tokens
        query_axes: tuple[int, ...] = (shape.queries, shape.heads)
        if shape.page:
            query_axes = (shape.requests, *query_axes)
            lengths = (shape.keys,) * shape.requests
            pages, self._table = _shuffled_pages(lengths, shape.page)
            k = _packed_cache(arrays, pages, shape.page, shape.dim, "index_fp8")
            self.options = {
                "kv_format": "index_fp8",
                "page_table": arrays.copy(self._table),
                "seqlens_k": arrays.copy(lengths),
            }
        else:
            k = arrays.normal(shape.keys, shape.dim, dtype=shape.dtype)
            scales = np.random.default_rng(0).uniform(0.75, 1.25, shape.keys)
            self.options = {"k_scale": arrays.copy(scales, "float32")}
        q = arrays.normal(*query_axes, shape.dim, dtype=shape.dtype)
        self.args = (q, k, arrays.normal(*query_axes, dtype="float32"), shape.count)

    def call(self) -> Call:
        return partial(self.operation, *self.args, **self.options)

    def check(self, result: Any) -> Check:
        last = self.shape.requests * self.shape.queries - 1
        error = max(self._shortfall(result, *divmod(token, self.shape.queries)) for token in {0, last})
        text = f"a chosen score is {error:.1e} deviations below the cut (limit {_SELECTION_LIMIT:.0e})"
        return Check(error, error <= _SELECTION_LIMIT, text)

    def _shortfall(self, result: Tensor, request: int, query: int) -> float:
        """How far the worst key that a query chose lies below the true cut, in standard deviations."""
        shape, (q, k, weights, _) = self.shape, self.args
        seen = shape.keys - shape.queries + query + 1
        at: Any = np.s_[query : query + 1]
        slots, options = np.arange(seen), dict(self.options)
        if shape.page:
            at = np.s_[request : request + 1, query : query + 1]
            slots = self._table[request][slots // shape.page] * shape.page + slots % shape.page
            options |= {name: options[name][request : request + 1] for name in ("page_table", "seqlens_k")}
        scores = reference.index_scores(q[at], k, weights[at], lengths=np.array([seen]), **options)
        scores = scores.reshape(-1)[:seen]
        chosen = scores[np.isin(slots, reference.to_numpy(result[at]))]
        if len(chosen) != min(shape.count, seen):
            return math.inf
        return float((np.sort(scores)[-len(chosen)] - chosen.min()) / scores.std())


def make_workload(shape: Shape, arrays: Arrays) -> Workload:
    if isinstance(shape, Sparse):
        return SparseWorkload(shape, arrays)
    return DenseWorkload(shape, arrays) if isinstance(shape, Dense) else SelectionWorkload(shape, arrays)
