"""Other libraries' calls on a workload's inputs.

A peer gives the calls whose times add up to its own, or none if it doesn't do the job. Whatever an engine
would prepare once for all layers is prepared here, outside those calls.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from foveal._bench import cases, ggml
from foveal._bench.arrays import Tensor, optional_module
from foveal._bench.shapes import LATENT_VALUE_DIM
from foveal._bench.workloads import Call, DenseWorkload, SelectionWorkload, SparseWorkload, Workload


@dataclass(frozen=True)
class Peer:
    name: str
    device: str
    modules: tuple[str, ...]
    calls: Callable[..., list[Call]]
    """Takes the workload, PyTorch and the modules."""
    same_job: bool = True
    """False if it does an easier job, and so only marks the limit."""

    def calls_for(self, work: Workload) -> list[Call]:
        modules = [optional_module(name) for name in ("torch", *self.modules)]
        return self.calls(work, *modules) if all(modules) else []


def _flash_mla(work: Workload, torch: Any, flash_mla: Any) -> list[Call]:
    if isinstance(work, DenseWorkload) and work.shape.latent:
        q, kv, _ = work.args
        table, lengths = work.options["page_table"], work.options["seqlens_k"]
        arguments = (q, kv, table, lengths, LATENT_VALUE_DIM, *flash_mla.get_mla_metadata())
        return [partial(flash_mla.flash_mla_with_kvcache, *arguments, causal=True)]
    if not isinstance(work, SparseWorkload):
        return []
    q, kv, indices = work.args
    q = torch.nn.functional.pad(q, (0, 0, 0, -work.shape.heads % 64))
    if work.shape.source.kv_format is None:
        flat = (q.flatten(0, 1), kv.flatten(0, 1)[:, None], indices.flatten(0, 1)[:, None])
        return [partial(flash_mla.flash_mla_sparse_fwd, *flat, work.shape.dim**-0.5)]
    options = {"is_fp8_kvcache": True, "indices": indices}
    if work.shape.extra:
        options["extra_k_cache"] = work.options["extra_kv"][:, :, None]
        options["extra_indices_in_kvcache"] = work.options["extra_indices"]
    arguments = (q, kv[:, :, None], None, None, LATENT_VALUE_DIM, *flash_mla.get_mla_metadata())
    return [partial(flash_mla.flash_mla_with_kvcache, *arguments, **options)]


def _fa3_latent(q: Tensor, kv: Tensor) -> dict[str, Any]:
    """FA3 takes a latent row as a short key and a value that also meets the query."""
    values, rest = slice(LATENT_VALUE_DIM), slice(LATENT_VALUE_DIM, None)
    return {"q": q[..., rest], "qv": q[..., values], "k_cache": kv[..., rest], "v_cache": kv[..., values]}


def _fa3(work: Workload, torch: Any, fa3: Any) -> list[Call]:
    if not isinstance(work, DenseWorkload):
        return []
    shape, (q, k, v) = work.shape, work.args
    longest, offsets = (max(shape.queries), max(shape.keys)), work.options.get("cu_seqlens_q")
    if not shape.page and shape.uniform:
        return [partial(fa3.flash_attn_func, q, k, v, causal=shape.causal)]
    if not shape.page:
        arguments = (q, k, v, offsets, work.options["cu_seqlens_k"], *longest)
        return [partial(fa3.flash_attn_varlen_func, *arguments, causal=shape.causal)]

    tensors = _fa3_latent(q, k) if shape.latent else {"q": q, "k_cache": k, "v_cache": v}
    shared = {"cache_seqlens": work.options["seqlens_k"], "cu_seqlens_q": offsets, "causal": shape.causal}
    sizes = (len(shape.keys), *longest, shape.heads, shape.kv_heads, tensors["q"].shape[-1])
    plan = fa3.get_scheduler_metadata(*sizes, headdim_v=shape.value_dim, page_size=shape.page, **shared)
    options = {
        "page_table": work.options["page_table"],
        "max_seqlen_q": None if offsets is None else longest[0],
        "softmax_scale": shape.dim**-0.5,
        "scheduler_metadata": plan,
    }
    return [partial(fa3.flash_attn_with_kvcache, **tensors, **shared, **options)]


def _fa3_pages_of_one(work: Workload, torch: Any, fa3: Any) -> list[Call]:
    if not isinstance(work, SparseWorkload):
        return []
    shape = work.shape
    if shape.source.kv_format or shape.triangular or shape.dim == LATENT_VALUE_DIM:
        return []
    q, kv, indices = (tensor.flatten(0, 1) for tensor in work.args)
    options = {
        "page_table": indices,
        "cache_seqlens": torch.full_like(indices[:, 0], shape.source.top_k),
        "softmax_scale": shape.dim**-0.5,
    }
    return [partial(fa3.flash_attn_with_kvcache, **_fa3_latent(q[:, None], kv[:, None, None]), **options)]


def _deep_gemm(work: Workload, torch: Any, deep_gemm: Any, flashinfer: Any) -> list[Call]:
    if not isinstance(work, SelectionWorkload):
        return []
    shape, (q, k, weights, count) = work.shape, work.args
    ends = torch.arange(shape.keys - shape.queries, shape.keys, dtype=torch.int32, device=q.device) + 1
    ends = ends.repeat(shape.requests)
    starts = torch.zeros_like(ends)
    if shape.page:
        table, lengths = work.options["page_table"], ends.reshape(shape.requests, -1)
        plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, shape.page, deep_gemm.get_num_sms())
        arguments = (q, k[:, :, None], weights.flatten(0, 1), lengths, table, plan, shape.keys)
        score = partial(deep_gemm.fp8_paged_mqa_logits, *arguments, clean_logits=False)
    else:
        keys = (k, work.options["k_scale"])
        score = partial(deep_gemm.fp8_mqa_logits, q, keys, weights, starts, ends, clean_logits=False)
    return [score, partial(flashinfer.top_k_ragged_transform, score().contiguous(), starts, ends, count)]


def _sdpa_call(work: DenseWorkload, torch: Any, dtype: Any = None) -> Call:
    """A paged cache is read as if its pages were in order."""
    shape, requests = work.shape, len(work.shape.keys)
    q, k, v = (tensor.reshape(requests, -1, *tensor.shape[-2:]).transpose(1, 2) for tensor in work.args)
    q, k, v = (tensor.to(dtype or q.dtype) for tensor in (q, k, v))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    if shape.queries[0] == 1:
        return partial(sdpa, q.reshape(requests, shape.kv_heads, -1, shape.dim), k, v)
    return partial(sdpa, q, k, v, is_causal=shape.causal, enable_gqa=True)


def _sdpa_on_gpu(work: Workload, torch: Any, *, backend: str, paged: bool = False) -> list[Call]:
    if not isinstance(work, DenseWorkload):
        return []
    shape = work.shape
    if not shape.uniform or shape.latent or bool(shape.page) != paged:
        return []
    if backend == "FLASH_ATTENTION" and shape.dim != shape.value_dim:
        return []
    sdpa = _sdpa_call(work, torch)

    def call() -> Tensor:
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            return sdpa()

    return [call]


def _sparse_in_torch(work: SparseWorkload, torch: Any, dtype: Any) -> Tensor:
    q, kv, indices = (tensor.flatten(0, 1) for tensor in work.args)
    out = q.new_empty(*q.shape[:-1], LATENT_VALUE_DIM)
    for token in range(len(q)):
        rows = kv.index_select(0, indices[token]).to(dtype)
        scores = (q[token].to(dtype) @ rows.T).float() * work.shape.dim**-0.5
        out[token] = torch.softmax(scores, -1).to(dtype) @ rows[:, :LATENT_VALUE_DIM]
    return out


def _selection_in_torch(work: SelectionWorkload, torch: Any, dtype: Any) -> Tensor:
    q, k, weights, count = work.args
    keys, scales = k.to(dtype), work.options["k_scale"]
    chosen = []
    for query, seen in enumerate(range(len(k) - len(q) + 1, len(k) + 1)):
        scores = ((keys[:seen] @ q[query].to(dtype).T).relu_() @ weights[query].to(dtype)) * scales[:seen]
        chosen.append(scores.topk(count, sorted=False).indices)
    return torch.stack(chosen)


def _torch_on_cpu(work: Workload, torch: Any, *, dtype: str) -> list[Call]:
    """`dtype` is that of the products."""
    if isinstance(work, DenseWorkload):
        return [_sdpa_call(work, torch, getattr(torch, dtype))]
    if dtype == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return []  # Its fallback takes minutes.
    in_torch = _sparse_in_torch if isinstance(work, SparseWorkload) else _selection_in_torch
    return [partial(in_torch, work, torch, getattr(torch, dtype))]  # type: ignore[arg-type]


PEERS = (
    Peer(cases.MLA, "cuda", ("flash_mla",), _flash_mla),
    Peer(cases.FA3, "cuda", ("flash_attn_interface",), _fa3),
    Peer(cases.FA3_PAGE_1, "cuda", ("flash_attn_interface",), _fa3_pages_of_one),
    Peer(cases.INDEXER, "cuda", ("deep_gemm", "flashinfer"), _deep_gemm),
    Peer("PyTorch flash", "cuda", (), partial(_sdpa_on_gpu, backend="FLASH_ATTENTION")),
    Peer("cuDNN", "cuda", (), partial(_sdpa_on_gpu, backend="CUDNN_ATTENTION")),
    Peer("cuDNN, unpaged", "cuda", (), partial(_sdpa_on_gpu, backend="CUDNN_ATTENTION", paged=True), False),
    Peer("PyTorch", "cpu", (), partial(_torch_on_cpu, dtype="float32")),
    Peer("PyTorch bf16", "cpu", (), partial(_torch_on_cpu, dtype="bfloat16")),
    Peer("ggml", "cpu", (), ggml.calls),
)
