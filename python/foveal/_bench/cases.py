"""Every benchmark case, with its targets and the times that its fastest peer took on two cards."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from foveal._bench.shapes import Dense, Selection, Shape, Source, Sparse

MLA = "FlashMLA"
FA3 = "FA3"
FA3_PAGE_1 = "FA3 page 1"
INDEXER = "DeepGEMM + FlashInfer top-k"
RECORDED_CARDS = ("NVIDIA H100 80GB HBM3", "NVIDIA H200")


@dataclass(frozen=True)
class Case:
    """`floor` and `goal` are ratios of the fastest peer's time over Foveal's."""

    name: str
    shape: Shape
    floor: float
    goal: float | None
    recorded_peer: str | None = None
    recorded_us: tuple[float, ...] = ()
    """On each of `RECORDED_CARDS`."""

    @property
    def device(self) -> str:
        return "cpu" if self.name.startswith("cpu/") else "cuda"


@dataclass(frozen=True)
class Cost:
    """Something measured on other cases, where less is better. The worst of them counts."""

    name: str
    cases: tuple[str, ...]
    field: str
    unit: str
    floor: float
    goal: float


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

CASES = (
    Case("sparse-prefill/v32-h128-8k", _sparse_prefill(128, 8192), 0.9, 1.15, MLA, (3667, 3845)),
    Case("sparse-prefill/v32-h128-32k", _sparse_prefill(128, 32768), 0.9, 1.15, MLA, (3750, 3599)),
    Case("sparse-prefill/v32-h128-128k", _sparse_prefill(128, 131072), 0.9, 1.3, MLA, (4436, 4308)),
    Case("sparse-prefill/v32-h64-32k", _sparse_prefill(64, 32768), 0.9, 1.15, MLA, (1945, 1860)),
    Case("sparse-prefill/v32-h16-8k", _sparse_prefill(16, 8192), 1.1, 1.4, MLA, (1777, 1764)),
    Case("sparse-prefill/v32-h16-32k", _sparse_prefill(16, 32768), 1.1, 1.4, FA3_PAGE_1, (1918, 1888)),
    Case("sparse-prefill/v32-h128-start", _START, 1.4, 1.9, MLA, (1828, 1836)),
    Case("sparse-prefill/v4-h64-k512", _sparse_prefill(64, 32768, 512, 512), 0.9, 1.3, MLA, (586, 545)),
    Case("sparse-prefill/v4-h128-k1024", _sparse_prefill(128, 32768, 512, 1024), 0.9, 1.2, MLA, (1895, 1831)),
    Case("sparse-decode/v32-b128x2-h128", _v32_decode(128, 128, queries=2), 0.95, 1.5, MLA, (375, 368)),
    Case("sparse-decode/v32-b64-h128", _v32_decode(64, 128), 0.95, 1.4, MLA, (97.5, 96.0)),
    Case("sparse-decode/v32-b128-h64", _v32_decode(128, 64), 0.95, 1.4, MLA, (119, 114)),
    Case("sparse-decode/v32-b128-h16", _v32_decode(128, 16), 1.2, 1.6, MLA, (119, 114)),
    Case("sparse-decode/v32-b1-h16", _v32_decode(1, 16), 1.2, 2.0, MLA, (22.2, 20.8)),
    Case("sparse-decode/v4-b128x2-h64", _v4_decode(64, extra=512), 0.95, 1.5, MLA, (103, 96.5)),
    Case("sparse-decode/v4-b128x2-h128", _v4_decode(128, extra=1024), 0.95, 1.4, MLA, (212, 208)),
    Case("mla-decode/b128-h16", _mla_decode((8192,) * 128, 16), 0.95, 1.06, FA3, (418, 294)),
    Case("mla-decode/b128-h128", _mla_decode((8192,) * 128, 128), 0.85, 1.1, MLA, (502, 452)),
    Case("mla-decode/b128x2-h128", _mla_decode((8192,) * 128, 128, queries=2), 0.85, 1.05, MLA, (821, 819)),
    Case("mla-decode/b64-h16-skewed", _mla_decode(_SKEWED, 16), 0.95, 1.15, FA3, (148, 113)),
    Case("mla-decode/b1-h16-32k", _mla_decode((32768,), 16), 1.1, 1.7, FA3, (37.8, 35.0)),
    Case("gqa-decode/b64-4k", _gqa_decode((4096,) * 64), 0.95, 1.05, FA3, (365, 266)),
    Case("gqa-decode/b128-8k-tp8", _gqa_decode((8192,) * 128, 8, 1), 0.95, 1.08, FA3, (192, 139)),
    Case("gqa-decode/b64-skewed", _gqa_decode(_SKEWED), 0.95, 1.05, FA3, (455, 334)),
    Case("gqa-decode/b1-128k", _gqa_decode((131072,)), 0.95, 1.06, FA3, (192, 143)),
    Case("gqa-decode/b1-2k", _gqa_decode((2048,)), 1.0, 1.5, FA3, (15.9, 14.8)),
    Case("prefill/d128-16k", _prefill(1, 16384), 0.88, 1.03, FA3, (2958, 3014)),
    Case("prefill/d128-4k", _prefill(4, 4096), 0.88, 1.03, FA3, (770, 773)),
    Case("prefill/d128-1k", _prefill(16, 1024), 0.9, 1.15, FA3, (262, 257)),
    Case("prefill/d128-4k-full", _prefill(4, 4096, causal=False), 0.88, 1.03, FA3, (1484, 1513)),
    Case("prefill/d64-4k", _prefill(4, 4096, 64, 8, 64, 64), 0.88, 1.1, FA3, (1100, 1115)),
    Case("prefill/d256-4k", _prefill(4, 4096, 16, 8, 256, 256), 0.85, 1.03, FA3, (726, 733)),
    Case("prefill/d192-128-4k", _prefill(4, 4096, 16, 16, 192, 128), 0.85, 1.03, FA3, (494, 489)),
    Case("prefill/ragged", Dense(_RAGGED, _RAGGED), 0.9, 1.1, FA3, (973, 981)),
    Case("prefill/mixed-paged", _MIXED, 1.0, 1.4, FA3, (726, 638)),
    Case("indexer/prefill-32k", Selection(1, 4096, 32768), 0.9, 1.3, INDEXER, (2460, 2465)),
    Case("indexer/prefill-128k", Selection(1, 4096, 131072), 0.9, 1.3, INDEXER, (10284, 10581)),
    Case("indexer/decode-b64-32k", Selection(64, 1, 32768, page=64), 0.95, 1.25, INDEXER, (131, 102)),
    Case("indexer/decode-b1-128k", Selection(1, 1, 131072, page=64), 1.3, 2.5, INDEXER, (56.6, 53.2)),
    # Against the quicker of PyTorch's fp32 and bf16 products. The goals take AMX.
    Case("cpu/sparse-h128", _sparse_prefill(128, 32768, queries=32), 1.15, 2.0),
    Case("cpu/sparse-h16", _sparse_prefill(16, 32768, queries=32), 2.0, 4.0),
    Case("cpu/gqa-decode", _gqa_decode((4096,) * 8, page=None), 1.5, 1.7),
    Case("cpu/prefill", _prefill(1, 2048), 1.05, 1.1),
    Case("cpu/select-tokens", Selection(1, 32, 32768, dtype="bfloat16"), 1.0, None),
)

HOST_TIME = Cost("cost/host-time", ("sparse-decode/v32-b1-h16", "gqa-decode/b1-2k"), "host_us", "µs", 15, 5)
BATCH_INVARIANT = Cost(
    "cost/batch-invariant",
    tuple(case.name for case in CASES if "-decode/" in case.name),
    "batch_invariant_percent",
    "%",
    20,
    5,
)
COSTS = (HOST_TIME, BATCH_INVARIANT)
NAMES = [case.name for case in CASES] + [cost.name for cost in COSTS]


def matching(pattern: str) -> list[str]:
    """A full name stands for itself alone; anything else is a prefix, which may hold wildcards."""
    return [pattern] if pattern in NAMES else [name for name in NAMES if fnmatchcase(name, pattern + "*")]


def select(patterns: Sequence[str]) -> tuple[list[Case], list[Cost]]:
    names: set[str] = set()
    for pattern in patterns:
        if not matching(pattern):
            raise ValueError(f"no case matches {pattern!r}; `foveal bench --list` names them all")
        names.update(matching(pattern))
    costs = [cost for cost in COSTS if cost.name in names]
    names.update(name for cost in costs for name in cost.cases)
    return [case for case in CASES if case.name in names], costs
