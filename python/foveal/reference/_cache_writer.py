"""Writing rows to plain and packed caches."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from foveal.reference._arrays import BFLOAT16, E4M3, Array, Tensor, floats, integers, to_numpy
from foveal.reference._cache import BYTES_FIRST, Cache


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).view(np.uint8)


def _groups(rows: Array, size: int) -> tuple[Array, Array]:
    """`[tokens, groups, size]`, and each group's largest finite magnitude."""
    groups = rows.reshape(len(rows), rows.shape[1] // size, size)
    return groups, np.where(np.isfinite(groups), np.abs(groups), 0).max(axis=-1)


def _e4m3(values: Array) -> Array:
    return np.asarray(np.clip(values, -448, 448).astype(E4M3))


def _fp8(rows: Array, size: int, *, powers_of_two: bool = False) -> list[Array]:
    """The codes and their scales."""
    groups, largest = _groups(rows, size)
    stored = scales = np.minimum(np.maximum(largest, np.float32(1e-4)) / 448, np.float32(2.0**119))
    if powers_of_two:
        powers = np.ceil(np.log2(scales.astype(float)))
        stored, scales = (powers + 127).astype(np.uint8), (2.0**powers).astype(np.float32)
    return [_e4m3(groups / scales[..., None]).reshape(rows.shape), stored]


def _v41_fp4(rows: Array) -> list[Array]:
    groups, largest = _groups(rows, 16)
    scales = np.clip(largest / 6, 2.0**-9, 448).astype(E4M3)
    quotients = np.where(np.isnan(groups), 0, groups / scales.astype(np.float32)[..., None])
    codes = _bytes(np.clip(quotients, -6, 6).astype(ml_dtypes.float4_e2m1fn)).reshape(rows.shape)
    return [codes[:, 0::2] | codes[:, 1::2] << 4, scales]


def _v4_fp8(rows: Array) -> list[Array]:
    codes, scales = _fp8(rows[:, :448], 64, powers_of_two=True)
    return [codes, rows[:, 448:].astype(BFLOAT16), scales, np.zeros((len(rows), 1), np.uint8)]


_ENCODERS: dict[str, Callable[[Array], list[Array]]] = {
    "v32_fp8": lambda rows: [*_fp8(rows[:, :512], 128), rows[:, 512:].astype(BFLOAT16)],
    "v32_fp8_nope": lambda rows: _fp8(rows, 128),
    "v4_fp8": _v4_fp8,
    "v41_fp8": lambda rows: _fp8(rows, 32, powers_of_two=True),
    "v41_fp8_split": lambda rows: _fp8(rows, 32, powers_of_two=True),
    "v41_fp4": _v41_fp4,
    "v41_fp4_split": _v41_fp4,
    "index_fp8": lambda rows: _fp8(rows, 128),
}


def _store_tokens(target: Cache, slots: Array, tokens: Array) -> None:
    whole: int = tokens.shape[1]
    first = BYTES_FIRST.get(target.kv_format or "", whole)
    page, row = (each[:, None] for each in np.divmod(slots, max(target.page_size, 1)))
    byte = np.arange(whole)
    later = target.page_size * first + row * (whole - first) + byte - first
    pages = target.tensor.reshape(target.pages, target.page_size * whole).view(np.uint8)
    pages[page, np.where(byte < first, row * first + byte, later)] = tokens


def _written(cache: Tensor, rows: Tensor, slots: Array, kv_format: str | None, scale: Tensor) -> Array:
    result = to_numpy(cache).copy()
    target = Cache(result, kv_format)
    values = to_numpy(rows).reshape(slots.size, target.heads, rows.shape[-1])
    own, from_end = np.unique(slots.ravel()[::-1], return_index=True)
    held = target.holds(own)
    own, values = own[held], values[::-1][from_end[held]]
    if kv_format is not None:
        parts = _ENCODERS[kv_format](values[:, 0].astype(np.float32))
        _store_tokens(target, own, np.concatenate([_bytes(part) for part in parts], axis=1))
        return result
    if result.dtype == E4M3:
        scales = floats(1 if scale is None else scale).astype(np.float32).reshape(-1, 1)
        values = _e4m3(values.astype(np.float32) / scales)
    target.tensor[np.divmod(own, max(target.page_size, 1))] = values.astype(result.dtype)
    return result


def write_cache(cache: Any, rows: Any, slots: Tensor, *, kv_format: Any = None, scale: Any = None) -> Any:
    """Returns the cache as it would be afterwards, or a tuple of several, and leaves the arguments alone."""
    if not isinstance(cache, (list, tuple)):
        return write_cache([cache], [rows], slots, kv_format=kv_format, scale=scale)[0]
    formats, scales = (
        each if isinstance(each, (list, tuple)) else [each] * len(cache) for each in (kv_format, scale)
    )
    with np.errstate(over="ignore", invalid="ignore"):
        return tuple(
            _written(one, own_rows, integers(slots), own_format, own_scale)
            for one, own_rows, own_format, own_scale in zip(cache, rows, formats, scales, strict=True)
        )
