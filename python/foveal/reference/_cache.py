"""Reading rows from plain and packed caches."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from foveal.reference._arrays import (
    BFLOAT16,
    E4M3,
    Array,
    Tensor,
    floats,
    gather,
    indexable,
    integers,
    numpy_type,
)

_E4M3_VALUES = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)
_E8M0_VALUES = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
_E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def _scaled(codes: Array, scales: Array) -> Array:
    """Each scale serves an equal run of codes. The product is taken in fp32."""
    return np.asarray(codes * np.repeat(scales, codes.shape[-1] // scales.shape[-1], axis=-1))


def _v32_fp8(token: Array) -> Array:
    latent = _scaled(_E4M3_VALUES[token[..., :512]], token[..., 512:528].view(np.float32))
    return np.concatenate([latent, token[..., 528:].view(BFLOAT16).astype(np.float32)], axis=-1)


def _v4_fp8(token: Array) -> Array:
    latent = _scaled(_E4M3_VALUES[token[..., :448]], _E8M0_VALUES[token[..., 576:583]])
    return np.concatenate([latent, token[..., 448:576].view(BFLOAT16).astype(np.float32)], axis=-1)


def _v41_fp8(token: Array) -> Array:
    return _scaled(_E4M3_VALUES[token[..., :512]], _E8M0_VALUES[token[..., 512:]])


def _v41_fp4(token: Array) -> Array:
    nibbles = np.stack([token[..., :256] & 15, token[..., :256] >> 4], axis=-1)
    return _scaled(_E2M1_VALUES[nibbles.reshape(*token.shape[:-1], 512)], _E4M3_VALUES[token[..., 256:]])


def _fp32_scales(codes: int) -> Callable[[Array], Array]:
    return lambda token: _scaled(_E4M3_VALUES[token[..., :codes]], token[..., codes:].view(np.float32))


_DECODERS: dict[str, Callable[[Array], Array]] = {
    "v32_fp8": _v32_fp8,
    "v32_fp8_nope": _fp32_scales(512),
    "v4_fp8": _v4_fp8,
    "v41_fp8": _v41_fp8,
    "v41_fp8_split": _v41_fp8,
    "v41_fp4": _v41_fp4,
    "v41_fp4_split": _v41_fp4,
    "index_fp8": _fp32_scales(128),
}

# In these formats a page holds so many bytes of each token first, and the rest of each token after them.
BYTES_FIRST = {"v4_fp8": 576, "v41_fp8_split": 512, "v41_fp4_split": 256, "index_fp8": 128}


def saturated(values: Array, dtype: Any) -> Array:
    """Rounded to `dtype`, in which a finite value stays finite."""
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.where(np.isfinite(values), np.clip(values, -largest, largest), values).astype(dtype)


class Cache:
    """Any cache as `[pages, page, heads, row]`. A flat cache is one page."""

    def __init__(self, tensor: Tensor, kv_format: str | None = None, *, flat: bool = False) -> None:
        tensor = indexable(tensor)
        if flat or tensor.ndim == 2:
            tensor = tensor[None]
        self.tensor = tensor if tensor.ndim == 4 else tensor[:, :, None]
        self.kv_format = kv_format
        self.pages, self.page_size, self.heads, _ = self.tensor.shape

    def token_bytes(self, slots: Array) -> Array:
        """The bytes that belong to each slot of a packed cache."""
        place = np.divmod(slots, max(self.page_size, 1))
        parts = [self.tensor]
        if self.kv_format in BYTES_FIRST:
            first, whole = BYTES_FIRST[self.kv_format], self.tensor.shape[-1]
            pages = self.tensor.reshape(self.pages, self.page_size * whole)
            parts = [
                pages[:, : self.page_size * first].reshape(self.pages, self.page_size, 1, first),
                pages[:, self.page_size * first :].reshape(self.pages, self.page_size, 1, whole - first),
            ]
        return np.concatenate([gather(part, *place).view(np.uint8) for part in parts], axis=-1)

    def read(self, slots: Array, dtype: Any) -> Array:
        """`[slots, heads, row]` in float64. Dequantised elements are first rounded to `dtype`."""
        if self.kv_format is None:
            return floats(gather(self.tensor, *np.divmod(slots, max(self.page_size, 1))))
        with np.errstate(over="ignore", invalid="ignore"):
            return floats(saturated(_DECODERS[self.kv_format](self.token_bytes(slots)), dtype))

    def holds(self, slots: Array) -> Array:
        return np.asarray((slots >= 0) & (slots < self.pages * self.page_size))


def read_cache(
    cache: Tensor,
    slots: Tensor,
    *,
    kv_format: str | None = None,
    scale: Tensor = None,
    dtype: Any = None,
    out: Tensor = None,
) -> Array:
    """Each element is its code times its scale, in fp32, rounded to `dtype`. An invalid slot gives zeros."""
    source, slots = Cache(cache, kv_format), integers(slots)
    if dtype is None and out is not None:
        dtype = out.dtype
    if dtype is None:
        dtype = source.tensor.dtype if numpy_type(source.tensor.dtype).itemsize > 1 else BFLOAT16
    valid = source.holds(slots)
    found = source.read(slots[valid], np.float32).astype(np.float32)
    if scale is not None:
        found = found * floats(scale).astype(np.float32).reshape(-1, 1)
    rows = np.zeros(slots.shape + found.shape[1:])
    is_quantised = numpy_type(source.tensor.dtype).itemsize == 1
    with np.errstate(over="ignore"):
        rounded = saturated(found, numpy_type(dtype)) if is_quantised else found.astype(numpy_type(dtype))
    rows[valid] = floats(rounded)
    return rows if cache.ndim == 4 else rows[..., 0, :]
