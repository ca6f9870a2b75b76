"""Packed caches, built byte by byte from the documented layouts. Nothing here calls Foveal."""

from typing import NamedTuple

import numpy as np

from support.data import BF16, E4M3, normal, poisoned


class Format(NamedTuple):
    token_bytes: int
    width: int
    codes: int
    scales: int
    scale_type: str
    bytes_first: int = 0  # If a page holds so many bytes of every token before any of their scales.

    @property
    def is_fp4(self):
        return self.scale_type == "e4m3"


FORMATS = {
    "v32_fp8": Format(656, 576, 512, 4, "fp32"),
    "v32_fp8_nope": Format(528, 512, 512, 4, "fp32"),
    "v4_fp8": Format(584, 512, 448, 7, "e8m0", bytes_first=576),
    "v41_fp8": Format(528, 512, 512, 16, "e8m0"),
    "v41_fp8_split": Format(528, 512, 512, 16, "e8m0", bytes_first=512),
    "v41_fp4": Format(288, 512, 512, 32, "e4m3"),
    "v41_fp4_split": Format(288, 512, 512, 32, "e4m3", bytes_first=256),
    "index_fp8": Format(132, 128, 128, 1, "fp32", bytes_first=128),
}


def pack(kv_format, codes, scales, tail=None):
    """Each token's bytes, from its codes, its scales (fp32 numbers, or codes too) and its bf16 elements."""
    form = FORMATS[kv_format]
    codes, scales = codes.astype(np.uint8), scales.astype("<f4" if form.scale_type == "fp32" else np.uint8)
    if kv_format == "v32_fp8":
        parts = [codes, scales, tail.astype(BF16)]
    elif kv_format == "v4_fp8":
        parts = [codes, tail.astype(BF16), scales, poisoned((*codes.shape[:-1], 1), np.uint8)]
    else:
        parts = [codes[..., 0::2] | codes[..., 1::2] << 4 if form.is_fp4 else codes, scales]
    return np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in parts], axis=-1)


def paginate(rows, page_size, kv_format=None):
    """`[slots, ..., row]` as `[pages, page, ..., row]`."""
    shape = (len(rows) // page_size, page_size, *rows.shape[1:])
    first = FORMATS[kv_format].bytes_first if kv_format else 0
    if not first:
        return rows.reshape(shape)
    parts = [part.reshape(shape[0], -1) for part in (rows[..., :first], rows[..., first:])]
    return np.concatenate(parts, axis=1).reshape(shape)


_NORMAL_CODES = normal(np.random.default_rng(1), 4096, E4M3, scale=64).view(np.uint8)


def cache_rows(rng, shape, kind):
    """Rows of about unit-normal elements. `kind` is an element type, or a format, which ignores the width."""
    if kind is E4M3:
        return normal(np.random.default_rng(2), 4096, E4M3)[rng.integers(0, 4096, shape, np.uint16)]
    if not isinstance(kind, str):
        return normal(rng, shape, kind)
    layout, rows = FORMATS[kind], shape[:-1]
    groups = (*rows, layout.scales)
    if layout.is_fp4:
        codes = rng.integers(0, 16, (*rows, layout.codes), np.uint8)
        return pack(kind, codes, rng.uniform(0.15, 0.5, groups).astype(E4M3).view(np.uint8))
    codes = _NORMAL_CODES[rng.integers(0, 4096, (*rows, layout.codes), np.uint16)]
    is_fp32 = layout.scale_type == "fp32"
    scales = rng.uniform(0.5, 1.5, groups) / 64 if is_fp32 else rng.integers(119, 123, groups)
    return pack(kind, codes, scales, normal(rng, (*rows, 64)))


def rows_of_ones(count, kv_format):
    layout = FORMATS[kv_format]
    code = 2 if layout.is_fp4 else 0x38
    scale = {"fp32": 1.0, "e8m0": 127, "e4m3": 0x38}[layout.scale_type]
    codes, scales = np.full((count, layout.codes), code), np.full((count, layout.scales), scale)
    return pack(kv_format, codes, scales, np.ones((count, 64)))
