"""What the tests share.

Inputs are built as NumPy arrays, in which every byte that must not be read is 0xFF: a NaN in each float type
and cache format. `run` moves them to a device with their strides, and `check` also judges the result.
"""

from support.checks import (
    assert_close,
    assert_exactly,
    assert_lse,
    assert_same_bits,
    check,
    expected_of,
    for_all,
    means,
)
from support.data import (
    BF16,
    E4M3,
    FP16,
    FP32,
    INT_MAX,
    INT_MIN,
    STALE_PAGE,
    filled,
    ints,
    normal,
    offsets,
    poisoned,
    relaid,
    types_of,
)
from support.devices import as_crowded, fetch, info_of, is_hopper, poisoned_workspace, put, run, to_torch
from support.formats import FORMATS, cache_rows, pack, paginate, rows_of_ones
from support.masks import MATRIX_KINDS, RANGE_KINDS
from support.problems import (
    DENSE_ROUTES,
    ROUTES,
    dense_case,
    index_case,
    operation_of,
    repeated,
    route_case,
    sparse_case,
)

LATENT_FORMATS = tuple(name for name in FORMATS if name != "index_fp8")

__all__ = [
    "BF16",
    "DENSE_ROUTES",
    "E4M3",
    "FORMATS",
    "FP16",
    "FP32",
    "INT_MAX",
    "INT_MIN",
    "LATENT_FORMATS",
    "MATRIX_KINDS",
    "RANGE_KINDS",
    "ROUTES",
    "STALE_PAGE",
    "as_crowded",
    "assert_close",
    "assert_exactly",
    "assert_lse",
    "assert_same_bits",
    "cache_rows",
    "check",
    "dense_case",
    "expected_of",
    "fetch",
    "filled",
    "for_all",
    "index_case",
    "info_of",
    "ints",
    "is_hopper",
    "means",
    "normal",
    "offsets",
    "operation_of",
    "pack",
    "paginate",
    "poisoned",
    "poisoned_workspace",
    "put",
    "relaid",
    "repeated",
    "route_case",
    "rows_of_ones",
    "run",
    "sparse_case",
    "to_torch",
    "types_of",
]
