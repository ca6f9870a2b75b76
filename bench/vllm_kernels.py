"""The kernels in vLLM's wheel. Each library is loaded when a case first needs it."""

from importlib import import_module
from typing import Any

import torch


def flash_attention() -> Any:
    return import_module("vllm.vllm_flash_attn.flash_attn_interface")


def flash_mla() -> Any:
    return import_module("vllm.third_party.flashmla.flash_mla_interface")


def flash_mla_fp8() -> Any:
    import_module("vllm._flashmla_extension_C")
    return torch.ops._flashmla_extension_C


def deep_gemm() -> Any:
    return import_module("vllm.third_party.deep_gemm")


def top_k() -> Any:
    import_module("vllm._C_stable_libtorch")
    return torch.ops._C


def cache_writers() -> Any:
    import_module("vllm._C_stable_libtorch")
    return torch.ops._C_cache_ops
