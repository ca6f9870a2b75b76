"""Runs one engine with random weights on the GPU, and saves the log-probabilities of a fixed set of requests.

Usage: python gpu_engine.py CASE FOLDER, where CASE is one of `gpu_cases.CASES`.
"""

import importlib.util
import json
import os
import re
import sys
import traceback
import types
import warnings
import zlib
from pathlib import Path

import offline  # noqa: F401
import torch
from gpu_cases import CASES, MODELS, VOCABULARY

LENGTHS = (2600, 1, 17, 200, 5000, 700, 1500)
FORCED = 7  # Every request generates this token, so that two engines see the same text.
DEVICE = "cuda"


def load_random_weights(loader, model, config):
    """vLLM's dummy weights are so small that attention hardly shows. With these it is peaked, and decides."""
    for name, weight in model.named_parameters():
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        if "attn_sink" in name:  # Back ends pad it to different lengths.
            weight.data.copy_(torch.linspace(3, 9, 16).repeat(8)[: len(weight)])
        elif weight.dim() == 1:
            weight.data.fill_(
                0 if "bias" in name else 2 if re.search(r"kv_norm|compressor\.norm", name) else 1
            )
        elif weight.is_floating_point():
            gain = (
                2
                if any(part in name for part in ("q_b_proj", "o_proj"))
                else 1.4
                if "qkv_proj" in name
                else 1
            )
            weight.data.normal_(
                std=1 if "embed" in name else gain * weight.shape[-1] ** -0.5, generator=generator
            )


def do_without_cutlass():
    """vLLM has Triton versions of these two steps, which are no part of attention."""
    if importlib.util.find_spec("cutlass"):
        return

    def compress(store_full_kv, store_full_fp8, **arguments):
        from vllm.models.deepseek_v4.compressor import compress_norm_rope_store_triton

        compress_norm_rope_store_triton(**arguments)

    sys.modules["vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"] = types.SimpleNamespace(
        fused_q_cutedsl=None, is_fused_q_cutedsl_supported=lambda *_, **__: False
    )
    sys.modules["vllm.models.deepseek_v4.nvidia.ops.sparse_attn_compress_cutedsl"] = types.SimpleNamespace(
        _SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL=compress
    )


def keep_only_attention_of_v4():
    """Its mixing of residual streams needs TileLang, and its routing to experts turns rounding into jumps."""
    from vllm.models.deepseek_v4.nvidia.model import DeepseekV4Model

    def forward(self, input_ids, positions, *_):
        hidden = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = hidden + layer.attn(positions, layer.attn_norm(hidden), None)
        return self.norm(hidden)

    DeepseekV4Model.forward = forward


def forbid_peers():
    for name in ("deep_gemm", "vllm.third_party.deep_gemm", "vllm._flashmla_C", "vllm._flashmla_extension_C"):
        sys.modules[name] = None


def pretend_to_be_ampere():
    os.environ["FOVEAL_KERNELS"] = "portable"
    from foveal.integrations.vllm import _support

    _support.lacks_fp8_instructions = lambda: True


def install_faults():
    """Factors on Foveal's inputs, 1 until a run changes one. They are on the device, for the graphs."""
    import foveal

    faults = {name: torch.ones((), device=DEVICE) for name in ("eager", "graphs", "selection")}

    def spoil(name, argument, fault):
        operation = getattr(foveal, name)

        def call(*args, **kwargs):
            is_captured = DEVICE == "cuda" and torch.cuda.is_current_stream_capturing()
            factor = faults[fault or ("graphs" if is_captured else "eager")]
            args[argument].copy_(args[argument].float() * factor)  # PyTorch can't multiply e4m3.
            return operation(*args, **kwargs)

        setattr(foveal, name, call)

    spoil("attention", 0, None)
    spoil("sparse_attention", 0, None)
    spoil("select_tokens", 2, "selection")
    return faults


def force_tokens(model):
    compute_logits = model.compute_logits

    def biased(*args, **kwargs):
        logits = compute_logits(*args, **kwargs).float()
        logits[:, FORCED] = 30
        return logits

    model.compute_logits = biased


def log_probabilities(engine, requests=slice(None)):
    """For each request, a row for each new token. The batch shrinks, and two prompts start alike."""
    from vllm import SamplingParams

    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(8, VOCABULARY, (length,), generator=generator).tolist() for length in LENGTHS]
    prompts[-1][:1024] = prompts[0][:1024]
    sampling = [
        SamplingParams(temperature=0, max_tokens=24 + 4 * index, ignore_eos=True, logprobs=VOCABULARY)
        for index in range(len(prompts))
    ]
    engine.reset_prefix_cache()
    inputs = [{"prompt_token_ids": tokens} for tokens in prompts]
    outputs = [
        each.outputs[0] for each in engine.generate(inputs[requests], sampling[requests], use_tqdm=False)
    ]
    assert all(set(output.token_ids) == {FORCED} for output in outputs)
    others = [token for token in range(VOCABULARY) if token != FORCED]
    rows = ([[row[token].logprob for token in others] for row in output.logprobs] for output in outputs)
    return [torch.tensor(each).log_softmax(-1) for each in rows]


def waits_in_the_plugin(engine):
    """The lines of the plugin at which the host waited for the GPU."""
    lines = set()

    def note(message, *_):
        frames = [frame for frame in traceback.extract_stack() if "/integrations/vllm/" in frame.filename]
        if frames and "synchroniz" in str(message):
            lines.add(f"{frames[-1].filename}:{frames[-1].lineno}")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        log_probabilities(engine)
        torch.cuda.set_sync_debug_mode("default")
    return sorted(lines)


def main(name, folder):
    case = CASES[name]
    os.environ |= {"ENGINE_ON_GPU": "1"} if DEVICE == "cuda" else {}
    os.environ |= {"VLLM_BATCH_INVARIANT": str(int(case.invariant)), "HF_HUB_OFFLINE": "1"}
    # vLLM's other way to piecewise graphs, torch.compile, needs a later PyTorch than these tests have.
    os.environ.setdefault("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    do_without_cutlass()
    if case.foveal:
        forbid_peers()
    from vllm import LLM
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
    from vllm.model_executor.models import registry

    DummyModelLoader.load_weights = load_random_weights
    registry._run_in_subprocess = lambda inspect: inspect()
    if case.model == "v4":
        keep_only_attention_of_v4()
    if case.ampere:
        pretend_to_be_ampere()
    faults = install_faults() if case.foveal else {}

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODELS[case.model]))
    options = {
        "attention_backend": "FOVEAL" if case.foveal else None,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": 8192,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 2048,
        "max_logprobs": -1,
        "kv_cache_memory_bytes": 1 << 30,
        "gpu_memory_utilization": 0.05,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        "kernel_config": dict.fromkeys(
            ("enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune"), False
        ),
    }
    engine = LLM(str(folder), **options | case.options)
    engine.apply_model(force_tokens)
    results = {"sound": log_probabilities(engine)}
    for fault, factor in faults.items():
        factor.fill_(-1 if fault == "selection" else 0.5)
        results[fault] = log_probabilities(engine)
        factor.fill_(1)
    if case.invariant:
        results["alone"] = [
            log_probabilities(engine, slice(index, index + 1))[0] for index in range(len(LENGTHS))
        ]
    if case.foveal:
        results["waits"] = waits_in_the_plugin(engine)
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
