"""Random key ranges and matrices. `queries` and `keys` have a number for each request."""

import numpy as np

from support.data import FP32, INT_MAX, INT_MIN

RANGE_KINDS = ("documents", "spans", "any")
MATRIX_KINDS = ("tree", "bool", "bias", "bias_in_fp32", "padding")


def _own_ranges(rng, kind, queries, keys):
    positions = np.arange(keys - queries, keys)
    edges = np.unique([0, *rng.integers(0, max(keys, 1), 3), keys])
    piece = np.clip(np.searchsorted(edges, positions, side="right"), 1, len(edges) - 1)
    if kind == "documents":
        return np.stack([edges[piece - 1], edges[piece]], axis=-1)
    if kind == "spans":  # Causal, but every other piece sees all of itself.
        return np.stack([0 * positions, np.where(piece % 2, positions + 1, edges[piece])], axis=-1)
    ranges = np.sort(rng.integers(-20, keys + 21, (queries, 2)))
    odd = rng.random(ranges.shape) < 0.1
    ranges[odd] = rng.choice([INT_MIN, INT_MAX, 0, 64, keys], odd.sum())
    return ranges


def key_ranges_of(rng, kind, queries, keys, index_type):
    """`[tokens, 2]`. Those of kind "any" follow no order, and may be empty or reach far outside."""
    parts = [_own_ranges(rng, kind, *sizes) for sizes in zip(queries, np.maximum(keys, 0), strict=True)]
    ranges = np.concatenate([np.zeros((0, 2), int), *parts]).astype(index_type)
    if index_type == np.int64:  # These would be small, if cut to 32 bits.
        ranges[ranges == INT_MAX], ranges[ranges == INT_MIN] = 2**32 + 1, -(2**32) + 70
    return ranges


def _tree(rng, queries, columns):
    """Each draft token sees itself and its ancestors, which are the last keys."""
    sees = np.eye(queries, dtype=bool)
    for token in range(1, queries):
        sees[token] |= sees[rng.integers(0, token)]
    return np.pad(sees, ((0, 0), (columns, 0)), constant_values=True)[:, queries:]


def matrix_of(rng, kind, queries, heads, columns, dtype):
    """`[tokens, heads, columns]`, where `heads` may be 1. Some rows hide all their columns."""
    shape = (sum(queries), heads, columns)
    if kind == "tree":
        trees = [np.zeros((0, columns), bool), *(_tree(rng, count, columns) for count in queries)]
        return np.broadcast_to(np.concatenate(trees)[:, None], shape)
    if kind == "padding":
        return np.broadcast_to(rng.random(columns) < 0.7, shape)
    kept = rng.random(shape) < rng.choice([0, 0.05, 0.6, 0.6, 1], (*shape[:2], 1))
    if kind == "bool":
        return kept
    return np.where(kept, 2 * rng.standard_normal(shape), -np.inf).astype(FP32 if "fp32" in kind else dtype)


def seen_through(keys, count, key_ranges, matrix):
    """Those of `keys`, of `count` in all, that a row of the ranges and one of the matrix allow."""
    if key_ranges is not None:
        keys = keys[((key_ranges[:, :1] <= keys) & (keys < key_ranges[:, 1:])).any(axis=0)]
    if matrix is not None:
        kept = (matrix if matrix.dtype == bool else matrix != -np.inf).any(axis=(0, 1))
        keys = keys[np.pad(kept, (max(count, 0), 0), constant_values=True)[len(kept) :][keys]]
    return keys
