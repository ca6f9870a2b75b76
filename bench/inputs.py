"""Random inputs, lists of indices and page tables."""

import random
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
LONGEST_REQUEST = 131072
"""An engine's page table is as wide as its longest possible request."""

_ROWS_AT_ONCE = 512
_PAGE = 64


def normal(*shape: int, fp8: bool = False) -> Tensor:
    return torch.randn(shape, dtype=BF16).to(E4M3 if fp8 else BF16)


def ints(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def offsets(lengths: Sequence[int]) -> Tensor:
    return ints([0, *accumulate(lengths)])


def skewed(requests: int) -> list[int]:
    return [65536 if i % 16 == 0 else 128 + i * 977 % 1920 for i in range(requests)]


def spread(requests: int, median: int) -> list[int]:
    """Log-normal lengths, the same in every run."""
    draw = random.Random(requests * 7919 + median)
    return [min(LONGEST_REQUEST, max(16, int(draw.lognormvariate(0, 0.7) * median))) for _ in range(requests)]


def page_table(lengths: Sequence[int], page: int, capacity: int = 0) -> tuple[Tensor, int]:
    """A table of shuffled pages, wide enough for `capacity` tokens, and the number of pages."""
    counts = [-(-length // page) for length in lengths]
    table = torch.zeros(len(counts), max(*counts, capacity // page), dtype=torch.int32)
    is_used = torch.arange(table.shape[1]) < ints(counts)[:, None]
    return table.masked_scatter_(is_used, torch.randperm(sum(counts), dtype=torch.int32)), sum(counts)


def _chunks(rows: int, size: int) -> list[int]:
    return [min(size, rows - first) for first in range(0, rows, size)]


def lists(kind: str, rows: int, among: int, count: int, run: int = 64) -> Tensor:
    """`count` distinct slots for each row. docs/performance.md describes the kinds."""
    if kind == "random":
        parts = [torch.rand(size, among).topk(count).indices for size in _chunks(rows, _ROWS_AT_ONCE)]
        return torch.cat(parts).int()
    if kind == "start":
        slots = torch.arange(count, dtype=torch.int32)
        return torch.where(slots <= torch.arange(rows)[:, None], slots, -1)
    noise = {"near": 0.25, "unordered": 0.25, "loose": 0.55}[kind]
    scores = (torch.randn(1, among) + noise * torch.randn(size, among) for size in _chunks(rows, run))
    positions = torch.cat([part.topk(count).indices for part in scores]).sort().values
    slots = (torch.randperm(among // _PAGE)[positions // _PAGE] * _PAGE + positions % _PAGE).int()
    return slots.gather(1, torch.rand(rows, count).argsort()) if kind == "unordered" else slots
