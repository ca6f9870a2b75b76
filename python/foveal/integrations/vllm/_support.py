"""Whether an engine chose Foveal, and how Foveal declines."""

from __future__ import annotations

from typing import Any, NoReturn

NAME = "FOVEAL"
KNOWN_VLLM = "0.36"


def refuse(what: str) -> NoReturn:
    raise ValueError(f"The attention back end {NAME} can't serve {what}.")


def is_foveal(backend: Any) -> bool:
    return backend is not None and backend.name == NAME


def is_chosen(config: Any) -> bool:
    """For any layer of the model or of its draft model. This runs in every vLLM, so it assumes little."""
    attention = getattr(config, "attention_config", None)
    for_drafts = getattr(getattr(config, "speculative_config", None), "attention_backend", None)
    by_kind = getattr(attention, "backend_per_kind", {}).values()
    return any(map(is_foveal, (getattr(attention, "backend", None), for_drafts, *by_kind)))


def serves_latent_layers(config: Any) -> bool:
    attention = config.attention_config
    return is_foveal(attention.backend_per_kind.get("mla_attention", attention.backend))


def wants_fp8_queries(config: Any) -> bool:
    """Over an e4m3 cache. Only Hopper's kernels multiply in FP8; elsewhere quantising would gain nothing."""
    from vllm.platforms import current_platform

    is_hopper = current_platform.is_cuda() and current_platform.is_device_capability(90)
    return bool(is_hopper and not config.attention_config.disable_flashinfer_q_quantization)


def lacks_fp8_instructions() -> bool:
    """On Ampere, where Triton has no e4m3."""
    from vllm.platforms import current_platform  # Not before it is needed: it looks for devices.

    return bool(current_platform.is_cuda() and not current_platform.has_device_capability(89))
