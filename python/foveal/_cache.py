"""Writing and reading caches."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Sequence

from foveal._operation import operation
from foveal._types import DType, T, Tensor


@operation
def write_cache(
    cache: Tensor | Sequence[Tensor],
    rows: Tensor | Sequence[Tensor],
    slots: Tensor,
    *,
    kv_format: str | Sequence[str | None] | None = None,
    scale: float | Tensor | Sequence[float | Tensor | None] | None = None,
) -> None:
    """Quantises `rows` and scatters them into `cache`.

    Several caches that share their slots, such as `(k_cache, v_cache)`, take one launch. Then `rows` is a
    sequence too, and each option is one for all of them, or a sequence.

    Args:
        cache: `[N, D]`, `[pages, page, D]` or `[pages, page, H, D]`; a packed one has bytes in place of `D`.
        rows: `slots.shape + (D,)`, or `slots.shape + (H, D)`, in fp32 or a 16-bit type.
        slots: Page number times page size, plus offset. A slot outside the cache is skipped.
        kv_format: The name of a packed format.
        scale: Of a plain e4m3 cache: a number or `[H]`. An element is its code times this.
    """


@operation
def read_cache(
    cache: T,
    slots: Tensor,
    *,
    kv_format: str | None = None,
    scale: float | Tensor | None = None,
    dtype: DType = None,
    out: T | None = None,
) -> T:
    """Gathers rows and dequantises them. A slot outside the cache gives zeros.

    The arguments are those of `write_cache`. The rows have a head axis if the cache has one. Their type is
    `dtype` or that of `out`; by default a 16-bit or fp32 cache's own, and else bf16.
    """
