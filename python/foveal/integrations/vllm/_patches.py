"""Every change that Foveal makes to vLLM's own code, for want of a hook.

Until an engine chooses FOVEAL there is one: a look at each new worker's configuration. The others are made
then, and a later engine in the same process that chose something else still gets vLLM's own attention.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import vllm
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.worker_base import WorkerBase

from foveal.integrations._engines import require_release
from foveal.integrations.vllm._support import (
    KNOWN_VLLM,
    NAME,
    is_chosen,
    is_foveal,
    lacks_fp8_instructions,
    refuse,
    serves_latent_layers,
)

_PACKAGE = "foveal.integrations.vllm"


def register() -> Any:
    if NAME not in AttentionBackendEnum.__members__:
        _wrap(WorkerBase, "__init__", ("self", "vllm_config"), _start_worker)
        register_backend(NAME, f"{_PACKAGE}._dense.DenseBackend")
        # A spawned process unpickles its configuration before it loads any plugin.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum[NAME]


def _wrap(owner: Any, name: str, parameters: tuple[str, ...], replacement: Callable[..., Any]) -> None:
    """Sends calls of `owner.name`, whose first parameters are as given, to `replacement(original, ...)`."""
    owner = importlib.import_module(owner) if isinstance(owner, str) else owner
    original: Any = getattr(owner, name, None)
    function = original.__init__ if isinstance(original, type) else original  # type: ignore[misc]
    found = tuple(inspect.signature(function).parameters)[: len(parameters)] if original else None
    if found != parameters:
        raise RuntimeError(f"{NAME} needs vLLM's {owner.__name__}.{name} to take {parameters}; found {found}")

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _start_worker(original: Any, self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    if is_chosen(vllm_config):
        require_release(refuse, "vLLM", vllm.__version__, KNOWN_VLLM)
        from foveal.integrations.vllm import _setup

        _setup.configure(vllm_config)
        _patch_selector()
        if serves_latent_layers(vllm_config):
            _patch_model(vllm_config.model_config.hf_text_config)
        self.load_model = _setup.checked(self.load_model, vllm_config)
    original(self, vllm_config, *args, **kwargs)


def _patch_model(model: Any) -> None:
    if model.model_type == "deepseek_v4":
        _patch_deepseek_v4()
    elif hasattr(model, "index_topk"):
        _patch_indexer()
        if lacks_fp8_instructions():
            _use_general_sparse_models()


@functools.cache
def _patch_selector() -> None:
    """vLLM has one class for each name. FOVEAL has one for each kind of layer."""
    from foveal.integrations.vllm._setup import backend_for

    def select(original: Any, backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> Any:
        if is_foveal(backend):
            return backend_for(attn_selector_config)
        return original(backend, attn_selector_config, *args, **kwargs)

    parameters = ("backend", "attn_selector_config")
    _wrap("vllm.v1.attention.selector", "_cached_get_attn_backend", parameters, select)


@functools.cache
def _patch_indexer() -> None:
    """DeepSeek-V3.2 and GLM-5 build an indexer that demands DeepGEMM. On a GPU they then call it directly."""
    from vllm.config import get_current_vllm_config
    from vllm.platforms import current_platform

    from foveal.integrations.vllm._indexer import Indexer, select_for

    def build(original: Any, *args: Any, **kwargs: Any) -> Any:
        return (Indexer if serves_latent_layers(get_current_vllm_config()) else original)(*args, **kwargs)

    def run(original: Any, *args: Any, **kwargs: Any) -> None:
        if not select_for(args[1], q=args[3], weights=args[6], out=args[13]):
            original(*args, **kwargs)

    built = ("self", *tuple(inspect.signature(Indexer).parameters)[:8])
    _wrap("vllm.model_executor.models.deepseek_v2", "SparseAttnIndexer", built, build)
    if current_platform.is_cuda():
        called = (
            *("hidden_states", "k_cache_prefix", "kv_cache", "q_quant", "q_scale", "k", "weights"),
            *("quant_block_size", "scale_fmt", "topk_tokens", "head_dim", "max_model_len", "total_seq_lens"),
            "topk_indices_buffer",
        )
        _wrap("vllm.models.deepseek_v32.attention", "SparseAttnIndexer", built, build)
        _wrap("vllm.models.deepseek_v32.attention", "sparse_attn_indexer", called, run)


@functools.cache
def _use_general_sparse_models() -> None:
    """vLLM's GPU models of V3.2 and GLM-5 have Triton kernels that Ampere can't run, unlike these."""
    from vllm.model_executor.models import ModelRegistry, deepseek_mtp, deepseek_v2

    ModelRegistry.register_model("DeepseekV32ForCausalLM", deepseek_v2.DeepseekV3ForCausalLM)
    ModelRegistry.register_model("GlmMoeDsaForCausalLM", deepseek_v2.GlmMoeDsaForCausalLM)
    ModelRegistry.register_model("DeepseekV32MTPModel", deepseek_mtp.DeepSeekMTP)


@functools.cache
def _patch_deepseek_v4() -> None:
    """DeepSeek-V4 picks its attention from a fixed list."""
    from foveal.integrations.vllm._deepseek_v4 import V4Attention

    def select(original: Any, vllm_config: Any) -> Any:
        return V4Attention if serves_latent_layers(vllm_config) else original(vllm_config)

    _wrap("vllm.models.deepseek_v4.nvidia.model", "_select_dsv4_attn_cls", ("vllm_config",), select)
