"""What happens as a worker that chose Foveal starts: its settings, its back ends and the refusals."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from foveal.integrations._engines import require_gpu
from foveal.integrations.vllm._support import NAME, is_foveal, refuse, serves_latent_layers


def configure(config: VllmConfig) -> None:
    if not current_platform.is_cpu():
        require_gpu(refuse, current_platform.get_device_capability() if current_platform.is_cuda() else None)
    parallel = config.parallel_config
    if parallel.prefill_context_parallel_size > 1:
        refuse("--prefill-context-parallel-size above 1")
    if parallel.decode_context_parallel_size > 1 and envs.VLLM_BATCH_INVARIANT:
        refuse("VLLM_BATCH_INVARIANT with --decode-context-parallel-size above 1")
    if serves_latent_layers(config) and config.model_config.use_mla:
        _configure_latent(config)
        if hasattr(config.model_config.hf_text_config, "index_topk"):
            _configure_sparse(config)


def _configure_latent(config: VllmConfig) -> None:
    attention = config.attention_config
    if attention.mla_prefill_backend is None:
        if attention.use_prefill_query_quantization:
            refuse("use_prefill_query_quantization: its queries have 16 bits")
        attention.mla_prefill_backend = _prefill_backend()


@functools.cache
def _prefill_backend() -> Any:
    return MLAPrefillBackendEnum.register(NAME, f"{__package__}._latent.PromptBackend")


def _configure_sparse(config: VllmConfig) -> None:
    attention, model = config.attention_config, config.model_config.hf_text_config
    if current_platform.is_cuda() and current_platform.is_device_capability_family(100):
        refuse("a sparse model on sm_100: vLLM writes the indexer's cache there with scales of another type")
    if attention.hisparse_config is not None:
        refuse("hisparse_config")
    if attention.resolve_indexer_kv_dtype("fp8") != "fp8":
        refuse(f"indexer_kv_dtype={attention.indexer_kv_dtype}: its indexer reads fp8")
    if attention.resolve_indexer_logits_dtype("float32") != "float32":
        refuse(f"indexer_logits_dtype={attention.indexer_logits_dtype}: its scores are float32")
    if (top_k := config.kernel_config.sparse_indexer_topk_backend) != "auto":
        refuse(f"sparse_indexer_topk_backend={top_k}: it has a top-k of its own")
    if model.model_type == "deepseek_v4":
        if not current_platform.is_cuda():
            refuse("DeepSeek-V4 without a GPU")
        if config.parallel_config.decode_context_parallel_size > 1:
            refuse("DeepSeek-V4 with --decode-context-parallel-size above 1")
    elif config.cache_config.cache_dtype in ("fp8", "fp8_e4m3"):
        config.cache_config.cache_dtype = "fp8_ds_mla"  # As vLLM reads these names for FlashMLA.
    if splitting := config.compilation_config.splitting_ops:
        splitting.append("vllm::foveal_indexer")


def backend_for(layer: Any) -> Any:
    """The class that serves a layer, as vLLM's `AttentionSelectorConfig` describes it."""
    kind = "_latent.LatentBackend" if layer.use_mla else "_dense.DenseBackend"
    backend = resolve_obj_by_qualname(
        f"{__package__}.{'_sparse.SparseBackend' if layer.use_sparse else kind}"
    )
    capability = current_platform.get_device_capability()
    if reasons := backend.validate_configuration(device_capability=capability, **layer._asdict()):
        refuse(f"this model: {'; '.join(reasons)}. The layer is {layer}")
    return backend


def checked(load_model: Callable[..., None], config: VllmConfig) -> Callable[..., None]:
    """Some models bring their own attention and never look at the choice. That must not pass in silence."""
    attention = config.attention_config
    if not is_foveal(attention.backend) or attention.backend_per_kind:
        return load_model

    @functools.wraps(load_model)
    def load_and_check(*args: Any, **kwargs: Any) -> None:
        load_model(*args, **kwargs)
        layers = get_layers_from_vllm_config(config, AttentionLayerBase).values()
        backends = {layer.get_attn_backend() for layer in layers}
        names = sorted({backend.get_name() for backend in backends if not backend.is_ssm()})
        if names and NAME not in names:
            refuse(f"{config.model_config.architecture}, which insists on {', '.join(names)}")

    return load_and_check
