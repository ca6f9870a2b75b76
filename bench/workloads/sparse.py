"""Sparse attention over plain and packed latent caches."""

from typing import Any

import torch
from torch import Tensor

import foveal
from bench import inputs, vllm_kernels
from bench.contest import Call, Contest, planned
from bench.inputs import BF16, normal
from foveal._bench.shapes import LATENT_VALUE_DIM, ROW_BYTES

_FLASH_MLA_DECODE_HEADS = 64
_V4_PAGE_UNIT = 576


def _flops(q: Tensor, *lists: Tensor) -> int:
    listed = sum(int((indices >= 0).sum()) for indices in lists)
    return 2 * listed * q.shape[-2] * (q.shape[-1] + LATENT_VALUE_DIM)


def sparse_prefill(
    heads: int,
    keys: int = 32768,
    queries: int = 4096,
    dim: int = 576,
    top_k: int = 2048,
    lists: str = "random",
    *,
    fp8: bool = False,
) -> Contest:
    """vLLM has no FP8 sparse prefill, so with `fp8` FlashMLA gets the same values in bf16."""
    q, kv = normal(queries, heads, dim, fp8=fp8), normal(keys, dim, fp8=fp8)
    indices = inputs.lists(lists, queries, keys, top_k)

    def flash_mla() -> Call:
        attend = vllm_kernels.flash_mla().flash_mla_sparse_fwd
        arguments = (q.to(BF16), kv.to(BF16)[:, None], indices[:, None], dim**-0.5)
        return lambda: attend(*arguments)[0]

    call = (foveal.sparse_attention, q, kv, indices)
    return Contest(planned(*call), {"FlashMLA": flash_mla}, foveal.kernel_name(*call), _flops(q, indices))


def _packed_source(
    kv_format: str, q: Tensor, context: int, top_k: int, page: int, lists: str
) -> tuple[Tensor, Tensor, int]:
    """A cache in which each request has `context` rows, the lists into it, and the bytes that they name."""
    (requests, queries, _, dim), row_bytes = q.shape, ROW_BYTES[kv_format]
    pages, page_bytes = requests * context // page, page * row_bytes
    # Engines pad these pages, and FlashMLA needs them so.
    stride = page_bytes + (-page_bytes % _V4_PAGE_UNIT if kv_format == "v4_fp8" else 0)
    cache = torch.zeros(pages, stride, dtype=torch.uint8)[:, :page_bytes].view(pages, page, row_bytes)
    indices = inputs.lists(lists, requests * queries, context, top_k, min(queries, 64))
    first_rows = torch.arange(requests, dtype=torch.int32)[:, None, None] * context
    indices = indices.view(requests, queries, top_k) + first_rows
    slots = indices.unique()
    foveal.write_cache(cache, normal(len(slots), dim), slots, kv_format=kv_format)
    return cache[:, :, None], indices, len(slots) * row_bytes


def sparse_decode(
    requests: int, heads: int, queries: int = 1, *, extra: int = 0, lists: str = "random"
) -> Contest:
    """DeepSeek-V3.2's call; with `extra`, V4's: a window of 128, and so many rows of a second cache."""
    kv_format, dim = ("v4_fp8", 512) if extra else ("v32_fp8", 576)
    q = normal(requests, queries, heads, dim)
    sizes = (16384, 128, 256) if extra else (32768, 2048, 64)
    cache, indices, cache_bytes = _packed_source(kv_format, q, *sizes, lists)
    flops, extra_cache, extra_indices = _flops(q, indices), None, None
    options: dict[str, Any] = {"kv_format": kv_format}
    if extra:
        extra_cache, extra_indices, extra_bytes = _packed_source(kv_format, q, 16384, extra, 64, "random")
        options |= {"extra_kv": extra_cache, "extra_indices": extra_indices, "extra_kv_format": kv_format}
        flops, cache_bytes = flops + _flops(q, extra_indices), cache_bytes + extra_bytes

    def flash_mla() -> Call:
        library = vllm_kernels.flash_mla()
        padded = torch.nn.functional.pad(q, (0, 0, 0, -heads % _FLASH_MLA_DECODE_HEADS))
        arguments = (padded, cache, None, None, LATENT_VALUE_DIM, library.get_mla_metadata()[0])
        second = {"extra_k_cache": extra_cache, "extra_indices_in_kvcache": extra_indices}
        attend = library.flash_mla_with_kvcache
        return lambda: attend(*arguments, is_fp8_kvcache=True, indices=indices, **second)[0][:, :, :heads]

    call = (foveal.sparse_attention, q, cache, indices)
    kernel = foveal.kernel_name(*call, **options)
    return Contest(planned(*call, **options), {"FlashMLA": flash_mla}, kernel, flops, cache_bytes)
