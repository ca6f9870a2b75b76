"""Which of Foveal's cache formats FlashMLA's names and row widths stand for."""

from __future__ import annotations

import torch
from torch import Tensor

from foveal.compat._conventions import is_e4m3, require_axes

# FlashMLA's names, which SGLang also writes in lower case, and has extended with the two that end in NEW.
_BY_NAME = {
    "V32": "v32_fp8",
    "V32_NO_ROPE": "v32_fp8_nope",
    "V4": "v4_fp8",
    "V41": "v41_fp8_split",
    "V41_FP4": "v41_fp4_split",
    "V41_NEW": "v41_fp8",
    "V41_FP4_NEW": "v41_fp4",
}
_BY_ROW_BYTES = {656: "v32_fp8", 584: "v4_fp8", 528: "v41_fp8", 288: "v41_fp4"}
_LEGACY_BY_ROW_BYTES = _BY_ROW_BYTES | {528: "v41_fp8_split", 288: "v41_fp4_split"}


def named_format(name: str | None, is_legacy: bool) -> str | None:
    if name is None:
        return None
    name = getattr(name, "name", name)  # SGLang's are members of an enumeration.
    if name == "v41_fp4" and not is_legacy:
        raise ValueError(
            'kv_format is "v41_fp4", which SGLang and Foveal use for different layouts; expected "V41_FP4" '
            "(scales after a page's codes) or \"V41_FP4_NEW\" (scales after each token's)"
        )
    if str(name).upper() in _BY_NAME:
        return _BY_NAME[name.upper()]
    if name not in _BY_NAME.values():
        raise ValueError(f"kv_format is {name!r}; expected one of {list(_BY_NAME)}, or Foveal's name for it")
    return name


def main_cache(cache: Tensor, q: Tensor, kv_format: str | None, is_legacy: bool) -> tuple[Tensor, str | None]:
    """The cache as Foveal takes it, and its format: `kv_format`, or else the one that its width suggests."""
    return _with_format("k_cache", cache, q, kv_format, is_legacy)


def extra_cache(
    cache: Tensor, q: Tensor, main: Tensor, main_format: str | None, is_legacy: bool
) -> tuple[Tensor, str | None]:
    """FlashMLA has no name for this one's format. It is the main cache's, or arranged like it."""
    is_alike = isinstance(cache, Tensor) and cache.shape[-1:] == main.shape[-1:] and cache.element_size() == 1
    if main_format is not None and main_format.startswith("v41"):
        is_legacy = main_format.endswith("_split")
    return _with_format("extra_k_cache", cache, q, main_format if is_alike else None, is_legacy)


def _with_format(
    name: str, cache: Tensor, q: Tensor, kv_format: str | None, is_legacy: bool
) -> tuple[Tensor, str | None]:
    require_axes(name, cache, "pages, page, heads, row")
    row = cache.shape[-1]
    if kv_format is None:
        if cache.element_size() != 1 or (is_e4m3(cache) and row == q.shape[-1]):
            return cache, None
        kv_format = (_LEGACY_BY_ROW_BYTES if is_legacy else _BY_ROW_BYTES).get(row)
        if kv_format is None:
            raise ValueError(f"{name} has rows of {row} bytes; expected one of {sorted(_BY_ROW_BYTES)}")
    return cache.view(torch.uint8) if cache.dtype == torch.int8 else cache, kv_format
