"""What else an engine's step runs: planning, writing caches, and several calls in a row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import foveal
from bench import vllm_kernels
from bench.contest import Call, Contender, Contest
from bench.inputs import ints, normal, offsets, page_table
from foveal._bench.shapes import LATENT_VALUE_DIM, ROW_BYTES

_SLOTS = 65536
_HEADS, _KV_HEADS, _DIM, _PAGE = 32, 8, 128, 16


def write_pairs(tokens: int) -> Contest:
    slots, one = torch.randperm(_SLOTS)[:tokens], torch.ones(1)
    rows = tuple(normal(2, tokens, _KV_HEADS, _DIM))
    caches = tuple(normal(2, _SLOTS // _PAGE, _PAGE, _KV_HEADS, _DIM))

    def peer() -> Call:
        write = vllm_kernels.cache_writers().reshape_and_cache_flash
        return partial(write, *rows, *caches, slots, "auto", one, one)

    return Contest(lambda: partial(foveal.write_cache, caches, rows, slots), {"vLLM": peer})


def write_packed(tokens: int) -> Contest:
    slots, rows = torch.randperm(_SLOTS)[:tokens], normal(tokens, 576)
    cache = torch.zeros(_SLOTS // 64, 64, ROW_BYTES["v32_fp8"], dtype=torch.uint8)

    def peer() -> Call:
        write = vllm_kernels.cache_writers().concat_and_cache_mla
        return partial(
            write, *rows.tensor_split([LATENT_VALUE_DIM], -1), cache, slots, "fp8_ds_mla", torch.ones(1)
        )

    return Contest(
        lambda: partial(foveal.write_cache, cache, rows, slots, kv_format="v32_fp8"), {"vLLM": peer}
    )


def _without_result(function: Callable[..., Any], *args: Any, **options: Any) -> None:
    function(*args, **options)


def planning(new: Sequence[int], held: Sequence[int]) -> Contest:
    (table, pages), lengths = page_table(held, _PAGE), ints(held)
    q, k = normal(sum(new), _HEADS, _DIM), normal(1, _PAGE, _KV_HEADS, _DIM).expand(pages, -1, -1, -1)
    shared: dict[str, Any] = {"cu_seqlens_q": offsets(new), "causal": True}

    def ours() -> Call:
        plan = partial(foveal.plan, q, k, k, page_table=table, seqlens_k=lengths, **shared)
        return partial(_without_result, plan, out=plan())

    def peer() -> Call:
        plan = vllm_kernels.flash_attention().get_scheduler_metadata
        sizes = (len(new), max(new), max(held), _HEADS, _KV_HEADS, _DIM)
        return partial(_without_result, plan, *sizes, lengths, page_size=_PAGE, **shared)

    return Contest(ours, {"FA3": peer})


def layer(*steps: Callable[[], Contest]) -> Contest:
    """Several calls in one graph. The peers' conversion of positions to slots is left out."""
    contests = [step() for step in steps]

    def in_a_row(contenders: list[Contender]) -> Call:
        calls = [prepare() for prepare in contenders]
        return lambda: [call() for call in calls][-1]

    peers = [peer for contest in contests for peer in contest.peers.values()]
    ours = partial(in_a_row, [contest.ours for contest in contests])
    return Contest(ours, {"vLLM": partial(in_a_row, peers)}, flops=sum(contest.flops for contest in contests))
