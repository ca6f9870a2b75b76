"""Dense attention: paged, latent and unpaged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal
from bench import vllm_kernels
from bench.contest import Call, Contender, Contest, planned
from bench.inputs import BF16, ints, lists, normal, offsets, page_table
from foveal._bench.shapes import LATENT_VALUE_DIM, Dense
from foveal.compat import flash_attn as drop_in_module

LATENT_DIM = 576
_MOST_DECODE_QUERIES = 8
_MOST_GRAPH_TOKENS = 512
_GRAPH_SPLITS = 32


@dataclass(frozen=True)
class _EngineCall:
    """A paged call through FlashAttention-3's interface, as vLLM makes it."""

    q: Tensor
    k: Tensor
    v: Tensor
    new: Sequence[int]
    held: Sequence[int]
    table: Tensor
    scale: float
    options: dict[str, Any]

    def prepare(self, library: Any, splits: int = 0) -> Call:
        q, k, v, new = self.q, self.k, self.v, self.new
        lengths, page = ints(self.held), k.shape[1]
        # In a CUDA graph, the bound must hold for every later step.
        longest = self.table.shape[1] * page if max(new) <= _MOST_DECODE_QUERIES else max(self.held)
        shared = {
            "max_seqlen_q": max(new),
            "max_seqlen_k": longest,
            "cu_seqlens_q": offsets(new),
            "causal": True,
            "num_splits": splits,
        }
        metadata = library.get_scheduler_metadata(
            batch_size=len(new),
            num_heads_q=q.shape[1],
            num_heads_kv=k.shape[2],
            headdim=q.shape[2],
            headdim_v=v.shape[3],
            cache_seqlens=lengths,
            qkv_dtype=q.dtype,
            page_size=page,
            window_size=self.options.get("window_size") or (-1, -1),
            has_softcap=bool(self.options.get("softcap")),
            **shared,
        )
        return partial(
            library.flash_attn_varlen_func,
            q=q,
            k=k,
            v=v,
            seqused_k=lengths,
            block_table=self.table,
            softmax_scale=self.scale,
            scheduler_metadata=metadata,
            fa_version=3,
            **shared,
            **self.options,
        )

    def peers(self) -> dict[str, Contender]:
        """With FlashAttention-3's own choice of splits, and with vLLM's bound for graphs."""
        peers: dict[str, Contender] = {"FA3": lambda: self.prepare(vllm_kernels.flash_attention())}
        if sum(self.new) <= _MOST_GRAPH_TOKENS:
            peers["FA3, 32 splits"] = lambda: self.prepare(vllm_kernels.flash_attention(), _GRAPH_SPLITS)
        return peers


def _as_tree(shape: Dense, q: Tensor, *caches: Tensor, **options: Any) -> Call:
    """For equally many drafts a request. A chain costs what any tree does, and has the causal result."""
    drafts = shape.queries[0]
    chains = torch.ones(len(shape.queries), drafts, drafts, dtype=torch.bool).tril()
    return planned(foveal.attention, q, *caches, **options, mask=chains.view(*q.shape[:-2], 1, drafts))()


def _as_one_row(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, causal: bool) -> Call:
    ranges = starts.unfold(0, 2, 1).repeat_interleave(starts.diff(), 0)
    return planned(foveal.attention, q[None], k[None], v[None], key_ranges=ranges[None], causal=causal)()


def _contest(shape: Dense, peers: dict[str, Contender], *args: Tensor, **options: Any) -> Contest:
    ours = planned(foveal.attention, *args, **options)
    kernel = foveal.kernel_name(foveal.attention, *args, **options)
    contest = Contest(ours, peers, kernel, with_masks={"tree": partial(_as_tree, shape, *args, **options)})
    if (window := options.get("window")) and window[0] < max(shape.keys):
        return contest
    row_bytes = sum(cache.shape[-1] * cache.element_size() for cache in args[1:])
    return replace(contest, flops=shape.flops, cache_bytes=sum(shape.keys) * shape.kv_heads * row_bytes)


def paged(
    new: Sequence[int],
    held: Sequence[int],
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    *,
    page: int = 16,
    capacity: int = 0,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sink: bool = False,
    fp8: bool = False,
    wide_q: bool = False,
    drop_in: bool = False,
) -> Contest:
    """Each request's last `new` of `held` tokens: an engine's one call for prefill, decode and both.

    With `wide_q` Foveal keeps bf16 queries over an e4m3 cache, which the peers cannot.
    """
    table, pages = page_table(held, page, capacity)
    q = normal(sum(new), heads, dim, fp8=fp8)
    k, v = (normal(pages, page, kv_heads, dim, fp8=fp8) for _ in range(2))
    sinks = normal(heads) if sink else None
    theirs: dict[str, Any] = {"window_size": window, "softcap": softcap or 0.0, "s_aux": sinks}
    if fp8:
        theirs |= {f"{name}_descale": torch.ones(1).expand(len(new), kv_heads) for name in "qkv"}
    call = _EngineCall(q, k, v, new, held, table, dim**-0.5, theirs)
    if drop_in:
        return Contest(partial(call.prepare, drop_in_module), call.peers())
    return _contest(
        Dense(tuple(new), tuple(held), heads, kv_heads, dim, dim),
        call.peers(),
        q.to(BF16) if wide_q else q,
        k,
        v,
        cu_seqlens_q=offsets(new),
        page_table=table,
        seqlens_k=ints(held),
        causal=True,
        window=window,
        softcap=softcap,
        sink=None if sinks is None else sinks.float(),
    )


