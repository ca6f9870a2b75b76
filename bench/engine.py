"""Times a real vLLM engine, with random weights and CUDA graphs, on four layers of a real model's shape.

Run it once with vLLM's own back ends and once with Foveal's, on one card. With so few layers the host can set
a step's pace, so it also gives the time that the GPU is busy, and the largest kernels.
"""

import json
import os
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The profiler sees only this process.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_VOCABULARY = 4096
_COMMON = {
    "vocab_size": _VOCABULARY,
    "num_hidden_layers": 4,
    "max_position_embeddings": 65536,
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}
_MODELS = {
    "llama-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    # One of eight tensor-parallel ranks, with a dense MLP in place of the experts.
    "v32-tp8": {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "hidden_size": 7168,
        "intermediate_size": 2304,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "first_k_dense_replace": 4,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
    },
}
_ENGINE = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_model_len": 32768,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 8192,
    "kv_cache_memory_bytes": 8 << 30,
    "enable_prefix_caching": False,
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "decode_cudagraph_capture_request_sizes": [1, 32],
    },
    "kernel_config": {
        "enable_jit_warmup": False,
        "enable_cutedsl_warmup": False,
        "enable_flashinfer_autotune": False,
    },
}
_LOADS = {"b1-30k": (1, 30000), "b32-8k": (32, 8000)}  # Requests, and tokens in each prompt.
_SETTLING_TOKENS = 40  # After these every prompt is in, so further steps only decode, at the full batch.
_STEPS = 200


def _do_without_cutlass() -> None:
    """DeepSeek-V3.2 imports CUTLASS's Python package before it asks whether to use that or Triton."""
    absent: Any = SimpleNamespace(fused_q_cutedsl=None, is_fused_q_cutedsl_supported=lambda *_, **__: False)
    sys.modules["vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"] = absent


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _busy_microseconds(run: Callable[[], object]) -> dict[str, float]:
    """By kernel. A dependent launch overlaps the kernel before it, and only the rest counts."""
    profile: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with profile:
        run()
    kernels = [
        (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in profile.profiler.kineto_results.events()
        if event.device_type().name == "CUDA"
    ]
    totals: dict[str, float] = defaultdict(float)
    busy_until = 0
    for start, end, name in sorted(kernels):
        totals[name] += max(0, end - max(start, busy_until)) / 1e3
        busy_until = max(busy_until, end)
    return totals


def _time_load(generate: Callable[[int], object], label: dict[str, Any]) -> None:
    runs = [partial(generate, tokens) for tokens in (_SETTLING_TOKENS, _SETTLING_TOKENS + _STEPS)]
    short, long = (min(_seconds(run) for _ in range(2)) for run in runs)
    prompts, whole = map(_busy_microseconds, runs)
    step = {name: max(0, time_us - prompts.get(name, 0)) / _STEPS for name, time_us in whole.items()}
    figures = {
        "prompts_ms": round(short * 1e3, 1),
        "prompts_busy_ms": round(sum(prompts.values()) / 1e3, 1),
        "step_us": round((long - short) / _STEPS * 1e6),
        "step_busy_us": round(sum(step.values())),
    }
    print(json.dumps(label | figures))
    for phase, kernels in {"prompts": prompts, "step": step}.items():
        for name in sorted(kernels, key=kernels.__getitem__, reverse=True)[:12]:
            print(f"  {phase} {kernels[name] / sum(kernels.values()):5.1%} {name[:100]}", flush=True)


def _time_model(model: str, options: dict[str, Any], folder: str) -> None:
    from vllm import LLM, SamplingParams

    if not find_spec("cutlass"):
        _do_without_cutlass()
    Path(folder, "config.json").write_text(json.dumps(_COMMON | _MODELS[model]))
    engine = LLM(folder, **_ENGINE | options)

    def generate(prompts: list[list[int]], tokens: int) -> None:
        sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)

    for load, shape in _LOADS.items():
        prompts = torch.randint(_VOCABULARY, shape, generator=torch.Generator().manual_seed(0)).tolist()
        label = {"model": model, "load": load, "options": options, "device": torch.cuda.get_device_name()}
        _time_load(partial(generate, prompts), label)


def main() -> None:
    parser = ArgumentParser(prog="python -m bench.engine", description=__doc__)
    parser.add_argument("model", choices=_MODELS)
    parser.add_argument("options", nargs="?", type=json.loads, default={}, help="for vllm.LLM, as JSON")
    arguments = parser.parse_args()
    os.environ.update(_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        _time_model(arguments.model, arguments.options, folder)


if __name__ == "__main__":
    main()
