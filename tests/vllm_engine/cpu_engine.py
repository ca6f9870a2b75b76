"""Starts and stops engines on the CPU."""

import contextlib
from unittest import mock

import offline  # noqa: F401
from tiny_models import quantized
from vllm import LLM
from vllm.distributed import cleanup_dist_env_and_memory

DEFAULTS = {
    "attention_backend": "FOVEAL",
    "enforce_eager": True,
    "dtype": "float32",
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
    "block_size": 16,
    "kv_cache_memory_bytes": 128 << 20,
    "max_logprobs": -1,
    "skip_tokenizer_init": True,
}


@contextlib.contextmanager
def running(model, **options):
    with contextlib.ExitStack() as stack:
        # vLLM has only GPU kernels for this.
        stack.enter_context(
            mock.patch("vllm.model_executor.models.deepseek_v2.per_token_group_quant_fp8", quantized)
        )
        # It would import itself again, in another process, to inspect each kind of model.
        stack.enter_context(
            mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda f: f())
        )
        stack.callback(cleanup_dist_env_and_memory)
        engine = LLM(str(model), **DEFAULTS | options)
        stack.callback(engine.llm_engine.engine_core.shutdown)
        yield engine
