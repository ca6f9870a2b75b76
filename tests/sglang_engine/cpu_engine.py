"""SGLang's real engine on a CPU, with PyTorch and Triton's interpreter in place of its GPU kernels."""

import multiprocessing
import os
from unittest import mock

import torch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.models import deepseek_v2, gemma2, llama  # noqa: F401  Once, before the engines fork.
from sglang.srt.platforms import current_platform
from tiny_models import VOCABULARY, quantized

import foveal

DEFAULTS = {
    "attention_backend": "foveal",
    "device": "cpu",
    "host": "127.0.0.1",
    "dtype": "float32",
    "context_length": 512,
    "chunked_prefill_size": 64,
    "max_total_tokens": 4096,
    "max_running_requests": 4,
    "skip_tokenizer_init": True,
    "disable_cuda_graph": True,
    "disable_overlap_schedule": True,
    "grammar_backend": "none",
}


def generate(model, rounds, *, count=6, **options):
    """Runs each list of prompts in turn. Gives each one's tokens, log-probabilities and facts.

    An engine that fails ends its whole process, so it has its own; the result is then None.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(_generate(model, rounds, count, options)))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return None
    finally:
        process.join()


def _generate(model, rounds, count, options):
    _stand_in_for_the_gpu()
    if "speculative_algorithm" in options:
        _stand_in_for_speculation()
    multiprocessing.set_start_method("fork", force=True)  # Each new process would import SGLang again.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{model}/ranks"
    with mock.patch("multiprocessing.set_start_method"):
        engine = Engine(model_path=str(model), **DEFAULTS | options)
    results = []
    for prompts in rounds:
        for answer in engine.generate(
            input_ids=prompts,
            sampling_params={"temperature": 0, "max_new_tokens": count, "ignore_eos": True},
            return_logprob=True,
            token_ids_logprob=list(range(VOCABULARY)),
        ):
            facts = answer["meta_info"]
            found = [[entry[0] for entry in row] for row in facts["output_token_ids_logprobs"]]
            results.append((answer["output_ids"], found, facts))
    engine.shutdown()
    return results


def _stand_in_for_the_gpu():
    """The process ends with the engine, so nothing is put back."""
    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:8])  # The CPU's own knows only YaRN.
    kv_cache_configurator.current_platform = mock.Mock(  # On a CPU, SGLang keeps FP8 for its own back end.
        wraps=current_platform, capabilities=current_platform.capabilities, is_cpu=lambda: False
    )
    torch.cuda.get_device_capability = lambda *_: (9, 0)  # It chooses the cache of a sparse model.
    DSATokenToKVPool.set_kv_buffer = _store_latent_rows  # The CPU's own can't pack them.
    dsa_indexer._is_xpu = True  # The platform on which the indexer takes no fused kernel.
    dsa_indexer.Indexer.forward_native = dsa_indexer.Indexer.forward_cuda
    dsa_indexer.rotate_activation = lambda rows: rows  # A rotation of both leaves a product as it is.
    mock.patch("sglang.kernels.ops.quantization.act_quant_triton.act_quant", quantized).start()


def _stand_in_for_speculation():
    """The CPU's kernels are compiled. Those for Intel's GPUs are in Triton, and make CUDA's masks."""
    from sglang.kernels.ops.kvcache import cache_move
    from sglang.kernels.ops.speculative import cache_locs, eagle, spec_tree
    from sglang.srt.mem_cache import allocation
    from sglang.srt.speculative import eagle_utils

    spec_tree._is_xpu = cache_locs._is_xpu = True
    for module in (allocation, cache_locs, cache_move, eagle, eagle_utils, spec_tree):
        module._is_cpu = False


def _store_latent_rows(pool, layer, places, rows, _):
    kv_format = "v32_fp8" if pool.dsa_kv_cache_store_fp8 else None
    foveal.write_cache(pool.get_key_buffer(layer.layer_id)[:, 0], rows[:, 0], places.loc, kv_format=kv_format)
