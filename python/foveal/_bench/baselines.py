"""The same jobs in PyTorch. Each call returns its result in Foveal's shape."""

from functools import partial
from typing import Any

from foveal._bench.arrays import Tensor
from foveal._bench.shapes import LATENT_VALUE_DIM
from foveal._bench.workloads import Call, DenseWorkload, SelectionWorkload, SparseWorkload, Workload

_TOKENS_GATHERED_AT_ONCE = 256


def _sdpa(work: DenseWorkload, torch: Any, dtype: Any = None) -> Call:
    """A paged cache is read as if its pages were in order."""
    shape, requests = work.shape, len(work.shape.keys)
    q, k, v = (tensor.reshape(requests, -1, *tensor.shape[-2:]).transpose(1, 2) for tensor in work.args)
    q, k, v = (tensor.to(dtype or q.dtype) for tensor in (q, k, v))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    if shape.queries[0] == 1:
        rows = q.reshape(requests, shape.kv_heads, -1, shape.dim)
        return lambda: sdpa(rows, k, v).reshape(requests, 1, shape.heads, -1)
    return lambda: sdpa(q, k, v, is_causal=shape.causal, enable_gqa=True).transpose(1, 2)


def _on_backend(call: Call, torch: Any, backend: str) -> Tensor:
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        return call()


def _sparse_in_chunks(work: SparseWorkload, torch: Any) -> Tensor:
    q, kv, indices = (tensor.flatten(0, 1) for tensor in work.args)
    parts = []
    for queries, lists in zip(*(each.split(_TOKENS_GATHERED_AT_ONCE) for each in (q, indices)), strict=True):
        rows = kv[lists]
        weights = torch.softmax(queries @ rows.mT * work.shape.dim**-0.5, -1)
        parts.append(weights @ rows[..., :LATENT_VALUE_DIM])
    return torch.cat(parts)[None]


def _sparse_by_token(work: SparseWorkload, torch: Any, dtype: Any) -> Tensor:
    q, kv, indices = (tensor.flatten(0, 1) for tensor in work.args)
    out = q.new_empty(*q.shape[:-1], LATENT_VALUE_DIM)
    for token in range(len(q)):
        rows = kv.index_select(0, indices[token]).to(dtype)
        scores = (q[token].to(dtype) @ rows.T).float() * work.shape.dim**-0.5
        out[token] = torch.softmax(scores, -1).to(dtype) @ rows[:, :LATENT_VALUE_DIM]
    return out[None]


def _selection_by_token(work: SelectionWorkload, torch: Any, dtype: Any) -> Tensor:
    q, k, weights, count = work.args
    keys, scales = k.to(dtype), work.options["k_scale"]
    chosen = []
    for query, seen in enumerate(range(len(k) - len(q) + 1, len(k) + 1)):
        scores = ((keys[:seen] @ q[query].to(dtype).T).relu_() @ weights[query].to(dtype)) * scales[:seen]
        chosen.append(scores.topk(count, sorted=False).indices)
    return torch.stack(chosen)


def on_cpu(work: Workload, torch: Any) -> dict[str, Call]:
    """With products in fp32, and in bf16."""
    types = {"PyTorch": torch.float32, "PyTorch bf16": torch.bfloat16}
    if isinstance(work, DenseWorkload):
        return {name: _sdpa(work, torch, dtype) for name, dtype in types.items()}
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        del types["PyTorch bf16"]  # Its fallback takes minutes.
    by_token: Any = _sparse_by_token if isinstance(work, SparseWorkload) else _selection_by_token
    return {name: partial(by_token, work, torch, dtype) for name, dtype in types.items()}


def on_gpu(work: Workload, torch: Any) -> dict[str, Call]:
    """Empty where PyTorch has nothing like the job: packed caches, uneven batches and latent rows."""
    if isinstance(work, SparseWorkload) and not (work.shape.source.kv_format or work.shape.triangular):
        return {"PyTorch": partial(_sparse_in_chunks, work, torch)}
    if not isinstance(work, DenseWorkload) or not work.shape.uniform or work.shape.latent:
        return {}
    backends = {"cuDNN": "CUDNN_ATTENTION"}
    if work.shape.dim == work.shape.value_dim:
        backends["PyTorch flash"] = "FLASH_ATTENTION"
    note, call = ", unpaged" if work.shape.page else "", _sdpa(work, torch)
    return {name + note: partial(_on_backend, call, torch, backend) for name, backend in backends.items()}
