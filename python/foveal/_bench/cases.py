"""The cases of `foveal bench`."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from foveal._bench.shapes import Dense, Selection, Shape, Source, Sparse


@dataclass(frozen=True)
class Cost:
    """Something measured on other cases, where less is better. The worst of them counts."""

    name: str
    cases: tuple[str, ...]
    field: str
    unit: str


def _sparse_prefill(heads: int, rows: int, dim: int = 576, top_k: int = 2048, queries: int = 4096) -> Sparse:
    return Sparse(1, queries, heads, dim, Source(rows, top_k))


def _v32_decode(requests: int, heads: int, queries: int = 1) -> Sparse:
    return Sparse(requests, queries, heads, 576, Source(32768, 2048, 64, "v32_fp8"))


def _v4_decode(heads: int, extra: int) -> Sparse:
    return Sparse(128, 2, heads, 512, Source(16384, 128, 256, "v4_fp8"), Source(16384, extra, 64, "v4_fp8"))


def _mla_decode(keys: tuple[int, ...], heads: int, queries: int = 1) -> Dense:
    return Dense((queries,) * len(keys), keys, heads, 1, 576, 512, page=64, latent=True)


def _gqa_decode(keys: tuple[int, ...], heads: int = 32, kv_heads: int = 8, page: int | None = 16) -> Dense:
    return Dense((1,) * len(keys), keys, heads, kv_heads, page=page)


def _prefill(requests: int, tokens: int, *sizes: int, causal: bool = True) -> Dense:
    heads, kv_heads, dim, value_dim = sizes or (32, 8, 128, 128)
    return Dense((tokens,) * requests, (tokens,) * requests, heads, kv_heads, dim, value_dim, causal=causal)


_START = Sparse(1, 2048, 128, 576, Source(2048, 2048), triangular=True)
_SKEWED = tuple(65536 if i % 16 == 0 else 128 + 977 * i % 1920 for i in range(64))
_RAGGED = (8192, *(16 + 977 * i % 496 for i in range(63)))
_MIXED = Dense((2048,) + (1,) * 64, (8192,) + (4096,) * 64, page=16)

CASES: dict[str, Shape] = {
    "sparse-prefill/v32-h128-8k": _sparse_prefill(128, 8192),
    "sparse-prefill/v32-h128-32k": _sparse_prefill(128, 32768),
    "sparse-prefill/v32-h128-128k": _sparse_prefill(128, 131072),
    "sparse-prefill/v32-h64-32k": _sparse_prefill(64, 32768),
    "sparse-prefill/v32-h16-8k": _sparse_prefill(16, 8192),
    "sparse-prefill/v32-h16-32k": _sparse_prefill(16, 32768),
    "sparse-prefill/v32-h128-start": _START,
    "sparse-prefill/v4-h64-k512": _sparse_prefill(64, 32768, 512, 512),
    "sparse-prefill/v4-h128-k1024": _sparse_prefill(128, 32768, 512, 1024),
    "sparse-decode/v32-b128x2-h128": _v32_decode(128, 128, queries=2),
    "sparse-decode/v32-b64-h128": _v32_decode(64, 128),
    "sparse-decode/v32-b128-h64": _v32_decode(128, 64),
    "sparse-decode/v32-b128-h16": _v32_decode(128, 16),
    "sparse-decode/v32-b1-h16": _v32_decode(1, 16),
    "sparse-decode/v4-b128x2-h64": _v4_decode(64, extra=512),
    "sparse-decode/v4-b128x2-h128": _v4_decode(128, extra=1024),
    "mla-decode/b128-h16": _mla_decode((8192,) * 128, 16),
    "mla-decode/b128-h128": _mla_decode((8192,) * 128, 128),
    "mla-decode/b128x2-h128": _mla_decode((8192,) * 128, 128, queries=2),
    "mla-decode/b64-h16-skewed": _mla_decode(_SKEWED, 16),
    "mla-decode/b1-h16-32k": _mla_decode((32768,), 16),
    "gqa-decode/b64-4k": _gqa_decode((4096,) * 64),
    "gqa-decode/b128-8k-tp8": _gqa_decode((8192,) * 128, 8, 1),
    "gqa-decode/b64-skewed": _gqa_decode(_SKEWED),
    "gqa-decode/b1-128k": _gqa_decode((131072,)),
    "gqa-decode/b1-2k": _gqa_decode((2048,)),
    "prefill/d128-16k": _prefill(1, 16384),
    "prefill/d128-4k": _prefill(4, 4096),
    "prefill/d128-1k": _prefill(16, 1024),
    "prefill/d128-4k-full": _prefill(4, 4096, causal=False),
    "prefill/d64-4k": _prefill(4, 4096, 64, 8, 64, 64),
    "prefill/d256-4k": _prefill(4, 4096, 16, 8, 256, 256),
    "prefill/d192-128-4k": _prefill(4, 4096, 16, 16, 192, 128),
    "prefill/ragged": Dense(_RAGGED, _RAGGED),
    "prefill/mixed-paged": _MIXED,
    "indexer/prefill-32k": Selection(1, 4096, 32768),
    "indexer/prefill-128k": Selection(1, 4096, 131072),
    "indexer/decode-b64-32k": Selection(64, 1, 32768, page=64),
    "indexer/decode-b1-128k": Selection(1, 1, 131072, page=64),
    "cpu/sparse-h128": _sparse_prefill(128, 32768, queries=32),
    "cpu/sparse-h16": _sparse_prefill(16, 32768, queries=32),
    "cpu/gqa-decode": _gqa_decode((4096,) * 8, page=None),
    "cpu/prefill": _prefill(1, 2048),
    "cpu/select-tokens": Selection(1, 32, 32768, dtype="bfloat16"),
}

HOST_TIME = Cost("cost/host-time", ("sparse-decode/v32-b1-h16", "gqa-decode/b1-2k"), "host_us", "µs")
BATCH_INVARIANT = Cost(
    "cost/batch-invariant",
    tuple(name for name in CASES if "-decode/" in name),
    "batch_invariant_percent",
    "%",
)
COSTS = (HOST_TIME, BATCH_INVARIANT)
NAMES = [*CASES, *(cost.name for cost in COSTS)]


def device_of(name: str) -> str:
    return "cpu" if name.startswith("cpu/") else "cuda"


def matching(pattern: str) -> list[str]:
    """A full name stands for itself alone; anything else is a prefix, which may hold wildcards."""
    return [pattern] if pattern in NAMES else [name for name in NAMES if fnmatchcase(name, pattern + "*")]


def select(patterns: Sequence[str]) -> tuple[list[str], list[Cost]]:
    names: set[str] = set()
    for pattern in patterns:
        if not matching(pattern):
            raise ValueError(f"no case matches {pattern!r}; `foveal bench --list` names them all")
        names.update(matching(pattern))
    costs = [cost for cost in COSTS if cost.name in names]
    names.update(name for cost in costs for name in cost.cases)
    return [name for name in CASES if name in names], costs