def mla_decode(
    held: Sequence[int], heads: int, queries: int = 1, *, capacity: int = 0, fp8: bool = False
) -> Contest:
    (table, pages), lengths, scale = page_table(held, 64, capacity), ints(held), LATENT_DIM**-0.5
    q = normal(len(held), queries, heads, LATENT_DIM, fp8=fp8)
    cache = normal(pages, 64, 1, LATENT_DIM, fp8=fp8)
    new = [queries] * len(held)

    def flash_mla() -> Call:
        library = vllm_kernels.flash_mla()
        arguments = (q, cache, table, lengths, LATENT_VALUE_DIM, library.get_mla_metadata()[0])
        return lambda: library.flash_mla_with_kvcache(*arguments, causal=True)[0]

    def flash_mla_fp8() -> Call:
        library, one = vllm_kernels.flash_mla_fp8(), torch.ones(1)
        metadata = library.get_mla_decoding_metadata_dense_fp8(lengths, queries * heads, 1)
        arguments = (q, cache, LATENT_VALUE_DIM, lengths, table, scale, True, *metadata, one, one)
        return lambda: library.fwd_kvcache_mla_fp8(*arguments)[0]

    # FA3 takes a latent row as a short key, and a value that also meets the query.
    q_v, q_rest = q.flatten(0, 1).tensor_split([LATENT_VALUE_DIM], -1)
    v, k_rest = cache.tensor_split([LATENT_VALUE_DIM], -1)
    fa3 = _EngineCall(q_rest, k_rest, v, new, held, table, scale, {"q_v": q_v})
    peers: dict[str, Contender] = (
        {"FlashMLA": flash_mla_fp8} if fp8 else {"FlashMLA": flash_mla} | fa3.peers()
    )
    shape = Dense(tuple(new), tuple(held), heads, 1, LATENT_DIM, LATENT_VALUE_DIM)
    return _contest(shape, peers, q, cache, page_table=table, seqlens_k=lengths, causal=True)


def listed_without_rope(tokens: int, heads: int, count: int = 2048, among: int = 65536) -> Contest:
    """vLLM's sparse call for rows of 512: a list is a table of one-row pages, and a key a value's start."""
    v = normal(among, 1, 1, LATENT_VALUE_DIM)
    q_v = normal(heads, tokens, LATENT_VALUE_DIM).transpose(0, 1)
    q = q_v.new_zeros(tokens, heads, LATENT_DIM - LATENT_VALUE_DIM)
    batch = {
        "cu_seqlens_q": offsets([1] * tokens),
        "max_seqlen_q": 1,
        "seqused_k": ints([count] * tokens),
        "max_seqlen_k": count,
        "block_table": lists("random", tokens, among, count),
    }
    options = {"q": q, "k": v[..., : q.shape[-1]], "v": v, "q_v": q_v, "causal": True, "fa_version": 3}

    def through(library: Any) -> Call:
        return partial(library.flash_attn_varlen_func, **batch, **options, softmax_scale=LATENT_DIM**-0.5)

    return Contest(lambda: through(drop_in_module), {"FA3": lambda: through(vllm_kernels.flash_attention())})


def prefill(
    lengths: Sequence[int],
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    value_dim: int | None = None,
    *,
    causal: bool = True,
) -> Contest:
    """Whole prompts, with no cache."""
    shape = Dense(tuple(lengths), tuple(lengths), heads, kv_heads, dim, value_dim or dim, causal=causal)
    tokens, starts = sum(lengths), offsets(lengths)
    q, k, v = (
        normal(tokens, heads, dim),
        normal(tokens, kv_heads, dim),
        normal(tokens, kv_heads, shape.value_dim),
    )

    def fa3() -> Call:
        attend = vllm_kernels.flash_attention().flash_attn_varlen_func
        return partial(
            attend, q, k, v, max(lengths), starts, max(lengths), starts, causal=causal, fa_version=3
        )

    if not shape.uniform:
        ragged = _contest(
            shape, {"FA3": fa3}, q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts, causal=causal
        )
        return replace(ragged, with_masks={"ranges": partial(_as_one_row, q, k, v, starts, causal)})
    padded = [tensor.view(len(lengths), -1, *tensor.shape[1:]) for tensor in (q, k, v)]

    def cudnn() -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in padded)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return out.transpose(1, 2)

    return _contest(shape, {"FA3": fa3, "cuDNN": lambda: cudnn}, *padded, causal=causal)
