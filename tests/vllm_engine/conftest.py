"""These tests need vLLM, which `.ci/check-vllm` installs."""

import contextlib
import os
from pathlib import Path

import offline  # noqa: F401
import pytest

# For the processes that an engine starts.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, (str(Path(__file__).parent), os.getenv("PYTHONPATH")))
)


@pytest.fixture
def engine(monkeypatch):
    """Starts an engine on the CPU, by default with Foveal and with chunks of 48 tokens."""
    from tiny_models import quantized
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    # vLLM has only GPU kernels for this.
    monkeypatch.setattr("vllm.model_executor.models.deepseek_v2.per_token_group_quant_fp8", quantized)
    # vLLM would import itself again, in another process, to inspect each kind of model.
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    defaults = {
        "attention_backend": "FOVEAL",
        "enforce_eager": True,
        "dtype": "float32",
        "max_model_len": 512,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 48,
        "kv_cache_memory_bytes": 128 << 20,
        "max_logprobs": -1,
        "skip_tokenizer_init": True,
    }
    with contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)

        def start(model, **options):
            started = LLM(str(model), **defaults | options)
            stack.callback(started.llm_engine.engine_core.shutdown)
            return started

        yield start
