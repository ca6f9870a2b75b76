"""What engines run: model geometries by loads. The sweep looks for cliffs between the named cases."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bench.contest import Contest
from bench.inputs import LONGEST_REQUEST, spread
from bench.workloads.dense import listed_without_rope, mla_decode, paged, prefill
from bench.workloads.selection import select_decode, select_prefill
from bench.workloads.sparse import sparse_decode, sparse_prefill

_GEOMETRIES: dict[str, dict[str, Any]] = {
    "llama-8b": {"heads": 32, "kv_heads": 8},
    "llama-70b-tp8": {"heads": 8, "kv_heads": 1},
    "qwen2-7b": {"heads": 28, "kv_heads": 4},
    "qwen3-235b": {"heads": 64, "kv_heads": 4},
    "qwen3-next": {"heads": 16, "kv_heads": 2, "dim": 256},
    "gpt-oss": {"heads": 64, "kv_heads": 8, "dim": 64, "sink": True},
    "gpt-oss-window": {"heads": 64, "kv_heads": 8, "dim": 64, "sink": True, "window": (127, 0)},
    "gemma2-9b": {"heads": 16, "kv_heads": 8, "dim": 256, "softcap": 50.0, "window": (4095, 0)},
    "gemma3-27b": {"heads": 32, "kv_heads": 16, "window": (1023, 0)},
    "phi3-mini": {"heads": 32, "kv_heads": 32, "dim": 96},
}


def _decodes(requests: int, median: int, queries: int = 1) -> tuple[list[int], list[int]]:
    return [queries] * requests, spread(requests, median) if requests > 1 else [median]


def _beside(
    new: list[int], held: list[int], decodes: tuple[list[int], list[int]]
) -> tuple[list[int], list[int]]:
    return decodes[0] + new, decodes[1] + held


_SHORT_PROMPTS = spread(16, 128)
_FEW_PROMPTS = spread(6, 400)
# Each request's new tokens, and all that it holds.
_LOADS = {
    "b1-512": _decodes(1, 512),
    "b1-32k": _decodes(1, 32768),
    "b4-4k": _decodes(4, 4096),
    "b16-2k": _decodes(16, 2048),
    "b64-2k": _decodes(64, 2048),
    "b256-512": _decodes(256, 512),
    "b4x4-4k": _decodes(4, 4096, 4),
    "b8x8-512": _decodes(8, 512, 8),
    "b48x3-1k": _decodes(48, 1024, 3),
    "b160x4-256": _decodes(160, 256, 4),
    "prompt-256": ([256], [256]),
    "prompt-1200": ([1200], [1200]),
    "prompt-2k": ([2048], [2048]),
    "prompts-16x128": (_SHORT_PROMPTS, _SHORT_PROMPTS),
    "prompts-6x400": (_FEW_PROMPTS, _FEW_PROMPTS),
    "chunk-32-of-1k": ([32], [1024]),
    "chunk-32-of-8k": ([32], [8192]),
    "chunk-512-of-16k": ([512], [16384]),
    "mixed-300-b127": _beside([300], [300], _decodes(127, 1024)),
    "mixed-2k-b24x2": _beside([1500, 500], [6000, 500], _decodes(24, 2048, 2)),
}
# Requests, their median length and their queries.
_LATENT_LOADS = {
    "b1-400": (1, 400, 1),
    "b1-2k": (1, 2048, 1),
    "b8-8k": (8, 8192, 1),
    "b48-2k": (48, 2048, 1),
    "b256-1k": (256, 1024, 1),
    "b16x3-4k": (16, 4096, 3),
}
_SOME_LOADS = ("b1-512", "b16-2k", "b256-512", "b48x3-1k", "chunk-512-of-16k", "mixed-300-b127")

SWEEP: dict[str, Callable[[], Contest]] = {
    **{
        f"{model}/{load}": partial(paged, *lengths, **geometry, capacity=LONGEST_REQUEST)
        for model, geometry in _GEOMETRIES.items()
        for load, lengths in _LOADS.items()
    },
    **{
        f"fp8/{load}": partial(paged, *_LOADS[load], capacity=LONGEST_REQUEST, fp8=True)
        for load in _SOME_LOADS
    },
    **{
        f"fp8/gemma2-{load}": partial(
            paged, *_LOADS[load], **_GEOMETRIES["gemma2-9b"], capacity=LONGEST_REQUEST, fp8=True
        )
        for load in (*_SOME_LOADS, "prompt-2k")
    },
    "fp8/mixed-1793-b255": partial(
        paged, *_beside([1793], [1793], _decodes(255, 2048)), capacity=LONGEST_REQUEST, fp8=True
    ),
    **{
        f"drop-in/{load}": partial(paged, *_LOADS[load], capacity=LONGEST_REQUEST, drop_in=True)
        for load in _SOME_LOADS
    },
    **{
        f"drop-in/no-rope-h{heads}-{tokens}": partial(listed_without_rope, tokens, heads)
        for heads in (16, 64)
        for tokens in (1, 8, 64, 1024)
    },
    **{
        f"narrow-table/{model}-b{requests}{'-fp8' * fp8}": partial(
            paged, *_decodes(requests, median), **_GEOMETRIES[model], fp8=fp8
        )
        for model, requests, median, fp8 in [
            ("llama-8b", 14, 512, False),
            ("llama-70b-tp8", 50, 1024, False),
            ("qwen3-next", 25, 512, False),
            ("gpt-oss", 15, 2048, False),
            ("gemma2-9b", 6, 512, False),
            ("qwen2-7b", 15, 4096, True),
            ("gpt-oss", 29, 512, True),
        ]
    },
    **{
        f"mla/h{heads}-{load}": partial(
            mla_decode, _decodes(requests, median)[1], heads, queries, capacity=LONGEST_REQUEST
        )
        for heads in (16, 32, 128)
        for load, (requests, median, queries) in _LATENT_LOADS.items()
    },
    **{
        f"drafts/b{requests}x{drafts}-2k": partial(
            paged, *_decodes(requests, 2048, drafts), capacity=LONGEST_REQUEST
        )
        for requests, drafts in [(1, 8), (32, 8), (8, 16), (1, 32), (32, 32)]
    },
    "unpaged/documents": partial(prefill, spread(32, 512)),
    "unpaged/documents-d64": partial(prefill, spread(32, 512), 64, 8, 64),
    "unpaged/documents-mha": partial(prefill, spread(32, 512), 32, 32),
    "unpaged/mla-h16": partial(prefill, [1500, 300, 2200], 16, 16, 192, 128),
    "unpaged/mla-h128": partial(prefill, [700, 200], 128, 128, 192, 128),
    "unpaged/vision-d72": partial(prefill, [4096, 1024], 16, 16, 72, causal=False),
    "unpaged/vision-windows-d80": partial(prefill, [64] * 60 + [32] * 8, 16, 16, 80, causal=False),
    "unpaged/encoder-d64": partial(prefill, spread(32, 128), 12, 12, 64, causal=False),
    **{
        f"sparse/v32-h{heads}-b{requests}x{queries}": partial(
            sparse_decode, requests, heads, queries, lists=lists
        )
        for heads in (16, 64, 128)
        for requests, queries, lists in [
            (2, 1, "random"),
            (8, 2, "near"),
            (40, 1, "random"),
            (200, 1, "random"),
        ]
    },
    **{
        f"sparse/v4-h{heads}-b{requests}": partial(sparse_decode, requests, heads, extra=extra)
        for heads, extra in [(16, 512), (64, 512), (128, 1024)]
        for requests in (1, 48)
    },
    **{
        f"sparse/h{heads}-chunk-{queries}": partial(sparse_prefill, heads, 16384, queries, lists="near")
        for heads in (16, 64, 128)
        for queries in (48, 300)
    },
    **{
        f"indexer/b{requests}x{queries}-{median // 1024}k": partial(
            select_decode, _decodes(requests, median)[1], queries, capacity=LONGEST_REQUEST
        )
        for requests, median, queries in [
            (1, 4096, 1),
            (1, 32768, 1),
            (4, 16384, 1),
            (32, 1024, 1),
            (32, 16384, 1),
            (256, 4096, 1),
            (16, 16384, 2),
        ]
    },
    **{
        f"indexer/chunk-{queries}-of-{keys // 1024}k": partial(select_prefill, queries, keys)
        for queries, keys in [(64, 32768), (512, 16384), (512, 131072), (4096, 4096)]
    },
}
