"""The sizes of a call to each operation, and the work that it takes."""

from dataclasses import dataclass
from typing import TypeAlias

LATENT_VALUE_DIM = 512
ROW_BYTES = {
    "v32_fp8": 656,
    "v4_fp8": 584,
    "v41_fp8": 528,
    "v41_fp4": 288,
    "index_fp8": 132,
    "v32_fp8_nope": 528,
    "v41_fp8_split": 528,
    "v41_fp4_split": 288,
}


@dataclass(frozen=True)
class Source:
    """A cache in which each request owns `rows` rows, of which each query lists `top_k`."""

    rows: int
    top_k: int
    page: int = 64
    kv_format: str | None = None


@dataclass(frozen=True)
class Sparse:
    requests: int
    queries: int
    heads: int
    dim: int
    source: Source
    extra: Source | None = None
    triangular: bool = False
    """Query i lists rows 0 to i, then -1, as at the start of a prompt."""

    @property
    def sources(self) -> list[Source]:
        return [self.source, self.extra] if self.extra else [self.source]

    def _listed(self, source: Source) -> int:
        if self.triangular:
            return sum(min(query + 1, source.top_k) for query in range(self.queries))
        return self.queries * source.top_k

    @property
    def flops(self) -> int:
        pairs = self.requests * self.heads * sum(map(self._listed, self.sources))
        return 2 * pairs * (self.dim + LATENT_VALUE_DIM)

    @property
    def bytes(self) -> int:
        """The least that must pass through memory: no row counts twice."""
        total = 2 * self.queries * self.heads * (self.dim + LATENT_VALUE_DIM)
        for source in self.sources:
            row_bytes = ROW_BYTES[source.kv_format] if source.kv_format else 2 * self.dim
            total += min(self._listed(source), source.rows) * row_bytes + 4 * self.queries * source.top_k
        return self.requests * total


@dataclass(frozen=True)
class Dense:
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    value_dim: int = 128
    page: int | None = None
    causal: bool = True
    latent: bool = False
    fp8: bool = False
    """Queries and caches are e4m3."""

    @property
    def uniform_queries(self) -> bool:
        return len(set(self.queries)) == 1

    @property
    def uniform(self) -> bool:
        return self.uniform_queries and len(set(self.keys)) == 1

    @property
    def flops(self) -> int:
        pairs = sum(
            queries * keys - (queries * (queries - 1) // 2 if self.causal else 0)
            for queries, keys in zip(self.queries, self.keys, strict=True)
        )
        return 2 * pairs * self.heads * (self.dim + self.value_dim)

    @property
    def bytes(self) -> int:
        row = self.dim if self.latent else self.dim + self.value_dim
        rows, element = sum(self.queries) * self.heads, 1 if self.fp8 else 2
        return element * (sum(self.keys) * self.kv_heads * row + rows * self.dim) + 2 * rows * self.value_dim


@dataclass(frozen=True)
class Selection:
    """The last `queries` of each request's `keys` tokens choose `count`. Only one request may be unpaged."""

    requests: int
    queries: int
    keys: int
    page: int | None = None
    dtype: str = "float8_e4m3fn"
    heads: int = 64
    dim: int = 128
    count: int = 2048

    @property
    def fp8(self) -> bool:
        return self.dtype.startswith("float8")

    @property
    def flops(self) -> int:
        pairs = self.queries * self.keys - self.queries * (self.queries - 1) // 2
        return 2 * self.requests * pairs * self.heads * self.dim

    @property
    def bytes(self) -> int:
        row = self.dim * (1 if self.fp8 else 2) + 4
        return self.requests * ((self.keys + self.queries * self.heads) * row + 4 * self.queries * self.count)


Shape: TypeAlias = Sparse | Dense | Selection
