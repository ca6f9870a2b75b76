"""ggml's flash attention as a CPU peer, through the C library that llama.cpp installs."""

import ctypes
import functools
import shutil
import weakref
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from foveal._bench.arrays import Tensor
from foveal._bench.shapes import LATENT_VALUE_DIM
from foveal._bench.workloads import Call, DenseWorkload, SparseWorkload, Workload

_TYPES = {"torch.float32": 0, "torch.float16": 1, "torch.int32": 26}
_ARENA_BYTES = 512 << 20  # Pages that stay untouched cost nothing.


class _Arena(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


@functools.cache
def library() -> ctypes.CDLL | None:
    """The one that belongs to the `llama-cli` on the path."""
    if (program := shutil.which("llama-cli")) is None:
        return None
    folder = Path(program).resolve().parent
    paths = [place / "libggml-cpu.so" for place in (folder, folder.parent / "lib")]
    return next((ctypes.CDLL(str(path)) for path in paths if path.exists()), None)


class _Graph:
    """Its tensors are PyTorch views of ggml's memory, and live as long as it does."""

    def __init__(self, ggml: ctypes.CDLL, torch: Any) -> None:
        self._ggml, self._torch = ggml, torch
        self._context = self._make("init", _Arena(_ARENA_BYTES, None, False))
        self._backend = self._make("backend_cpu_init")
        weakref.finalize(self, ggml.ggml_free, self._context)
        weakref.finalize(self, ggml.ggml_backend_free, self._backend)
        ggml.ggml_backend_cpu_set_n_threads(self._backend, torch.get_num_threads())
        self._graph = self.node("new_graph")

    def _make(self, name: str, *arguments: Any) -> c_void_p:
        function = getattr(self._ggml, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def node(self, operation: str, *arguments: Any) -> c_void_p:
        return self._make(operation, self._context, *arguments)

    def view(self, node: c_void_p, like: Tensor) -> Tensor:
        memory = (ctypes.c_char * like.nbytes).from_address(self._make("get_data", node).value or 0)
        return self._torch.frombuffer(memory, dtype=like.dtype).view(like.shape)

    def copy_of(self, tensor: Tensor) -> c_void_p:
        sizes = (c_int64 * tensor.ndim)(*reversed(tensor.shape))
        node = self.node("new_tensor", c_int(_TYPES[str(tensor.dtype)]), tensor.ndim, sizes)
        self.view(node, tensor).copy_(tensor)
        return node

    def attention(self, q: c_void_p, k: c_void_p, v: c_void_p, mask: c_void_p | None, dim: int) -> c_void_p:
        node = self.node("flash_attn_ext", q, k, v, mask, c_float(dim**-0.5), c_float(0), c_float(0))
        self._ggml.ggml_build_forward_expand(self._graph, node)
        return node

    def run(self) -> None:
        if status := self._ggml.ggml_backend_graph_compute(self._backend, self._graph):
            raise RuntimeError(f"ggml returned status {status}")


def _dense(work: DenseWorkload, graph: _Graph, torch: Any) -> Call:
    """With fp32 queries and a head-major fp16 cache, as llama.cpp runs it."""
    shape, (q, k, v) = work.shape, (tensor.transpose(1, 2) for tensor in work.args)
    queries, keys, mask = shape.queries[0], shape.keys[0], None
    if shape.causal and queries > 1:
        mask = graph.copy_of(torch.full((queries, keys), -torch.inf).triu(keys - queries + 1).half())
    q_node, k_node, v_node = map(graph.copy_of, (q.float(), k.half(), v.half()))
    node = graph.attention(q_node, k_node, v_node, mask, shape.dim)
    out = graph.view(node, torch.empty(*work.args[0].shape[:-1], shape.value_dim))

    def call() -> Tensor:
        graph.run()
        return out

    return call


def _sparse(work: SparseWorkload, graph: _Graph, torch: Any) -> Call:
    """Token by token: a gather, then attention with the heads as rows."""
    q, kv, indices = (tensor.flatten(0, 1) for tensor in work.args)
    q, dim, count = q.float(), work.shape.dim, indices.shape[1]
    query_node, list_node = graph.copy_of(q[0]), graph.copy_of(indices[0])
    rows = graph.node("get_rows", graph.copy_of(kv.half()), list_node)
    sizes = c_int64(LATENT_VALUE_DIM), c_int64(count)
    values = graph.node("view_2d", rows, *sizes, c_size_t(4 * dim), c_size_t(0))
    out = torch.empty(*q.shape[:-1], LATENT_VALUE_DIM)
    result = graph.view(graph.attention(query_node, rows, values, None, dim), out[0])
    query, listed = graph.view(query_node, q[0]), graph.view(list_node, indices[0])

    def call() -> Tensor:
        for token in range(len(q)):
            query.copy_(q[token])
            listed.copy_(indices[token])
            graph.run()
            out[token] = result
        return out

    return call


def calls(work: Workload, torch: Any) -> dict[str, Call]:
    """Empty if ggml is not installed, or has nothing for the job."""
    ggml = library()
    if ggml is not None and isinstance(work, DenseWorkload):
        return {"ggml": _dense(work, _Graph(ggml, torch), torch)}
    if ggml is not None and isinstance(work, SparseWorkload):
        return {"ggml": _sparse(work, _Graph(ggml, torch), torch)}
    return {}
