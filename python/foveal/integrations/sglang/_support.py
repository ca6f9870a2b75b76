"""What the back end can't honour, which stops SGLang as it starts."""

from __future__ import annotations

from typing import Any, NoReturn

import sglang
import torch

from foveal.integrations._engines import require_gpu, require_release
from foveal.integrations.sglang import NAME

_KNOWN_SGLANG = "1.0"
_SPECULATION = ("NONE", "EAGLE", "EAGLE3", "STANDALONE", "NGRAM")
_PLAIN_CACHES = ("auto", "bf16", "bfloat16", "fp8_e4m3")


def refuse(what: str) -> NoReturn:
    raise ValueError(f"The attention back end {NAME} can't serve {what}.")


def refuse_any(features: dict[str, object]) -> None:
    if used := [name for name, is_used in features.items() if is_used]:
        refuse(", ".join(used))


def require_known_sglang() -> None:
    require_release(refuse, "SGLang", sglang.__version__, _KNOWN_SGLANG)


def is_sparse(runner: Any) -> bool:
    from sglang.srt.configs.model_config import is_deepseek_dsa

    return bool(is_deepseek_dsa(runner.model_config.hf_config))


def check(runner: Any) -> None:
    if runner.device != "cpu":
        require_gpu(refuse, torch.cuda.get_device_capability() if runner.device == "cuda" else None)
    _check_options(runner)
    _check_cache(runner)
    for module in runner.model.modules():
        _check_layer(module)


def _check_options(runner: Any) -> None:
    from sglang.srt.runtime_context import get_exec, get_memory, get_parallel

    algorithm = runner.spec_algorithm.name
    refuse_any(
        {
            f"speculative decoding by {algorithm}": algorithm not in _SPECULATION,
            "speculative decoding with a sparse model": algorithm != "NONE" and is_sparse(runner),
            "diffusion models": get_exec().dllm.dllm_algorithm,
            "--enable-two-batch-overlap": get_exec().overlap.enable_two_batch_overlap,
            "--enable-deterministic-inference": get_exec().deterministic.enable_deterministic_inference,
            "--enable-return-indexer-topk": get_exec().features.enable_return_indexer_topk,
            "--enable-unified-memory": runner.runner_ids.is_translating,
            "--enable-hisparse": get_memory().enable_hisparse,
            "context parallelism": get_parallel().dcp_size > 1 or get_parallel().enable_prefill_cp,
            "half of a sparse model, beside another back end": is_sparse(runner)
            and runner.prefill_attention_backend_str != runner.decode_attention_backend_str,
        }
    )


def _check_cache(runner: Any) -> None:
    from sglang.srt.configs.model_config import uses_compressed_kv_attention

    cache_type = runner.server_args.kv_cache_dtype
    if runner.kv_cache_dtype not in (runner.dtype, torch.float8_e4m3fn):
        refuse(
            f"a {runner.dtype} model with a {runner.kv_cache_dtype} cache: it takes that type, or fp8_e4m3"
        )
    refuse_any(
        {
            "float32 on a GPU": runner.device == "cuda" and runner.dtype == torch.float32,
            f"--kv-cache-dtype {cache_type}": cache_type not in _PLAIN_CACHES,
            "compressed caches (DeepSeek-V4)": uses_compressed_kv_attention(runner.model_config.hf_config),
        }
    )


def _check_layer(module: Any) -> None:
    from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

    # SGLang passes these to its own back ends alone, by name.
    if getattr(module, "learnable_sink_param", None) is not None:
        refuse("latent attention with learnt sinks")
    if isinstance(module, RadixAttention):
        refuse_any(
            {
                "cross-attention": module.is_cross_attention,
                "bidirectional decoders": module.attn_type == AttentionType.DECODER_BIDIRECTIONAL,
                "windows that are anchored to a block": module.window_anchor_at_start,
                f"logit_capping_method={module.logit_capping_method!r}": module.logit_cap
                and module.logit_capping_method != "tanh",
                f"pos_encoding_mode={module.pos_encoding_mode!r}": module.pos_encoding_mode != "NONE",
                "a temperature that depends on the position": module.xai_temperature_len > 0,
                "a layer with its own out_dtype": module.out_dtype is not None,
            }
        )
