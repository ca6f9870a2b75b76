"""Sparse, latent and dense attention kernels for language-model inference."""

from foveal import _core, reference
from foveal._attention import attention, dropout_mask, merge, sparse_attention
from foveal._cache import read_cache, write_cache
from foveal._plan import Plan, PlanItem
from foveal._planning import kernel_name, plan, workspace_size
from foveal._selection import index_scores, select_tokens, top_k
from foveal._system import DeviceInfo, KernelInfo, cuda_architectures, devices, kernels

__version__: str = _core.version

__all__ = [
    "DeviceInfo",
    "KernelInfo",
    "Plan",
    "PlanItem",
    "attention",
    "cuda_architectures",
    "devices",
    "dropout_mask",
    "index_scores",
    "kernel_name",
    "kernels",
    "merge",
    "plan",
    "read_cache",
    "reference",
    "select_tokens",
    "sparse_attention",
    "top_k",
    "workspace_size",
    "write_cache",
]
