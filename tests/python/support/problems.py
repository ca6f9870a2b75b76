"""Random calls, as keyword arguments. Whatever a call must not read is poison."""

import numpy as np

import foveal
from support.data import BF16, E4M3, INT_MAX, INT_MIN, STALE_PAGE, ints, normal, offsets, poisoned
from support.formats import FORMATS, cache_rows, paginate
from support.masks import key_ranges_of, matrix_of, seen_through


def _queries(rng, shape, dtype):
    """Some rows get flat scores and some peaked ones, whose running maximum has to move."""
    return normal(rng, shape, dtype, scale=rng.choice([0.5, 1, 2, 4], (*shape[:-1], 1)))


def _sparse_source(rng, tokens, count, lengths, invalid, rows, page_size, kv_format, index_type):
    """A cache whose every fourth row is poison, and lists that point there only past their lengths."""
    rows = rows[: len(rows) // (page_size or 1) * (page_size or 1)]
    rows.view(np.uint8)[::4] = 0xFF
    indices = rng.choice(np.flatnonzero(np.arange(len(rows)) % 4), (*tokens, count)).astype(index_type)
    nowhere = [-1, -1, -1, -2, len(rows), INT_MIN, INT_MAX]
    if index_type == np.int64:
        nowhere += [2**32 + 1, -(2**32) + 1]  # Valid slots, if cut to 32 bits.
    skipped = rng.random(indices.shape) < invalid
    indices[skipped] = rng.choice(nowhere, skipped.sum())
    if lengths is not None:
        lengths = ints(lengths, index_type).reshape(tokens)
        indices[np.arange(count) >= lengths[..., None]] = 0
    return rows if page_size is None else paginate(rows, page_size, kv_format), indices, lengths


def sparse_case(
    *,
    tokens=3,
    heads=16,
    dim=576,
    count=150,
    dtype=BF16,
    kv_format=None,
    slots=192,
    page_size=16,
    lengths=None,
    invalid=0.1,
    index_type=np.int32,
    extra_count=None,
    extra_lengths=None,
    extra_kv_format=None,
    extra_page_size=2,
    e4m3=False,
    e4m3_q=False,
    with_sink=False,
    data_seed=0,
    **options,
):
    """`tokens` is a number or `(B, Sq)`; a `page_size` of None gives a flat cache."""
    rng = np.random.default_rng(data_seed)
    tokens = tokens if isinstance(tokens, tuple) else (tokens,)
    dim = FORMATS[kv_format].width if kv_format else dim
    case = {"q": _queries(rng, (*tokens, heads, dim), E4M3 if e4m3_q else dtype)}
    sources = [("", count, lengths, page_size, kv_format)]
    if extra_count is not None:
        sources.append(("extra_", extra_count, extra_lengths, extra_page_size, extra_kv_format))
    for prefix, own_count, own_lengths, own_page, own_format in sources:
        rows = cache_rows(rng, (max(slots, own_page or 0), dim), own_format or (E4M3 if e4m3 else dtype))
        source = _sparse_source(
            rng, tokens, own_count, own_lengths, invalid, rows, own_page, own_format, index_type
        )
        names = [prefix + name for name in ("kv", "indices", "lengths", "kv_format")]
        case.update(zip(names, (*source, own_format), strict=True))
    if with_sink:
        case["sink"] = normal(rng, heads, np.float32, scale=3)
    return {name: value for name, value in (case | options).items() if value is not None}


class _KeyPlacement:
    """Slots for the keys that each request reads, and the arguments that say where they are."""

    def __init__(self, rng, layout, keys, read, page_size, index_type):
        self.layout, self.requests = layout, len(keys)
        self.arguments = {"seqlens_k": ints(keys, index_type)}
        keys = [max(length, 0) for length in keys]
        if layout == "paged":
            width = max(keys, default=0) // page_size + 2
            table = np.full((len(keys), width), STALE_PAGE, index_type)
            for row, own in zip(table, read, strict=True):
                row[own // page_size] = 0
            live = table == 0
            table[live] = 1 + rng.permutation(live.sum())  # Page 0 is where a careless kernel looks.
            self.page_size, self.size = page_size, (live.sum() + 2) * page_size
            slots = [
                row[own // page_size] * page_size + own % page_size
                for row, own in zip(table, read, strict=True)
            ]
            self.arguments["page_table"] = table
        elif layout in ("padded", "full"):
            self.page_size = max(keys, default=0) + (3 if layout == "padded" else 0)
            self.size = self.page_size * len(keys)
            slots = [request * self.page_size + own for request, own in enumerate(read)]
            if layout == "full":
                self.arguments = {}
        else:
            starts = offsets(keys, index_type)
            self.size = starts[-1] + (2 if layout == "ragged" else 0)
            slots = [start + own for start, own in zip(starts[:-1], read, strict=True)]
            self.arguments = {"cu_seqlens_k": starts} if layout == "ragged" else {}
        self.slots = np.concatenate([np.zeros(0, int), *slots])

    def cache(self, rows, kv_format=None):
        cache = poisoned((self.size, *rows.shape[1:]), rows.dtype)
        cache[self.slots] = rows
        if self.layout in ("ragged", "flat"):
            return cache
        if self.size == 0:
            return cache.reshape(self.requests, self.page_size, *rows.shape[1:])
        return paginate(cache, self.page_size, kv_format)


def _token_arguments(queries, requests, index_type):
    """`queries` is each request's number, or a list for a ragged batch."""
    if isinstance(queries, int):
        return (requests, queries), [queries] * requests, {}
    return (sum(queries),), queries, {"cu_seqlens_q": offsets(queries, index_type)}


def _keys_read(queries, keys, options):
    left, right = (None if side == -1 else side for side in options.get("window") or (None, None))
    right = 0 if options.get("causal") else right
    firsts = (
        np.maximum(keys, 0) - np.array(queries) if options.get("q_offset") is None else options["q_offset"]
    )
    read = []
    for count, length, first in zip(queries, keys, np.broadcast_to(firsts, len(keys)).tolist(), strict=True):
        begin = 0 if left is None else max(first - left, 0)
        end = length if right is None else min(first + count + right, length)
        read.append(np.arange(begin, end if count else 0))
    return read


def dense_case(
    *,
    queries=1,
    keys=(150, 37, 64),
    heads=8,
    kv_heads=2,
    dim=128,
    v_dim=None,
    latent=False,
    dtype=BF16,
    kv_format=None,
    e4m3=False,
    e4m3_q=False,
    ranges=None,
    matrix=None,
    matrix_columns=None,
    matrix_per_head=False,
    poison_gaps=False,
    layout="paged",
    page_size=16,
    index_type=np.int32,
    with_sink=False,
    data_seed=0,
    **options,
):
    """`layout` is "paged", "ragged", "padded" (with lengths) or "full" (without: all `keys` are equal).

    `ranges` and `matrix` name a kind of `key_ranges` and of `mask`. The keys that those alone hide are poison
    only with `poison_gaps`, since a row that meets poison is done again, which would hide a kernel's faults.
    """
    rng = np.random.default_rng(data_seed)
    dim = FORMATS[kv_format].width if kv_format else dim
    tokens, queries, case = _token_arguments(queries, len(keys), index_type)
    masks = {}
    if ranges:
        masks["key_ranges"] = key_ranges_of(rng, ranges, queries, keys, index_type)
    if matrix:
        columns = (
            max([0, *(queries if matrix == "tree" else keys)]) if matrix_columns is None else matrix_columns
        )
        masks["mask"] = matrix_of(rng, matrix, queries, heads if matrix_per_head else 1, columns, dtype)
    used = queries if options.get("seqlens_q") is None else np.clip(options["seqlens_q"], 0, queries)
    read = _keys_read(used, keys, options)
    for request, first in enumerate(offsets(queries)[:-1] if poison_gaps else []):
        own = {name: rows[first : first + used[request]] for name, rows in masks.items()}
        read[request] = seen_through(read[request], keys[request], own.get("key_ranges"), own.get("mask"))
    case |= {name: rows.reshape(*tokens, *rows.shape[1:]) for name, rows in masks.items()}
    placement = _KeyPlacement(rng, layout, keys, read, page_size, index_type)
    kind, rows = kv_format or (E4M3 if e4m3 else dtype), (len(placement.slots), kv_heads)
    case["q"] = _queries(rng, (*tokens, heads, dim), E4M3 if e4m3_q else dtype)
    for own, first, count in zip(used, offsets(queries), queries, strict=False):
        case["q"].reshape(-1, heads, dim).view(np.uint8)[first + own : first + count] = 0xFF
    case["k"] = placement.cache(cache_rows(rng, (*rows, dim), kind), kv_format)
    if not latent and not kv_format:
        case["v"] = placement.cache(cache_rows(rng, (*rows, v_dim or dim), kind))
    if with_sink:
        case["sink"] = normal(rng, heads, np.float32, scale=3)
    case |= placement.arguments | options | {"kv_format": kv_format}
    return {name: value for name, value in case.items() if value is not None}


def index_case(
    *,
    queries=2,
    keys=(300, 70),
    heads=64,
    dim=128,
    kind=E4M3,
    q_type=None,
    layout="paged",
    page_size=64,
    index_type=np.int32,
    with_k_scale=False,
    whole_numbers=False,
    data_seed=0,
    **options,
):
    """`kind` is the keys' type or "index_fp8"; `layout` may also be "flat", for one request.

    With `whole_numbers` every score is exact in any order of summation, and many are tied.
    """
    rng = np.random.default_rng(data_seed)
    tokens, queries, case = _token_arguments(queries, len(keys), index_type)
    placement = _KeyPlacement(rng, layout, keys, [np.arange(n) for n in keys], page_size, index_type)
    kv_format = kind if isinstance(kind, str) else None
    k_type = E4M3 if kv_format else kind
    count = len(placement.slots)

    def numbers(shape, dtype):
        if whole_numbers:
            return np.array([-1, 0, 0, 1]).astype(dtype)[rng.integers(0, 4, shape, np.uint8)]
        return cache_rows(rng, shape, dtype)

    def scales():
        return (rng.choice([0.5, 1, 2], count) if whole_numbers else rng.uniform(0.5, 2, count)).astype("<f4")

    rows = numbers((count, dim), k_type)
    if kv_format:
        rows = np.concatenate([rows.view(np.uint8), scales()[:, None].view(np.uint8)], axis=1)
    case["q"] = numbers((*tokens, heads, dim), q_type or k_type)
    case["k"] = placement.cache(rows, kv_format)
    case["weights"] = numbers((*tokens, heads), np.float32)
    if with_k_scale:
        case["k_scale"] = placement.cache(scales())
    if layout == "flat":
        case.pop("cu_seqlens_q", None)
    case |= placement.arguments | options | {"kv_format": kv_format}
    return {name: value for name, value in case.items() if value is not None}


def repeated(case, times):
    """A sparse or paged call with its requests so many times over: much work for one small reference."""
    case = dict(case)
    names = [
        "q",
        "q_tail",
        "indices",
        "lengths",
        "extra_indices",
        "extra_lengths",
        "page_table",
        "seqlens_q",
        "seqlens_k",
        "key_ranges",
        "mask",
        "weights",
    ]
    for name in case.keys() & names:
        case[name] = np.concatenate([case[name]] * times)
    if "cu_seqlens_q" in case:
        case["cu_seqlens_q"] = offsets(np.tile(np.diff(case["cu_seqlens_q"]), times))
    return case


def operation_of(case):
    return foveal.sparse_attention if "indices" in case else foveal.attention


_LATENT = {"latent": True, "dim": 576, "kv_heads": 1, "causal": True, "page_size": 64}

# A small call for each kernel and each of its ways to the keys: (Hopper's kernel, builder, arguments).
ROUTES = {
    "sparse-few": ("sm90/few_rows", sparse_case, {"heads": 16}),
    "sparse-many": ("sm90/latent", sparse_case, {"heads": 128}),
    "sparse-packed-few": ("sm90/few_rows", sparse_case, {"heads": 8, "kv_format": "v4_fp8"}),
    "sparse-packed-many": ("sm90/latent", sparse_case, {"heads": 64, "kv_format": "v32_fp8"}),
    "sparse-odd": ("sm80", sparse_case, {"heads": 5, "dim": 75, "value_dim": 41}),
    "latent-few": ("sm90/few_rows", dense_case, _LATENT | {"heads": 16, "queries": 2}),
    "latent-many": ("sm90/latent", dense_case, _LATENT | {"heads": 64, "queries": 2}),
    "decode": ("sm90/few_rows", dense_case, {}),
    "prefill": ("sm90/dense", dense_case, {"queries": 37, "causal": True}),
    "dense-odd": ("sm80", dense_case, {"queries": 7, "heads": 6, "dim": 43, "causal": True}),
}
DENSE_ROUTES = [name for name, (_, builder, _) in ROUTES.items() if builder is dense_case]


def route_case(route, keys=None, **changes):
    """`keys` has a length for each request, or for each token of a sparse route."""
    _, builder, arguments = ROUTES[route]
    if keys is not None and builder is sparse_case:
        changes = {"tokens": len(keys), "lengths": keys, "count": max(keys) + 2} | changes
    elif keys is not None:
        changes = {"keys": keys} | changes
    return builder(**arguments | changes)
